"""How many threads the kernels may use."""

import math
import operator
import os
from pathlib import Path

from framework.base.system import SYSTEM
from framework.kernels.cpu.host import openmp

MAX_THREADS = 1024


def container_limit(root: Path = Path("/")) -> float:
    """The tightest CPU quota on this process's control groups, in cores."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return math.inf
    quotas = [math.inf]
    for _, controllers, group in (line.split(":", 2) for line in memberships):
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / controllers
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for folder in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            try:
                quota, period = " ".join((mount / folder / n).read_text() for n in names).split()
            except OSError:
                continue
            if quota.isdigit():  # no limit reads "max" or -1
                quotas.append(int(quota) / int(period))
    return min(quotas)


def allowed_cores() -> set[int]:
    """The cores that this process may run on."""
    return openmp.unbound(SYSTEM.cores())


def _default() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    wanted = int(requested) if requested.isdigit() and int(requested) else MAX_THREADS
    return math.ceil(min(len(allowed_cores()), wanted, container_limit()))


_threads = 0


def get_num_threads() -> int:
    """The most threads that one CPU call uses."""
    global _threads
    _threads = _threads or _default()
    return _threads


def set_num_threads(count: int) -> None:
    """Set the most threads that one CPU call uses, for the whole process.

    The default is the cores that the process may run on, within the container's CPU limit and
    OMP_NUM_THREADS.
    """
    global _threads
    if not 1 <= operator.index(count) <= MAX_THREADS:
        raise ValueError(f"set_num_threads: count must be from 1 to {MAX_THREADS}, got {count}")
    _threads = operator.index(count)
