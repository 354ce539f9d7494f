"""PyTorch's OpenMP threads: after fork, when they are bound to cores, and when cores are scarce."""

import os
import time
from types import SimpleNamespace

import numpy as np
import pytest

import framework
from framework.kernels.cpu.host import openmp, pool
from framework.runtime.adapter import Adapter
from tests.support import python, qkv

pytest.importorskip("torch")
two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


def test_the_first_call_in_a_child_of_a_process_that_used_the_team():
    """The first child imports the library itself, and the second inherits it."""
    code = """
import os, signal, torch
torch.set_num_threads(2)
q = torch.ones(1, 300, 4, 32)
torch.ones(2000, 2000).exp()
for _ in range(2):
    if (child := os.fork()) == 0:
        signal.alarm(200)
        import framework
        framework.set_num_threads(2)
        os._exit(int(abs(framework.attention(q, q, q).numpy() - 1).max() > 1e-5))
    print(os.waitpid(child, 0)[1], flush=True)
    import framework
"""
    assert python("-c", code).stdout == "0\n0\n"


@two_cores
def test_a_bound_main_thread_does_not_confine_the_pool():
    code = """
import os
os.environ.pop('OMP_NUM_THREADS', None)
cores = set(sorted(os.sched_getaffinity(0))[:2])
os.sched_setaffinity(0, cores)
import torch, numpy as np, framework
from framework.kernels.cpu.host import limits, pool
limits.container_limit = lambda: 2
own = os.sched_getaffinity(0)
q = np.ones((1, 300, 4, 32), np.float32)
framework.attention(q, q, q)
(worker,) = pool._workers.threads
print(len(own), framework.get_num_threads(), os.sched_getaffinity(worker.native_id) == cores - own)
"""
    assert python("-c", code, OMP_PROC_BIND="true").stdout == "1 2 True\n"


@pytest.mark.parametrize("is_late", [False, True])
def test_a_team_rests_only_after_waiting_for_a_late_thread(is_late, monkeypatch, restore_threads):
    clock, jobs = SimpleNamespace(now=time.monotonic()), []

    def parallel(entry, argument, size, flags):
        """One thread does all the work, slowly. The other may come once that is done."""
        jobs.append(size)
        clock.now += 0.004
        for _ in range(1 + is_late):
            pool._callable(entry.value)(argument.value)

    framework.set_num_threads(2)
    inputs = qkv(1, 210, 200, 4, 4, 32)
    monkeypatch.setattr(openmp, "monotonic", lambda: clock.now)
    monkeypatch.setattr(openmp, "_resting_until", 0.0)
    expected = framework.attention(**inputs)
    adapter, team = Adapter(), openmp.OpenMpTeam(SimpleNamespace(GOMP_parallel=parallel), 2)
    monkeypatch.setattr(Adapter, "team", lambda _: team)
    for pause in (0, 0.01, 0.01, 5):
        clock.now += pause
        _, (out, *_) = adapter.forward(
            framework.attention.op, framework.attention.op.bind(**inputs)
        )
        np.testing.assert_array_equal(out, expected)
    assert jobs == [2] * (2 if is_late else 4)
