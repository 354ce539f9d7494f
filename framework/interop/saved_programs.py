"""Keeps every op registered with PyTorch, which looks them up by name as it loads a program."""

import importlib
import warnings

from framework.base import registry
from framework.base.registry import Op


def _register(op: Op) -> bool:
    """An unsupported PyTorch must not break the imports of a program that passes us no tensors."""
    try:
        # Through the library's adapter, which `torch.compile` must find loaded.
        importlib.import_module("framework.interop.torch.library").custom_op(op)
    except (AttributeError, ImportError, RuntimeError, TypeError, ValueError) as error:
        warnings.warn(
            f"framework could not register {op.name} with this PyTorch, so saved programs that use "
            f"it will not load: {error!r}",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    return True


def register_with_torch() -> None:
    if all(map(_register, list(registry.OPS.values()))):
        registry.ON_DECLARED.append(_register)
