"""Tensors of other libraries, in and out. Each library's module is imported on first use."""

import sys
from typing import TYPE_CHECKING

from framework.base.devices import is_native

if TYPE_CHECKING:
    from framework.interop.library import Library


def library_of(value: object) -> "Library | None":
    """The library of a tensor that is not a NumPy or CuPy array. None for anything else."""
    # `torch.compile` traces this, and follows import statements but not `importlib`.
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        import framework.interop.torch.library as torch_library

        return torch_library.TORCH
    if is_native(value) or not hasattr(value, "__dlpack__"):
        return None
    if "paddle" in sys.modules and isinstance(value, sys.modules["paddle"].Tensor):
        import framework.interop.paddle as paddle_library

        return paddle_library.PADDLE
    import framework.interop.dlpack as dlpack_library

    return dlpack_library.library_for(type(value))  # type: ignore[arg-type]
