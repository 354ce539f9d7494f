"""Compiles, loads and launches the CUDA kernels."""
