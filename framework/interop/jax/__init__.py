"""JAX arrays, also under `jit`, `grad` and `vmap`."""
