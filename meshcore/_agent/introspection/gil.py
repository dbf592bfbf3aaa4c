"""Telling from the kernel's accounts that one thread keeps the GIL."""

import contextlib
import os
from pathlib import Path

import msgspec

WINDOW = 1.0
IDLE_NAME = "meshcore-debug"  # the debug server's thread has it until it has taken an asker in

_STIRRING = 0.04  # seconds of CPU in a window, which waiting for the GIL stays under


class Thread(msgspec.Struct, frozen=True):
    name: str
    is_asleep: bool
    cpu: float


def threads_of(pid: int) -> dict[int, Thread]:
    threads, tick = {}, os.sysconf("SC_CLK_TCK")
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended
            head, _, tail = (task / "stat").read_text(errors="replace").rpartition(")")
            state, *fields = tail.split()
            cpu = (int(fields[10]) + int(fields[11])) / tick
            threads[int(task.name)] = Thread(head.partition("(")[2], state == "S", cpu)
    return threads


def is_debug_server_starved(before: dict[int, Thread], after: dict[int, Thread]) -> bool:
    """Whether it was kept from the GIL between these two looks, and by one thread only."""
    if before.keys() != after.keys():
        return False
    *others, _ = sorted(after[id].cpu - before[id].cpu for id in after)
    if sum(others) > _STIRRING or sum(not each.is_asleep for each in after.values()) > 1:
        return False
    return any(before[id].name == it.name == IDLE_NAME and it.is_asleep for id, it in after.items())


def read_status(pid: int) -> dict[str, str]:
    lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def is_stopped(pid: int) -> bool:
    return read_status(pid)["State"][0] in "Tt"
