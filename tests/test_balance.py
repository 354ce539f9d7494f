"""The benchmarks' shapes give work to more threads than this machine may have."""

import pytest

import framework
from tests.support import qkv

pytest.importorskip("torch")
from benchmarks import balance


def test_a_thread_takes_the_next_task_when_it_comes_free():
    assert balance.Tasks("any", 2, [3, 1, 1, 4]).longest == 6


@pytest.mark.parametrize("threads", balance.THREADS)
@pytest.mark.parametrize(("queries", "blocks"), [(1024, 64 * sum(range(17))), (1, 16)])
def test_the_tasks_hold_each_visible_block_once(queries, blocks, threads):
    inputs = qkv(2, queries, 1024, 3, 3, 64)

    def train():
        out, pullback = framework.vjp(framework.attention, **inputs, causal=True)
        return queries > 1 and pullback(out)

    totals = {}
    for kernel, _, sizes in balance.launches(train, threads):
        totals[kernel] = totals.get(kernel, 0) + sum(sizes)
    assert [*totals.values()] == [2 * 3 * blocks] * (1 + (queries > 1))


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_every_benchmark_shape_keeps_8_and_64_threads_busy():
    found = [*balance.counts()]
    assert len(found) > 40
    for row, kernel, (of_8, of_64) in found:
        assert of_8.busy > 0.85 and of_64.busy > 0.5, (row, kernel)
        assert of_64.threads == 64 or row.work.startswith(("tiny", "small")), (row, kernel)
