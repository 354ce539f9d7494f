"""The benchmarks' cases build, and their result check works. Nothing here depends on a time."""

import numpy as np
import pytest

pytest.importorskip("torch")
from benchmarks import report, timing
from benchmarks.dense import Dense
from benchmarks.others import Block, Bookkeeping, Ragged, Sparse
from benchmarks.tables import Row

CASES = [
    Dense(2, 40, 40, 2, 2, 16, pattern="padding", given_as="lowest"),
    Dense(2, 1, 64, 4, 2, 16, layout="paged", tensors=True),
    Dense(1, 40, 40, 4, 2, 16, causal=True, backward=True, op="flash_attn_qkvpacked", dropout=0.1),
    Dense(1, 70, 70, 2, 2, 16, pattern="documents", given_as="flashmask"),
    Ragged(3, 2, 30, 2, 16, backward=True, op="variable_length_memory_efficient_attention"),
    Sparse(64, 4, 2, 16),
    Block(2, 20, 2, 16, backward=True),
    Bookkeeping(2, 20, 2, 16),
    Bookkeeping(2, 20, 2, 16, "write_kv_cache"),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES, ids=lambda case: type(case).__name__)
def test_every_peer_takes_the_case_and_agrees(case):
    race = case.race()
    assert list(timing.checked_peers(race)) == list(race.peers)


def test_a_wrong_result_is_never_timed():
    race = CASES[0].race()
    race.ours = race.ours._replace(read=lambda out: [np.asarray(out) * 1.001])
    with pytest.raises(AssertionError, match="confirms"):
        timing.run(race, rounds=1)


def test_a_row_below_its_target_is_marked():
    result = timing.Result(2.0, {"slow": 9.0, "fast": 3.0}, {}, 0, 0)
    assert "fast 3000.0 ms | 1.50x | 2x **short**" in report.line(
        Row("work", CASES[0], 2), result, {}
    )
