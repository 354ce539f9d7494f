"""Tensors of other libraries, in and out. Each library's adapter is imported on first use."""
