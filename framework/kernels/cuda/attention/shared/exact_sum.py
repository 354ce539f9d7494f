"""The memory behind an `ExactSum`, which `exact_sum.cuh` explains."""

import math

from framework.base.dtypes import FLOAT64, INT64, DType, Tensor
from framework.kernels.cuda.host.arguments import Temporaries, Words
from framework.kernels.cuda.host.runtime import Unit, load, pack

UNIT = Unit("exact_sum.cu")
NO_SUM = (0,) * 4

_ENOUGH_BITS_FOR_FLOAT32 = 44


class ExactSum:
    """A gradient whose elements each take up to `most_amounts` amounts, from any block."""

    def __init__(
        self, gradient: Tensor, most_amounts: int, real: DType, temporaries: Temporaries
    ) -> None:
        self.gradient, self.device = gradient, temporaries.device
        bits = 60 - most_amounts.bit_length()
        self.width = 1 if real != FLOAT64 and bits >= _ENOUGH_BITS_FOR_FLOAT32 else 2
        self.memory = temporaries.zeros((1 + gradient.size * self.width,), INT64)
        peak = self.memory.data.ptr
        self.words: Words = (peak, peak + 8, self.width, bits)

    @property
    def element_strides(self) -> Words:
        shape = self.gradient.shape
        return tuple(math.prod(shape[n + 1 :]) * (size > 1) for n, size in enumerate(shape))

    def write_gradient(self) -> None:
        count = self.gradient.size
        load(self.device, UNIT, "read_sum", 256).launch(
            -(-count // 256), pack((*self.words, count))
        )
        self.gradient[...] = self.memory.view(FLOAT64)[1 :: self.width].reshape(self.gradient.shape)
