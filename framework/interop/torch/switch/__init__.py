"""`accelerate` for PyTorch: kernels of ours for the ATen ops in which its attention ends up.

They lie below tracing and compiling, so no graph ever holds an op of ours, or outlasts an undo.
"""

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from framework.interop import switch
from framework.interop.torch.switch import composite, flash, modules

# An op, the dispatch key to override, and ours. That gives the results, or its reason not to.
_KERNELS = (
    ("_scaled_dot_product_flash_attention_for_cpu", "CPU", flash.forward),
    ("_scaled_dot_product_flash_attention_for_cpu_backward", "CPU", flash.backward),
    ("_scaled_dot_product_attention_math", "CompositeImplicitAutograd", composite.attend),
    ("_native_multi_head_attention", "CPU", modules.dense),
    ("_native_multi_head_attention", "NestedTensorCPU", modules.nested),
)
# PyTorch frees a kernel as it is removed, though another thread may be in it, waiting for the GIL.
_kept_alive: deque[object] = deque(maxlen=4096)


def _either(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    left, is_counted = switch.left, ours is not flash.backward

    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        if type(result := ours(*args, **kwargs)) is not str:
            return result
        if is_counted:
            left[result] += 1
        return theirs(keys, *args, **kwargs)

    return kernel


@contextmanager
def host() -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Warning only once for all operators")  # of overrides
            for name, key, ours in _KERNELS:
                # A composite kernel is found under the key of any backend.
                backend = key if key.endswith("CPU") else "CPU"
                kernel = _either(
                    ours, torch.library.get_kernel(f"aten::{name}", backend).call_boxed
                )
                library.impl(name, kernel, key, with_keyset=True, allow_override=True)
                _kept_alive.append(torch.library.get_kernel(f"aten::{name}", backend))
        yield
