"""The memory behind an `ExactSum`, which `exact_sum.cuh` explains."""

import math
from typing import Annotated

from framework.base.dtypes import FLOAT64, INT64, DType
from framework.base.numbers import ceil_div
from framework.base.view import View
from framework.kernels.cuda.host.launch import launch_kernel
from framework.kernels.cuda.host.runtime import Kernel, Unit
from framework.kernels.cuda.host.structs import I64, Int, Pointer, Struct
from framework.kernels.program import Builder

KERNEL = Kernel(Unit("exact_sum.cu"), "read_sum", 256)

_ENOUGH_BITS_FOR_FLOAT32 = 44


class ExactSum(Struct):
    peak: Annotated[Pointer, "u64*"]  # the bits of a double; null if the sum is not wanted
    words: Annotated[Pointer, "u64*"]
    words_per_element: Int
    bits: Int  # of the largest amount, in one word; the rest are room for carries


class ReadSumParams(Struct):
    sum: ExactSum
    count: I64


class SummedGradient:
    """A gradient whose elements each take up to `most_amounts` amounts, from any block."""

    def __init__(self, program: Builder, gradient: View, most_amounts: int, real: DType) -> None:
        bits = 60 - most_amounts.bit_length()
        width = 1 if real != FLOAT64 and bits >= _ENOUGH_BITS_FOR_FLOAT32 else 2
        memory = program.zeros((1 + gradient.size * width,), INT64)
        self._gradient, self._totals = gradient, memory.with_dtype(FLOAT64)[1::width]
        self.sum = ExactSum(peak=memory, words=memory[1:], words_per_element=width, bits=bits)

    @property
    def element_strides(self) -> list[int]:
        shape = self._gradient.shape
        return [math.prod(shape[n + 1 :]) * (size > 1) for n, size in enumerate(shape)]

    def write(self, program: Builder) -> None:
        count = self._gradient.size
        arguments = ReadSumParams(sum=self.sum, count=count)
        launch_kernel(program, KERNEL, ceil_div(count, KERNEL.threads), arguments)
        program.copy(self._gradient, self._totals.reshape(*self._gradient.shape))
