"""The language-model ops on other libraries' tensors."""

import numpy as np
import pytest

import framework
from framework.testing import assert_close
from tests.kernels.test_block_attention import SCALES, call
from tests.support import normal


@pytest.fixture(params=["torch", "paddle"])
def tensor(request):
    library = pytest.importorskip(request.param)
    return library.tensor if request.param == "torch" else library.to_tensor


def test_a_prompt_writes_the_caches_and_its_scales(tensor):
    now = call([3, 6], [0, 0], np.uint8, use_dynamic_cachekv_quant=True)
    now |= {name: np.zeros((2, 2), np.float32) for name in SCALES}
    theirs = {k: tensor(x) if type(x) is np.ndarray else x for k, x in now.items()}
    lengths = theirs["seq_lens_encoder"], theirs["seq_lens_decoder"]
    most = framework.blha_get_max_len(*lengths, tensor(np.ones(2, np.float32)))
    hints = {"max_enc_len_this_time": most[0], "max_dec_len_this_time": most[1]}
    out, _, key_cache, _ = framework.block_multihead_attention(**theirs, **hints)
    assert key_cache is theirs["key_cache"]
    assert (out.numpy() == framework.block_multihead_attention(**now)[0]).all()
    for name in ("key_cache", "value_cache", *SCALES):
        assert now[name].all()
        assert (theirs[name].numpy() == now[name]).all()


def test_paddle_s_inference_ops_take_tensors_that_want_gradients():
    """Its own do, and give results that have none."""
    paddle = pytest.importorskip("paddle")
    x, cache = normal(2, 48), normal(2, 2, 1, 5, 16)
    given = paddle.to_tensor(x, stop_gradient=False) * 1, paddle.to_tensor(cache)
    out = framework.masked_multihead_attention(*given, sequence_lengths=[4, 2])[0]
    assert out.stop_gradient
    expected = framework.masked_multihead_attention(x, cache, sequence_lengths=[4, 2])[0]
    assert_close(out.numpy(), expected, 1e-6)


def test_a_rotation_with_one_output_unused_has_gradients():
    torch = pytest.importorskip("torch")
    q, k = (torch.tensor(normal(1, 5, heads, 8), requires_grad=True) for heads in (4, 2))
    turned, _, absent = framework.fused_rotary_position_embedding(q, k)
    (turned**2).sum().backward()
    assert absent is None
    assert_close(q.grad.numpy(), 2 * q.detach().numpy(), 1e-6)
    assert not k.grad.any()
