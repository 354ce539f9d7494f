"""The pool's two roles. They meet on a board, where a job offers a number of seats."""

from llvmlite import ir

from framework.kernels.cpu.host.pool import (
    ACQUIRE,
    ARGUMENT,
    FINISHED,
    FIRST_WORKER,
    FUNCTION,
    HELPERS,
    RELEASE,
    SEATS,
    WORKERS,
    YIELD,
)
from framework.kernels.cpu.host.records import Ints
from framework.kernels.cpu.simd.families import FAMILY
from framework.kernels.cpu.simd.language import I64, Builder, Value, native, primitive
from framework.kernels.cpu.simd.memory import atomic_add

_SPINS = 4000  # about 0.1 ms: bridges back-to-back calls without holding a core for long

_read = primitive(lambda builder, cell: builder.load_atomic(cell, "seq_cst", 8))
_exchange = primitive(lambda builder, cell, new: builder.atomic_rmw("xchg", cell, new, "seq_cst"))


@primitive
def _replace(builder: Builder, cell: Value, old: Value, new: Value) -> Value:
    return builder.extract_value(builder.cmpxchg(cell, old, new, "seq_cst"), 1)


@primitive
def _invoke(builder: Builder, function: Value, *args: Value) -> None:
    kind = ir.FunctionType(ir.VoidType(), [I64] * len(args))
    builder.call(builder.inttoptr(function, kind.as_pointer()), args)


_pause = primitive(FAMILY.pause)


@native
def _took_seat(board: Ints) -> bool:
    """If a seat is on offer, work on its job until no task is left."""
    seats = _read(board + SEATS)
    if seats <= 0 or not _replace(board + SEATS, seats, seats - 1):
        return False
    _invoke(board[FUNCTION], board[ARGUMENT])
    atomic_add(board + FINISHED, 1)
    return True


@native
def _rest(board: Ints, waited: int) -> None:
    if waited < _SPINS:
        _pause()
    else:
        _invoke(board[YIELD])


@native
def serve_while(board: Ints, cell: Ints) -> None:
    """For a board that is in use only briefly, whose workers therefore never sleep."""
    idle = 0
    while _read(cell):
        idle = 0 if _took_seat(board) else idle + 1
        _rest(board, idle)


@native
def serve(board: Ints) -> None:
    asleep = board + (FIRST_WORKER + 2 * atomic_add(board + WORKERS, 1))
    _invoke(board[ACQUIRE], asleep[1], 1)
    idle = 0
    while board[ACQUIRE]:
        if _took_seat(board):
            idle = 0
        elif idle < _SPINS:
            _pause()
            idle += 1
        else:
            # Whoever clears the flag decides: a leader that does so also releases the lock.
            _exchange(asleep, 1)
            if _read(board + SEATS) == 0 or _exchange(asleep, 0) == 0:
                _invoke(board[ACQUIRE], asleep[1], 1)
            idle = 0


@native
def lead(board: Ints) -> None:
    """Offer the seats, work, and wait only for the workers that came in time."""
    helpers = board[HELPERS]
    _exchange(board + FINISHED, 0)
    _exchange(board + SEATS, helpers)
    for worker in range(helpers):
        asleep = board + (FIRST_WORKER + 2 * worker)
        if _exchange(asleep, 0):
            _invoke(board[RELEASE], asleep[1])
    _invoke(board[FUNCTION], board[ARGUMENT])
    seated = helpers - _exchange(board + SEATS, 0)
    waited = 0
    while _read(board + FINISHED) < seated:
        waited += 1
        _rest(board, waited)


@native
def wait_while(cells: Ints) -> None:
    """A wait on the first cell that no signal can end. The second has the function that yields."""
    while _read(cells):
        _invoke(cells[1])
