"""Each processor gets the best row of the table that it can run."""

import pytest

from framework.kernels.cpu.host.compiler import Processor

AVX2 = "+sse2,+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512dq,+avx512bw"


@pytest.mark.parametrize(
    ("features", "vector_bytes", "converts_float16", "multiplies_pairs", "is_x86"),
    [
        (f"{AVX512},+avx512bf16", 64, True, True, True),
        (f"{AVX512},-avx512bf16", 64, True, False, True),
        (f"{AVX2},+avx512f,-avx512dq,-avx512bw", 32, True, False, True),
        (f"{AVX2},-avx512f,-avx512dq,-avx512bw", 32, True, False, True),
        ("+sse2,+avx,-avx2,-f16c", 32, False, False, True),
        ("+sse2,-avx,-f16c", 16, False, False, True),
        ("+neon,+fullfp16,+bf16", 16, True, False, False),
        ("", 16, True, False, False),
    ],
)
def test_a_row_uses_only_what_the_processor_has(
    features, vector_bytes, converts_float16, multiplies_pairs, is_x86
):
    row = Processor("any", features).instructions
    assert (row.vector_bytes, row.converts_float16) == (vector_bytes, converts_float16)
    assert (row.multiplies_pairs, row.is_x86) == (multiplies_pairs, is_x86)
    assert row.masks_loads == bool(row.exp_run) == (vector_bytes == 64)
