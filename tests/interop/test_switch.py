"""The handle of `accelerate`, with a library and a host that are made up."""

import contextlib
import importlib
import sys

import pytest

import framework
from framework.interop import switch
from framework.runtime.selection import in_force

events = []


@contextlib.contextmanager
def host():
    events.append("on")
    yield
    events.append("off")


def broken_host():
    raise RuntimeError("no such extension point")


@pytest.fixture(autouse=True)
def library(monkeypatch, tmp_path):
    (tmp_path / "made_up.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(switch, "HOSTS", {"made_up": f"{__name__}:host"})
    events.clear()
    yield
    sys.modules.pop("made_up", None)


@pytest.mark.parametrize("is_imported_first", [True, False])
def test_a_library_is_diverted_whenever_it_is_imported(is_imported_first):
    finders = list(sys.meta_path)
    if is_imported_first:
        importlib.import_module("made_up")
    with framework.accelerate():
        assert ("made_up" in sys.modules) == is_imported_first == bool(events)
        importlib.import_module("made_up")
        assert events == ["on"]
    assert events == ["on", "off"] and sys.meta_path == finders


def test_a_library_that_is_imported_after_undo_is_left_alone():
    framework.accelerate().undo()
    importlib.import_module("made_up")
    assert events == []


def test_switches_overlap_in_any_order_and_count_their_own_calls():
    importlib.import_module("made_up")
    first = framework.accelerate()
    assert switch.take(int, "11", base=2) == 3
    second = framework.accelerate()
    switch.left["small"] += 1
    first.undo()
    first.undo()
    assert events == ["on"]
    switch.left["odd"] += 2
    second.undo()
    assert events == ["on", "off"]
    assert (first.taken, first.left) == (1, {"small": 1})
    assert (second.taken, second.left) == (0, {"odd": 2, "small": 1})
    assert str(second).splitlines() == [
        "framework.accelerate(precision='highest'), undone: 0 taken, 3 left",
        "  2 left: odd",
        "  1 left: small",
    ]
    with pytest.raises(RuntimeError, match="has been undone"), second:
        pass


def test_a_host_that_fails_leaves_the_switch_off():
    importlib.import_module("made_up")
    switch.HOSTS["sys"] = f"{__name__}:broken_host"
    with pytest.raises(RuntimeError, match="extension point"):
        framework.accelerate()
    assert events == ["on", "off"]


def test_the_newest_switch_s_precision_applies_only_to_taken_calls():
    def level():
        return in_force.get().precision

    with framework.accelerate(precision="high"):
        assert (switch.take(level), level()) == ("high", "highest")
        with framework.accelerate():
            assert switch.take(level) == "highest"
            with framework.precision("high"):
                assert switch.take(level) == "high"
    with pytest.raises(ValueError, match="precision must be one of"):
        framework.accelerate(precision="low")
