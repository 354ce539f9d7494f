"""`fused_multi_transformer` against a model that is written out token by token."""

import functools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import framework
from framework.kernels.program import Call
from framework.testing import TOLERANCE, assert_close
from tests import support
from tests.interop.calls import converted

FEATURES, HIDDEN, SIZE, SLOTS = 24, 20, 8, 40
BIASES = ("ln_biases", "qkv_biases", "linear_biases", "ffn_ln_biases", "ffn1_biases", "ffn2_biases")
normal = functools.partial(support.normal, dtype=np.float64)


def weights(layers=2, heads=4, key_heads=2, gated=False, biases=True, dtype=np.float64):
    rng, width = np.random.default_rng(0), HIDDEN * (1 + gated)
    shapes = dict.fromkeys(("ln_scales", "ffn_ln_scales", *BIASES), (FEATURES,)) | {
        "qkv_weights": (heads + 2 * key_heads, SIZE, FEATURES),
        "qkv_biases": (heads + 2 * key_heads, SIZE),
        "linear_weights": (heads * SIZE, FEATURES),
        "ffn1_weights": (FEATURES, width),
        "ffn1_biases": (width,),
        "ffn2_weights": (HIDDEN, FEATURES),
    }
    found = {
        name: list((rng.standard_normal((layers, *shape)) / len(shape) ** 2).astype(dtype))
        for name, shape in shapes.items()
    }
    return found | {"gqa_group_size": key_heads} | ({} if biases else dict.fromkeys(BIASES))


def caches(batch, slots=SLOTS, layers=2, dtype=np.float64):
    return list(np.full((layers, 2, batch, 2, slots, SIZE), np.nan, dtype))


def written_out(x, model, tables=None, prefixes=None, bias=None):
    """One sequence, `[length, features]`. Gives its result, and each layer's keys and values."""
    key_heads, stored = model["gqa_group_size"], []
    activation, alpha = model.get("activation", "gelu"), model.get("residual_alpha", 1)

    def get(name):
        return 0 if model[name] is None else model[name][layer]

    def norm(h, name):
        if model.get("norm_type") != "rmsnorm":
            h = h - h.mean(-1, keepdims=True)
        h = h / np.sqrt((h * h).mean(-1, keepdims=True) + 1e-5)
        return h * get(f"{name}_scales") + get(f"{name}_biases")

    def turn(h):
        if tables is None:
            return h
        half = SIZE // 2 // model["rotary_emb_dims"] if model["use_neox_rotary_style"] else 1
        pairs = h.reshape(*h.shape[:2], -1, 2, half)
        other = np.stack([-pairs[..., 1, :], pairs[..., 0, :]], -2).reshape(h.shape)
        return h * tables[0, : len(h), None] + other * tables[1, : len(h), None]

    def attend(h):
        qkv = np.einsum("se,hde->shd", h, get("qkv_weights")) + get("qkv_biases")
        q, k, v = np.split(qkv, [-2 * key_heads, -key_heads], axis=1)
        kv = np.stack([turn(k), v]).swapaxes(1, 2)
        stored.append(kv if prefixes is None else np.concatenate([prefixes[layer], kv], 2))
        k, v = stored[-1].repeat(q.shape[1] // key_heads, 1)
        scores = turn(q).swapaxes(0, 1) @ k.swapaxes(1, 2) / SIZE**0.5
        causal = np.where(np.tri(*scores.shape[1:], k.shape[1] - len(h)), 0, -np.inf)
        p = np.exp(scores + (causal if bias is None else bias))
        context = (p / p.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(len(h), -1)
        return context @ get("linear_weights") + get("linear_biases")

    def feed(h):
        h = h @ get("ffn1_weights") + get("ffn1_biases")
        h, factor = np.split(h, 2, 1) if "glu" in activation else (h, 1)
        gelu = (1 + np.vectorize(math.erf)(h / 2**0.5)) / 2
        share = {"relu": h > 0, "swiglu": 1 / (1 + np.exp(-h))}.get(activation, gelu)
        return h * share * factor @ get("ffn2_weights") + get("ffn2_biases")

    for layer in range(len(model["qkv_weights"])):  # noqa: B007
        for name, block in (("ln", attend), ("ffn_ln", feed)):
            if model.get("pre_layer_norm", True):
                x = alpha * x + block(norm(x, name))
            else:
                x = norm(alpha * x + block(x), name)
    return x, stored


@pytest.fixture(params=["math", "mem_efficient"])
def backend(request):
    with framework.sdpa_kernel(request.param):
        yield request.param


options = st.fixed_dictionaries(
    {
        "activation": st.sampled_from(["gelu", "relu", "geglu", "swiglu"]),
        "norm_type": st.sampled_from(["layernorm", "rmsnorm"]),
        "pre_layer_norm": st.booleans(),
        "residual_alpha": st.sampled_from([1.0, 0.7]),
        "use_neox_rotary_style": st.booleans(),
        "rotary_emb_dims": st.integers(0, 2),
    }
)


@pytest.mark.parametrize("backend", ["math", "mem_efficient"])
@settings(max_examples=25)
@given(options, st.lists(st.integers(1, 20), min_size=1, max_size=3), st.booleans(), st.booleans())
def test_a_ragged_prompt_and_its_next_tokens(backend, options, lengths, biases, has_prefix):
    model = weights(gated="glu" in options["activation"], biases=biases) | options
    batch, prefix, lengths = len(lengths), 3 * has_prefix, np.array(lengths)
    x, each = normal(batch, 22, FEATURES), np.arange(batch)
    tables = normal(2, batch, 1, 22, SIZE) / 2 if options["rotary_emb_dims"] else None
    prefixes = list(normal(2, 2, batch, 2, prefix, SIZE)) if has_prefix else None
    stored = caches(batch + 1)
    run = {**model, "cache_kvs": stored, "pre_caches": prefixes}
    is_present = np.arange(20) < lengths[:, None]
    prompt = np.where(is_present[..., None], x[:, :20], np.nan)
    with framework.sdpa_kernel(backend):
        out, returned = framework.fused_multi_transformer(
            prompt, **run, seq_lens=lengths, rotary_embs=tables
        )
        tokens = [
            framework.fused_multi_transformer(
                x[each, at, None],
                **run,
                time_step=1,
                seq_lens=at + prefix,
                rotary_embs=None if tables is None else tables[:, each, 0, at, None, None],
            )[0]
            for at in (lengths, lengths + 1)
        ]
    assert all(a is b for a, b in zip(returned, stored, strict=True))
    assert not out[~is_present].any()
    for b, length in enumerate(lengths):
        angles, before = (
            None if tables is None else tables[:, b, 0],
            prefixes and [p[:, b] for p in prefixes],
        )
        expected, kept = written_out(x[b, : length + 2], model, angles, before)
        assert_close(np.concatenate([out[b, :length], *(t[b] for t in tokens)]), expected, 1e-10)
        assert_close(np.stack(stored)[:, :, b, :, : prefix + length + 2], np.stack(kept), 1e-10)
        assert np.isnan(np.stack(stored)[:, :, b, :, prefix + length + 2 :]).all()


@pytest.mark.parametrize("kind", [bool, np.int32, np.float32])
def test_a_mask_replaces_causality_and_may_be_larger(backend, kind):
    model, x, prefixes = weights(), normal(2, 7, FEATURES), list(normal(2, 2, 2, 2, 3, SIZE))
    keep = (normal(2, 4, 12, 15) > -0.5) | np.eye(12, 15, dtype=bool)
    bias = np.where(keep, 0, -np.inf)
    mask = (bias if kind is np.float32 else keep).astype(kind)
    out = framework.fused_multi_transformer(x, **model, attn_mask=mask, pre_caches=prefixes)
    for b in range(2):
        before = [p[:, b] for p in prefixes]
        assert_close(out[b], written_out(x[b], model, None, before, bias[b, :, :7, :10])[0], 1e-10)


def test_each_layout_of_the_projection_means_the_same(backend):
    model, x = weights(heads=2), normal(1, 5, FEATURES)
    expected = written_out(x[0], model)[0]
    for shape, groups in (((6, SIZE), 2), ((3, 2, SIZE), -1)):
        last = [w.reshape(*shape, FEATURES) for w in model["qkv_weights"]]
        first = [np.moveaxis(w, -1, 0).copy() for w in last]
        biases = [b.reshape(shape) for b in model["qkv_biases"]]
        for given_weights in (last, first):
            changes = {"qkv_weights": given_weights, "qkv_biases": biases, "gqa_group_size": groups}
            out = framework.fused_multi_transformer(
                x, **model | changes, trans_qkvw=given_weights is last
            )
            assert_close(out[0], expected, 1e-10)


@pytest.mark.parametrize("spare_columns", [None, 0, 1, "all"])
def test_one_program_serves_a_growing_cache(spare_columns, builds):
    model = weights() | {"rotary_emb_dims": 1, "use_neox_rotary_style": True}
    x, tables = normal(1, 31, FEATURES), normal(2, 1, 1, SLOTS, SIZE) / 2
    bias = np.where(np.tri(31), 0, -np.inf)
    if spare_columns is not None:
        bias[17:, 5] = -np.inf
    run = {**model, "cache_kvs": caches(1), "rotary_embs": tables}
    outs = [framework.fused_multi_transformer(x[:, :2], **run)[0]]
    for step in range(2, 31):
        mask = None
        if spare_columns is not None:  # a token sees itself, whatever the mask says
            width = SLOTS if spare_columns == "all" else step + spare_columns
            mask = np.pad(bias[step, :step], (0, width - step), constant_values=-np.inf)
            mask = mask[None, None, None]
        token = x[:, step : step + 1]
        outs += framework.fused_multi_transformer(token, **run, time_step=step, attn_mask=mask)[:1]
    assert len(builds) == 2
    expected = written_out(x[0], model, tables[:, 0, 0], bias=bias)[0]
    assert_close(np.concatenate(outs, 1)[0], expected, 1e-10)


@settings(max_examples=20)
@given(st.lists(st.sampled_from("CF"), min_size=6, max_size=6), st.integers(1, 30), st.booleans())
def test_layers_that_share_launches_read_their_own_weights(orders, length, has_prefix):
    model, x, prefix = weights(layers=6), normal(1, length + 2, FEATURES), 3 * has_prefix
    prefixes = list(normal(6, 2, 1, 2, prefix, SIZE)) if has_prefix else None
    for turn in range(2):  # the second time, the same programs get other addresses
        for name in ("linear_weights", "ffn1_weights"):
            turned = zip(model[name][::-1], orders, strict=True)
            model[name] = [np.array(weight, order=order) for weight, order in turned]
        run = {**model, "cache_kvs": caches(1, layers=6), "pre_caches": prefixes}
        outs = [framework.fused_multi_transformer(x[:, :length], **run)[0]]
        for at in (length, length + 1):
            outs += framework.fused_multi_transformer(x[:, [at]], **run, time_step=prefix + at)[:1]
        expected, kept = written_out(x[0], model, None, prefixes and [p[:, 0] for p in prefixes])
        assert_close(np.concatenate(outs, 1)[0], expected, 1e-10, f"turn {turn}")
        stored = np.stack(run["cache_kvs"])[:, :, 0, :, : prefix + length + 2]
        assert_close(stored, np.stack(kept), 1e-10)


def test_like_layers_add_few_words_to_a_program():
    def words(layers):
        run = weights(layers) | {"cache_kvs": caches(1, layers=layers)}
        explained = framework.explain(
            framework.fused_multi_transformer, normal(1, 20, FEATURES), **run
        )
        return len(explained.program.words)

    assert words(12) < 2 * words(2)


def test_no_step_in_python_lies_between_the_launches():
    run = {"cache_kvs": caches(2), "seq_lens": np.array([3, 9], np.int32), "time_step": 9}
    x, mask = normal(2, 1, FEATURES), np.ones((2, 1, 1, SLOTS), bool)
    explained = framework.explain(
        framework.fused_multi_transformer, x, **weights(), **run, attn_mask=mask
    )
    kinds = "".join("p" if isinstance(s, Call) else "k" for s in explained.program.steps)
    assert set(kinds.strip("p")) == {"k"}


def test_a_mask_that_is_too_narrow_gets_one_error_whatever_came_before(builds):
    def complaint(columns):
        mask = np.ones((1, 1, 12, columns), bool)
        try:
            framework.fused_multi_transformer(normal(1, 12, FEATURES), **weights(), attn_mask=mask)
        except ValueError as error:
            return str(error)

    first, fitting, again = map(complaint, (11, 12, 11))
    assert fitting is None
    assert first == again
    assert "attn_mask must broadcast" in first


def test_beams_read_the_caches_that_their_offsets_name(backend):
    x, stored = normal(4, 1, FEATURES), normal(2, 2, 4, 2, 9, SIZE)
    offsets, own = np.random.default_rng(0).integers(0, 2, (2, 2, 9)), np.arange(4)[:, None]
    sources = np.where(offsets.reshape(4, 9) == 0, own, own // 2 * 2 + 1)
    gathered = np.take_along_axis(stored, sources[None, None, :, None, :, None], 2)
    step = functools.partial(framework.fused_multi_transformer, x, **weights(), time_step=6)
    expected = step(cache_kvs=list(gathered))[0]
    assert_close(step(cache_kvs=list(stored), beam_offset=offsets)[0], expected, 1e-10)


@pytest.mark.parametrize("bad", [-1, 7, SLOTS])
def test_a_bad_step_on_a_gpu_spoils_only_its_sequence(target, bad):
    if target is framework.testing.CPU:
        pytest.skip("steps on the host are refused")
    x, mask = normal(2, 1, FEATURES, dtype=np.float32), np.ones((2, 1, 1, 6), bool)
    stored = list(normal(2, 2, 2, 2, SLOTS, SIZE, dtype=np.float32))
    call = {"x": x, "cache_kvs": stored, "attn_mask": mask, "time_step": 5}
    call |= weights(dtype=np.float32)
    moved = converted(call | {"seq_lens": np.array([5, bad])}, target.to_device)
    out = target.to_host(framework.fused_multi_transformer(**moved)[0])
    assert np.isnan(out[1]).all()
    assert_close(out[0], framework.fused_multi_transformer(**call)[0][0], 2 * TOLERANCE[x.dtype])


def test_a_length_of_zero_skips_the_sequence(backend):
    stored, x = caches(2), normal(2, 1, FEATURES)
    for cache in stored:
        cache[:, 1, :, :4] = 1
    out, _ = framework.fused_multi_transformer(
        x, **weights(), cache_kvs=stored, time_step=4, seq_lens=[0, 4]
    )
    assert not out[0].any() and np.isfinite(out[1]).all()
    assert np.isnan(np.stack(stored)[:, :, 0]).all()


def test_dropout_differs_between_layers_and_not_between_backends():
    model, x = weights(layers=1), normal(1, 9, FEATURES)
    twice = {name: v * 2 if isinstance(v, list) else v for name, v in model.items()}

    def run(x, model, backend="math", **options):
        framework.seed(1)
        with framework.sdpa_kernel(backend):
            return framework.fused_multi_transformer(x, **model, dropout_rate=0.3, **options)

    dropped = run(x, twice, training=True)
    assert_close(run(x, twice, "mem_efficient", training=True), dropped, 1e-10)
    assert not np.allclose(dropped, run(run(x, model, training=True), model, training=True))
    assert_close(run(x, twice)[0], written_out(x[0], twice)[0], 1e-10)


@pytest.mark.parametrize("heads", [0, 2])
def test_a_layer_may_have_no_heads_and_no_hidden_features(backend, heads):
    model, x = weights(layers=1, heads=heads), normal(2, 3, FEATURES)
    model["qkv_weights"], model["qkv_biases"] = [np.ones((3, heads, 0, FEATURES))], None
    model["linear_weights"] = model["ffn2_weights"] = [np.ones((0, FEATURES))]
    model |= {"ffn1_weights": [np.ones((FEATURES, 0))], "ffn1_biases": [], "gqa_group_size": -1}
    out = framework.fused_multi_transformer(x, **model)
    assert_close(out, x + model["linear_biases"][0] + model["ffn2_biases"][0], TOLERANCE[x.dtype])


TABLES = {"rotary_embs": np.ones((2, 1, 1, 6, SIZE)), "rotary_emb_dims": 1}


@pytest.mark.parametrize(
    ("length", "changes", "complaint"),
    [
        (1, {"time_step": SLOTS}, "time_step must be from 0 to 39"),
        (1, {"time_step": -1}, "time_step must be from 0 to 39"),
        (1, {"time_step": 1, "seq_lens": [3, SLOTS]}, "seq_lens must be from 0 to 39"),
        (1, {"time_step": 6, **TABLES}, "the last row of rotary_embs"),
        (1, {"time_step": 6, "attn_mask": np.zeros((2, 1, 1, 5))}, "each of 6 cached tokens"),
        (1, {"time_step": 6, "beam_offset": np.full((1, 2, SLOTS), 2)}, "beam_offset must be"),
        (1, {"time_step": [1, 2]}, "time_step must be one integer"),
        (1, {"time_step": 1, "cache_kvs": None}, "time_step needs cache_kvs"),
        (2, {"time_step": 1}, "one token in each sequence"),
        (5, {"seq_lens": [6, 1]}, "seq_lens must be from 0 to 5"),
        (5, {"seq_lens": [1]}, "seq_lens must be"),
        (41, {}, "room for 41 tokens"),
        (7, TABLES, "rotary_embs must be"),
        (5, TABLES | {"rotary_emb_dims": 0}, "rotary_emb_dims must be"),
        (5, TABLES | {"rotary_emb_dims": 3}, "must divide the head size"),
        (5, {"attn_mask": np.ones((2, 1, 5, 4), bool)}, "attn_mask must broadcast"),
        (5, {"activation": "swiglu"}, r"ffn1_weights\[0\] must be \[features, 2 \* hidden\]"),
        (5, {"norm_type": "batchnorm"}, "norm_type must be"),
        (5, {"ln_scales": [np.ones(FEATURES)]}, "each of 2 layers, got 1"),
        (5, {"ln_scales": [np.ones(FEATURES), np.ones(3)]}, r"ln_scales\[1\] must be"),
        (5, {"gqa_group_size": 3}, "number of key heads"),
        (5, {"ring_id": 99}, "ring_id"),
    ],
)
def test_a_bad_call_changes_no_cache(length, changes, complaint):
    stored = caches(2)
    with pytest.raises(ValueError, match=f"fused_multi_transformer: .*{complaint}"):
        framework.fused_multi_transformer(
            normal(2, length, FEATURES), **weights() | {"cache_kvs": stored} | changes
        )
    assert np.isnan(stored).all()


def test_positions_go_on_from_the_prompt_after_pre_caches(backend):
    model = weights() | {"rotary_emb_dims": 1, "use_neox_rotary_style": True}
    x, tables = normal(2, 6, FEATURES), normal(2, 1, 1, 6, SIZE) / 2
    prefixes = list(normal(2, 2, 2, 2, 3, SIZE))
    run = {**model, "cache_kvs": caches(2), "pre_caches": prefixes, "rotary_embs": tables}
    framework.fused_multi_transformer(x[:, :5], **run)
    step = functools.partial(framework.fused_multi_transformer, x[:, 5:], **run)
    expected = written_out(x[0], model, tables[:, 0, 0], [p[:, 0] for p in prefixes])[0][5:]
    for lengths in (None, [8, 0]):
        assert_close(step(time_step=8, seq_lens=lengths)[0][0], expected, 1e-10)
    for bad in (2, 9):
        with pytest.raises(ValueError, match="time_step must be from 3 to 8"):
            step(time_step=bad)


def test_pre_caches_may_lie_within_the_caches(backend):
    x, stored = normal(2, 4, FEATURES), normal(2, 2, 2, 2, 9, SIZE)
    within = stored[:, :, ::-1, :, 1:4]
    run = functools.partial(framework.fused_multi_transformer, x, **weights())
    expected = run(pre_caches=list(within))
    assert_close(run(pre_caches=list(within), cache_kvs=list(stored))[0], expected, 1e-10)
