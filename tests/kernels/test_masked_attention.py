"""`masked_multihead_attention`, against attention that is written out in full."""

import numpy as np
import pytest

import framework
from framework import masked_multihead_attention as decode
from framework.base.dtypes import FLOAT8
from framework.testing import assert_close
from tests.emulator import EMULATOR, no_host_sync
from tests.kernels.test_rotary_embedding import BACKENDS, angles_of, tables, turned
from tests.support import normal, run


def moved(target, arguments):
    return {k: target.to_device(x) if type(x) is np.ndarray else x for k, x in arguments.items()}


def attend(query, keys, values, mask=0):
    """`[queries, heads, size]` on `[keys, key heads, size]`, as `[queries, heads * size]`."""
    keys, values = (x.repeat(query.shape[1] // x.shape[1], axis=1) for x in (keys, values))
    scores = np.einsum("qhd,khd->hqk", query, keys, dtype=float) / query.shape[2] ** 0.5 + mask
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    weights /= weights.sum(axis=2, keepdims=True)
    return np.einsum("hqk,khd->qhd", weights, values).reshape(len(query), -1)


@BACKENDS
@pytest.mark.parametrize("halves", [False, True])
def test_a_loop_from_an_empty_cache_is_causal_attention(target, backend, halves):
    tokens, bias, angles = normal(2, 6, 8, 16), normal(8, 16), angles_of([np.arange(6)], 16)
    cache = target.to_device(np.full((2, 2, 2, 7, 16), np.nan, np.float32))
    rotated, outs = turned(tokens + bias, angles, not halves), []
    for t in range(6):
        table = tables(angles[:, t].repeat(2, axis=0), not halves)
        step = {
            "x": tokens[:, t].reshape(2, -1),
            "rotary_tensor": np.stack([table["cos"], table["sin"]])[:, :, None, None],
            "sequence_lengths": np.array([[t], [t]], np.int32),
        }
        options = {"rotary_emb_dims": 1, "use_neox_rotary_style": halves}
        with framework.sdpa_kernel(backend):
            out = decode(cache_kv=cache, **moved(target, step | {"bias": bias}), **options)[0]
        outs.append(target.to_host(out))
    for b in range(2):
        keys, values = rotated[b, :, 4:6], (tokens + bias)[b, :, 6:]
        expected = attend(rotated[b, :, :4], keys, values, np.triu(np.full((6, 6), -np.inf), 1))
        assert_close(np.stack([out[b] for out in outs]), expected, 2e-5)
        assert_close(target.to_host(cache)[:, b, :, :6], np.swapaxes([keys, values], 1, 2), 2e-6)


def test_a_growing_mask_keeps_the_program_and_is_still_checked(target, builds):
    x, stored, mask = normal(1, 3, 16), normal(2, 1, 1, 50, 16), normal(1, 1, 1, 64)
    cache, given = target.to_device(stored), target.to_device(x.reshape(1, 48))
    for t in range(33, 50):
        out, same, beams = decode(given, cache, src_mask=target.to_device(mask[..., : t + 1]))
        stored[:, 0, 0, t] = x[0, 1:]
        expected = attend(x[:, :1], *stored[:, 0, :, : t + 1].swapaxes(1, 2), mask[0, ..., : t + 1])
        assert_close(target.to_host(out), expected, 2e-5)
    assert (len(builds), same is cache, beams) == (1, True, None)
    with pytest.raises(ValueError, match="from 1 to 50, the length of cache_kv; got 51"):
        decode(given, cache, src_mask=target.to_device(mask[..., :51]))
    decode(given, cache, src_mask=target.to_device(mask[..., :41]), sequence_lengths=[40])
    with pytest.raises(ValueError, match=r"below 40 \(the columns of src_mask\), got 40"):
        decode(given, cache, src_mask=target.to_device(mask[..., :40]), sequence_lengths=[40])


def test_lengths_that_grow_keep_the_program_and_take_one_step_in_python(builds):
    x, cache = normal(2, 48), normal(2, 2, 1, 300, 16)
    for t in range(130, 256):
        decode(x, cache, sequence_lengths=np.array([t, 3], np.int32))
    assert len(builds) == 1
    program = str(framework.explain(decode, x, cache, sequence_lengths=[130, 3]).program)
    assert (program.count("Python"), program.count("CPU kernel")) == (1, 2)


def test_a_negative_length_skips_its_sequence(target):
    before = normal(2, 2, 1, 4, 16)
    cache = target.to_device(before)
    out = decode(target.to_device(normal(2, 48)), cache, sequence_lengths=[-1, 2])[0]
    assert target.to_host(out).any(axis=1).tolist() == [False, True]
    assert np.argwhere((target.to_host(cache) != before).any(axis=(0, 2, 4))).tolist() == [[1, 2]]


@BACKENDS
def test_beams_read_each_other_s_earlier_tokens(target, backend):
    x, cache = normal(6, 3, 16), normal(2, 6, 1, 5, 16)
    offsets = np.random.default_rng(0).integers(0, 3, (2, 3, 5), np.int32)
    offsets[..., 3:] = 99  # the new token and later slots are not looked up
    given = {"beam_cache_offset": offsets, "sequence_lengths": np.full(6, 3)}
    out = run(target, decode, backend, x=x.reshape(6, 48), cache_kv=cache, **given)["out"]
    for b, beams in enumerate(offsets.reshape(6, 5)[:, :3]):
        rows = [cache[:, b // 3 * 3 + n if n else b, :, t] for t, n in enumerate(beams)]
        history = np.stack([*rows, x[b, 1:, None]], axis=1)
        assert_close(out[b : b + 1], attend(x[b : b + 1, :1], *history), 2e-5)
    with pytest.raises(ValueError, match="beam_cache_offset must be from 0 to 2"):
        decode(x.reshape(6, 48), cache, beam_cache_offset=offsets, sequence_lengths=[4] * 6)


def only_value(target, backend, value, **options):
    """With one key, attention gives its value."""
    value = np.resize(value, 16)
    x = np.concatenate([np.zeros(32, value.dtype), value])[None]
    given = {"x": x, "cache_kv": normal(2, 1, 1, 1, 16), "sequence_lengths": np.array([0])}
    return run(target, decode, backend, **given, **options)["out"][0]


@BACKENDS
@pytest.mark.parametrize(
    ("round_type", "expected"),
    [(0, [0, 2, 2, 0, -2, 0, 64, -100, 0]), (1, [1, 2, 3, -1, -3, 0, 64, -100, 0])],
)
def test_the_output_is_rounded_and_bounded(target, backend, round_type, expected):
    value = np.array([0.5, 1.5, 2.5, -0.5, -2.5, 0.49999997, 70, -1e9, 0], np.float32)
    options = {"quant_round_type": round_type, "quant_max_bound": 64, "quant_min_bound": -100}
    out = only_value(target, backend, value, out_scale=1 / 64, **options)
    assert (out.dtype, out[:9].tolist()) == (np.int8, expected)


@BACKENDS
def test_the_output_may_be_float8(target, backend):
    value = normal(16) * np.logspace(-4, 3, 16, dtype=np.float32)
    bounds = {"quant_max_bound": 448, "quant_min_bound": -448}
    out = only_value(target, backend, value, out_scale=1 / 448, **bounds)
    assert out.tobytes() == np.clip(value, -448, 448).astype(FLOAT8).tobytes()


@BACKENDS
def test_integers_are_scaled_and_the_output_is_shifted_and_smoothed(target, backend):
    value, (shift, smooth) = np.arange(-8, 8, dtype=np.int32) * 9001, normal(2, 16)
    scale, bias = normal(3, 1, 16) / 1e4, normal(3, 1, 16, seed=1)
    given = {"qkv_out_scale": scale, "bias": bias, "out_shift": shift, "out_smooth": smooth}
    out = only_value(target, backend, value, compute_dtype="fp32", **given)
    assert_close(out, (value * scale[2, 0] + bias[2, 0] + shift) * smooth, 1e-6)


@BACKENDS
@pytest.mark.parametrize("length", [12, 40, 2**31 - 1])
def test_a_bad_length_on_a_gpu_spoils_only_its_row(backend, length):
    given = normal(2, 48), normal(2, 2, 1, 40, 16), None, normal(2, 1, 1, 12), None
    with EMULATOR.context(), framework.sdpa_kernel(backend):
        given = [x if x is None else EMULATOR.to_device(x) for x in given]
        lengths = EMULATOR.to_device(np.array([length, 3], np.int32))
        with no_host_sync():
            out = decode(*given, lengths)[0]
        assert np.isnan(EMULATOR.to_host(out)).any(axis=1).tolist() == [True, False]


@pytest.mark.parametrize("form", [np.ndarray.tolist, lambda x: np.broadcast_to(x, x.shape)])
def test_beam_offsets_may_be_a_list_or_read_only(target, form):
    offsets, found = np.array([[[1, 1, 0], [0, 1, 0]]]), []
    for given in (target.to_device(offsets), form(offsets)):
        x, cache = target.to_device(normal(2, 48)), target.to_device(normal(2, 2, 1, 3, 16))
        out, _, same = decode(x, cache, sequence_lengths=[2, 2], beam_cache_offset=given)
        np.testing.assert_array_equal(target.to_host(same), offsets)
        found.append(target.to_host(out))
    np.testing.assert_array_equal(*found)


def test_an_error_says_which_sizes_are_free():
    with pytest.raises(ValueError, match=r"cache_kv must be .* = \(2, any, any, any, any\), got"):
        decode(normal(1, 48), normal(1, 1, 3, 16), sequence_lengths=[0])
