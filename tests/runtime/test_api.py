"""Backend choice, shapes without data, argument checks, and opcheck's own power to fail."""

import asyncio
import inspect
import threading

import numpy as np
import pytest

import framework
from framework import MetaTensor, SDPBackend, explain, infer_meta, vjp
from framework import scaled_dot_product_attention as sdpa
from framework.base import registry
from framework.kernels.cpu.attention import launch as cpu
from framework.kernels.program import Builder
from framework.testing import CPU, opcheck
from tests.support import normal, python, qkv

SMALL = qkv(1, 4, 4, 2, 2, 8)


def backend():
    return explain(sdpa, **SMALL).backend


def test_import_loads_nothing_heavy():
    heavy = "{'numba', 'llvmlite', 'cupy', 'torch', 'paddle', 'yaml', 'codegen'}"
    assert (
        python("-c", f"import sys, framework; print({heavy} & set(sys.modules))").stdout
        == "set()\n"
    )


def test_main_lists_devices_and_ops():
    printed = python("-m", "framework").stdout
    assert all(
        word in printed for word in ("cpu:", "cuda", *(op.name for op in registry.built_in()))
    )


def test_signature_is_paddles():
    assert list(inspect.signature(sdpa).parameters) == [
        *("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "training"),
        *("backend", "scale", "enable_gqa", "name"),
    ]


def test_flash_takes_head_size_256_and_not_264():
    assert explain(sdpa, **qkv(1, 2, 2, 1, 1, 256)).backend == "flash"
    wide = qkv(1, 2, 2, 1, 1, 264)
    choice = explain(sdpa, **wide)
    assert choice.backend == "mem_efficient"
    assert "flash: takes a head size up to 256, not 264" in str(choice)
    with pytest.raises(
        ValueError, match=r"(?s)flash: .*264.*mem_efficient: not enabled.*math: not"
    ):
        sdpa(**wide, backend="flash")


def test_only_math_returns_weights():
    assert explain(framework.flash_attention, **SMALL, return_softmax=True).backend == "math"
    with framework.sdp_kernel(), pytest.raises(RuntimeError, match="only math can return softmax"):
        framework.flash_attention(**SMALL, return_softmax=True)


def test_context_managers_nest_and_restore():
    with framework.sdpa_kernel([SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION]):
        assert backend() == "mem_efficient"
        with pytest.raises(KeyError), framework.sdpa_kernel(["math", "flash"], set_priority=True):
            assert backend() == "math"
            with framework.sdp_kernel(None, None, None):
                assert backend() == "flash"
            raise KeyError
        assert backend() == "mem_efficient"
    assert backend() == "flash"


def test_the_choice_is_local_to_a_thread_or_task():
    seen = []
    with framework.sdp_kernel(True, False, False):
        thread = threading.Thread(target=lambda: seen.append(backend()))
        thread.start()
        thread.join()

    async def choose(name):
        with framework.sdpa_kernel(name):
            await asyncio.sleep(0)
            return backend()

    async def both():
        return await asyncio.gather(choose("math"), choose("mem_efficient"))

    assert seen + asyncio.run(both()) == ["flash", "math", "mem_efficient"]


def test_backward_reuses_the_choice(monkeypatch):
    with framework.sdpa_kernel("math"):
        out, pullback = vjp(sdpa, **SMALL)
    monkeypatch.setattr(cpu, "launch", None)
    assert list(pullback(out)) == ["query", "key", "value"]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: framework.sdpa_kernel([]), ValueError),
        (lambda: framework.sdpa_kernel([1]), TypeError),
        (lambda: framework.sdpa_kernel(SDPBackend.ERROR), ValueError),
        (lambda: framework.sdp_kernel(False, False, False), ValueError),
        (lambda: framework.set_num_threads(0), ValueError),
        (lambda: framework.seed(0.5), TypeError),
        (lambda: MetaTensor((2, -2), "float32"), ValueError),
        (lambda: explain("no_such_op"), ValueError),
        (lambda: vjp(np.sum, 1), TypeError),
    ],
)
def test_bad_settings(call, error):
    with pytest.raises(error):
        call()


def test_unknown_sizes_propagate_and_defer_only_their_own_checks():
    query, key = MetaTensor((-1, None, 8, 64), "bfloat16"), MetaTensor((3, None, 2, 64), "bfloat16")
    assert infer_meta(sdpa, query, key, key) == MetaTensor((3, None, 8, 64), "bfloat16")
    _, lse = infer_meta("attention", query, key, key, return_lse=True)
    assert lse == MetaTensor((3, 8, None), "float32")
    three_heads = MetaTensor((3, None, 3, None), "bfloat16")
    with pytest.raises(ValueError, match="3 heads must divide query's 8"):
        infer_meta(sdpa, query, three_heads, three_heads)


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"key": SMALL["key"].tolist()}, TypeError, "key must be an array, got list"),
        ({"key": None}, TypeError, "key must be an array, got NoneType"),
        ({"key": MetaTensor.of(SMALL["key"])}, TypeError, "key must be an array"),
        ({"key": np.ma.array(SMALL["key"])}, TypeError, "masked array"),
        ({"key": SMALL["key"].astype(">f4")}, TypeError, "key must be float16"),
        ({"is_causal": "no"}, TypeError, "is_causal must be True or False"),
        ({"scale": np.nan}, TypeError, "scale must be a number"),
        ({"scale": np.inf}, ValueError, "scale must be finite"),
        ({"key": np.broadcast_to(np.float32(0), (1, 2**31, 2, 8))}, ValueError, "length"),
    ],
)
def test_bad_arguments_name_the_op_and_the_cause(change, error, text):
    with pytest.raises(error, match=f"scaled_dot_product_attention: .*{text}"):
        sdpa(**SMALL | change)


def test_mixed_devices(target):
    if target is CPU:
        pytest.skip("needs a second device")
    with pytest.raises(TypeError, match="key is on cpu but query is on cuda:0"):
        sdpa(**SMALL | {"query": target.to_device(SMALL["query"])})


def test_a_mutable_attribute_is_read_afresh():
    inputs, window, scale = qkv(1, 9, 9, 1, 1, 8), [1, 1], np.array(0.5)
    framework.attention(**inputs, window=window, scale=scale)
    window[0], scale[...] = 3, 2
    np.testing.assert_array_equal(
        framework.attention(**inputs, window=window, scale=scale),
        framework.attention(**inputs, window=(3, 1), scale=2),
    )


def test_pullback_checks_its_arguments():
    out, pullback = vjp(sdpa, **SMALL, attn_mask=normal(4, 4) > 0)
    with pytest.raises(ValueError, match="must have shape"):
        pullback(out[:, :2])
    with pytest.raises(ValueError, match="wrt names 'attn_mask'"):
        pullback(out, ["attn_mask"])
    with pytest.raises(ValueError, match="grad must be"):
        pullback((out, out))
    out, pullback = vjp(framework.attention, **SMALL, block_table=[[0]], kv_lens=[4])
    with pytest.raises(ValueError, match="block_table has no gradients"):
        pullback(out)


def _skew_output(problem):
    problem.out *= 1.001


def _touch_input(problem):
    if problem.value.size:
        problem.value[0, 0, 0, 0] += 1


def _skew_gradient(problem, grads):
    grads.key *= 1.001


@pytest.mark.parametrize(
    ("kernel", "fault", "complaint"),
    [
        ("cpu.attention.launch:forward", _skew_output, "output 0: relative error"),
        ("cpu.attention.launch:forward", _touch_input, "value was modified"),
        ("cpu.attention.launch:backward", _skew_gradient, "key's gradient: relative error"),
        ("math.attention:backward", _skew_gradient, "finite differences"),
    ],
)
def test_opcheck_finds_planted_faults(builds, monkeypatch, kernel, fault, complaint):
    real = registry.resolve(f"framework.kernels.{kernel}")

    def faulty(*args):
        real(*args)
        if isinstance(args[0], Builder):
            args[0].call(fault, *args[1:])
        else:
            fault(*args)

    monkeypatch.setattr(
        "framework.runtime.building.resolve",
        lambda path: faulty if path.endswith(kernel) else registry.resolve(path),
    )
    with pytest.raises(AssertionError, match=complaint):
        opcheck(sdpa, [CPU], ["float64"])
