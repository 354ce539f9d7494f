"""Kernels that do nothing but multiply, or nothing but read."""

from typing import Any

from framework.kernels.cpu.matmul.register_tiles import summed
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.language import native, primitive
from framework.kernels.cpu.simd.memory import load, load_vector, reals_at, store
from framework.kernels.cpu.simd.vectors import real

CHAINS, PAGE = 12, 4096


@primitive
def _chains(builder: Any, data: Any, steps: Any) -> Any:
    """Independent sums of products. Their factors differ, so that LLVM cannot merge them."""
    factors = [load_vector(builder, builder.gep(data, [steps.type(n)])) for n in range(4)]
    terms = [(x, y) for x in factors for y in [builder.fadd(f, f) for f in factors[:3]]]
    total, *rest = summed(builder, CHAINS, (steps, lambda _: terms))
    for other in rest:
        total = builder.fadd(total, other)
    return total


@native
def multiply(job: Any, task: int, scratch: int) -> None:
    store(reals_at(scratch), _chains(reals_at(job.data), job.steps))


@native
def stream(job: Any, task: int, scratch: int) -> None:
    """Reads `steps` pages, as four streams at once."""
    quarter, total = job.steps * PAGE // 16, real(0)
    start = reals_at(job.data) + task * 4 * quarter
    for at in range(0, quarter, build.LANES):
        p = start + at
        total += (load(p) + load(p + quarter)) + (load(p + 2 * quarter) + load(p + 3 * quarter))
    store(reals_at(scratch), total)
