"""A run of CPU launches starts once, and gives what the launches give one by one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import framework
from framework.kernels.cpu.host import chain_launch, launch, pool
from framework.runtime import programs
from tests.support import normal


def feedforward(rows):
    weights = normal(256, 700) / 16, normal(700, 256) / 16
    x = normal(rows, 256)
    return lambda: framework.fused_feedforward(x, *weights, pre_layer_norm=True, training=False)


@pytest.fixture
def starters(builds, monkeypatch):
    made, starter = [], pool.starter
    monkeypatch.setattr(pool, "starter", lambda *args: made.append(args) or starter(*args))
    return made


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_chain_gives_the_bits_of_its_launches(
    rows, threads, starters, restore_threads, monkeypatch
):
    framework.set_num_threads(threads)
    call = feedforward(rows)
    first = call()
    assert len(starters) == 1
    with ThreadPoolExecutor(2) as callers:
        found = list(callers.map(lambda _: call(), range(20)))
    programs._entries.clear()
    starters.clear()
    monkeypatch.setattr(chain_launch, "_LEAST_LINKS", 99)
    expected = call()
    assert len(starters) == 5
    assert all(np.array_equal(out, expected) for out in (first, *found))


def test_no_chain_is_longer_than_a_job_that_can_be_interrupted():
    def of(share):
        return launch.KernelLaunch(*[None] * 7, work=share * launch.LONG_WORK)

    steps = chain_launch.chained([*[of(0.19)] * 10, of(2), of(0.1), "Python", *[of(0)] * 4])
    assert [len(getattr(step, "launches", [step])) for step in steps] == [5, 5, 1, 1, 1, 4]
