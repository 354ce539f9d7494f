"""`flash_attn_varlen_func`, against `attention` on one sequence at a time."""

import numpy as np
import pytest

import framework
from framework.testing import assert_close
from tests.emulator import EMULATOR
from tests.support import normal

Q_BOUNDS, K_BOUNDS = np.array([0, 5, 5, 12]), np.array([0, 9, 11, 30])
QKV = normal(12, 4, 16), normal(30, 2, 16), normal(30, 2, 16, seed=1)


@pytest.mark.parametrize(
    ("options", "meaning"),
    [
        ({"causal": True}, {"causal": True}),
        ({"window_size": (2, -1), "softcap": 1.5}, {"window": (2, None), "softcap": 1.5}),
        ({"window_size": (3, 2), "causal": True}, {"window": (3, 0)}),
    ],
)
@pytest.mark.parametrize("op", ["flash_attn_varlen_func", "flash_attention_v3_varlen"])
def test_the_last_used_query_is_level_with_the_last_used_key(op, options, meaning):
    used_q, used_k = [3, 0, 7], [9, 1, 11]
    scales = abs(normal(3, 3, 2))
    given = dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=True))
    with framework.sdpa_kernel("math"):
        out, lse = getattr(framework, op)(
            *QKV, Q_BOUNDS, K_BOUNDS, 7, 11, used_q, used_k, **options, **given
        )
        for b in (0, 2):
            rows = slice(Q_BOUNDS[b], Q_BOUNDS[b] + used_q[b])
            keys = slice(K_BOUNDS[b], K_BOUNDS[b] + used_k[b])
            q = QKV[0][None, rows] * scales[0, b].repeat(2)[:, None]
            k, v = (QKV[n][None, keys] * scales[n, b, :, None] for n in (1, 2))
            expected = framework.attention(q, k, v, return_lse=True, **meaning)
            assert_close(out[rows], expected[0][0], 1e-5)
            assert_close(lse[:, rows], expected[1][0], 1e-5)
    assert not out[3:5].any()


def test_more_used_keys_than_are_stored_spoil_their_sequence_on_a_gpu():
    with EMULATOR.context():
        given = map(EMULATOR.to_device, (*QKV, Q_BOUNDS, K_BOUNDS))
        used = EMULATOR.to_device(np.array([10, 2, 19]))
        out, _ = framework.flash_attn_varlen_func(*given, 7, 19, seqused_k=used)
        assert np.isnan(EMULATOR.to_host(out)).any(axis=(1, 2)).tolist() == [True] * 5 + [False] * 7


def test_descales_of_a_half_type_are_multiplied_in_float32():
    def attend(scale):
        options = {"q_descale": scale, "k_descale": scale, "softmax_scale": 1e8}
        return framework.flash_attn_varlen_func(*QKV, Q_BOUNDS, K_BOUNDS, 7, 19, **options)[0]

    scale = np.full((3, 2), 1e-4, np.float16)
    with framework.sdpa_kernel("math"):
        np.testing.assert_array_equal(attend(scale), attend(scale.astype(np.float32)))
