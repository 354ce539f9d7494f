"""`fused_rotary_position_embedding`, against complex multiplication."""

import numpy as np
import pytest

import framework
from framework import fused_rotary_position_embedding as rope
from framework.testing import TOLERANCE, assert_close
from tests.emulator import EMULATOR, no_host_sync
from tests.support import normal, run

BACKENDS = pytest.mark.parametrize("backend", ["mem_efficient", "math"])


def angles_of(positions, size, base=10000.0):
    return np.asarray(positions, float)[..., None] * base ** (-np.arange(0, size, 2) / size)


def turned(x, angles, neighbours):
    """`angles` is `[batch, length, pairs]`."""
    x, width = x.astype(float), 2 * angles.shape[-1]
    halves = slice(width // 2), slice(width // 2, width)
    first, second = (slice(0, width, 2), slice(1, width, 2)) if neighbours else halves
    z = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles[:, :, None])
    x[..., first], x[..., second] = z.real, z.imag
    return x


def tables(angles, neighbours):
    wide = np.repeat(angles, 2, axis=-1) if neighbours else np.tile(angles, 2)
    return {"sin": np.sin(wide), "cos": np.cos(wide)}


@BACKENDS
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("neighbours", [True, False])
def test_far_positions_keep_their_accuracy(target, backend, dtype, neighbours):
    q, ids = normal(1, 3, 2, 128, dtype=dtype), np.array([[10**6, 999_983, 2**20 + 1]])
    found = run(target, rope, backend, q=q, position_ids=ids, use_neox_rotary_style=neighbours)
    assert_close(found["out"], turned(q, angles_of(ids, 128), neighbours), TOLERANCE[q.dtype])


@BACKENDS
@pytest.mark.parametrize("neighbours", [True, False])
def test_narrow_tables_leave_the_other_channels_alone(target, backend, neighbours):
    q, angles = normal(2, 5, 3, 24), angles_of(np.arange(5), 10)
    q[..., 10] = np.nan
    options = {"use_neox_rotary_style": neighbours, **tables(angles, neighbours)}
    found = run(target, rope, backend, q=q, **options)["out"]
    assert found[..., 10:].tobytes() == q[..., 10:].tobytes()
    assert_close(found[..., :10], turned(q, angles[None], neighbours)[..., :10], 1e-6)


def test_values_turn_too_and_time_may_come_first():
    q, v = normal(6, 2, 4, 16), normal(6, 2, 2, 16)
    out_q, out_k, out_v = rope(q, None, v, time_major=True, rotary_emb_base=500.0)
    assert out_k is None
    for found, x in ((out_q, q), (out_v, v)):
        expected = turned(x.swapaxes(0, 1), angles_of([np.arange(6)], 16, 500.0), True)
        assert_close(found.swapaxes(0, 1), expected, 1e-6)


def test_tables_that_grow_keep_the_program_and_are_still_checked(target, builds):
    q, angles = normal(1, 1, 2, 16), angles_of(np.arange(64), 16)
    whole = {name: target.to_device(x[None, :, None]) for name, x in tables(angles, True).items()}

    def step(rows, position):
        cut = {name: x[:, :rows] for name, x in whole.items()}
        return target.to_host(rope(target.to_device(q), position_ids=[[position]], **cut)[0])

    for rows in range(35, 64):
        assert_close(step(rows, rows - 1), turned(q, angles[None, rows - 1 : rows], True), 1e-6)
    assert len(builds) == 1
    with pytest.raises(ValueError, match=r"position_ids must be from 0 to 39 .* got 62"):
        step(40, 62)


@BACKENDS
@pytest.mark.parametrize("position", [-1, 4])
def test_a_bad_position_on_a_gpu_spoils_its_token(backend, position):
    given = {"q": normal(1, 2, 2, 8), "position_ids": np.array([[3, position]])}
    given |= tables(angles_of(np.arange(4), 8), True)
    with EMULATOR.context(), framework.sdpa_kernel(backend):
        given = {name: EMULATOR.to_device(x) for name, x in given.items()}
        with no_host_sync():
            out = rope(**given)[0]
        assert np.isnan(EMULATOR.to_host(out)).all(axis=(0, 2, 3)).tolist() == [False, True]
