"""Stacks as a user wants to see them."""

import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterable
from types import FrameType
from typing import TypeAlias

import msgspec

from meshcore._agent.introspection.reports import Frame, ProcessReport

_RUNTIME = ("meshcore", "trio", "anyio", "outcome", "asyncio")
_DEEPEST = 40

Place: TypeAlias = tuple[str, int, str]  # a file, a line and a function


def thread_frames(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def is_runtime(file: str) -> bool:
    return file.startswith(_folders()[0])


@functools.lru_cache(4096)
def is_users(file: str) -> bool:
    """Neither the runtime's nor Python's own. An installed package may well be the user's."""
    is_pythons = file.startswith(_folders()[1]) and not is_installed(file)
    return not (is_pythons or is_runtime(file))


def places_of(frames: Iterable[FrameType]) -> tuple[Place, ...]:
    """The runtime's lines are never shown, and cost more than the rest to find."""
    return tuple(
        (
            file := it.f_code.co_filename,
            0 if is_runtime(file) else it.f_lineno or 0,
            it.f_code.co_qualname,
        )
        for it in frames
    )


def describe_places(places: Iterable[Place]) -> list[Frame]:
    """From the first that is the user's. A loop's thread has the code that began it before that."""
    kept: list[Place] = []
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
            "",
            not is_users(file) or is_installed(file),
        )
        for file, line, function in kept[-_DEEPEST:]
    ]


def add_sources(stack: list[Frame]) -> list[Frame]:
    """In place. It reads files, so it is not for a loop that runs actors."""
    for at, frame in enumerate(stack):
        source = linecache.getline(frame.file, frame.line).strip()[:200]
        stack[at] = msgspec.structs.replace(frame, source=_printable(source))
    return stack


def add_all_sources(report: ProcessReport) -> ProcessReport:
    activities = (it for actor in report.actors for it in actor.activities)
    stacks = {id(stack): stack for it in activities for stack in (it.stack, *it.other_stacks)}
    for stack in stacks.values():  # activities that are at one place share theirs
        add_sources(stack)
    return report


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file


@functools.cache
def _folders() -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The runtime's, and Python's."""
    modules = [sys.modules[name] for name in _RUNTIME if name in sys.modules]
    runtime = tuple(os.path.join(module.__path__[0], "") for module in modules)
    return (*runtime, "<attrs generated"), (sysconfig.get_path("stdlib"), "<frozen ", "<string>")
