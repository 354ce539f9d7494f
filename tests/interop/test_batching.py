"""One call on joined slices gives what a call on each slice gives."""

import numpy as np
import pytest

import framework
from codegen.parse import parse
from codegen.source import SpecError
from framework.base.dtypes import FLOAT64
from framework.base.registry import built_in
from framework.infermeta.meta_tensor import MetaTensor
from framework.interop.batching import fold_of
from framework.runtime.adapter import ARRAYS
from framework.runtime.autodiff import has_gradient
from framework.testing import samples
from tests.interop.calls import differentiable

SLICES = 3


def forward_and_backward(op, args, wrt):
    """Each output serves as its own gradient."""
    plan, outputs = ARRAYS.forward(op, args, True)
    grads = [
        x if has_gradient(op, op.names[position]) else None
        for position, x in enumerate(outputs, len(args))
    ]
    names = tuple(op.names[position] for position in wrt)
    found = ARRAYS.backward(op, [*args, *outputs, *grads], plan.policy, names) if wrt else {}
    returned = {len(args) + index: outputs[index] for index in plan.returned}
    return returned | dict(zip(wrt, found.values(), strict=True))


@pytest.mark.parametrize("op", [x for x in built_in() if x.batch_axes], ids=lambda op: op.name)
@pytest.mark.parametrize("maps_all", [True, False])
def test_joined_slices_give_each_slice_s_results_and_gradients(op, maps_all):
    listed, folds = [op.position[name] for name, _ in op.batch_axes], 0
    for sample in (sample for sample in op.samples if "raises" not in sample):
        calls = [samples.build(op, sample, FLOAT64, seed) for seed in range(SLICES)]
        wrt = [op.position[x] for x in differentiable(op, calls[0]) if op.position[x] in listed]
        calls = [op.bind(**call) for call in calls]
        mapped = [p for p in (listed if maps_all else [op.lead]) if calls[0][p] is not None]
        values = list(calls[0])
        for position in op.tensor_positions:
            if position in mapped:
                values[position] = np.stack([call[position] for call in calls])
            elif isinstance(values[position], float):
                values[position] = np.asarray(values[position], np.float32)
            elif values[position] is not None:
                values[position] = np.asarray(values[position])
        if (fold := fold_of(op, values, mapped, SLICES, MetaTensor.of, wrt)) is None:
            continue
        folds += 1
        with framework.sdpa_kernel("math"):
            found = forward_and_backward(op, fold.joined(np, SLICES, values), wrt)
            for number in range(SLICES):
                args = [x[number] if p in mapped else x for p, x in enumerate(values)]
                for position, want in forward_and_backward(op, args, wrt).items():
                    if want is not None:
                        got = fold.parted(np, SLICES, position, found[position])[number]
                        np.testing.assert_allclose(got, want, 1e-6, 1e-9, strict=True)
    assert folds


def axes_of(tmp_path, text):
    (tmp_path / "spec.yaml").write_text(text)
    return dict(parse(tmp_path / "spec.yaml")[0].batch_axes)


@pytest.mark.parametrize(
    ("expression", "own"),
    [
        ("score + t[b, j]", {"t": -2}),
        ("score + t[h, b] * t[0, b]", {"t": -1}),
        ("score + t[h, j]", {}),
        ("score + t[b, j] + t[0, j]", None),
        ("score + t[b, b]", None),
        ("score + t[b // 2, j]", None),
        ("score + t[b, j] * b", None),
        ("score + t[b, j] * key[0, j, 0, 0]", None),
    ],
)
def test_a_variant_joins_slices_only_if_b_just_picks_them(tmp_path, expression, own):
    text = "- op : x\n  args : (Tensor query, Tensor key, Tensor value, Tensor t)\n  score : "
    expected = {} if own is None else {"query": -4, "key": -4, "value": -4} | own
    assert axes_of(tmp_path, text + expression) == expected


@pytest.mark.parametrize(
    ("axes", "cause"), [("{out_a : 0}", "from the end"), ("{lse_a : -3}", "missing key 'out_a'")]
)
def test_bad_batch_axes_are_refused(tmp_path, axes, cause):
    text = f"""
    - op : x
      args : (Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b)
      output : Tensor(out), Tensor(lse)
      infer_meta : {{func : attention.merge}}
      kernel : {{batch_axes : {axes}, func : {{device : cpu, run : math.merge.forward}}}}"""
    with pytest.raises(SpecError, match=cause):
        axes_of(tmp_path, text)
