"""A kernel that runs other kernels in order. Its first task leads, and the rest are its workers."""

from framework.base.addresses import CACHE_LINE
from framework.kernels.cpu.host.pool import ARGUMENT, FUNCTION, HELPERS, WORKERS
from framework.kernels.cpu.host.records import JOB_OFFSET, ChainJob, Launch, Link, RebindJob, layout
from framework.kernels.cpu.host.workers import lead, serve_while
from framework.kernels.cpu.simd.language import native
from framework.kernels.cpu.simd.memory import atomic_add, ints_at, prefetch
from framework.kernels.cpu.simd.structs import viewer

_LINK_BYTES = 8 * len(layout(Link).fields)
_MOST_FETCHED = 4096  # bytes of the next launch's records, which lie between this one and it
_as_link, _as_launch = viewer(Link), viewer(Launch)


@native
def task(job: ChainJob, index: int, scratch: int) -> None:
    board = job.board
    if index:
        serve_while(board, board + WORKERS)
        return
    for number in range(job.length):
        link = _as_link(job.links + number * _LINK_BYTES)
        if number + 1 < job.length:
            end = _as_link(job.links + (number + 1) * _LINK_BYTES).launch + 2 * JOB_OFFSET
            for line in range(max(link.launch, end - _MOST_FETCHED), end, CACHE_LINE):
                prefetch(line)
        launch = _as_launch(link.launch)
        launch.next_task, launch.free_seats, launch.tasks = 0, link.threads, link.tasks
        launch.scratch, launch.scratch_bytes = _as_launch(job.launch).scratch, link.scratch_bytes
        board[FUNCTION], board[ARGUMENT], board[HELPERS] = link.entry, link.launch, link.threads - 1
        lead(board)
    atomic_add(board + WORKERS, -1)


@native
def rebind(job: RebindJob, index: int, scratch: int) -> None:
    """A link that lets earlier ones run again, on other inputs."""
    for n in range(job.length):
        ints_at(job.places[n])[0] = job.words[n]
