"""A residual block: norm, product, a middle part, product, and one closing step."""

from typing import Any, NamedTuple, Protocol

from framework.base.dtypes import Tensor
from framework.infermeta.fused import NO_RING
from framework.kernels import collective
from framework.kernels.lowering.step import Norm, Step, Tools


class Middle(Protocol):
    """What lies between a block's products. For backward it also has `result` and `backward`."""

    def forward(self, tools: Tools, hidden: Tensor, keep: bool, backend: str, /) -> Tensor:
        """The second product's rows. Unless told to `keep` it, this may overwrite `hidden`."""


class Activation(NamedTuple):
    """The middle of the feed-forward block."""

    step: Step  # without `x` and `out`
    is_gated: bool = False  # the first half of the columns is activated, and multiplies the second

    def forward(self, tools: Tools, hidden: Tensor, keep: bool, backend: str) -> Tensor:
        step, half = self.step._replace(x=hidden), hidden.shape[1] // 2
        if self.is_gated:
            step = step._replace(x=hidden[:, :half], gated=hidden[:, half:])
            if step.bias is not None:
                step = step._replace(bias=step.bias[:half], gated_bias=step.bias[half:])
        out = tools.program.empty(step.x.shape, hidden.dtype) if keep else step.x
        tools.forward(step._replace(out=out))
        return out

    def result(self, tools: Tools, hidden: Tensor) -> Tensor:
        return self.forward(tools, hidden, True, "")

    def backward(
        self, tools: Tools, hidden: Tensor, out_grad: Tensor, grads: "Activation", backend: str
    ) -> Tensor:
        tools.backward(self.step._replace(x=hidden), grads.step._replace(x=out_grad, out=out_grad))
        return out_grad


class Block(NamedTuple):
    """`closing(gain * middle(pre_norm(x) @ first_weight) @ second_weight)`.

    `hidden` and `closing.x` hold the two products if backward will need them, and are otherwise
    None. A Block of gradients has None for each one that is not wanted.
    """

    x: Tensor  # [rows, features]
    pre_norm: Norm | None
    first_weight: Tensor
    hidden: Tensor | None
    middle: Middle
    second_weight: Tensor
    gain: float
    ring_id: int  # the process group whose ranks each hold a slice of both weights
    closing: Step

    def _input(self, tools: Tools) -> Tensor:
        if self.pre_norm is None:
            return self.x
        normed = tools.program.empty(self.x.shape, self.x.dtype)
        tools.forward(Step(self.x, normed, norm=self.pre_norm))
        return normed

    def _apply_gain(self, tools: Tools, rows: Tensor) -> None:
        if self.gain != 1:
            tools.forward(Step(rows, rows, gain=self.gain))

    def _sum_over_ring(self, tools: Tools, rows: Tensor) -> None:
        if self.ring_id != NO_RING:
            tools.program.call(collective.all_reduce, rows, self.ring_id)

    def forward(self, tools: Tools, backend: str) -> None:
        hidden, projected, keep = self.hidden, self.closing.x, self.hidden is not None
        if hidden is None:
            hidden = tools.program.empty(
                (self.x.shape[0], self.first_weight.shape[1]), self.x.dtype
            )
            projected = self.closing.out
        tools.matmul(self._input(tools), self.first_weight, hidden)
        mixed = self.middle.forward(tools, hidden, keep, backend)
        tools.matmul(mixed, self.second_weight, projected)
        self._apply_gain(tools, projected)
        self._sum_over_ring(tools, projected)
        tools.forward(Step(projected, *self.closing[1:]))

    def backward(self, tools: Tools, grads: "Block", backend: str) -> None:
        x, x_grad = self.x, grads.x
        middle: Any = self.middle
        assert self.hidden is not None
        projected_grad = tools.program.empty(x.shape, x.dtype)
        skip_grad = None if self.closing.residual is None else tools.program.empty(x.shape, x.dtype)
        closing_grads = grads.closing._replace(x=projected_grad, residual=skip_grad)
        tools.backward(self.closing, closing_grads)
        self._apply_gain(tools, projected_grad)

        if grads.second_weight is not None:
            mixed = middle.result(tools, self.hidden)
            tools.matmul(mixed.T, projected_grad, grads.second_weight)
        mixed_grad = tools.program.empty((x.shape[0], self.second_weight.shape[0]), x.dtype)
        tools.matmul(projected_grad, self.second_weight.T, mixed_grad)
        hidden_grad = middle.backward(tools, self.hidden, mixed_grad, grads.middle, backend)

        if grads.first_weight is not None:
            tools.matmul(self._input(tools).T, hidden_grad, grads.first_weight)
        tools.matmul(hidden_grad, self.first_weight.T, x_grad)
        self._sum_over_ring(tools, x_grad)
        if self.pre_norm is not None:
            normed = Step(x, None, norm=self.pre_norm)
            tools.backward(normed, Step(x_grad, x_grad, norm=grads.pre_norm))
        if skip_grad is not None:
            tools.forward(Step(x_grad, x_grad, residual=skip_grad))
