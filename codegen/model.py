"""A checked spec, as frozen records.

Records with a twin of the same name in `framework.generated` are
printed as that twin's constructor call. Importing the twins would need the generated code itself.
"""

from dataclasses import dataclass, field
from typing import Any

TENSOR_TYPES, TENSOR_LIST = ("Tensor", "IntArray", "FloatArray"), "Tensor[]"
# Metadata for fields that shape the generated function but are not part of the registry.
API_ONLY = {"api_only": True}


@dataclass(frozen=True)
class Arg:
    name: str
    type: str
    optional: bool = False
    has_default: bool = field(default=False, metadata=API_ONLY)
    default: Any = field(default=None, metadata=API_ONLY)
    keyword_only: bool = field(default=False, metadata=API_ONLY)


@dataclass(frozen=True)
class Output:
    name: str
    intermediate: bool = False
    optional: bool = False
    zeroed: bool | str = False
    when: str | None = None
    inplace: str | None = None
    size: tuple[int | str, ...] = ()


@dataclass(frozen=True)
class Function:
    path: str
    params: tuple[str, ...]


@dataclass(frozen=True)
class Kernel:
    run: str
    devices: tuple[str, ...]
    backends: tuple[str, ...]
    dtypes: tuple[str, ...] = ()
    max_head_size: int | None = None
    min_capability: int | None = None
    builds: bool = False


@dataclass(frozen=True)
class Kernels:
    choices: tuple[Kernel, ...] | str
    params: tuple[str, ...]
    lower: str | None = None
    calls_ops: bool = False
    lower_builds: bool = False


@dataclass(frozen=True)
class Backward:
    name: str
    args: tuple[str, ...]
    outputs: tuple[Output, ...]
    infer_meta: Function
    kernels: Kernels
    optional: tuple[str, ...] = ()


@dataclass(frozen=True)
class Unpack:
    arg: str
    func: str
    count: int


@dataclass(frozen=True)
class Program:
    steps: tuple[tuple[str, str], ...]
    results: tuple[str, ...]


@dataclass(frozen=True)
class HookTensor:
    name: str
    is_real: bool
    axes: tuple[str, ...]
    is_searched: bool = False


@dataclass(frozen=True)
class Guard:
    is_safe: Program
    fault: Program
    score: Program
    keep: Program | None
    bounds: Program | None


@dataclass(frozen=True)
class Hook:
    reals: tuple[str, ...]
    ints: tuple[str, ...]
    tensors: tuple[HookTensor, ...]
    score: Program | None
    score_grad: Program | None
    scatters: tuple[int, ...]
    keep: Program | None
    bounds: Program | None
    guard: Guard | None = None


@dataclass(frozen=True)
class Variant:
    hooks: tuple[tuple[tuple[str, ...], Hook], ...]


@dataclass(frozen=True)
class Op:
    name: str
    args: tuple[Arg, ...]
    outputs: tuple[Output, ...]
    infer_meta: Function
    kernels: Kernels
    data_type: str
    head_size: tuple[str, ...] = ()
    math_only: str | None = None
    growing: tuple[tuple[str, int], ...] = ()
    checks_growth: bool = False
    batch_axes: tuple[tuple[str, int], ...] = ()
    may_write: tuple[str, ...] = ()
    backward: Backward | None = None
    variant: Variant | None = None
    unpack: Unpack | None = None
    returns_list: bool = False
    samples: tuple[dict[str, Any], ...] = ()
    doc: str = field(default="", metadata=API_ONLY)

    @property
    def has_lists(self) -> bool:
        return any(arg.type == TENSOR_LIST for arg in self.args) or any(
            o.size for o in self.outputs
        )

    @property
    def public_args(self) -> tuple[Arg, ...]:
        return self.args[: len(self.args) - (self.unpack.count if self.unpack else 0)]
