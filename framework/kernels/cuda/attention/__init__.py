"""Tiled attention on the GPU."""
