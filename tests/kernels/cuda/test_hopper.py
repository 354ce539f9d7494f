"""The Hopper kernels against float64, and which calls reach them."""

from collections import OrderedDict

import numpy as np
import pytest

import framework
from framework.base import registry
from framework.base.devices import device_of
from framework.base.dtypes import BFLOAT16, FLOAT16, FLOAT32
from framework.base.hooks import BoundHook
from framework.kernels.cuda.host import runtime, switches
from framework.kernels.lowering.problem import Rows
from framework.runtime import programs
from tests import support
from tests.kernels.cuda import harness
from tests.kernels.cuda.harness import dropout, make, normal, page
from tests.kernels.cuda.test_hooks import DOCUMENTS

KERNELS = ["hopper_forward", "hopper_query_grad", "hopper_key_value_grad"]
SIZES = (64, 40)


@pytest.fixture
def launched(monkeypatch, xp):
    """Turns the Hopper path on, and lists the Hopper kernels that then run."""
    if device_of(xp.zeros(1)).capability != 90:
        pytest.skip("not a Hopper GPU")
    names, starter = [], runtime.starter

    def recording(device, kernel, *rest):
        start = starter(device, kernel, *rest)
        return (lambda: (names.append(kernel.name), start())) if kernel.name in KERNELS else start

    monkeypatch.setattr(runtime, "starter", recording)
    monkeypatch.setattr(programs, "_entries", OrderedDict())
    monkeypatch.setenv(switches.HOPPER, "1")
    return names


@pytest.fixture
def check(cuda, xp, launched):
    def checked(problem, gradients=(), to_device=None, kernels=None):
        launched.clear()
        found = harness.check(cuda, xp, "flash", problem, gradients, to_device)
        expected = KERNELS[: 1 if gradients is None else 3]
        assert launched == (expected if kernels is None else kernels)
        return found

    return checked


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"right": 0},
        {"left": 37, "right": 5, "offset": np.array([-140, 170], np.int16)},
        {"sinks": np.array([0.5, -np.inf], np.float32), "right": 0, "offset": None},
    ],
    ids=["dense", "causal", "window", "sinks"],
)
def test_windows(check, fields):
    """More items than the emulator has multiprocessors, and more tiles than there are stages."""
    check(make(FLOAT16, 2, 150, 530, (2, 1), SIZES, **fields), {"sinks"} & set(fields))


@pytest.mark.parametrize(
    ("dtype", "sizes"), [(BFLOAT16, (128, 128)), (FLOAT16, (256, 136))], ids=["128", "256"]
)
def test_head_sizes(check, dtype, sizes):
    check(make(dtype, 1, 140, 270, (1, 1), sizes, right=0, offset=None))


@pytest.mark.parametrize("heads", [(2, 2), (3, 1), (8, 2)], ids=str)
def test_groups_that_do_and_do_not_divide_a_tile(check, heads):
    check(make(FLOAT16, 1, 70, 130, heads, SIZES, right=0))


def test_maxima_that_keep_growing(check):
    problem = make(FLOAT16, 1, 130, 640, (1, 1), SIZES)
    problem.query[..., 0] = 8
    problem.key[..., 0] = np.linspace(-12, 12, 640)[:, None]
    check(problem, None)


def test_padded_lengths_with_nan_beyond(check):
    queries, keys = np.array([140, 0, 33, 128, 5]), np.array([64, 9, 260, 128, 0])
    problem = make(FLOAT16, 5, 140, 260, (2, 1), SIZES, right=0, offset=None)
    problem.queries, problem.keys = Rows(queries, 140), Rows(keys, 260)
    for b in range(5):
        problem.query[b, queries[b] :] = np.nan
        problem.key[b, keys[b] :] = problem.value[b, keys[b] :] = np.nan
    check(problem)


def test_packed_lengths_with_nan_between(check):
    problem = make(FLOAT16, 1, 220, 300, (2, 2), SIZES)
    problem.queries = Rows(np.array([131, 0, 70]), 131, np.array([2, 140, 150]))
    problem.keys = Rows(np.array([135, 20, 100]), 135, np.array([3, 150, 200]))
    problem.query[:, 133:150] = np.nan
    for gap in (slice(138, 150), slice(170, 200)):
        problem.key[:, gap] = problem.value[:, gap] = np.nan
    check(problem)


def test_a_bad_length_gives_nan_in_its_own_sequence(cuda, xp, launched):
    problem = make(FLOAT16, 3, 130, 70, (1, 1), SIZES)
    problem.keys = Rows(np.array([70, 71, 9]), 70)
    for name, result in harness.run(cuda, xp, "flash", problem).items():
        assert np.isnan(result[1]).all() and np.isfinite(result[::2]).all(), name
    assert launched == KERNELS


def test_key_padding_mask_over_nan(check):
    mask = np.ones((2, 1, 1, 400), bool)
    mask[0, ..., 250:], mask[1, ..., :100], mask[1, ..., 301] = False, False, False
    problem = make(FLOAT16, 2, 130, 400, (1, 1), SIZES, mask=mask)
    problem.key[~mask[:, 0, 0]] = problem.value[~mask[:, 0, 0]] = np.nan
    check(problem)


def test_a_mask_that_hides_whole_tiles_and_rows(check):
    documents = np.arange(400) // 150
    mask = (documents[:, None] == documents)[None, None]
    mask[..., 128:256, :] = False
    check(make(FLOAT16, 1, 400, 400, (1, 1), SIZES, mask=mask))


def test_hooks_a_float_mask_and_dropout_repeat_exactly(check):
    hook = registry.lookup("attention").variant.bind(
        softcap=2.0, alibi_slopes=np.array([0.1, 0.02], FLOAT32)
    )
    mask = normal((1, 1, 70, 200), FLOAT32)
    mask[..., 7] = -np.inf
    problem = make(FLOAT16, 2, 70, 200, (2, 1), SIZES, hook=hook, mask=mask, right=0, offset=None)
    problem.dropout = dropout(0.2)
    first, again = (check(problem, ["mask", "alibi_slopes"]) for _ in range(2))
    assert all(first[name].tobytes() == again[name].tobytes() for name in first)


def test_a_hook_that_hides(check):
    ids = np.repeat([0, 1, 2], [192, 30, 78])[None].astype(np.int32)
    hook = BoundHook(DOCUMENTS, (), (), (ids,))
    check(make(FLOAT16, 1, 300, 300, (1, 1), SIZES, hook=hook), None)


def test_heads_first_views(cuda, check):
    def heads_first(array):
        return cuda.to_device(array.swapaxes(1, 2).copy()).swapaxes(1, 2)

    check(make(FLOAT16, 2, 130, 130, (4, 2), SIZES), to_device=heads_first)


def test_calls_that_are_left_to_the_portable_kernel(cuda, check):
    def reversed_rows(array):
        return cuda.to_device(array[:, ::-1].copy())[:, ::-1]

    check(make(FLOAT16, 1, 70, 40, sizes=SIZES), None, reversed_rows, kernels=[])
    check(make(FLOAT16, 1, 70, 40, sizes=(60, 40)), None, kernels=[])
    check(make(FLOAT16, 1, 70, 4096, sizes=SIZES), None, kernels=[])
    check(make(FLOAT16, 1, 70, 40), None, kernels=[])


def test_decode_and_paging_are_left_to_the_portable_kernel(check):
    check(make(FLOAT16, 1, 1, 40, (8, 1), SIZES), None, kernels=[])
    check(page(make(FLOAT16, 1, 70, 40, sizes=SIZES), [33], 16), None, kernels=[])


def test_a_kept_program_maps_each_new_tensor(cuda, launched):
    inputs = [normal((1, 70, 1, 64), FLOAT16, seed) for seed in range(3)]
    for host, x in zip(inputs, [*map(cuda.to_device, inputs)], strict=True):
        wanted = support.reference(framework.attention, query=host, key=host, value=host)
        harness.compare({"out": cuda.to_host(framework.attention(x, x, x))}, wanted, FLOAT16)
    assert launched == KERNELS[:1] * 3
    assert (
        sum(entry.routine.program.device.kind == "cuda" for entry in programs._entries.values())
        == 1
    )


def test_the_switch(cuda, launched, monkeypatch):
    x = cuda.to_device(normal((1, 70, 1, 64), FLOAT16))
    on = cuda.to_host(framework.attention(x, x, x))
    monkeypatch.setenv(switches.HOPPER, "0")
    off = cuda.to_host(framework.attention(x, x, x))
    assert launched == KERNELS[:1]
    harness.compare({"out": on}, {"out": off}, FLOAT16)
    monkeypatch.delenv(switches.HOPPER)
    framework.attention(x, x, x)
    assert launched == KERNELS[:1] * 2
    monkeypatch.setenv(switches.HOPPER, "yes")
    with pytest.raises(ValueError, match="FRAMEWORK_HOPPER must be 0 or 1, got 'yes'"):
        framework.attention(x, x, x)


def test_a_graph_replays_every_item(cuda, xp, launched):
    x = cuda.to_device(normal((6, 70, 1, 64), FLOAT16))
    wanted = cuda.to_host(framework.attention(x, x, x))
    with xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        out = framework.attention(x, x, x)
        graph = stream.end_capture()
        for _ in range(2):
            out[...] = 0
            graph.launch(stream)
            stream.synchronize()
            assert np.array_equal(cuda.to_host(out), wanted)
    assert launched == KERNELS[:1] * 2


@pytest.mark.parametrize("sizes", [(320, 392), (512, 64)])
def test_forward_takes_wide_heads_only_when_asked(cuda, xp, launched, monkeypatch, sizes):
    """The first sequence's last tile is gathered, and the second's is copied in bulk."""
    problem = make(BFLOAT16, 2, 70, 70, (1, 1), sizes, right=9)
    problem.keys = Rows(np.array([45, 70]), 70)
    problem.key[0, 45:] = problem.value[0, 45:] = np.nan
    for choice, kernels in (("0", []), ("1", KERNELS[:1])):
        monkeypatch.setenv(switches.UNPROVEN, choice)
        harness.check(cuda, xp, "tiled", problem, None)
        assert launched == kernels
