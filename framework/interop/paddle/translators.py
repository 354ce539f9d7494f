"""Keeps `paddle.jit.to_static`'s two translators out of our code, on which both would fail."""

import os
import sys
import warnings
from pathlib import Path

from framework.base import registry
from framework.interop.import_hook import when_imported
from framework.runtime import dispatch
from framework.runtime.autodiff import by_output, vjp
from framework.runtime.introspection import explain, infer_meta

# A pullback is a new function each time, and begins with `by_output`.
_WAYS_IN = dispatch.call, dispatch.call_with_lists, vjp, by_output, explain, infer_meta


def _break_graphs() -> None:
    """The translator of bytecode ends its graph before a call, which then runs in dynamic mode."""
    core, sot = sys.modules["paddle"].framework.core, sys.modules["paddle.jit.sot"]
    try:
        core.eval_frame_skip_file_prefix((f"{Path(__file__).parents[2]}{os.sep}",))
        for function in _WAYS_IN:
            sot.utils.paddle_api_config.add_break_graph_function(function)
    except AttributeError as error:  # which must not stop a program that gives us no Paddle tensor
        message = f"framework's ops will not work under this Paddle's to_static: {error!r}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def register_with_paddle() -> None:
    """The translator of source leaves each op's function alone, to be called on static values."""
    mark = sys.modules["paddle"].jit.not_to_static
    for op in list(registry.OPS.values()):
        mark(op.function)
    registry.ON_DECLARED.append(lambda op: mark(op.function))
    when_imported("paddle.jit.sot", _break_graphs)
