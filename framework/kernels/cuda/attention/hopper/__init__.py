"""The kernels for sm_90."""
