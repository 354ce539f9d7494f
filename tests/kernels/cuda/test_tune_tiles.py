"""The tuning script's logic, on the emulator and with made-up times."""

import math
import sys

import pytest

from framework.base.devices import device_of
from framework.kernels.cuda.attention.hopper.tiling import Shape
from framework.kernels.cuda.attention.shared.tiling import FORWARD, QUERY_GRAD
from framework.kernels.cuda.host import runtime, switches
from scripts import tune_tiles
from scripts.tune_tiles import Entry, Workload
from tests.emulator import EMULATOR

WORKLOAD = Workload(batch=1, length=70, hidden=64)


def tune(plan, times, deadline=math.inf):
    """`times` says how long each candidate is to have taken."""

    def timer(call):
        call()
        return times[next(iter(plan)).current]

    return tune_tiles.tune(EMULATOR, plan, WORKLOAD, timer, deadline)


@pytest.mark.parametrize(
    ("entry", "other", "threads"),
    [
        (Entry("hopper", FORWARD, 64, False), Shape(3, 64, 3, 32), 512),
        (Entry("tensor_cores", QUERY_GRAD, 64, False), (16, 32), 128),
    ],
    ids=["hopper", "tensor_cores"],
)
def test_each_candidate_runs_and_the_fastest_wins(
    emulated, monkeypatch, capsys, entry, other, threads
):
    current, device, loaded = entry.current, device_of(emulated.zeros(1)), {}

    def load(device, kernel, load=runtime.load):
        loaded[kernel.unit] = kernel
        return load(device, kernel)

    monkeypatch.setattr(runtime, "load", load)
    assert tune({entry: [current, other]}, {current: 3.0, other: 2.0}) == {entry: other}
    assert f"winner {other}, 4000.000 ms, 1.50x" in capsys.readouterr().out
    assert entry.current == current
    units = [tune_tiles._unit(device, entry, tiles) for tiles in (current, other)]
    assert units[0] != units[1] and units[0] in loaded
    assert loaded[units[1]].threads == threads


def test_floats_on_tensor_cores_are_timed_beside_plain_cores(emulated, capsys):
    entry = Entry("float64_tensor_cores", FORWARD, 64, False)

    def timer(call):
        call()
        return 1.0 if switches.runs_unproven() else 3.0

    winners = tune_tiles.tune(EMULATOR, {entry: [entry.current]}, WORKLOAD, timer, math.inf)
    assert winners == {entry: entry.current}
    assert "3.00x plain cores" in capsys.readouterr().out


def test_a_candidate_that_fails_its_check_cannot_win(emulated, capsys):
    entry = Entry("hopper", FORWARD, 64, False)
    too_large = Shape(2, 128, 8, 40)
    times = {entry.current: 1.0, too_large: 0.1}
    assert tune({entry: [too_large, entry.current]}, times) == {entry: entry.current}
    assert f"{too_large}: FAILED" in capsys.readouterr().out


def test_wrong_results_leave_no_winner(emulated, monkeypatch, capsys):
    entry, expected = Entry("hopper", FORWARD, 64, False), tune_tiles.harness.expected
    monkeypatch.setattr(
        tune_tiles.harness, "expected", lambda *given: {n: -x for n, x in expected(*given).items()}
    )
    assert tune({entry: [entry.current]}, {}) == {entry: None}
    assert "relative error" in capsys.readouterr().out


def test_nothing_starts_after_the_deadline(emulated):
    entry = Entry("hopper", FORWARD, 64, False)
    assert tune({entry: [entry.current]}, {}, deadline=0) == {}


def test_the_plan_starts_from_the_current_tiles_and_fits_in_ten_minutes():
    for families in (tune_tiles.USUAL_FAMILIES, tune_tiles.FLOAT_FAMILIES):
        assert sum(family.seconds for family in families.values()) < 600
    for entry in (entry for name in tune_tiles.FAMILIES for entry in tune_tiles.entries(name)):
        choices = tune_tiles.candidates(entry, 227 << 10)
        assert choices[0] == entry.current and len(set(choices)) == len(choices)


def test_a_hang_costs_only_its_own_family(capsys):
    hangs = [sys.executable, "-c", "import time; time.sleep(60)"]
    works = [sys.executable, "-c", "print('verdict'); print(' detail')"]
    assert tune_tiles.run_apart([(hangs, 0.2), (works, 60)]) == 1
    assert capsys.readouterr().out.split() == ["detail", "STOPPED", "after", "0.2", "s", "verdict"]
