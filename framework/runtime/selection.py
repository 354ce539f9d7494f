"""The one place where a backend is chosen, and the context managers that steer it."""

import enum
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from framework.base.devices import Device
from framework.base.registry import Kernel, Op
from framework.infermeta.meta_tensor import MetaTensor

BACKENDS = ("flash", "mem_efficient", "math")
PRECISIONS = ("highest", "high")


@dataclass(frozen=True, eq=False)
class Policy:
    """What a call may use. Equal ones are one object, from `policy_of`, so keys hash it at once."""

    backends: tuple[str, ...]  # in the order to try
    precision: str


policy_of = functools.cache(Policy)
in_force: ContextVar[Policy] = ContextVar("policy", default=policy_of(BACKENDS, "highest"))  # noqa: B039


class SDPBackend(enum.IntEnum):
    """Paddle's names for the backends."""

    ERROR = -1
    MATH = 0
    FLASH_ATTENTION = 1
    EFFICIENT_ATTENTION = 2


_NAMES = {
    SDPBackend.MATH: "math",
    SDPBackend.FLASH_ATTENTION: "flash",
    SDPBackend.EFFICIENT_ATTENTION: "mem_efficient",
}


def backend_name(backend: object) -> str:
    if not isinstance(backend, SDPBackend | str):
        raise TypeError(f"backend must be an SDPBackend or one of {BACKENDS}, got {backend!r}")
    name = _NAMES.get(backend) if isinstance(backend, SDPBackend) else backend
    if name is None or name not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {backend!r}")
    return name


@contextmanager
def under(backends: tuple[str, ...] | None = None, level: str | None = None) -> Iterator[None]:
    """Change parts of the policy in this thread or task."""
    outer = in_force.get()
    token = in_force.set(policy_of(backends or outer.backends, level or outer.precision))
    try:
        yield
    finally:
        in_force.reset(token)


def precision_name(level: object) -> str:
    if not isinstance(level, str):
        raise TypeError(f"precision must be one of {PRECISIONS}, got {level!r}")
    if level not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, got {level!r}")
    return level


def precision(level: str) -> AbstractContextManager[None]:
    """How exact float32 products must be, in this thread or task. Backward keeps forward's level.

    "highest", the default, is float32's own accuracy. "high" allows faster products, at least as
    accurate as TF32.
    """
    return under(level=precision_name(level))


def sdpa_kernel(
    backends: SDPBackend | str | Sequence[SDPBackend | str], set_priority: bool = False
) -> AbstractContextManager[None]:
    """Enable only `backends` in this thread or task. With `set_priority`, try them in order."""
    given = backends if isinstance(backends, list | tuple) else [backends]
    listed = [backend_name(backend) for backend in given]
    if not listed:
        raise ValueError("sdpa_kernel: backends is empty; enable at least one")
    order = listed if set_priority else (*in_force.get().backends, *BACKENDS)
    return under(tuple(name for name in dict.fromkeys(order) if name in listed))


def sdp_kernel(
    enable_math: bool | None = False,
    enable_flash: bool | None = True,
    enable_mem_efficient: bool | None = True,
) -> AbstractContextManager[None]:
    """Enable backends by flag in this thread or task. All three None means automatic."""
    flags = (enable_flash, enable_mem_efficient, enable_math)
    if all(flag is None for flag in flags):
        return under(BACKENDS)
    if not any(flags):
        raise ValueError("sdp_kernel: every backend is disabled; enable at least one")
    return under(tuple(name for name, flag in zip(BACKENDS, flags, strict=True) if flag))


@dataclass(frozen=True)
class Selection:
    """Which backend runs a call. As text, it also says why each other backend does not."""

    op: str
    device: str
    backend: str
    kernel: Kernel
    reasons: Mapping[str, str]

    def __str__(self) -> str:
        return f"{self.op} on {self.device} runs {self.backend}{_listing(self.reasons)}"

    __repr__ = __str__


class NoBackendError(ValueError, RuntimeError):
    """No enabled backend takes the call. It is a RuntimeError too, as in Paddle."""


def _listing(reasons: Mapping[str, str]) -> str:
    return "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())


def _objection(
    op: Op, kernel: Kernel, backend: str, device: Device, metas: Mapping[str, MetaTensor]
) -> str | None:
    if backend != "math" and op.math_only is not None and metas[op.math_only] is not None:
        return f"only math can return {op.math_only}"
    if kernel.dtypes and (dtype := metas[op.data_type].dtype.name) not in kernel.dtypes:
        return f"takes {' and '.join(kernel.dtypes)} on {device.kind}, not {dtype}"
    if kernel.max_head_size is not None:
        size = max((metas[name].shape[-1] or 0 for name in op.head_size), default=0)
        if size > kernel.max_head_size:
            return f"takes a head size up to {kernel.max_head_size}, not {size}"
    if (
        kernel.min_capability
        and device.kind == "cuda"
        and device.capability < kernel.min_capability
    ):
        return f"needs sm_{kernel.min_capability} or later, not sm_{device.capability}"
    return None


def select(
    op: Op,
    device: Device,
    metas: Mapping[str, MetaTensor],
    order: Sequence[str],
    backward: bool = False,
) -> Selection:
    """The first backend in `order` that has a kernel for these arguments and outputs."""
    reasons = {}
    winner: tuple[str, Kernel] | None = None
    for backend in dict.fromkeys((*order, *BACKENDS)):
        if backend not in order:
            reasons[backend] = "not enabled"
            continue
        reason: str | None = f"has no kernel for {device.kind}"
        for kernel in op.choices(backward):
            if device.kind in kernel.devices and backend in kernel.backends:
                reason = _objection(op, kernel, backend, device, metas)
                if reason is None:
                    break
        if reason is None and winner is None:
            winner = (backend, kernel)
        else:
            reasons[backend] = reason or f"takes the call, but comes after {winner and winner[0]}"
    if winner is None:
        raise NoBackendError(f"{op.name}: no enabled backend takes this call{_listing(reasons)}")
    return Selection(op.name, str(device), *winner, reasons)
