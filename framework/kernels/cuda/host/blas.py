"""Matrix products by cuBLAS. CuPy's own `matmul` refuses to be captured in a graph."""

import ctypes
import math
from collections.abc import Callable, Sequence
from ctypes import c_int64, c_void_p
from typing import Any, NamedTuple

from framework.base.devices import Device, device_of
from framework.base.dtypes import ACCUMULATOR, FLOAT16, FLOAT32, FLOAT64, ByDType, DType, Tensor
from framework.base.view import View
from framework.kernels.cuda.host import libraries
from framework.kernels.program import Builder, Record

# From the enumerations in library_types.h and cublas_api.h.
_DATA_TYPES = ByDType({FLOAT32: 0, FLOAT64: 1, FLOAT16: 2}, bfloat16=14)
_COMPUTE_TYPES = {FLOAT32: (68, ctypes.c_float), FLOAT64: (70, ctypes.c_double)}
_DEFAULT_ALGORITHM = -1


class _Steps(NamedTuple):
    """How a stack of matrices lies, in elements."""

    row: int
    matrix: int
    is_transposed: bool  # `row` then goes from column to column


def _steps(matrices: View | Tensor) -> _Steps | None:
    """None unless the rows or the columns are contiguous and follow one another."""
    size = matrices.itemsize
    start = matrices.misalignment if isinstance(matrices, View) else matrices.data.ptr
    for is_transposed, stack in enumerate((matrices, matrices.swapaxes(1, 2))):
        (count, rows, columns), (between, down, across) = stack.shape, stack.strides
        down = down if rows > 1 else columns * size
        between = between if count > 1 else 0
        is_ordered = between >= 0 and down >= columns * size and (across == size or columns == 1)
        if is_ordered and (start | between | down) % size == 0:
            return _Steps(down // size, between // size, bool(is_transposed))
    return None


class _Product(NamedTuple):
    device: Device
    dtype: DType
    sizes: tuple[int, ...]  # the matrices, then the rows and columns of a result, then the terms
    steps: tuple[Any, ...]  # of `a`, `b` and `out`

    @classmethod
    def of(cls, device: Device, a: Tensor, b: Tensor, out: Tensor) -> "_Product":
        return cls(device, out.dtype, (*out.shape, a.shape[2]), tuple(map(_steps, (a, b, out))))

    def starter(self, pointers: Sequence[c_void_p]) -> Callable[[], None]:
        """The pointers are read at each start."""
        cuda, cublas = self.device.xp.cuda, libraries.cublas()
        count, rows, columns, terms = map(c_int64, self.sizes)
        compute_type, real = _COMPUTE_TYPES[ACCUMULATOR[self.dtype]]
        a, b, out = (
            (pointer, _DATA_TYPES[self.dtype], c_int64(steps.row), c_int64(steps.matrix))
            for pointer, steps in zip(pointers, self.steps, strict=True)
        )
        # cuBLAS reads by columns, so it sees every matrix transposed: out^T = b^T a^T.
        arguments = (
            *(self.steps[1].is_transposed, self.steps[0].is_transposed, columns, rows, terms),
            *(ctypes.byref(real(1)), *b, *a, ctypes.byref(real(0)), *out),
            *(count, compute_type, _DEFAULT_ALGORITHM),
        )

        def start() -> None:
            handle = c_void_p(cuda.Device().cublas_handle)  # each thread has its own
            stream = c_void_p(cuda.get_current_stream().ptr)
            libraries.call(cublas, "cublasSetStream_v2", handle, stream)
            libraries.call(cublas, "cublasGemmStridedBatchedEx_64", handle, *arguments)

        return start


class ProductLaunch(NamedTuple):
    product: _Product
    addresses: Record

    def starter(self, words: Tensor, team: Any) -> Callable[[], None]:
        places = range(self.addresses.first, self.addresses.first + self.addresses.count)
        return self.product.starter([c_void_p.from_buffer(words, 8 * at) for at in places])

    def __str__(self) -> str:
        _, rows, columns, terms = self.product.sizes
        return f"cuBLAS product ({self.product.dtype}): {rows:,} x {terms:,} x {columns:,}"


def matmul(program: Builder, a: View, b: View, out: View) -> None:
    """`out = a @ b`, for matrices of one dtype. `out` or `out.T` is contiguous."""
    if not out.is_contiguous:
        a, b, out = b.T, a.T, out.T
    if not (a.size and b.size):
        program.copy(out, 0)
        return
    with program.scope():
        stacks = [a[None], b[None], out[None]]
        for number, stack in enumerate(stacks[:2]):
            if _steps(stack) is None:
                stacks[number] = program.empty(stack.shape, stack.dtype)
                program.copy(stacks[number], stack)
        addresses = program.record([stack.address for stack in stacks])
        program.launch(ProductLaunch(_Product.of(program.device, *stacks), addresses))


def matmul_arrays(a: Tensor, b: Tensor, out: Tensor) -> None:
    """The same for `math`, at once. The arrays share any leading axes, and `out` is contiguous."""
    if not (a.size and b.size):
        out.fill(0)
        return
    stacks = [x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]) for x in (a, b, out)]
    stacks = [stack if _steps(stack) else stack.copy(order="C") for stack in stacks]
    _Product.of(device_of(out), *stacks).starter([c_void_p(x.data.ptr) for x in stacks])()
