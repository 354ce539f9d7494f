"""Compiles, loads and launches the CPU kernels."""
