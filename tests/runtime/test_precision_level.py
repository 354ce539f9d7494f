"""The level reaches each program that is built, forward and backward."""

import threading

import numpy as np
import pytest

import framework
from framework.kernels.program import Builder
from framework.runtime import programs


@pytest.fixture
def levels(monkeypatch):
    """The level of each program that is built."""
    seen, finish = [], Builder.finish
    monkeypatch.setattr(programs, "_entries", type(programs._entries)())
    monkeypatch.setattr(Builder, "finish", lambda self: seen.append(self.precision) or finish(self))
    with framework.sdpa_kernel("math"):
        yield seen


X = np.ones((1, 3, 2, 8), np.float32)


def test_levels_nest_and_are_part_of_the_key(levels):
    with framework.precision("high"):
        framework.attention(X, X, X)
        with framework.precision("highest"):
            framework.attention(X, X, X)
        with framework.sdpa_kernel(["math", "flash"], set_priority=True):
            framework.attention(X, X, X)
        assert framework.explain("attention", X, X, X).backend == "math"
    framework.attention(X, X, X)
    assert levels == ["high", "highest", "high"]


def test_a_level_stays_in_its_thread(levels):
    def call():
        with framework.sdpa_kernel("math"):
            framework.attention(X, X, X)

    with framework.precision("high"):
        (thread := threading.Thread(target=call)).start()
        thread.join()
    assert levels == ["highest"]


@pytest.mark.parametrize(("forward", "backward"), [("high", "highest"), ("highest", "high")])
def test_backward_keeps_forwards_level(levels, forward, backward):
    with framework.precision(forward):
        _, pullback = framework.vjp("attention", X, X, X)
    with framework.precision(backward):
        pullback(X)
    assert levels == [forward, forward]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_pytorch_keeps_forwards_level(levels, is_compiled):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, requires_grad=True)

    def attend(x):
        return framework.attention(x, x, x)

    with framework.precision("high"):
        out = (torch.compile(attend, backend="aot_eager") if is_compiled else attend)(x)
    out.sum().backward()
    assert levels == ["high", "high"]


@pytest.mark.parametrize(("level", "error"), [("medium", ValueError), (None, TypeError)])
def test_an_unknown_level_is_refused(level, error):
    with pytest.raises(error, match=r"precision must be one of .*highest.*got"):
        framework.precision(level)
