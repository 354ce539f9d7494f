"""The benchmarks' cases build, and their result check works. Nothing here depends on a time."""

import argparse
import gc
import itertools
import os
import pkgutil
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torch")
from benchmarks import __main__ as command
from benchmarks import idle, machine, report, timing
from benchmarks.best import roster
from benchmarks.best.case import AgainstTheBest
from benchmarks.best.problem import NoKernelError
from benchmarks.best.worker import Worker
from benchmarks.dense import Dense
from benchmarks.others import Block, Bookkeeping, Ragged, Sparse
from benchmarks.switch import Switched, transformer_encoder
from benchmarks.tables import Row

CASES = [
    Dense(2, 40, 40, 2, 2, 16, pattern="padding", given_as="lowest"),
    Dense(2, 1, 64, 4, 2, 16, layout="paged", tensors=True),
    Dense(1, 40, 40, 4, 2, 16, causal=True, backward=True, op="flash_attn_qkvpacked", dropout=0.1),
    Dense(1, 70, 70, 2, 2, 16, pattern="documents", given_as="flashmask"),
    Ragged(3, 2, 30, 2, 16, backward=True, op="variable_length_memory_efficient_attention"),
    Sparse(64, 4, 2, 16),
    Block(2, 20, 2, 16, backward=True),
    Switched(transformer_encoder, 1, 16),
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


def test_no_garbage_is_collected_during_a_timing():
    states = set()
    timing.turn(lambda: states.add(gc.isenabled()))
    assert states == {False} and gc.isenabled()


def test_another_process_counts_as_load():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        try:
            assert max(idle.load() for _ in range(3)) > 0.5
        finally:
            spinner.kill()


def test_a_case_waits_for_an_idle_machine_and_is_run_again_if_disturbed(monkeypatch):
    loads = [1, 1, 0, 1, 1, 0, 0]
    monkeypatch.setattr(idle, "load", lambda: loads.pop(0))
    assert idle.undisturbed(lambda: len(loads)) == 1


@pytest.mark.parametrize("loads", [[2], [0, 1]], ids=["always", "in every attempt"])
def test_a_busy_machine_is_refused(monkeypatch, loads):
    monkeypatch.setattr(idle, "load", itertools.cycle(loads).__next__)
    monkeypatch.setattr(idle, "_PATIENCE", 0.01)
    with pytest.raises(idle.BusyError, match="other work"):
        idle.undisturbed(list)


SMALL = [
    AgainstTheBest(2, 40, 40, 2, 2, 64),
    AgainstTheBest(1, 70, 70, 4, 2, 64, causal=True),
    AgainstTheBest(1, 70, 70, 2, 2, 64, causal=True, window=9),
    AgainstTheBest(2, 1, 70, 6, 2, 64),
]


@pytest.mark.parametrize("name", [n for n, e in roster.ENTRIES.items() if e.peer in roster.COMMON])
def test_the_common_peers_agree_in_their_own_layouts(name):
    if roster.ENTRIES[name].peer not in roster.installed():
        pytest.skip("not installed")
    prepare, ours = (
        pkgutil.resolve_name(f"benchmarks.best.{entry.function}")
        for entry in (roster.ENTRIES[name], roster.OURS)
    )
    taken = 0
    for problem in (case.problem() for case in SMALL):
        try:
            call, read = prepare(problem)
        except NoKernelError:
            continue
        expected = ours(problem).call()
        np.testing.assert_allclose(read(call()).reshape(expected.shape), expected, atol=1e-5)
        taken += 1
    assert taken >= 2


def test_a_peer_that_crashes_costs_only_that_case():
    worker, problem = Worker(roster.OURS), SMALL[0].problem()
    try:
        contender = worker.contender(problem)
        first = contender.call()
        assert first.shape == problem.query.shape and contender.turn() > 0
        os.kill(worker._process.pid, signal.SIGKILL)
        with pytest.raises(RuntimeError, match="its process ended"):
            contender.turn()
        assert np.array_equal(contender.call(), first)
    finally:
        worker.close()


def test_the_manual_gets_the_lead_over_the_best_and_over_the_common_peers(monkeypatch, tmp_path):
    monkeypatch.setattr(command, "PAGE", Path(shutil.copy(command.PAGE, tmp_path)))
    result = timing.Result(2.0, {"PyTorch": 8.0, "ONNX Runtime MHA": 6.0, "PACE": 1.0}, {}, 0, 0)
    options = argparse.Namespace(device="cpu")
    command._write("best", options, [(Row("dense", SMALL[0], 1.25), result)], {})
    section = command.PAGE.read_text("utf-8").split("<!-- cpu best -->")[1].split("<!-- end")[0]
    assert "1 cases: **0.50x**" in section and "| PACE 1000.0 ms |" in section
    assert "Slower than a peer: 1. Against PyTorch and ONNX Runtime alone: **3.00x**" in section


def test_the_machines_probes_run(monkeypatch):
    monkeypatch.setattr(machine, "_STREAM_BYTES", 1 << 22)
    monkeypatch.setattr(machine, "_STEPS", 100)
    monkeypatch.setattr(machine, "turn", lambda call: call() or 1.0)
    assert machine.cpu_limits()["memory"] == 1 << 22
    assert len(machine.new_lengths()) == 4
