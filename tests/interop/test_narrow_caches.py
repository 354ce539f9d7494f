"""Other libraries' int8 and float8 tensors as caches."""

import numpy as np
import pytest

import framework
from framework.base.dtypes import as_dtype
from framework.testing import assert_close
from tests.support import normal

INDICES = {"cu_seqlens_q": [0, 4, 5], "block_table": [[2, 0], [1, -1]], "kv_lens": [6, 1]}
each_dtype = pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])


def step(query, key, value, key_cache, value_cache, k_scale, v_scale):
    options = INDICES | {"k_scale": k_scale, "v_scale": v_scale}
    framework.write_kv_cache(key_cache, value_cache, key, value, **options)
    return framework.attention(query, key_cache, value_cache, causal=True, **options)


def arrays(dtype):
    rows = [normal(5, heads, 16, seed=seed) for seed, heads in enumerate((4, 2, 2))]
    return [*rows, *np.zeros((2, 3, 4, 2, 16), as_dtype(dtype)), np.zeros((3, 4, 2), np.float32)]


@each_dtype
@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_pytorch(dtype, compiler):
    torch = pytest.importorskip("torch")
    from framework.interop.torch.views import to_array, to_tensor

    torch.compiler.reset()
    run = torch.compile(step, backend=compiler, fullgraph=True) if compiler else step
    for v_scale in (0.05, 0.03, 1, [0.04, 0.02], np.array([0.05, 0.02], np.float32)):
        given, tensors = arrays(dtype), [*map(to_tensor, arrays(dtype))]
        assert tensors[3].dtype == getattr(torch, dtype)
        found = run(*tensors, torch.tensor(v_scale) if type(v_scale) is np.ndarray else v_scale)
        assert_close(found.numpy(), step(*given, v_scale), 2e-5)
        for tensor, array in zip(tensors[3:], given[3:], strict=True):
            assert to_array(tensor).tobytes() == array.tobytes()
            assert tensor._version > 0


def test_pytorch_leaves_given_scales_alone_and_refuses_to_learn_them():
    torch = pytest.importorskip("torch")
    tensors, scale = [*map(torch.from_numpy, arrays("int8"))], torch.full((2,), 0.05)
    with torch.autocast("cpu", torch.bfloat16), framework.sdpa_kernel("math"):
        assert step(*tensors, scale).dtype == torch.bfloat16
    assert scale._version == 0
    x = torch.ones(1, 3, 2, 16)
    with framework.sdpa_kernel("math"), pytest.raises(ValueError, match="k_scale"):
        framework.attention(x, x, x, k_scale=scale.requires_grad_()).sum().backward()


@each_dtype
def test_paddle(dtype):
    paddle = pytest.importorskip("paddle")
    given = arrays(dtype)
    tensors = [paddle.to_tensor(x.astype(np.float32)).astype(x.dtype.name) for x in given]
    assert_close(step(*tensors, 0.05).numpy(), step(*given, 0.05), 2e-5)
    np.testing.assert_array_equal(tensors[5].numpy(), given[5])


@each_dtype
def test_jax(dtype):
    jnp = pytest.importorskip("jax.numpy")
    given = arrays(dtype)
    expected = step(*given, 0.05)
    query, _, _, key, value, k_scale = map(jnp.asarray, given)
    found = framework.attention(
        query, key, value, causal=True, k_scale=k_scale, v_scale=0.05, **INDICES
    )
    assert_close(np.asarray(found), expected, 2e-5)
