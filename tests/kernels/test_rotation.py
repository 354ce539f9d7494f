"""The step that biases, turns and stores heads, against a loop over tokens and pairs."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from framework.kernels.cpu import stages_launch
from framework.kernels.cuda import stages as cuda_stages
from framework.kernels.lowering.cached_attention import CachedAttention
from framework.kernels.lowering.problem import Rows
from framework.kernels.lowering.rotation import Angles, Part, Rotation
from framework.kernels.math import stages as math_stages
from framework.runtime.adapter import run_on_arrays
from framework.runtime.python_steps import mapped
from framework.testing import CPU, assert_close
from tests.support import normal


def run(target, backend, use, record):
    """`use(stages, record)`, on copies of the record's arrays. Gives the record as it ends up."""
    module = math_stages if backend == "math" else stages_launch if target is CPU else cuda_stages
    there = mapped(record, lambda x: target.to_device(x.copy()) if type(x) is np.ndarray else x)
    run_on_arrays(lambda program, x: use(module.stages(program, backend), x), there)
    return mapped(there, lambda x: target.to_host(x) if hasattr(x, "shape") else x)


def turned(x, angles, sequence, row):
    x, distance = x.astype(np.float64), angles.distance
    firsts = [c for c in range(angles.width) if c // distance % 2 == 0]
    for pair, first in enumerate(firsts):
        both = [first, first + distance]
        if angles.cos is not None and row < angles.cos.shape[1]:
            columns = both if angles.cos.shape[2] == angles.width else [pair, pair]
            cos, sin = (t[sequence % len(t), row, columns] for t in (angles.cos, angles.sin))
        else:
            angle = row * angles.base ** (-2 * pair / angles.width)
            cos, sin = np.full(2, np.cos(angle)), np.full(2, np.sin(angle))
        matrix = np.array([[cos[0], -sin[0]], [sin[1], cos[1]]])
        x[:, both] = x[:, both] @ (matrix if angles.transposed else matrix.T)
    return x


def expected_targets(rotation):
    targets = [part.target.astype(np.float64) for part in rotation.parts]
    rows, angles, table = rotation.rows, rotation.angles, rotation.block_table
    for sequence, count in enumerate(rows.lengths):
        past = rotation.past[sequence]
        for number, n in itertools.product(range(count * (past >= 0)), range(len(targets))):
            part, position = rotation.parts[n], past + number
            at = (sequence, number) if rows.starts is None else (0, rows.starts[sequence] + number)
            x = part.source[at] + (0 if part.bias is None else part.bias)
            if part.turns:
                x = turned(x, angles, sequence, number if angles.from_zero else position)
            if part.is_cache:
                at = sequence, position + rotation.first_slot
                if table is not None:
                    at = table[sequence, at[1] // 4], at[1] % 4
            targets[n][at] = x
    return targets


@st.composite
def rotations(draw):
    flags = st.booleans()
    distance = draw(st.sampled_from([1, 3, 17]))
    width = 2 * distance * draw(st.integers(1, 2 if distance > 1 else 20))
    size, heads = width + draw(st.sampled_from([0, 5])), draw(st.integers(1, 5))
    lengths = np.array(draw(st.lists(st.integers(0, 3), min_size=3, max_size=3)))
    past = np.array(draw(st.lists(st.integers(-1, 6), min_size=3, max_size=3)), np.int32)
    is_packed, is_paged = draw(flags), draw(flags)
    starts = 1 + np.cumsum(lengths) - lengths if is_packed else None
    tokens = (1, 11) if is_packed else (3, 3)
    cache = (9, 4, heads, size) if is_paged else (3, 12, heads, size)
    table = (draw(st.sampled_from([1, 3])), 5, width // draw(st.integers(1, 2)))
    tables = (normal(*table, seed=1), normal(*table, seed=2)) if draw(flags) else (None, None)
    sources = [normal(*tokens, heads + n // 2, size, seed=n) for n in range(3)]
    parts = (
        Part(sources[0], normal(*cache), normal(heads, size, dtype=np.float16), is_cache=True),
        Part(sources[1], normal(*cache, seed=1), turns=False, is_cache=True),
        Part(sources[2], normal(*sources[2].shape)),
    )
    angles = Angles(width, distance, *tables, 100.0, None, draw(flags), draw(flags))
    pages = np.random.default_rng(0).permutation(9).reshape(3, 3) if is_paged else None
    return Rotation(parts, angles, past, Rows(lengths, 3, starts), pages, draw(st.integers(0, 2)))


@pytest.mark.parametrize("backend", ["mem_efficient", "math"])
@settings(max_examples=25)
@given(rotation=rotations())
def test_tokens_are_biased_turned_and_stored(target, backend, rotation):
    found = run(target, backend, lambda stages, x: stages.rotate(x), rotation)
    for part, expected in zip(found.parts, expected_targets(rotation), strict=True):
        np.testing.assert_allclose(part.target, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("backend", ["mem_efficient", "math"])
def test_a_cached_step_attends_to_its_own_token(target, backend):
    qkv, past, angles = normal(2, 1, 8, 16), np.array([5, 0]), Angles(16, 8, base=1e4)
    caches = [normal(2, 7, 2, 16, seed=n) for n in range(2)]
    step = CachedAttention(
        qkv, *caches, normal(2, 1, 4, 16), Rows(past + 1, 7), past, angles=angles
    )
    found = run(target, backend, lambda stages, x: x.run(stages), step)
    for b, head in itertools.product(range(2), range(4)):
        x = turned(qkv[b, 0], angles, b, past[b])
        keys, values = (
            np.vstack([cache[b, : past[b], head // 2], new[head // 2]])
            for cache, new in zip(caches, (x[4:], qkv[b, 0, 6:]), strict=True)
        )
        weights = np.exp(keys @ x[head] / 4)
        assert_close(found.out[b, 0, head], weights @ values / weights.sum(), 2e-5)
