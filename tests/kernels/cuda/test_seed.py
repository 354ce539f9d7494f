import numpy as np

from framework.kernels.cuda.host import seed
from tests.emulator import no_host_sync


def test_fill_writes_both_words_without_a_sync(cuda, xp):
    seed_offset = xp.empty(2, np.int64)
    with no_host_sync():
        seed.fill(seed_offset, 2**63 - 1, 2**40 + 5)
    assert cuda.to_host(seed_offset).tolist() == [2**63 - 1, 2**40 + 5]


def test_each_replay_of_a_graph_draws_another_offset(cuda, xp):
    seed_offset = xp.empty(2, np.int64)
    with xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        seed.fill(seed_offset, 7, 3)
        graph = stream.end_capture()
        drawn = set()
        for _ in range(5):
            graph.launch(stream)
            drawn.add(tuple(cuda.to_host(seed_offset).tolist()))
    assert len(drawn) == 5
    assert all(first == 7 and second >= 0 for first, second in drawn)
