"""Tensors of other libraries, in and out. Each library's module is imported on first use."""
