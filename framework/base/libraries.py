"""The only way up into `interop`: names for `resolve`, imported when a library is first met."""

# By the module and the name of the library's type of tensor.
ADAPTERS = {
    ("torch", "Tensor"): "framework.interop.torch.library:TORCH",
    ("paddle", "Tensor"): "framework.interop.paddle.library:PADDLE",
    ("paddle.pir", "Value"): "framework.interop.paddle.library:PADDLE",
    ("jax", "Array"): "framework.interop.jax.library:JAX",
}
DLPACK_ADAPTER_FOR = "framework.interop.dlpack:library_for"
ALL_REDUCE = "framework.interop.torch.collective:all_reduce"
