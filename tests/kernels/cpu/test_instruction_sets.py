"""Each processor gets the best row of the table that it can run."""

import pytest

from framework.kernels.cpu.host.instruction_sets import best_for

AVX2 = "+sse2,+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512dq,+avx512bw"


@pytest.mark.parametrize(
    ("features", "vector_bytes", "converts_float16", "multiplies_pairs", "family"),
    [
        (f"{AVX512},+avx512vnni,+avx512bf16", 64, True, True, "x86"),
        (f"{AVX512},-avx512bf16", 64, True, False, "x86"),
        (f"{AVX2},+avx512f,-avx512dq,-avx512bw", 32, True, False, "x86"),
        (f"{AVX2},-avx512f,-avx512dq,-avx512bw", 32, True, False, "x86"),
        ("+sse2,+avx,-avx2,-f16c", 32, False, False, "x86"),
        ("+sse2,-avx,-f16c", 16, False, False, "x86"),
        ("+neon,+bf16", 16, True, True, "arm"),
        ("+neon,+fullfp16", 16, True, False, "arm"),
        ("", 16, False, False, "other"),
    ],
)
def test_a_row_uses_only_what_the_processor_has(
    features, vector_bytes, converts_float16, multiplies_pairs, family
):
    row = best_for(features)
    assert (row.vector_bytes, row.converts_float16) == (vector_bytes, converts_float16)
    assert (row.multiplies_pairs, row.family) == (multiplies_pairs, family)
    assert row.masks_loads == row.scales_by_powers == (vector_bytes == 64)


@pytest.mark.parametrize(
    ("features", "multiplies", "adds"),
    [
        (f"{AVX512},+avx512vnni", True, True),
        (f"{AVX512},+avxvnni", True, False),
        (f"{AVX2},+avxvnni", True, True),
        (AVX2, True, False),
        ("+sse2,+avx,+f16c", False, False),
        ("+neon", False, False),
    ],
)
def test_int16_products_need_their_instructions(features, multiplies, adds):
    row = best_for(features)
    assert (row.multiplies_int16, row.adds_int16_products) == (multiplies, adds)
