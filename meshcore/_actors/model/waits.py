"""The table of tasks that wait while they hold others up. `diagnostics.deadlock` reads it (G6).

A task holds others up if it is a serial handler, a stream's generator or its reader, or an
`on_restart`. Whatever is about to wait says so, and is recorded only if it is in such a task.
- A wait with a deadline is not recorded, since it will end by itself.
- A task waits for one thing at a time, so it has at most one entry.
- The main thread, or an actor's, counts as one task, however many a portal runs for it. Another
  may be a pool's, which leaves a stream for the next to read.
- Edges are worked out only when they are asked for, so a short wait costs next to nothing.
"""

import contextlib
import enum
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextvars import Context, ContextVar
from typing import Any, Protocol

import anyio
import msgspec

from meshcore._actors.model.context import Identity
from meshcore._actors.model.messages import Awaits
from meshcore._base.address import NodeRef
from meshcore._base.loop import Notifier, native

# A task, and the thread that it works for. Its children inherit this, and are not that task.
_stand_in: ContextVar[tuple[object, object]] = ContextVar("meshcore_stand_in", default=(None, None))


def stand_in_for(thread: object) -> None:
    """From now on, this task's waits are that thread's, or with `None` its own."""
    _stand_in.set((thread and native().current_task(), thread))


def thread_behind(task: object, context: Context) -> Any:
    """The thread that `task`, which has that context, stands in for, if any."""
    stand_in, thread = context.get(_stand_in, (None, None))
    return thread if stand_in is task else None


class WaitKind(enum.IntEnum):
    """In a cycle, the least raises `DeadlockError`."""

    ANY_OF = 0  # any one edge will do, so only this wait can tell when all of them are stuck
    ALL_OF = 1
    UNREAD = 2  # a generator, which could only raise into the stream that is not being read


class Edge(msgspec.Struct, frozen=True):
    """One thing that is waited for, and where to ask about it. `Awaits` explains the numbers."""

    node: NodeRef
    awaits: Awaits
    actor: int
    request: int
    count: int
    sentence: str  # reads on from the name of whoever waits


class Blocked(Protocol):
    @property
    def wait_kind(self) -> WaitKind: ...

    def edges(self) -> Iterable[Edge]:
        """What it waits for at this moment."""

    def interrupt(self, error: Exception) -> None:
        """Have the task that waits raise `error`."""


class Wait(msgspec.Struct, eq=False):
    id: int
    waiter: Identity
    what: Blocked
    task: object  # or its thread, if it stands in for one
    running_task: object
    # The rest are the detector's notes.
    age: int = 0  # in ticks
    seen: dict[int, None] = msgspec.field(default_factory=dict)  # the latest probes
    stuck: set[str] = msgspec.field(default_factory=set)  # its edges that are known to be in cycles
    has_timeout: bool | None = None


class Waits:
    def __init__(self) -> None:
        self.by_task: dict[object, Wait] = {}
        self.holders: Counter[object] = Counter()  # tasks that count, besides serial handlers
        self.restarts: dict[tuple[int, int], object] = {}  # by mesh and process: the task
        self.added = Notifier()
        self._running_task = native().current_task
        self._next_id = itertools.count(1).__next__

    def current_task(self) -> object:
        """Or the thread that it stands in for."""
        task, (stand_in, thread) = self._running_task(), _stand_in.get()
        return thread if stand_in is task else task

    def watch(self, waiter: Identity, what: Blocked) -> Wait | None:
        """Note that this task is about to wait. Give what this returns to `unwatch`."""
        task = self.current_task()
        if task is not waiter.serial_task and task not in self.holders:
            return None
        if anyio.current_effective_deadline() != math.inf:
            return None
        wait = self.by_task[task] = Wait(self._next_id(), waiter, what, task, self._running_task())
        self.added.notify()
        return wait

    def unwatch(self, wait: Wait | None) -> None:
        # A failed block unwinds while its thread goes on, so two tasks may wait in its name.
        if wait is not None and self.by_task.get(wait.task) is wait:
            del self.by_task[wait.task]

    def add_holder(self) -> object:
        """Others may now be waiting for this task, which is returned."""
        self.holders[task := self.current_task()] += 1
        return task

    def remove_holder(self, task: object) -> None:
        self.holders[task] -= 1
        if not self.holders[task]:
            del self.holders[task]

    @contextlib.contextmanager
    def holding_back(self, actors: Sequence[tuple[int, int]]) -> Iterator[None]:
        """Messages to these wait for this task, which is their `on_restart`."""
        self.restarts.update(dict.fromkeys(actors, task := self.add_holder()))
        try:
            yield
        finally:
            self.remove_holder(task)
            self.restarts = {key: it for key, it in self.restarts.items() if it is not task}
