"""A spec file and layer state from 0.2.0 still give the results that that version gave."""

import runpy

import numpy as np
import pytest

import framework
from codegen.__main__ import main
from framework import nn
from framework.base import registry
from framework.testing import assert_close
from tests.support import ROOT

SAMPLES = ROOT / "tests/samples/format-1"


def saved(name):
    with np.load(SAMPLES / f"{name}.npz") as file:
        return dict(file)


def test_the_spec_generates_the_same_ops(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "OPS", dict(registry.OPS))
    assert main([str(SAMPLES / "spec.yaml"), "--out", str(tmp_path / "ops.py")]) == 0
    ops = runpy.run_path(str(tmp_path / "ops.py"))
    for name in ("banded", "join"):
        inputs = saved(name)
        expected = inputs.pop("result")
        with framework.sdpa_kernel("math"):
            result = ops[name](**inputs)
        assert_close(result if name == "banded" else result[0], expected, 2e-5, name)


@pytest.mark.parametrize(
    ("kind", "sizes"), [(nn.FusedMultiHeadAttention, (8, 2)), (nn.FusedFeedForward, (8, 12))]
)
def test_layer_state_loads(kind, sizes):
    layer, state = kind(*sizes).eval(), saved(kind.__name__)
    x, expected = state.pop("input"), state.pop("result")
    layer.set_state_dict(state)
    assert_close(layer(x), expected, 2e-5)
