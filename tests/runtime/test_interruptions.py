"""After Ctrl-C at any moment, or an op in a signal handler, calls are right and nothing hangs."""

import pytest

from tests.support import python

PRELUDE = """
import faulthandler, signal, time
import numpy as np
import framework
from framework.kernels.cpu.host import compiler
faulthandler.dump_traceback_later(400, exit=True)
framework.set_num_threads(2)

def once(delay, action):
    signal.signal(signal.SIGALRM, lambda *_: action())
    signal.setitimer(signal.ITIMER_REAL, delay)

def interrupt():
    raise KeyboardInterrupt

def merged(dtype):
    part, lse = np.ones((1, 64, 64, 32), dtype), np.zeros((1, 64, 64), dtype)
    return framework.merge_attention(part, lse, 3 * part, lse)[0].mean()
"""


def test_calls_on_arrays():
    assert (
        python("-m", "tests.runtime.interruptions", "training", "decoding", "block").stdout
        == "passed\n"
    )


def test_calls_on_pytorch_tensors():
    pytest.importorskip("torch")
    assert python("-m", "tests.runtime.interruptions", "through_torch").stdout == "passed\n"


def test_the_first_call_of_a_process_with_a_cold_cache(tmp_path):
    """Ctrl-C falls in imports and the compiler. Then a handler needs a kernel of its own."""
    body = """
stops = 0
for delay in (0.002, 0.005, 0.02, 0.05):
    try:
        once(delay, interrupt)
        merged('f4')
    except KeyboardInterrupt:
        stops += 1
once(0.01, lambda: print(merged('f8')))
print(merged('f4'), stops)
"""
    assert python("-c", PRELUDE + body, FRAMEWORK_CACHE_DIR=tmp_path).stdout == "2.0\n2.0 4\n"


def test_a_handler_need_not_wait_for_the_long_call_that_it_interrupts():
    body = """
from tests.support import qkv
inputs = qkv(1, 200, 200, 4, 4, 32)
expected = framework.attention(**inputs)
def handler():
    print(np.array_equal(framework.attention(**inputs), expected))
    interrupt()
long = np.broadcast_to(np.float32(1), (1, 2**22, 1, 16))
try:
    once(0.3, handler)
    framework.attention(long, long, long)
except KeyboardInterrupt:
    print(np.array_equal(framework.attention(**inputs), expected))
"""
    assert python("-c", PRELUDE + body).stdout == "True\nTrue\n"
