"""All that differs between processors: a row of block sizes and instructions for each set."""

import functools
from typing import NamedTuple


class InstructionSet(NamedTuple):
    name: str
    family: str  # whose instructions `simd/families.py` emits
    needs: tuple[str, ...]  # features, as LLVM names them
    vector_bytes: int
    registers: int = 16
    # A register tile's sums and their operands fill the registers.
    wide_vectors: int = 2  # across a register tile of the wide kernels
    exp_run: int = 4  # vectors whose exp goes stage by stage
    scales_by_powers: bool = False  # has VREDUCE and VSCALEF
    # A product prefetches one line for this many steps: inside each step if 1, else all up front.
    steps_per_prefetch: int = 4
    masks_loads: bool = False  # a load can stop short of a whole vector
    converts_float16: bool = True
    multiplies_pairs: bool = False  # of bfloat16
    multiplies_int16: bool = False  # in pairs, at about twice the rate of float32
    adds_int16_products: bool = False  # to their sums, in the same instruction


_AVX512 = InstructionSet(
    "AVX-512",
    "x86",
    ("avx512dq", "avx512bw"),
    vector_bytes=64,
    registers=32,
    wide_vectors=4,
    exp_run=8,
    scales_by_powers=True,
    steps_per_prefetch=1,
    masks_loads=True,
    multiplies_int16=True,
)
_AVX512_VNNI = _AVX512._replace(
    name="AVX-512 VNNI", needs=(*_AVX512.needs, "avx512vnni"), adds_int16_products=True
)
_AVX2 = InstructionSet("AVX2", "x86", ("avx2", "f16c"), vector_bytes=32, multiplies_int16=True)
_NEON = InstructionSet(
    "NEON",
    "arm",
    ("neon",),
    vector_bytes=16,
    registers=32,
    wide_vectors=4,
)

# The best comes first. The last is plain LLVM vectors.
INSTRUCTION_SETS = (
    _AVX512_VNNI._replace(
        name="AVX-512 BF16", needs=(*_AVX512_VNNI.needs, "avx512bf16"), multiplies_pairs=True
    ),
    _AVX512_VNNI,
    _AVX512,
    _AVX2._replace(name="AVX-VNNI", needs=(*_AVX2.needs, "avxvnni"), adds_int16_products=True),
    _AVX2,
    InstructionSet("AVX with F16C", "x86", ("avx", "f16c"), vector_bytes=32),
    InstructionSet("AVX", "x86", ("avx",), vector_bytes=32, converts_float16=False),
    InstructionSet("SSE2", "x86", ("sse2",), vector_bytes=16, converts_float16=False),
    _NEON._replace(name="NEON BF16", needs=("neon", "bf16"), multiplies_pairs=True),
    _NEON,
    InstructionSet("generic", "other", (), vector_bytes=16, converts_float16=False),
)


@functools.cache
def best_for(features: str) -> InstructionSet:
    """`features` is LLVM's list, such as "+sse2,+avx,-avx2"."""
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    return next(row for row in INSTRUCTION_SETS if present.issuperset(row.needs))
