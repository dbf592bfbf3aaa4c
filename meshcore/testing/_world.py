"""What all of a simulation's processes share: chance, time, and the record of what happened."""

import gc
import hashlib
import heapq
import itertools
import math
import random
import struct
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NoReturn

import trio

from meshcore._base.loop import TASK_PREFIX, Notifier
from meshcore.testing._faults import FaultPlan, Injector

_RECORD = struct.Struct("<cqd")
_COLLECT_EVERY = 500_000  # steps
# The runtime's own tasks never rest for good, so they say nothing about progress. But these run
# the user's callbacks, or wait out a grace.
_FOREGROUND = tuple(
    TASK_PREFIX + name for name in ("OwnerScope.", "Supervisor.", "DeadLetterQueue.")
)


def is_background(task: trio.lowlevel.Task) -> bool:
    return task.name.startswith(TASK_PREFIX) and not task.name.startswith(_FOREGROUND)


class SpinClock:
    """One process's `Platform.clock`. Virtual time stands still while anything spins.

    So this moves on each time that it is read, by a step that the seed gives it. Now and then it
    jumps, as if the process had lost its core, which keeps the longest `Config.poll` short.
    """

    def __init__(self, world: "World") -> None:
        self._random = random.Random(world.random.getrandbits(64))
        self._step = self._random.choice([40e-6, 150e-6, 1e-3])
        self._now = world.now
        self._spun = 0.0

    def __call__(self) -> float:
        draw = self._random.random()
        self._spun += 2 if draw < 0.03 else draw * self._step
        return self._now() + self._spun


class World(trio.abc.Instrument):
    nursery: trio.Nursery

    def __init__(self, seed: int, faults: FaultPlan, clock: trio.abc.Clock) -> None:
        self.seed = seed
        self.random = random.Random(seed)
        self.now = clock.current_time
        self.faults = Injector(faults, seed, self.now)
        self.last_progress = 0.0
        self.tasks: dict[trio.lowlevel.Task, tuple[int, bool]] = {}  # number, and is_background
        self.steps = 0
        self.most_steps = math.inf
        self.on_too_many_steps: Callable[[], object] = lambda: None
        self._numbers = itertools.count()
        self._digest = hashlib.sha256()
        self._loop_thread = threading.get_ident()
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._callbacks: deque[Callable[[], object]] = deque()
        self._changed = Notifier()

    @property
    def fingerprint(self) -> str:
        return self._digest.hexdigest()[:16]

    def record(self, kind: bytes, number: int) -> None:
        self._digest.update(_RECORD.pack(kind, number, self.now()))

    def chance(self, rate: float) -> bool:
        return rate > 0 and self.random.random() < rate

    def start(self, fn: Callable[[], Awaitable[object]]) -> None:
        self.nursery.start_soon(fn, name=f"{TASK_PREFIX}simulator")

    def at(self, when: float, callback: Callable[[], object]) -> None:
        if when != math.inf:
            heapq.heappush(self._timers, (when, next(self._numbers), callback))
            if self._timers[0][0] == when:
                self._changed.notify()

    def soon(self, callback: Callable[[], object]) -> None:
        """A simulated thread may call this too, since the loop stands still while one runs."""
        self._callbacks.append(callback)
        if threading.get_ident() == self._loop_thread:
            self.wake()

    def wake(self) -> None:
        self._changed.notify()

    async def run(self) -> NoReturn:
        while True:
            with trio.move_on_at(self._timers[0][0] if self._timers else math.inf):
                await (trio.lowlevel.checkpoint() if self._callbacks else self._changed.wait())
            for _ in range(len(self._callbacks)):
                self._callbacks.popleft()()
            while self._timers and self._timers[0][0] <= self.now():
                heapq.heappop(self._timers)[2]()

    def task_spawned(self, task: trio.lowlevel.Task) -> None:
        self.tasks[task] = (next(self._numbers), is_background(task))

    def task_exited(self, task: trio.lowlevel.Task) -> None:
        del self.tasks[task]

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        number, in_background = self.tasks[task]
        self.record(b"t", number)
        if not in_background:
            self.last_progress = self.now()
        self.steps += 1
        if self.steps == self.most_steps:
            self.soon(self.on_too_many_steps)
        if self.steps % _COLLECT_EVERY == 0:
            self.soon(gc.collect)  # finalizers have effects, so they too must keep to the seed
