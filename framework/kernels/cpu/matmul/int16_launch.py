"""What allows products on int16, and how `explain` is told."""

from framework.base.dtypes import ACCUMULATOR, FLOAT16, FLOAT32, FLOAT64, ByDType, DType
from framework.kernels.cpu.host.compiler import Build, processor
from framework.kernels.program import Builder

# The standard deviation past which a product is left to the reals. It bounds a score's own error,
# which is its weight's relative one, and the relative error of a row of a matrix product.
MOST_ERROR = ByDType({FLOAT32: 7e-4, FLOAT16: 1.5e-3}, bfloat16=4e-3)


def objection_for(program: Builder, dtype: DType) -> str | None:
    if dtype == FLOAT64 or Build(dtype).is_paired:
        return "that is the dtype"
    if dtype == FLOAT32 and program.precision == "highest":
        return 'the precision is "highest"'
    if not processor().instructions.multiplies_int16:
        return "this processor has no faster ones"
    return None


def note_products(program: Builder, what: str, build: Build, objection: str | None) -> None:
    if objection is None:
        program.note(f"{what}: int16, and float32 wherever the data needs it")
    else:
        dtype = build.dtype if build.is_paired else ACCUMULATOR[build.dtype]
        program.note(f"{what}: {dtype.name}, because {objection}")
