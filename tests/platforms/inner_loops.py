"""Judges the inner loops for Arm by llvm-mca's models of some cores. This is no timing."""

import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from framework.base.dtypes import BFLOAT16, FLOAT32
from framework.kernels.cpu.attention.records import Job
from framework.kernels.cpu.host import compiler
from framework.kernels.cpu.host.compiler import Build, Processor
from tests.platforms import cross

CORES = (
    (Processor("neoverse-n1", "+neon,-sve", cross.ARM_LINUX), [FLOAT32]),
    (Processor("neoverse-v2", "+neon,-sve,+bf16", cross.ARM_LINUX), [FLOAT32, BFLOAT16]),
    (cross.APPLE, [FLOAT32]),  # LLVM models every Apple core as the first, Cyclone
)
# Each kernel's flags, and the least share of slots. Decoding waits for memory, so it has none.
KERNELS = {"forward": ((), 0.8), "narrow_forward": (("narrow",), 0)}
_ATTENTION = "framework.kernels.cpu.attention"
_ITERATIONS = 200
_WHOLE_TILE = 16  # multiply-adds; smaller tiles are for the edges
_LOOP = re.compile(r"^(\.?LBB\w+):.*\n(?:\t.*\n)*?\t(?:b\.\w+|cbn?z)\s.*?\1$", re.MULTILINE)
_MULTIPLY_ADD = re.compile(r"^\t(?:fmla|bfdot).*", re.MULTILINE)
_SPILL = re.compile(r"\t(?:ld|st)\w+\t[qd]\d+,.*\[(sp|x29(?=, #-))")


def assemblies(processor, dtypes):
    cross.become(processor)
    from framework.kernels.cpu.simd.linker import optimised_module

    return {
        (kernel, dtype): compiler.target_machine().emit_assembly(
            optimised_module(f"{_ATTENTION}.{kernel}:task", Job, Build(dtype, flags=flags))
        )
        for dtype in dtypes
        for kernel, (flags, _) in KERNELS.items()
    }


def whole_tiles(assembly):
    """Loops of one block with as many sums as multiply-adds, unlike a polynomial's."""
    for loop in (match[0] for match in _LOOP.finditer(assembly)):
        sums = {line.split()[1] for line in _MULTIPLY_ADD.findall(loop)}
        if len(sums) >= _WHOLE_TILE and "frintm" not in loop:
            yield loop


def spills_in(loop):
    """x29 is the frame pointer, unless the loop steps it along an operand."""
    return sum(base == "sp" or "\tadd\tx29," not in loop for base in _SPILL.findall(loop))


def cycles(mca, processor, code):
    target = f"-mtriple={processor.triple}", f"-mcpu={processor.name}"
    command = [mca, *target, f"-iterations={_ITERATIONS}"]
    report = subprocess.run(command, input=code, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"Total Cycles: +(\d+)", report)[1]) / _ITERATIONS


def busy_share(mca, processor, loop):
    """Of the multiply-adds' slots. Their peak is that of 30 which wait for nothing."""
    products = _MULTIPLY_ADD.findall(loop)
    form = re.sub(r"\bv\d+", "v31", products[0])
    free = "\n".join(form.replace("v31", f"v{n}", 1) for n in range(30))
    return len(products) * cycles(mca, processor, free) / 30 / cycles(mca, processor, loop)


def passes(mca):
    is_good = True
    for processor, dtypes in CORES:
        with ProcessPoolExecutor(1, get_context("spawn")) as other:
            built = other.submit(assemblies, processor, dtypes).result()
        for (kernel, dtype), assembly in built.items():
            loops = [*whole_tiles(assembly)]
            shares = [busy_share(mca, processor, loop) for loop in loops]
            spills = sum(map(spills_in, loops))
            is_good &= min(shares) >= KERNELS[kernel][1] and not spills
            print(
                f"{processor.name}, {kernel}, {dtype}: {len(loops)} tiles, with multiply-adds in "
                f"{min(shares):.0%} to {max(shares):.0%} of their slots, and {spills} spills"
            )
    return is_good


if __name__ == "__main__":
    sys.exit(not passes(sys.argv[1]))
