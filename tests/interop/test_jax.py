"""Every op under JAX's transforms."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import framework
from framework.base.dtypes import BFLOAT16, FLOAT32
from framework.interop.staged import Node
from framework.runtime.planning import infer
from framework.testing import assert_close
from tests.emulator import EMULATOR
from tests.interop.calls import Expected, assert_same, bad_calls, every_op, good_calls, listed
from tests.support import normal

jax = pytest.importorskip("jax")
jnp = jax.numpy
Q, K, V = normal(3, 2, 9, 2, 8)


@pytest.fixture
def on_math():
    with framework.sdpa_kernel("math"):
        yield


def split(kwargs):
    """The arrays and lists of arrays, and the other arguments."""
    is_data = {
        name: any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(value))
        for name, value in kwargs.items()
    }
    return [{n: x for n, x in kwargs.items() if is_data[n] == side} for side in (True, False)]


@every_op
def test_samples_under_jit_match_numpy(op, on_math):
    for kwargs in good_calls(op)[:3]:
        (arrays, others), copy = split(kwargs), jax.tree.map(np.copy, split(kwargs)[0])
        framework.seed(5)
        expected = op.function(**copy, **others)
        framework.seed(5)
        with jax.enable_x64():
            found = jax.jit(lambda x, others=others: op.function(**x, **others))(arrays)
            jax.tree.map(lambda x, y: assert_same(x, y, np.asarray, jax.Array), found, expected)


@every_op
def test_gradients_of_samples_match_numpy(op, on_math):
    for kwargs in good_calls(op)[:3] if op.backward else ():
        expected = Expected(op, kwargs, np.array([5, 0]))

        def loss(arrays, kwargs=kwargs, grads=expected.output_grads):
            outputs = listed(op.function(**kwargs | arrays))
            return sum(jnp.vdot(outputs[index], grad) for index, grad in grads.items())

        if expected.grads:
            data = {name: x for name, x in kwargs.items() if name in split(kwargs)[0]}
            wanted = {name: data.pop(name) for name in expected.grads}
            framework.seed(5)
            found = jax.jit(jax.grad(lambda x, y: loss(x | y)))(wanted, data)
            for name, truth in expected.grads.items():
                assert_same(found[name], truth, np.asarray, jax.Array)


@every_op
def test_bad_shapes_are_refused_while_tracing(op):
    for kwargs, _, _ in bad_calls(op):
        try:
            framework.infer_meta(op, **kwargs)
        except (ValueError, TypeError) as error:
            arrays, others = split(kwargs)
            with jax.enable_x64(), pytest.raises(type(error), match=op.name):
                jax.eval_shape(lambda x, others=others: op.function(**x, **others), arrays)


def ours(query, key, value, bias=0.0):
    mask = jnp.broadcast_to(bias, (9, 9))
    return framework.attention(query, key, value, mask=mask, causal=True, kv_lens=[9, 9])


def theirs(query, key, value, bias=0.0):
    bias = jnp.broadcast_to(bias, (1, 1, 9, 9))
    return jax.nn.dot_product_attention(query, key, value, bias, is_causal=True)


def total(attend):
    return lambda *arrays: jnp.sin(attend(*arrays)).sum()


def scanned(attend):
    return lambda q, k, v: jax.lax.scan(lambda x, _: (attend(x, k, v), None), q, length=3)[0]


MANY, BIASES = normal(3, *Q.shape, seed=4), normal(3, 9, 9)
FIRST = (0, None, None)
USES = {
    "grad": lambda f: jax.grad(total(f), (1, 3))(Q, jnp.array(K), V, BIASES[0]),
    "vmap": lambda f: jax.vmap(f, (2, None, 0), 1)(np.moveaxis(MANY, 0, 2), K, MANY),
    "vmap of vmap": lambda f: jax.vmap(jax.vmap(f, FIRST), (None, 0, None))(MANY, MANY, V),
    "per sample": lambda f: jax.vmap(jax.grad(total(f), (1, 3)), (*FIRST, None))(
        MANY, K, V, BIASES[0]
    ),
    "grad of vmap": lambda f: jax.grad(total(jax.vmap(f, (None, *FIRST[1:], 0))), (0, 3))(
        Q, K, V, BIASES
    ),
    "jacrev": lambda f: jax.jacrev(lambda *x: f(*x)[0, 3, 0, :3], 1)(Q, K, V),
    "scan": lambda f: jax.grad(total(scanned(f)), (0, 1))(Q, K, V),
    "remat": lambda f: jax.grad(total(jax.checkpoint(f)))(Q, K, V),
}


@pytest.mark.parametrize("name", USES)
def test_transforms_agree_with_jaxs_attention(name):
    def traced(attend):
        return lambda *arrays: attend(*map(jnp.asarray, arrays))

    found, expected = (jax.jit(lambda f=f: USES[name](traced(f)))() for f in (ours, theirs))
    jax.tree.map(lambda x, y: assert_close(np.asarray(x), np.asarray(y), 4e-5), found, expected)


def test_grad_needs_no_jit():
    found, expected = (jax.grad(total(f))(*map(jnp.array, (Q, K, V))) for f in (ours, theirs))
    assert_close(np.asarray(found), np.asarray(expected), 4e-5)


def test_vmap_makes_one_call(launches):
    jax.jit(jax.vmap(ours))(MANY, MANY, MANY).block_until_ready()
    assert [call["query"].shape for call in launches] == [(6, 9, 2, 8)]


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_kernels_use_jaxs_own_buffers(launches, dtype):
    key = jnp.array(K, dtype)
    out = jax.jit(framework.attention)(key, key, key).block_until_ready()
    assert launches[0]["key"].ctypes.data == key.unsafe_buffer_pointer()
    assert launches[0]["out"].ctypes.data == out.unsafe_buffer_pointer()


def test_a_cache_is_written_in_a_scan(on_math):
    def step(caches, at):
        row = jax.lax.dynamic_slice_in_dim(jnp.array(K), at, 1, axis=1)
        return framework.write_kv_cache(*caches, row, -row, [[0], [1]], [at + 1] * 2), None

    empty = jnp.zeros_like(K)
    (keys, values), _ = jax.lax.scan(step, (empty, empty), jnp.arange(9))
    assert np.array_equal(keys, K) and np.array_equal(values, -K) and not empty.any()


def dropping(value):
    return framework.attention(jnp.array(Q), jnp.array(K), value, dropout_p=0.5)


def keyed(value, key):
    with framework.dropout_key(key):
        return jnp.stack([dropping(value), dropping(value)])


def test_dropout_with_no_key_is_drawn_at_each_run(on_math):
    step, runs = jax.jit(jax.vmap(dropping)), []
    for seed in (1, None, 1):
        if seed:
            framework.seed(seed)
        runs.append(np.asarray(step(np.stack([V, V]))))
    assert np.array_equal(runs[0], runs[2])
    assert len({x.tobytes() for x in (*runs[0], *runs[1])}) == 4
    steps = jax.lax.scan(lambda x, _: (x, dropping(x)), V, length=2)[1]
    assert not np.array_equal(*steps)


def test_dropout_follows_a_key(on_math):
    keys, value = jax.random.split(jax.random.key(0)), jnp.array(V)
    mapped = jax.jit(jax.vmap(keyed, (None, 0)))(value, keys)
    assert np.array_equal(mapped, [keyed(value, keys[0]), jax.jit(keyed)(value, keys[1])])
    assert len({np.asarray(x).tobytes() for pair in mapped for x in pair}) == 4
    with framework.dropout_key(keys[0]), pytest.raises(ValueError, match="enter it inside"):
        jax.jit(dropping)(value)


@pytest.mark.parametrize(
    "attend",
    [
        dropping,
        jax.checkpoint(lambda v: keyed(v, jax.random.key(3))),
        lambda v: jax.vmap(dropping)(jnp.stack([v, v])),
        lambda v: jax.lax.scan(lambda x, _: (x, dropping(v)), 0, length=2)[1],
        lambda v: framework.flash_attention(
            jnp.array(Q), jnp.array(K), v, 0.5, fixed_seed_offset=jnp.uint32([2**32 - 1, 7])
        )[0],
    ],
    ids=["stream", "key", "vmap", "scan", "fixed"],
)
def test_backward_has_forwards_mask(on_math, attend):
    """The result is linear in the value."""
    loss, grad = jax.jit(jax.value_and_grad(lambda v: (attend(v) * K).sum()))(V)
    assert np.vdot(grad, V) == pytest.approx(float(loss), abs=1e-4)


def test_what_cannot_be_done_names_its_cause(on_math):
    x = jnp.array(Q)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        jax.grad(lambda x: jax.grad(total(ours))(x, x, x).sum())(x)
    with pytest.raises(TypeError, match="scale must be a number"):
        jax.jit(lambda x, scale: framework.attention(x, x, x, scale=scale))(x, 2.0)
    with pytest.raises(ValueError, match="q_offset has values that JAX would narrow"):
        jax.jit(lambda x: framework.attention(x, x, x, q_offset=2**40))(x)
    with pytest.raises(Exception, match="attention: kv_lens"):
        np.asarray(jax.jit(lambda x, n: framework.attention(x, x, x, kv_lens=n))(x, [9, 10]))


def test_scales_cannot_be_filled(on_math):
    def write(cache, scale):
        scales = {"k_scale": scale, "v_scale": scale + 1}
        rows = jnp.array(K)
        return framework.write_kv_cache(cache, cache + 1, rows, rows, [[0], [1]], [9, 9], **scales)

    with pytest.raises(Exception, match="k_scale is read-only"):
        jax.block_until_ready(jax.jit(write)(K.astype(np.int8), K[..., 0]))


def test_the_callback_runs_on_the_programs_stream_in_the_emulator():
    from framework.interop.jax.callback import _on_buffers

    op = framework.attention.op
    with EMULATOR.context(), framework.sdpa_kernel("math"):
        node = Node.of(op, infer(op, op.bind(Q, K, V)), for_backward=False)
        expected, stream = framework.attention(Q, K, V), sys.modules["cupy"].cuda.Stream()
        with stream:
            out, *inputs = map(EMULATOR.to_device, (np.zeros_like(Q), Q, K, V))
        _on_buffers(node, {}, SimpleNamespace(stream=stream.ptr), [out], *inputs)
        with stream:
            assert_close(EMULATOR.to_host(out), expected, 2e-5)
