import numpy as np
import pytest

import framework
from framework.base.dtypes import BFLOAT16, FLOAT32
from tests.interop.calls import Expected, assert_same, converted, every_op, good_calls, listed

jax = pytest.importorskip("jax")


class Bare:
    """An array with DLPack and nothing else."""

    def __init__(self, array, device=(1, 0)):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, lambda: device


def qkv(dtype=FLOAT32):
    return np.random.default_rng(0).standard_normal((3, 2, 9, 2, 8)).astype(dtype)


@every_op
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_jax_arrays_match_numpy(op, dtype):
    for kwargs in good_calls(op, dtype)[:2]:
        with jax.enable_x64():
            given = converted(kwargs, jax.numpy.array)
            if any(output.inplace in kwargs for output in op.outputs):
                with pytest.raises(ValueError, match="read-only"):
                    op.function(**given)
                continue
            expected = Expected(op, kwargs, np.array([5, 0]))
            framework.seed(5)
            if expected.grads:
                result, pullback = framework.vjp(op, **given)
                found = pullback(tuple(map(jax.numpy.array, expected.output_grads.values())))
            else:
                result = op.function(**given)
        for output, truth in zip(listed(result), expected.outputs, strict=True):
            assert_same(output, truth, np.asarray, jax.Array)
        for name, truth in expected.grads.items():
            assert_same(found[name], truth, np.asarray, jax.Array)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_inputs_are_not_copied(launches, dtype):
    query, key, value = map(jax.numpy.array, qkv(dtype))
    assert isinstance(framework.attention(query, key, value), jax.Array)
    assert launches[0]["key"].ctypes.data == key.unsafe_buffer_pointer()


def test_a_returned_seed_repeats_the_mask():
    given = [*map(jax.numpy.array, qkv())]
    framework.seed(2**40 + 1)
    out, seed = framework.flashmask_attention(*given, dropout=0.5, return_seed_offset=True)
    again = framework.flashmask_attention(*given, dropout=0.5, fixed_seed_offset=seed)
    assert np.array_equal(out, again)


def test_an_array_with_no_namespace_gives_numpy():
    assert np.array_equal(framework.attention(*map(Bare, qkv())), framework.attention(*qkv()))


def test_what_cannot_be_read_is_a_type_error():
    with pytest.raises(TypeError, match="query must be on the CPU or a CUDA device"):
        framework.attention(*(Bare(x, device=(8, 0)) for x in qkv()))
    with pytest.raises(TypeError, match=r"attention: query is being traced.*jax.vjp"):
        jax.jit(lambda *x: framework.vjp(framework.attention, *x)[0])(*qkv())
    query, key, value = qkv()
    with pytest.raises(TypeError, match="key is a NumPy array, but query is a DLPack array"):
        framework.attention(jax.numpy.array(query), key, value)
