"""Planted bugs, which show that `opcheck` can fail."""

from collections import OrderedDict

import pytest

import framework
from framework.runtime import replay
from framework.runtime.script import Script
from framework.testing import CPU, opcheck


def sevens(made, script, remembered):
    for array in made:
        array[...] = 7


def stale(made, script, remembered):
    """Every replay gives what the script's first one did."""
    for array, old in zip(
        made, remembered.setdefault(script, [x.copy() for x in made]), strict=True
    ):
        array[...] = old


@pytest.mark.parametrize("bug", [sevens, stale])
@pytest.mark.parametrize("direction", ["inference", "backward"])
def test_a_wrong_replay_is_caught(bug, direction, monkeypatch):
    op, play, remembered = framework.scaled_dot_product_attention, Script.play, {}

    def planted(script, values, addresses):
        constant, made = play(script, values, addresses)
        made_now = [x for x in made if x is not None]
        is_backward = len(values) > len(op.op.args)
        if is_backward if direction == "backward" else not is_backward and len(made_now) == 1:
            bug(made_now, script, remembered)
        return constant, made

    monkeypatch.setattr(replay, "_scripts", OrderedDict())
    monkeypatch.setattr(replay, "_seen", set())
    monkeypatch.setattr(Script, "play", planted)
    with pytest.raises(AssertionError, match=r"a repeated call: relative error|bits differ"):
        opcheck(op, [CPU], ["float32"])
