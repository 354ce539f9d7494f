"""Fast attention for NumPy and CuPy arrays, with Paddle's API."""

import importlib
from contextlib import AbstractContextManager
from typing import Any

from framework import attn_bias as attn_bias
from framework.definitions import define as define
from framework.infermeta.meta_tensor import MetaTensor as MetaTensor
from framework.interop.import_hook import when_imported as _when_imported
from framework.interop.paddle.translators import register_with_paddle as _register_with_paddle
from framework.interop.saved_programs import register_with_torch as _register_with_torch
from framework.interop.switch import accelerate as accelerate
from framework.kernels.cpu.host.limits import get_num_threads as get_num_threads
from framework.kernels.cpu.host.limits import set_num_threads as set_num_threads
from framework.ops import *  # noqa: F403
from framework.runtime.autodiff import vjp as vjp
from framework.runtime.introspection import explain as explain
from framework.runtime.introspection import infer_meta as infer_meta
from framework.runtime.random import seed as seed
from framework.runtime.selection import SDPBackend as SDPBackend
from framework.runtime.selection import precision as precision
from framework.runtime.selection import sdp_kernel as sdp_kernel
from framework.runtime.selection import sdpa_kernel as sdpa_kernel

__version__ = "0.4.0"
_LAZY_MODULES = ("distributed", "nn", "patterns", "testing")

_when_imported("torch", _register_with_torch)
_when_imported("paddle", _register_with_paddle)


def register_with_transformers() -> None:
    """Make `attn_implementation="framework"` available to `transformers` models."""
    importlib.import_module("framework.interop.transformers").register_with_transformers()


def dropout_key(key: Any) -> AbstractContextManager[None]:
    """Draw the dropout of calls on JAX arrays from this JAX key, which each of them splits.

    Enter it inside the function that JAX transforms.
    """
    return importlib.import_module("framework.interop.jax.dropout").dropout_key(key)


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"framework.{name}")
    if name == "registry":  # the first import of a module in format 1
        importlib.import_module("framework.generated").require_format(1)
    raise AttributeError(f"module 'framework' has no attribute {name!r}")
