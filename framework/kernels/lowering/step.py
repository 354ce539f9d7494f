"""The one row-wise step that every fused block is made of, and what a backend must supply."""

from collections.abc import Callable
from typing import Any, NamedTuple

from framework.base.dtypes import Tensor
from framework.kernels.dropout import Dropout
from framework.kernels.lowering.cached_attention import Stages
from framework.kernels.program import Builder

IDENTITY, RELU, GELU, SILU = range(4)
MOST_BAND_ROWS = 1024  # that a kernel sums in float32; the bands' sums add up in float64


class Norm(NamedTuple):
    scale: Tensor | None  # [columns], any float dtype; None is 1
    shift: Tensor | None  # likewise; None is 0
    epsilon: float
    centres: bool = True  # False is RMSNorm, which leaves the mean in


class Step(NamedTuple):
    """`out = norm(residual + gain * dropout(activation(x + bias)))`, on `[rows, columns]`.

    The activation is multiplied by `gated + gated_bias` if that is given, and the residual by
    `residual_gain`.

    Tensors have any strides, but those that are written have contiguous rows. `out` may be `x`.
    Dropout's grid is `[1, 1, rows, columns]`, and only `gain` rescales what it keeps.

    Backward takes a second Step of gradients. It reads `out`, and writes `x` (which may be `out`)
    and whichever of `bias`, `residual` and the norm's parameters are not None. It takes no step
    with a gate, SiLU, RMSNorm or a `residual_gain`.
    """

    x: Tensor
    out: Tensor
    bias: Tensor | None = None  # [columns], any float dtype
    activation: int = IDENTITY
    dropout: Dropout | None = None
    gain: float = 1.0
    residual: Tensor | None = None
    norm: Norm | None = None
    residual_gain: float = 1.0
    gated: Tensor | None = None  # like `x`
    gated_bias: Tensor | None = None  # in the dtype of `bias`

    @property
    def parameters(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The bias, and the norm's scale and shift."""
        norm = self.norm
        return (self.bias, None, None) if norm is None else (self.bias, norm.scale, norm.shift)


class Tools(NamedTuple):
    """One backend's operations, each of which adds steps to `program`. Any operand may be empty."""

    program: Builder
    # `(a, b, out)`: `out = a @ b`, summed in the accumulator dtype. `out` or `out.T` is contiguous.
    matmul: Callable[..., None]
    forward: Callable[..., None]  # of a `Step`
    backward: Callable[..., None]  # of a `Step` and its gradients
    stages: Callable[[str], Stages]  # rotation, and a backend's attention
    # `(operands, add)`: calls `add`, unless it can reuse the steps that like operands gave.
    repeat: Callable[[Any, Callable[[], None]], None] = lambda _, add: add()
