"""Calls under signals. `test_interruptions` runs each check in a process of its own."""

import contextlib
import faulthandler
import itertools
import random
import signal
import sys
import time

import numpy as np

import framework
from framework.kernels.cpu.host import launch
from framework.runtime import programs
from framework.testing import assert_close
from tests.support import normal, qkv


def training(seed):
    inputs = {name: x + seed for name, x in qkv(1, 96, 96, 4, 2, 32).items()}

    def call():
        out, pullback = framework.vjp(framework.attention, **inputs, causal=True)
        return [out, *pullback(out).values()]

    return call


def decoding(seed):
    """Its keys are split between threads, which needs temporaries."""
    inputs = {name: x + seed for name, x in qkv(1, 1, 4000, 4, 1, 32).items()}
    return lambda: [framework.attention(**inputs, kv_lens=[3900])]


def block(seed):
    """Its hidden rows lie in the workspace from one launch to the next."""
    arguments = normal(1, 160, 16, seed=seed), normal(16, 256), normal(256, 16)
    return lambda: [framework.fused_feedforward(*arguments, training=False)]


def through_torch(seed):
    import torch

    inputs = [torch.tensor(x + seed, requires_grad=True) for x in qkv(1, 96, 96, 4, 2, 32).values()]

    def call():
        with torch.no_grad():
            out, pullback = framework.vjp(framework.attention, *inputs)
            results = [framework.attention(*inputs), *pullback(out).values()]
        return [x.numpy() for x in results]

    return call


def with_answer(call):
    """`call`, made to assert that it gives what it did undisturbed."""
    expected = call()

    def checked():
        for found, truth in zip(call(), expected, strict=True):
            assert type(found) is np.ndarray
            assert_close(found, truth, 2e-5)

    return checked


def in_each_state(call):
    """Brings `call` to its first time and a later one; as a short job and a long one."""
    usual = launch.LONG_WORK
    for launch.LONG_WORK, earlier_calls in itertools.product((0, usual), range(2)):

        def prepare(count=earlier_calls):
            programs._entries.clear()
            for _ in range(count):
                call()

        yield prepare


def interrupt(*_):
    raise KeyboardInterrupt


def at_random_moments(makers, handler_calls_ops):
    """Real signals, from a timer. Most come once; some come again while the first is dealt with."""
    rng, pending = random.Random(0), []

    def handler(*_):
        if pending:
            pending.pop()()

    signal.signal(signal.SIGALRM, handler)
    landed = 0
    for make in makers:
        call, other = with_answer(make(0)), with_answer(make(1))
        for prepare in in_each_state(call):
            prepare()
            start = time.perf_counter()
            call()
            duration = min(time.perf_counter() - start, 2e-3)
            for _ in range(25):
                prepare()
                try:
                    try:
                        pending[:] = [other if handler_calls_ops else interrupt] * rng.choice(
                            (1, 2)
                        )
                        count = len(pending)
                        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, duration), 5e-5)
                        call()
                    finally:
                        left, pending[:] = len(pending), ()
                except KeyboardInterrupt:
                    left, pending[:] = 0, ()
                signal.setitimer(signal.ITIMER_REAL, 0)
                landed += left < count
                other()
                call()
    assert landed > 30 * len(makers), landed


def at_chosen_points(makers, handler_calls_ops):
    """Python runs handlers as functions begin and C calls end: a seeded choice of those points."""
    rng = random.Random(0)

    def run(call, point, action):
        passed = 0

        def count(frame, event, _):
            nonlocal passed
            if event in ("call", "c_return") and frame.f_globals["__name__"].startswith(
                "framework"
            ):
                passed += 1
                if passed == point:
                    action()

        sys.setprofile(count)
        try:
            call()
        finally:
            sys.setprofile(None)
        return passed

    for make in makers:
        call, other = with_answer(make(0)), with_answer(make(1))
        for prepare in in_each_state(call):
            prepare()
            points = range(1, run(call, 0, None) + 1)
            for point in rng.sample(points, min(len(points), POINTS)):
                prepare()
                with contextlib.suppress(KeyboardInterrupt):
                    run(call, point, other if handler_calls_ops else interrupt)
                other()
                call()


POINTS = 40

if __name__ == "__main__":
    faulthandler.dump_traceback_later(400, exit=True)
    framework.set_num_threads(2)
    chosen = [globals()[name] for name in sys.argv[1:]]
    for check, calls_ops in itertools.product((at_chosen_points, at_random_moments), (False, True)):
        check(chosen, calls_ops)
    print("passed")
