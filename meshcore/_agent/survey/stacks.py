"""Stacks as a user wants to see them, and getting them out of a process that keeps the GIL."""

import codecs
import contextlib
import ctypes
import faulthandler
import fcntl
import functools
import linecache
import os
import re
import signal
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import BinaryIO

import anyio

from meshcore._agent.survey.board import anonymous_files
from meshcore._agent.survey.reports import Frame

_RUNTIME = ("meshcore", "trio", "anyio", "outcome", "asyncio")
_DEEPEST = 40


def thread_frames(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def is_runtime(file: str) -> bool:
    return file.startswith(_folders()[0])


def is_users(file: str) -> bool:
    """Neither the runtime's nor Python's own. An installed package may well be the user's."""
    is_pythons = file.startswith(_folders()[1]) and not _is_installed(file)
    return not (is_pythons or is_runtime(file))


def describe_frames(frames: Iterable[FrameType]) -> list[Frame]:
    return _describe(
        (frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_qualname)
        for frame in frames
    )


def _describe(places: Iterable[tuple[str, int, str]]) -> list[Frame]:
    """From the first that is the user's. A loop's thread has the code that began it before that."""
    kept: list[tuple[str, int, str]] = []
    for place in places:
        file, _, function = place
        if is_runtime(file) and function.endswith(("unrolled_run", "_run_once")):
            kept.clear()
        elif is_users(file) or (kept and not is_runtime(file) and "contextlib" not in file):
            kept.append(place)
    return [
        Frame(
            _printable(file),
            line,
            _printable(function),
            _printable(linecache.getline(file, line).strip()[:200]),
            not is_users(file) or _is_installed(file),
        )
        for file, line, function in kept[-_DEEPEST:]
    ]


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file


@functools.cache
def _folders() -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The runtime's, and Python's."""
    modules = [sys.modules[name] for name in _RUNTIME if name in sys.modules]
    runtime = tuple(os.path.join(module.__path__[0], "") for module in modules)
    return (*runtime, "<attrs generated"), (sysconfig.get_path("stdlib"), "<frozen ", "<string>")


# faulthandler needs no GIL. The signal for it goes to the lookout's thread alone, so no system call
# of the user's is interrupted; and only while that waits for the GIL, so no stack is changing.

_SIGNAL = signal.SIGRTMAX - 3
_DUMP = "meshcore.stacks"
_PLACE = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_dumps: list[BinaryIO] = []  # one for each node, and faulthandler has the last


@contextlib.contextmanager
def dumping_on_request() -> Iterator[None]:
    if signal.getsignal(_SIGNAL) is not signal.SIG_DFL:  # the program has a use for it
        yield
        return
    with open(os.memfd_create(_DUMP), "wb") as file:
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        _dumps.append(file)
        faulthandler.register(_SIGNAL, file)
        try:
            yield
        finally:
            _dumps.remove(file)
            if _dumps:
                faulthandler.register(_SIGNAL, _dumps[-1])
            else:
                faulthandler.unregister(_SIGNAL)


async def request_dump(pid: int, lookout: str) -> list[list[Frame]]:
    """The stacks of a process, by way of its thread of that name, if they can be had."""
    files = list(anonymous_files(pid, _DUMP))
    for file in files:
        os.truncate(file, 0)
    for _ in range(10 * bool(files)):
        if thread := _asleep_with_a_handler(pid, lookout):
            ctypes.CDLL(None).tgkill(pid, thread, _SIGNAL)
            break
        await anyio.sleep(0.01)
    await anyio.sleep(0.1)  # nothing says when it has been written
    dump = b"".join(file.read_bytes() for file in files).decode(errors="replace")
    return [
        _describe(
            (_unescape(file), int(line), _unescape(function))
            for file, line, function in reversed(_PLACE.findall(stack))
        )
        for stack in dump.split("\n\n")
    ]


def _asleep_with_a_handler(pid: int, name: str) -> int | None:
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):  # a thread has ended
            status = read_status(task)
            is_caught = int(status["SigCgt"], 16) >> (_SIGNAL - 1) & 1
            if status["Name"] == name and status["State"][0] == "S" and is_caught:
                return int(task.name)
    return None


def _unescape(text: str) -> str:
    return re.sub(
        r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})",
        lambda match: codecs.decode(match[0], "unicode_escape"),
        text,
    )


def read_status(folder: Path) -> dict[str, str]:
    lines = (folder / "status").read_text(errors="replace").splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
