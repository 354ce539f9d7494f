"""`block_multihead_attention` in a serving loop, against each sequence's whole history."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import framework
from framework import block_multihead_attention as serve
from framework.kernels.program import Call
from framework.testing import CPU, assert_close
from tests.emulator import EMULATOR, no_host_sync
from tests.kernels.test_masked_attention import attend, moved
from tests.kernels.test_rotary_embedding import BACKENDS, angles_of, turned
from tests.support import normal

HEADS, KEY_HEADS, SIZE, BLOCK = 4, 2, 16, 4
WIDTH = (HEADS + 2 * KEY_HEADS) * SIZE
TABLE = np.random.default_rng(0).permutation(15).reshape(3, 5).astype(np.int32)
SCALES = [f"cache_{side}_{way}_scales" for way in ("quant", "dequant") for side in "kv"]


def call(encoder, decoder, dtype=np.float32, seed=0, **options):
    encoder, decoder = np.array(encoder, np.int32), np.array(decoder, np.int32)
    counts = np.where(decoder > 0, 1, encoder)
    unused = np.nan if np.dtype(dtype).kind == "f" else 7
    return {
        "qkv": normal(int(counts.sum()), WIDTH, seed=seed),
        "key_cache": np.full((15, KEY_HEADS, BLOCK, SIZE), unused, dtype),
        "value_cache": np.full((15, KEY_HEADS, BLOCK, SIZE), unused, dtype),
        "seq_lens_encoder": encoder[:, None],
        "seq_lens_decoder": decoder[:, None],
        "seq_lens_this_time": counts[:, None],
        **dict.fromkeys(("padding_offsets", "cum_offsets", "cu_seqlens_k")),
        "cu_seqlens_q": np.cumsum([0, *counts]),
        "block_tables": TABLE,
        "block_size": BLOCK,
    } | options


def slots_of(cache, b, count):
    return cache[TABLE[b]].swapaxes(1, 2).reshape(-1, KEY_HEADS, SIZE)[:count]


@st.composite
def features(draw):
    options, pre = {"use_neox_style": draw(st.booleans())}, draw(st.sampled_from([0, 5]))
    if pre:
        both = normal(2, 3, KEY_HEADS, pre, SIZE)
        options |= {"pre_key_cache": both[0], "pre_value_cache": both[1]}
    if draw(st.booleans()):
        options |= {"mask": normal(3, 1, 9, 20), "tgt_mask": normal(3, HEADS, 1, 20)}
    if draw(st.booleans()):
        options["qkv_bias"] = normal(WIDTH)
    if draw(st.booleans()):
        angles = angles_of(np.arange(12), SIZE)
        options["rope_emb"] = np.stack([np.cos(angles), np.sin(angles)])[:, None, :, None]
    if (storage := draw(st.sampled_from(["float", "static", "dynamic"]))) != "float":
        quant = np.array([[30, 45], [35, 28]], np.float32)
        scales = [*quant, *1 / quant] if storage == "static" else np.zeros((4, 3, 2), np.float32)
        options |= dict(zip(SCALES, scales, strict=True))
        options |= {"use_dynamic_cachekv_quant": storage == "dynamic"}
    return options


class Sequence:
    """What the op should compute for one of them."""

    def __init__(self, b, options):
        self.b, self.options, self.length = b, options, 0
        self.history = np.zeros((2, 0, KEY_HEADS, SIZE))
        if "pre_key_cache" in options:
            both = options["pre_key_cache"][b], options["pre_value_cache"][b]
            self.history = np.swapaxes(both, 1, 2)

    def stored(self, rows):
        if SCALES[0] not in self.options:
            return rows
        if not self.length:
            self.quant = np.array([self.options[name] for name in SCALES[:2]])[:, None, :, None]
            if self.options["use_dynamic_cachekv_quant"]:
                self.quant = 127 / abs(rows).max(axis=(1, 3), keepdims=True)
        return np.clip(np.rint(rows * self.quant), -127, 127) / self.quant

    def step(self, rows):
        options, count = self.options, len(rows)
        rows = (rows + options.get("qkv_bias", 0)).reshape(count, -1, SIZE).astype(float)
        if "rope_emb" in options:
            angles = angles_of([self.length + np.arange(count)], SIZE)
            rows[:, :6] = turned(rows[None, :, :6], angles, not options["use_neox_style"])[0]
        fresh = np.stack([rows[:, 4:6], rows[:, 6:]])
        seen = np.concatenate([self.history, self.stored(fresh) if self.length else fresh], axis=1)
        mask = options.get("tgt_mask" if self.length else "mask")
        if mask is not None:
            mask = mask[self.b, :, :count, : seen.shape[1]]
        else:
            mask = np.triu(np.full((count, count), -np.inf), 1) if seen.shape[1] == count else 0
        self.history = seen if self.length else self.stored(seen)
        self.length += count
        return attend(rows[:, :HEADS], *seen, mask)


@BACKENDS
@settings(max_examples=12)
@given(options=features(), prompts=st.lists(st.integers(1, 9), min_size=3, max_size=3))
def test_prompts_join_a_batch_that_decodes(target, backend, options, prompts):
    sequences = [Sequence(b, options) for b in range(3)]
    is_quantised = SCALES[0] in options
    empty = call([0] * 3, [0] * 3, np.uint8 if is_quantised else np.float32)
    kept = moved(target, options | {name: empty[name] for name in ("key_cache", "value_cache")})
    for step, joining in enumerate([(0, 2), (1,), ()]):
        encoder = [prompts[b] * (b in joining) for b in range(3)]
        now = call(encoder, [each.length for each in sequences], seed=step)
        rows = np.split(now["qkv"], now["cu_seqlens_q"][1:-1])
        expected = [each.step(x) for each, x in zip(sequences, rows, strict=True) if len(x)]
        with framework.sdpa_kernel(backend):
            out = serve(**moved(target, now) | kept)[0]
        # A value that lies near a tie may round the other way in float32.
        assert_close(target.to_host(out), np.concatenate(expected), 1e-3 if is_quantised else 2e-5)
    for b, sequence in enumerate(sequences):
        for half, name in enumerate(("key_cache", "value_cache")):
            found = slots_of(target.to_host(kept[name]), b, sequence.history.shape[1])
            if is_quantised:
                dequant = target.to_host(kept[SCALES[2 + half]])
                found = (found - 128.0) * (dequant[b] if dequant.ndim == 2 else dequant)[:, None]
            assert_close(found, sequence.history[half], 3e-3 if is_quantised else 2e-6)


def test_qkv_gets_its_bias_in_place_and_only_prompts_turn_there():
    angles, bias = angles_of(np.arange(9), SIZE), normal(WIDTH)
    now = call([3, 0], [0, 5], qkv_bias=bias, key_cache=normal(15, 2, 4, 16))
    expected = (now["qkv"] + bias).reshape(4, 8, SIZE)
    expected[:3, :6] = turned(expected[None, :3, :6], angles[None, :3], True)[0]
    results = serve(**now, rope_emb=np.stack([np.cos(angles), np.sin(angles)])[:, None, :, None])
    assert [*map(id, results[1:])] == [id(now[x]) for x in ("qkv", "key_cache", "value_cache")]
    assert_close(now["qkv"], expected.reshape(4, WIDTH), 1e-6)


def test_decoding_past_the_tables_follows_rope_theta(target):
    now = moved(target, call([0], [9], rope_emb=np.ones((2, 1, 4, 1, 8), np.float32)))
    key = target.to_host(now["qkv"]).reshape(1, 1, 8, SIZE)[:, :, 4:6]
    serve(**now, rope_theta=50.0)
    found = slots_of(target.to_host(now["key_cache"]), 0, 10)[9]
    assert_close(found, turned(key, angles_of([[9]], SIZE, 50.0), True)[0, 0], 1e-6)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"seq_lens_decoder": [0, 20]}, "21 keys do not fit in the 20 slots"),
        ({"seq_lens_decoder": [0, -1]}, "no length may be negative"),
        ({"seq_lens_decoder": [2, 5]}, "decodes takes one token"),
        ({"seq_lens_encoder": [2, 0]}, "two lengths must be equal"),
        ({"cu_seqlens_q": [0, 3, 5]}, "cu_seqlens_q gives it rows 3 to 5 of 4"),
        ({"block_tables": [[0, -1], [1, 15]]}, "page number in block_tables .* got 15"),
        ({"block_tables": TABLE[:1]}, "block_tables must have room for 2"),
        ({"block_size": 64}, "block_size has 64, key_cache has 4"),
        ({"mask": normal(2, 1, 2, 9)}, "3 by 3, which mask does not span"),
        ({"tgt_mask": normal(2, 1, 1, 5)}, "6 keys, but tgt_mask has 5"),
        ({"rope_emb": normal(2, 1, 2, 1, 8)}, "rope_emb has only 2"),
        ({"rope_emb": normal(2, 1, 5, 1, 16), "use_neox_style": True}, "rope_emb has only 5"),
        ({"pre_key_cache": normal(2, 2, 1, 16)}, "both pre_key_cache and pre_value_cache"),
        ({"cache_k_quant_scales": [1.0, 1.0]}, "is for uint8 caches"),
        ({"compute_dtype": "bf16"}, "compute_dtype is bfloat16, qkv is float32"),
        ({"out_scale": 1.0, "quant_max_bound": 200.0}, "up to 127"),
    ],
)
def test_a_bad_call_changes_nothing(change, complaint):
    now = call([3, 0], [0, 5], qkv_bias=normal(WIDTH))
    before = now["qkv"].copy()
    with pytest.raises((ValueError, TypeError), match=complaint):
        serve(**now | change)
    assert np.isnan([now["key_cache"], now["value_cache"]]).all()
    assert (now["qkv"] == before).all()


@pytest.mark.parametrize("has_mask", [False, True])
def test_a_decoding_loop_keeps_its_program(target, builds, has_mask):
    caches = {name: normal(15, 2, 4, 16, seed=len(name)) for name in ("key_cache", "value_cache")}
    masks = {n: normal(2, 1, 1, n + 1) if has_mask else None for n in range(9, 16)}
    calls = [call([0, 0], [n, 3], tgt_mask=mask, **caches) for n, mask in masks.items()]
    outs = [target.to_host(serve(**moved(target, now))[0]) for now in calls]
    assert len(builds) == 1
    with framework.sdpa_kernel("math"):
        for out, now in zip(outs, calls, strict=True):
            assert_close(out, serve(**moved(CPU, now))[0], 2e-5)
    if target is CPU:
        program = framework.explain(serve, **now).program
        assert str(program).count("CPU kernel") == 2
        assert sum(isinstance(step, Call) for step in program.steps) == 2


@BACKENDS
@pytest.mark.parametrize(
    "change",
    [
        {"seq_lens_decoder": np.array([5, 20])},
        {"seq_lens_decoder": np.array([5, -3])},
        {"block_tables": np.array([[0, 1], [2, 15]])},
        {"tgt_mask": normal(2, 1, 1, 9), "seq_lens_decoder": np.array([5, 9])},
    ],
)
def test_a_bad_index_on_a_gpu_spoils_only_its_sequence(backend, change):
    caches = dict.fromkeys(("key_cache", "value_cache"), normal(15, 2, 4, 16))
    with EMULATOR.context(), framework.sdpa_kernel(backend):
        now = moved(EMULATOR, call([0, 0], [5, 6], **caches) | change)
        with no_host_sync():
            out = serve(**now)[0]
        assert np.isnan(EMULATOR.to_host(out)).any(axis=1).tolist() == [False, True]


def test_maxima_on_the_host_spare_a_gpu_the_prompts_launches():
    with EMULATOR.context():
        now = moved(EMULATOR, call([0, 0], [5, 6]))
        counts = [
            str(framework.explain(serve, **now, **hint).program).count("rotate_heads")
            for hint in ({}, {"max_enc_len_this_time": [0], "max_dec_len_this_time": [6]})
        ]
    assert counts == [2, 1]


def test_the_maxima_leave_out_unused_sequences(target):
    given = [[3], [9], [50]], [[-2], [-1], [70]], [1.0, 1.0]
    found = framework.blha_get_max_len(*(target.to_device(np.array(x)) for x in given))
    assert [target.to_host(x).tolist() for x in found] == [[9], [0]]


def test_dynamic_scales_take_memory_in_proportion_to_the_batch():
    lengths = np.arange(1000) % 5
    scales = dict(zip(SCALES, np.zeros((4, 1000, KEY_HEADS), np.float32), strict=True))
    given = call(lengths, 0 * lengths, np.uint8, use_dynamic_cachekv_quant=True, **scales)
    caches = np.zeros((2, 1000, KEY_HEADS, BLOCK, SIZE), np.uint8)
    given |= {"key_cache": caches[0], "value_cache": caches[1]}
    given["block_tables"] = np.arange(1000)[:, None]
    serve(**given)
    tracemalloc.start()
    serve(**given)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * given["qkv"].nbytes
    values = abs(given["qkv"].reshape(2000, -1, SIZE)[:, -KEY_HEADS:])
    peaks = [x.max(axis=(0, 2), initial=0) for x in np.split(values, given["cu_seqlens_q"][1:-1])]
    assert_close(scales["cache_v_dequant_scales"], np.array(peaks) / 127, 1e-6)
