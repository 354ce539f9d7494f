"""Other libraries' OpenMP runtimes: the threads that they lend, and the cores that they bind."""

import ctypes
import os
import re
from collections.abc import Iterator
from time import monotonic
from typing import NamedTuple

from framework.base.system import SYSTEM
from framework.kernels.cpu.host.records import LATE
from framework.kernels.cpu.host.workspace import Block

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_RUNTIME_FILE = re.compile(r"/.*/lib[gi]?omp[^/]*\.so[.\d]*$")
_LEAST_STALL = 1e-3  # seconds: more than waking a thread takes, and less than a time slice
_REST_PER_STALL, _LONGEST_REST = 32, 2.0  # a multiple of the stall; seconds


class OpenMpTeam(NamedTuple):
    """A host framework's threads. They spin between its ops, so ours would fight them."""

    library: ctypes.CDLL  # resolves GOMP_parallel
    threads: int


def _rest_until(moment: float) -> None:
    global _resting_until
    _resting_until = moment


# A team's threads do not survive a fork, and its runtime would wait for them for ever.
_resting_until = float("inf") if SYSTEM.was_forked() else 0.0
SYSTEM.at_fork(after_in_child=lambda: _rest_until(float("inf")))


def run(team: OpenMpTeam, entry: int, job: Block, threads: int) -> bool:
    """Run a kernel on the team's threads. False if the team cannot be used just now.

    A team waits for each of its threads, which takes a time slice where cores are scarce. So after
    a slow job that one of them came too late for, the team gets a rest.
    """
    if (start := monotonic()) < _resting_until:
        return False
    # A smaller team would make the runtime end threads that the host then starts again.
    size = team.threads if 2 * threads > team.threads else threads
    team.library.GOMP_parallel(ctypes.c_void_p(entry), ctypes.c_void_p(job[1]), size, 0)
    if (stall := monotonic() - start) > _LEAST_STALL and job[0].data.cast("q")[LATE]:
        _rest_until(start + stall + min(_REST_PER_STALL * stall, _LONGEST_REST))
    return True


def _places(runtime: ctypes.CDLL) -> Iterator[set[int]]:
    if hasattr(runtime, "omp_get_num_places") and runtime.omp_get_proc_bind():
        for place in range(runtime.omp_get_num_places()):
            cores = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
            runtime.omp_get_place_proc_ids(place, cores)
            yield set(cores)


def unbound(cores: set[int]) -> set[int]:
    """The process's cores, given a thread's. A runtime may have bound that to one of its places."""
    if not any(name in os.environ for name in _BINDING_VARIABLES):
        return cores
    files = filter(_RUNTIME_FILE.match, SYSTEM.loaded_files())
    places = [place for file in files for place in _places(ctypes.CDLL(file, os.RTLD_NOLOAD))]
    return cores.union(*places) if cores in places else cores
