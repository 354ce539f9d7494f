"""Score and keep expressions, in the form that codegen writes and every backend compiles.

A `Program` is straight-line code whose expressions are valid in both Python and C++. A backend
supplies the names that they use:

- `score` and `grad` (real); `b`, `h`, `i`, `j`, `r` (integers; `i` is the query's position, and
  `r` its row in its sequence);
- `h_lo`, `h_hi`, and the same for `i`, `j` and `r`: a tile's inclusive ranges, in `bounds` only;
- `real0`, `real1`, ... and `int0`, ...: scalars; `tensor0`, ...: contiguous, non-empty tensors;
- infix `+ - * /` (a divisor is always real) and comparisons; `true` and `false`;
- `plus`, `minus` and `times`, which wrap around, wherever integers might overflow;
- `real(x)`, `trunc(x)` (a real rounded toward zero, saturating at +-2**62, and NaN to 0),
  `infinity()`, `exp`, `log`, `log2` (exact for a power of two), `sqrt`, `tanh`, `sin`, `cos`,
  `floor`, `absolute`, `minimum`, `maximum`;
- `floordiv` and `mod` on integers, which round as Python does and give 0 for a divisor of 0;
- `where(c, x, y)`, `both`, `either`, `negate`;
- `at(tensor, *indices)`, with each index clamped into its axis, and `extent(tensor, axis)`;
- `lowest(tensor, lo0, hi0, lo1, hi1, ...)` and `highest`, over a box of an integer tensor
  whose inclusive corners are clamped likewise. They may search a larger box;
- `among(tensor, *indices, value)`: whether a row along an integer tensor's last axis holds `value`;
- `some_among(tensor, lo0, hi0, ..., least, largest)` and `all_among`: whether that is so for some,
  or for all, of a box's rows and of the values from `least` to `largest`.

Reals have the accumulator dtype and integers have 64 bits. The operands of one call or comparison
have one type, except that an integer literal may stand for a real.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from framework.base.dtypes import Tensor

# In a lowering of gradients, stands for an optional tensor that was given but wants none. None
# there would select another hook.
NO_GRADIENT = object()


class BadInputError(ValueError):
    """From a lowering, a check or a step. The runtime raises it again with the op's name.

    If it is made from a TypeError, that is the kind it then has.
    """


class Program(NamedTuple):
    steps: tuple[tuple[str, str], ...]  # (name, expression), in order
    results: tuple[str, ...]  # expressions


class HookTensor(NamedTuple):
    name: str
    is_real: bool
    axes: tuple[str, ...]  # per axis, the variables among "bhijr" that index it as they are
    is_searched: bool = False  # `bounds` goes along its last axis


class Guard(NamedTuple):
    """For a hook whose indices might leave their axes. `kernels.guards` applies it."""

    # Gives whether no index is bad in a box, which has `b_lo` and `b_hi` too. It reads no element.
    is_safe: Program
    fault: Program  # gives whether a read is bad, then its tensor's number, its axis and its index
    # In place of the hook's own, these make the score NaN and keep the key where a read is bad.
    score: Program
    keep: Program | None
    bounds: Program | None


@dataclass(frozen=True)
class Hook:
    reals: tuple[str, ...]  # the arguments behind real0, real1, ...
    ints: tuple[str, ...]
    tensors: tuple[HookTensor, ...]
    score: Program | None  # gives the new score
    # From the old `score` and `grad` of the new one, gives the old score's gradient. Then, for
    # each tensor number in `scatters`, an amount followed by the indices that it is added at.
    score_grad: Program | None
    scatters: tuple[int, ...]
    keep: Program | None  # gives whether the key is visible
    bounds: Program | None  # gives (some key may be kept, all are surely kept) for a tile
    guard: Guard | None = None


class BoundHook(NamedTuple):
    code: Hook
    reals: tuple[float, ...]
    ints: tuple[int, ...]
    tensors: tuple[Tensor, ...]  # as the caller gave them


@dataclass(frozen=True, eq=False)
class Variant:
    """An op's hooks: one for each set of optional arguments that may be given."""

    hooks: tuple[tuple[tuple[str, ...], Hook], ...]  # (needed arguments, hook), neediest first

    def depends_on(self, name: str) -> bool:
        """Whether giving this optional argument changes the hook."""
        return name in self.hooks[0][0]

    def borrowed(self, args: dict[str, Any]) -> dict[str, Any]:
        """`args`, without those that only share a name with one of `attention`'s for serving.

        Such a one is read by an expression, and is a scale, or prefix sums for an unpacked tensor.
        """
        own = [name for name in ("k_scale", "v_scale") if args.get(name) is not None]
        for name, tensor in (("cu_seqlens_q", "query"), ("cu_seqlens_k", "key")):
            if args.get(name) is not None and args[tensor].ndim == 4:
                own.append(name)
        return args | {name: None for name in own if self._reads(name)}

    def _reads(self, name: str) -> bool:
        return any(
            name in (*hook.reals, *hook.ints, *(tensor.name for tensor in hook.tensors))
            for _, hook in self.hooks
        )

    def select(self, values: dict[str, Tensor]) -> Hook | None:
        for needed, hook in self.hooks:
            if all(values[name] is not None for name in needed):
                return hook
        return None

    def bind(self, /, **values: Tensor) -> BoundHook | None:
        hook = self.select(values)
        if hook is None:
            return None
        return BoundHook(
            hook,
            tuple(values[name] for name in hook.reals),
            tuple(values[name] for name in hook.ints),
            tuple(values[tensor.name] for tensor in hook.tensors),
        )
