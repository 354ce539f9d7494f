import numpy as np
import pytest

from tests.distributed.launch import launch

torch = pytest.importorskip("torch")

from framework import distributed  # noqa: E402
from framework.distributed.ring import visible_block  # noqa: E402
from framework.kernels import collective  # noqa: E402
from tests.distributed.checks import CHECKS  # noqa: E402


@pytest.mark.parametrize("size", [2, 3])
def test_every_check_passes_on_every_rank(size, tmp_path):
    logs = launch("tests.distributed.checks", size, tmp_path)
    for log in logs:
        passed = [line.split()[1] for line in log.splitlines() if line.startswith("passed ")]
        assert passed == [check.__name__ for check in CHECKS], "\n".join(logs)


@pytest.mark.parametrize("size", [2, 3, 8])
def test_zigzag_gives_every_rank_the_same_causal_work_at_every_step(size):
    rows = range(64)
    blocks = [
        visible_block(rank, source, [64] * size, "zigzag")
        for rank in range(size)
        for source in range(size)
        if source != rank
    ]
    assert {len(rows[queries]) * len(rows[keys]) for queries, keys in blocks} == {64 * 64 // 2}


def test_everything_needs_an_initialised_group():
    x = np.zeros((1, 4, 2, 8), np.float32)
    for call in (
        lambda: distributed.ring_attention(x, x, x),
        lambda: distributed.shard_sequence(x),
        lambda: distributed.gather_sequence(x),
        lambda: distributed.register_ring(1, None),
        lambda: collective.check_ring(0),
        lambda: collective.all_reduce(x, 0),
    ):
        with pytest.raises(ValueError, match="not initialised"):
            call()


def test_ring_0_cannot_be_replaced():
    with pytest.raises(ValueError, match="from 1 up"):
        distributed.register_ring(0, None)
