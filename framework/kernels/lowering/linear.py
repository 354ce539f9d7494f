"""`fused_linear`: one product and its bias."""

from typing import NamedTuple

from framework.base.dtypes import Tensor
from framework.kernels.lowering.fused import as_matrix
from framework.kernels.lowering.step import Step, Tools
from framework.kernels.program import Builder


class Linear(NamedTuple):
    """`out = x @ weight + bias`. A Linear of gradients has None for each that is not wanted."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    out: Tensor

    def forward(self, tools: Tools, backend: str) -> None:
        tools.matmul(self.x, self.weight, self.out)
        if self.bias is not None:
            tools.forward(Step(self.out, self.out, self.bias))

    def backward(self, tools: Tools, grads: "Linear", backend: str) -> None:
        if grads.x is not None:
            tools.matmul(grads.out, self.weight.T, grads.x)
        if grads.weight is not None:
            tools.matmul(self.x.T, grads.out, grads.weight)
        if grads.bias is not None:
            unused = tools.program.empty(grads.out.shape, grads.out.dtype)
            tools.backward(Step(grads.out, None), Step(unused, grads.out, grads.bias))


def linear(
    program: Builder,
    x: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    transpose_weight: bool,
    out: Tensor,
) -> Linear:
    if transpose_weight and weight is not None:
        weight = weight.T
    return Linear(as_matrix(program, x), weight, bias, as_matrix(program, out))
