"""Builds kernels for another processor. Run as a program, it serves an emulated process.

A process builds for one processor only, as the kernels' modules read its row when imported.
"""

import os
import pickle
import subprocess
import sys

import llvmlite.binding as llvm

from framework.kernels.cpu.host import compiler
from framework.kernels.cpu.host.compiler import Processor

ARM_LINUX = "aarch64-unknown-linux-gnu"
APPLE = Processor("apple-m1", "+neon,-sve", "arm64-apple-darwin23.0.0")


def become(processor):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    compiler._host = lambda: processor
    compiler.processor.cache_clear()
    os.environ.pop("FRAMEWORK_CPU", None)


def _send(pipe, message):
    pickle.dump(message, pipe)
    pipe.flush()


class Server:
    """Another process, which compiles for `processor` with the Python that `command` starts."""

    def __init__(self, processor, command=(sys.executable,)):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([*command, "-m", __spec__.name], **pipes)
        _send(self.process.stdin, processor)

    def compile(self, path, job, build):
        _send(self.process.stdin, (path, job, build))
        if isinstance(reply := pickle.load(self.process.stdout), str):
            raise RuntimeError(reply)
        return reply

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()


def _serve(requests, replies):
    become(pickle.load(requests))
    while requests.peek(1):
        try:
            _send(replies, compiler._compile(*pickle.load(requests)))
        except Exception as error:
            _send(replies, f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    _serve(sys.stdin.buffer, sys.stdout.buffer)
