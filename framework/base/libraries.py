"""The only way up into `interop`: names for `resolve`, imported when a library is first met."""

# By the module that has the library's `Tensor`.
ADAPTERS = {
    "torch": "framework.interop.torch.library:TORCH",
    "paddle": "framework.interop.paddle:PADDLE",
}
DLPACK_ADAPTER_FOR = "framework.interop.dlpack:library_for"
ALL_REDUCE = "framework.interop.torch.collective:all_reduce"
