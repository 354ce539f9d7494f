"""Tiled attention on the CPU."""
