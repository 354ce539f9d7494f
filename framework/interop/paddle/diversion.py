"""Sends the calls of a Python function elsewhere, under whatever names it has been imported."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

_TARGET = "the target"


def _copy(function: FunctionType) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _forwarding(code: CodeType, target: Callable[..., Any]) -> CodeType:
    """Code with the same parameters that calls `target`, which it holds as a constant."""
    if code.co_freevars or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        raise TypeError(f"accelerate: this version of {code.co_filename} is not supported")
    positional = code.co_varnames[: code.co_argcount]
    named = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
    parameters = ", ".join([*positional, *["*"] * bool(named), *named])
    passed = ", ".join([*positional, *(f"{name}={name}" for name in named)])
    scope: dict[str, Any] = {}
    exec(f"def forward({parameters}): _target = {_TARGET!r}; return _target({passed})", scope)
    made = scope["forward"].__code__
    # With the original's place, `to_static` still finds the original's source.
    return made.replace(
        co_consts=tuple(target if value == _TARGET else value for value in made.co_consts),
        co_filename=code.co_filename,
        co_firstlineno=code.co_firstlineno,
        co_name=code.co_name,
        co_qualname=code.co_qualname,
    )


@contextmanager
def diverted(function: Any, replacement: Callable[[Any], Callable[..., Any]]) -> Iterator[None]:
    """Meanwhile `function` is `replacement(original)`. It keeps its identity and its defaults."""
    code = function.__code__
    function.__code__ = _forwarding(code, replacement(_copy(function)))
    try:
        yield
    finally:
        function.__code__ = code
