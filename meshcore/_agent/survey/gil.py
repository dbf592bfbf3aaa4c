"""Telling that one thread keeps the GIL, and getting the stacks of its process.

faulthandler needs no GIL, but may crash if a stack changes under it. So it is used only once the
kernel's accounts show that no Python has run for a whole second. Its signal goes to the lookout's
thread alone, and interrupts no system call of the user's.
"""

import codecs
import contextlib
import ctypes
import faulthandler
import fcntl
import os
import re
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import anyio
import msgspec

from meshcore._agent.survey.board import anonymous_files
from meshcore._agent.survey.reports import Frame
from meshcore._agent.survey.stacks import describe_places
from meshcore._native.linux import memfd_create

WINDOW = 1.0
IDLE_NAME = "meshcore-look"  # the lookout's thread has it until it has taken an asker in

_SIGNAL = signal.SIGRTMAX - 3
_DUMP = "meshcore.stacks"
_PLACE = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_STIRRING = 0.04  # seconds of CPU in a window, which waiting for the GIL stays under
_dumps: list[BinaryIO] = []  # one for each node, and faulthandler has the last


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


def starved_lookout(before: dict[int, Thread], after: dict[int, Thread]) -> int | None:
    """Its id, if it was kept from the GIL between these two looks, and by one thread only."""
    if before.keys() != after.keys():
        return None
    *others, _ = sorted(after[id].cpu - before[id].cpu for id in after)
    if sum(others) > _STIRRING or sum(not each.is_asleep for each in after.values()) > 1:
        return None
    lookouts = (id for id in after if before[id].name == after[id].name == IDLE_NAME)
    return next((id for id in lookouts if after[id].is_asleep), None)


@contextlib.contextmanager
def dumping_on_request() -> Iterator[None]:
    if signal.getsignal(_SIGNAL) is not signal.SIG_DFL:  # the program has a use for it
        yield
        return
    with open(memfd_create(_DUMP), "wb") as file:
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        faulthandler.register(_SIGNAL, file)
        _dumps.append(file)
        try:
            yield
        finally:
            _dumps.remove(file)
            if _dumps:
                faulthandler.register(_SIGNAL, _dumps[-1])
            else:
                faulthandler.unregister(_SIGNAL)


async def request_dump(pid: int, lookout: int) -> list[list[Frame]]:
    """The stack of each thread, if they can be had."""
    files = list(anonymous_files(pid, _DUMP))
    tgkill = getattr(ctypes.CDLL(None), "tgkill", None)  # it came with glibc 2.30
    if not (files and tgkill and int(read_status(pid)["SigCgt"], 16) >> (_SIGNAL - 1) & 1):
        return []
    for file in files:
        os.truncate(file, 0)
    tgkill(pid, lookout, _SIGNAL)
    await anyio.sleep(0.1)  # nothing says when it has been written
    dump = b"".join(file.read_bytes() for file in files).decode(errors="replace")
    return [
        describe_places(
            (_unescape(file), int(line), _unescape(function))
            for file, line, function in reversed(_PLACE.findall(stack))
        )
        for stack in dump.split("\n\n")
    ]


def read_status(pid: int) -> dict[str, str]:
    lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def _unescape(text: str) -> str:
    return re.sub(
        r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})",
        lambda match: codecs.decode(match[0], "unicode_escape"),
        text,
    )
