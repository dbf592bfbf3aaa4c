"""Telling when a simulated program can make no more progress, and who waits for what."""

import math
import sys
from types import FrameType

import trio

from meshcore import MeshError
from meshcore._actors.diagnostics.activities import frames_of
from meshcore._actors.model.context import actor_name
from meshcore._actors.model.waits import thread_behind
from meshcore._base.waits import find_wait
from meshcore.testing._processes import process_var
from meshcore.testing._trio import deadline_of
from meshcore.testing._world import World

_LIBRARIES = {"meshcore", "trio", "anyio", "outcome", *sys.stdlib_module_names}


class Stuck(MeshError):
    """A simulated program can make no more progress. The text says who waits for what."""


def has_a_deadline(world: World) -> bool:
    return any(
        not in_background and math.isfinite(deadline_of(task))
        for task, (_, in_background) in world.tasks.items()
    )


def describe(world: World) -> Stuck:
    lines = []
    for task in world.tasks:
        process = task.context.get(process_var)
        if process is not None and process.code is None and (line := _describe_task(task)):
            lines.append(f"  {actor_name(task.context) or 'the program'} {line}")
    shown = lines[:50] + [f"  and {len(lines) - 50} more"] * (len(lines) > 50)
    return Stuck("\n".join(["no task can make progress:", *shown]))


def _describe_task(task: trio.lowlevel.Task) -> str | None:
    frames = list(task.iter_await_frames())
    thread = thread_behind(task, task.context)
    if thread and find_wait([frame for frame, _ in frames]):  # it does not just hold a block open
        frames[:0] = [(frame, frame.f_lineno) for frame in frames_of(thread.ident)]
    users = [at for at, (frame, _) in enumerate(frames) if _is_users(frame)]
    if not users:
        return None
    (frame, line), inner = frames[users[-1]], [frame for frame, _ in frames[users[-1] + 1 :]]
    if waiting := find_wait(inner):
        what = waiting.text
    else:
        what = f"waits in {inner[0].f_code.co_qualname}" if inner else "waits"
    return f"{what}, at {frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"


def _is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
