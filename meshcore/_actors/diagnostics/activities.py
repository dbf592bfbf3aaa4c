"""Where a user's tasks are, and what they wait for.

A task that only waits for other tasks, as in `gather` or at a nursery's end, is not where anything
is stuck. Its frames go on top of each of theirs, as if it had called them.
"""

import functools
import gc
import sys
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

from meshcore._actors.diagnostics.tasks import TaskView
from meshcore._actors.portals.tasks import PortalTask
from meshcore._actors.portals.threads import ActorThread
from meshcore._agent.introspection.reports import Activity, Frame
from meshcore._agent.introspection.stacks import (
    Place,
    describe_places,
    is_users,
    places_of,
    thread_frames,
)
from meshcore._base.loop import is_background
from meshcore._base.waits import Waiting, find_wait

_MOST_STACKS = 4


class _Interest(NamedTuple):
    """How much a stack has to tell. The greater has more."""

    is_running: bool
    has_a_wait: bool
    is_users_child: bool
    depth: int


class Describer:
    """For one report. Every task is to be added before any is described."""

    def __init__(self, loop_thread: int) -> None:
        self.stack_at: Callable[[tuple[Place, ...]], list[Frame]] = functools.cache(describe_places)
        self._loop_thread = loop_thread
        self._waiters: dict[object, TaskView] = {}  # by the task that each waits for
        self._shown_below: set[object] = set()  # waiters whose children speak for them

    def add(self, task: TaskView) -> None:
        frames = task.frames
        inner = _below_the_users(frames)
        if len(inner) < len(frames) and not any(map(_is_meshcores, inner)):
            self._waiters |= dict.fromkeys(task.awaited(inner), task)

    def link(self, task: TaskView) -> None:
        """For each task, once all have been added. In a ring, each speaks for itself."""
        waiters = self.waiters_of(task)
        is_a_ring = task.task in (each.task for each in waiters)
        if waiters and not is_a_ring and not any(map(is_background, task.frames)):
            self._shown_below.add(waiters[0].task)

    def waiters_of(self, task: TaskView) -> list[TaskView]:
        """The one that waits for it, the one that waits for that, and so on."""
        found: dict[object, TaskView] = {}
        while (waiter := self._waiters.get(task.task)) and waiter.task not in found:
            found[waiter.task] = task = waiter
        return list(found.values())

    def waits_for_children(self, task: TaskView) -> bool:
        return task.task in self._shown_below

    def describe(self, tasks: list[TaskView]) -> Activity:
        """Its `stack` is that of the task which has the most to tell."""
        found: dict[tuple[Place, ...], _Interest] = {}
        waits: list[Waiting] = []
        for task in [it for it in tasks if not self.waits_for_children(it)] or tasks:
            frames, waiting = self._frames_and_wait(task)
            waits += [waiting] if waiting else []
            own = _without_the_loop(places_of(frames), task)
            places = self._places_above(task) + own
            is_users_child = task.task in self._waiters and any(
                is_users(file) for file, _, _ in own
            )
            if depth := sum(is_users(file) for file, _, _ in places):
                found[places] = _Interest(task.is_running, bool(waiting), is_users_child, depth)
        ranked = sorted(found, key=lambda it: (found[it], it), reverse=True)
        others = [it for it in ranked[1:] if found[it].is_users_child and not found[it].has_a_wait]
        return Activity(
            blocks_loop=any(task.is_running for task in tasks),
            stack=self.stack_at(ranked[0]) if ranked else [],
            waits=[each for each in waits if each.speaks_for_caller] or waits,
            other_stacks=list(map(self.stack_at, others[: _MOST_STACKS - 1])),
        )

    def _frames_and_wait(self, task: TaskView) -> tuple[list[FrameType], Waiting | None]:
        frames = task.frames
        if task.is_running:
            return frames_of(self._loop_thread), None
        if thread := _thread_waited_for(frames):
            return frames + frames_of(thread), None
        return frames_of(_caller_of(frames)) + frames, _wait_of(frames)

    def _places_above(self, task: TaskView) -> tuple[Place, ...]:
        waiters = (each for each in reversed(self.waiters_of(task)) if each.task is not task.task)
        return places_of(frame for each in waiters for frame in each.frames)


def _without_the_loop(places: tuple[Place, ...], task: TaskView) -> tuple[Place, ...]:
    """A running task's are its thread's, which begin with whatever started the loop."""
    if task.is_running:
        code = task.coroutine.cr_code
        roots = (
            at for at, it in enumerate(places) if it[::2] == (code.co_filename, code.co_qualname)
        )
        return places[next(roots, 0) :]
    return places


def frames_of(thread: int | None) -> list[FrameType]:
    """With no collection, whose finalizers could let that thread run while 3.11 reads it."""
    if not thread:
        return []
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return thread_frames(sys._current_frames().get(thread))
    finally:
        if was_enabled:
            gc.enable()


def _below_the_users(frames: list[FrameType]) -> list[FrameType]:
    users = [at for at, frame in enumerate(frames) if is_users(frame.f_code.co_filename)]
    return frames[users[-1] + 1 :] if users else frames


def _is_meshcores(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith("meshcore."))


def _wait_of(frames: list[FrameType]) -> Waiting | None:
    """Only what the innermost of the user's frames is in counts."""
    inner = _below_the_users(frames)
    if len(inner) == len(frames) and any(map(is_background, frames)):
        return None
    return find_wait(inner)


def _thread_waited_for(frames: list[FrameType]) -> int | None:
    waiting = (frame for frame in frames if frame.f_code is ActorThread.run.__code__)
    return next((frame.f_locals["self"].ident for frame in waiting), None)


def _caller_of(frames: list[FrameType]) -> int:
    """The thread that waits for a portal's task, if this is one."""
    errands = (
        frame.f_locals["self"] for frame in frames if frame.f_code is PortalTask.run.__code__
    )
    return next((each.caller for each in errands if not each.answered.is_set()), 0)


def is_a_public_call(task: TaskView) -> bool:
    """As in `start_soon(mesh.call, ...)`, which has no frame of the user's."""
    name = next((frame.f_code.co_name for frame in task.frames if _is_meshcores(frame)), "_")
    return name == "__call__" or not name.startswith("_")
