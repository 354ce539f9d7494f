"""Planted bugs, which show that `opcheck` can fail."""

import functools

import pytest

import framework
from framework.runtime.frame import load
from framework.testing import CPU, opcheck


def sevens(made, first):
    for array in made:
        array[...] = 7


def stale(made, first):
    for array, old in zip(made, first, strict=True):
        array[...] = old


@pytest.mark.parametrize("bug", [sevens, stale])
@pytest.mark.parametrize("direction", ["inference", "backward"])
def test_a_program_that_goes_wrong_when_it_is_reused_is_caught(bug, direction, builds, monkeypatch):
    op, firsts = framework.scaled_dot_product_attention, {}

    def planted(frame, values, words):
        results = frame.run(values, words)
        made = [x for x in results if x is not None]
        is_backward = len(values) > len(op.op.args)
        if frame not in firsts:
            firsts[frame] = [x.copy() for x in made]
        elif is_backward if direction == "backward" else not is_backward and len(made) == 1:
            bug(made, firsts[frame])
        return results

    def load_planted(*args):
        frame = load(*args)
        return frame._replace(run=functools.partial(planted, frame))

    monkeypatch.setattr("framework.runtime.programs.load", load_planted)
    with pytest.raises(AssertionError, match=r"relative error|bits differ"):
        opcheck(op, [CPU], ["float32"])
