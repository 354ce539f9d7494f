"""Numba kernels. Modules under `native` are imported only when a kernel has to be compiled."""
