"""Kernels fill outputs that dispatch has allocated. `math` is the reference for the others."""
