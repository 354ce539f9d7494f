"""The kernels that any GPU runs."""
