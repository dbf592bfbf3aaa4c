"""The limits of this process's control groups, of version 1 or 2: a container's, or a job's.

The kernel's own figures for memory and cores are the whole machine's.
"""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_ROOT, _OWN_GROUPS = "/sys/fs/cgroup", "/proc/self/cgroup"
# The limit, what is in use, and the part of that which the kernel would give up first.
_MEMORY_FILES = [
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]


class _MemoryLimit(NamedTuple):
    size: int
    usage: Path
    cache: str  # a line of memory.stat


def memory() -> int:
    """The machine's, or the least limit."""
    return min([_machines_memory(), *(limit.size for limit in _memory_limits())])


def memory_left() -> float:
    """How much more the groups can use before one is at its limit: `math.inf` if none has one."""
    left = math.inf
    for size, usage, cache in _memory_limits():
        used = 0
        with contextlib.suppress(OSError, KeyError):  # a sandbox may show only the limit
            used = int(usage.read_text())
            used -= _read_table(usage.with_name("memory.stat"))[cache]
        left = min(left, max(0, size - used))
    return left


def count_oom_kills() -> int:
    """A number that grows when the kernel kills a process of this group for want of memory."""
    for group in _groups("memory"):
        for name in ("memory.events", "memory.oom_control"):
            with contextlib.suppress(OSError, KeyError):
                return _read_table(group / name)["oom_kill"]
    return 0


def cores() -> int:
    """Those that this process may run on, or as many as its quota of time comes to."""
    counts = [len(os.sched_getaffinity(0))]
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # it has none, or says "max"
                quota, period = map(int, " ".join((group / it).read_text() for it in names).split())
                counts += [math.ceil(quota / period)] * (quota > 0)
    return min(counts)


def _read_table(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, file.read_text().splitlines())}


def _machines_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@functools.cache
def _memory_limits() -> list[_MemoryLimit]:
    limits = []
    for group in _groups("memory"):
        for limit, usage, cache in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                limits.append(_MemoryLimit(int((group / limit).read_text()), group / usage, cache))
    return [limit for limit in limits if limit.size < _machines_memory()]


def _groups(controller: str) -> Iterator[Path]:
    """Each up to the root, which in a container is that container's own, whatever the path says."""
    with contextlib.suppress(OSError):
        for line in Path(_OWN_GROUPS).read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = f"{_ROOT}/{controller}" if controllers else _ROOT
                yield from (Path(f"{mount}{each}") for each in (group, *Path(group).parents))
