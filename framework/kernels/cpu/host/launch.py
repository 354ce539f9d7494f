"""A CPU kernel as a step of a program: its job in words, and how many threads it gets."""

from collections.abc import Callable
from typing import Any, NamedTuple

from framework.base.dtypes import Tensor
from framework.base.numbers import round_up
from framework.base.view import View
from framework.kernels.cpu.host import compiler, pool
from framework.kernels.cpu.host.compiler import Build
from framework.kernels.cpu.host.openmp import OpenMpTeam
from framework.kernels.cpu.host.records import JOB_OFFSET, ArrayRecord, layout
from framework.kernels.program import Builder, Record, Word

# `work` is counted in floating-point operations, or what would take as long.
WORK_PER_THREAD = 6e5  # below this, handing over costs more than it saves
LONG_WORK = 2e10  # above this, the main thread stays free to take Ctrl-C
PAGE = 4096


def thread_count(program: Builder, work: float) -> int:
    """How many threads are worth using for this much work."""
    return max(1, min(program.threads, int(work / WORK_PER_THREAD)))


def _address(program: Builder, member: View | tuple[Any, ...]) -> Record:
    if isinstance(member, View):
        axes = program.record((*member.shape_words, *member.stride_words))
        strides = Record(axes.first + member.ndim, member.ndim)
        member = ArrayRecord(data=member.address, ndim=member.ndim, shape=axes, strides=strides)  # type: ignore[arg-type]
    return program.record(_words(program, member))


def _words(program: Builder, record: tuple[Any, ...]) -> list[Word]:
    """A view or a record stands for its address, and None for a null pointer."""
    words = []
    for field, member in zip(layout(type(record)).fields.values(), record, strict=True):
        if field.holds is float:
            member = float(member)
        elif type(member) is not int and isinstance(member, (View, tuple)):
            member = _address(program, member)
        words.append(0 if member is None else member)
    return words


class KernelLaunch(NamedTuple):
    path: str  # as `compiler.kernel` takes it, with the next two
    job: type
    build: Build
    record: Record  # a `Launch`, and then the job
    tasks: int
    threads: int
    scratch_bytes: int  # for each thread
    work: float

    @property
    def is_long(self) -> bool:
        return self.work > LONG_WORK

    def starter(self, words: Tensor, team: OpenMpTeam | None) -> Callable[[], None]:
        entry = compiler.kernel(self.path, self.job, self.build)
        memory = words[self.record.first :][: self.record.count]
        return pool.starter(
            entry, memory, self.tasks, self.threads, self.scratch_bytes, self.is_long, team
        )

    def __str__(self) -> str:
        kind = ", ".join((self.build.dtype.name, *self.build.flags))
        return (
            f"CPU kernel {self.path} ({kind}): {self.tasks:,} tasks on {self.threads} threads, "
            f"each with {self.scratch_bytes:,} bytes of its own"
        )


def launch_kernel(
    program: Builder,
    path: str,
    build: Build,
    job: tuple[Any, ...],
    tasks: int,
    work: float,
    scratch_bytes: int = 0,
) -> None:
    """Run a `compiler.kernel` on `tasks` tasks. Each thread gets `scratch_bytes` of its own."""
    record = program.record([0] * (JOB_OFFSET // 8) + _words(program, job))
    threads = max(1, min(thread_count(program, work), tasks))
    size = round_up(scratch_bytes, PAGE)
    program.launch(KernelLaunch(path, type(job), build, record, tasks, threads, size, work))
