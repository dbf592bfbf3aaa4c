"""Simulated threads: real ones, of which only one runs at a time, and never beside the loop.

Each has a task that hands it the baton when it can run. So trio's seeded scheduler decides the
order, and a thread runs in no virtual time until it next blocks on a handoff.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import trio

from meshcore._base.loop import Notifier
from meshcore.abc import Handoff, ThreadRunner
from meshcore.testing._world import World

_current = threading.local()


class _Thread:
    def __init__(self, world: World, fn: Callable[[], object], name: str) -> None:
        self.can_run: Callable[[], bool] = lambda: True
        self.changed = Notifier()
        self._world = world
        self._fn = fn
        self._go, self._stopped = threading.Lock(), threading.Lock()  # each is released in turn
        self._go.acquire()
        self._stopped.acquire()
        self._finished = False
        self._doomed = False
        self._thread = threading.Thread(target=self._main, name=name, daemon=True)

    async def run(self) -> None:
        self._thread.start()
        try:
            while not self._finished:
                await trio.lowlevel.checkpoint()
                while not self.can_run():
                    await self.changed.wait()
                self._give_turn()
        finally:
            self._doomed = True  # the simulation is over
            while not self._finished:
                self._give_turn()
            self._thread.join()

    def block_until(self, can_run: Callable[[], bool]) -> None:
        self.can_run = can_run
        if not self._doomed:
            self._stopped.release()
            self._go.acquire()
        if self._doomed:
            raise SystemExit

    def _give_turn(self) -> None:
        self._go.release()
        self._stopped.acquire()
        self._world.wake()

    def _main(self) -> None:
        _current.thread = self
        self._go.acquire()
        try:
            if not self._doomed:
                self._fn()
        except SystemExit:
            pass
        finally:
            self._finished = True
            self._stopped.release()


class ThreadWait:
    """Where a simulated thread blocks, for something that another thread or the loop will do."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._waiter: _Thread | None = None

    def block_until(self, can_run: Callable[[], bool]) -> None:
        self._waiter = getattr(_current, "thread", None)
        if self._waiter is None:
            raise RuntimeError("in a simulation, only an actor's own thread can use its portal")
        self._waiter.block_until(can_run)

    def wake(self) -> None:
        if self._waiter is not None:
            self._world.soon(self._waiter.changed.notify)


class _Handoff:
    def __init__(self, world: World) -> None:
        self._items: deque[Any] = deque()
        self._wait = ThreadWait(world)

    def put(self, item: Any, /) -> None:
        self._items.append(item)
        self._wait.wake()

    def get(self) -> Any:
        self._wait.block_until(lambda: bool(self._items))
        return self._items.popleft()


class SimThreads(ThreadRunner):
    def __init__(self, world: World) -> None:
        self._world = world

    def start(self, fn: Callable[[], object], name: str, on_exit: Callable[[], object]) -> None:
        async def run() -> None:
            await _Thread(self._world, fn, name).run()
            on_exit()

        self._world.start(run)

    def handoff(self) -> Handoff:
        return _Handoff(self._world)

    def now(self) -> float:
        return self._world.now()

    def call_soon(self, callback: Callable[[], object]) -> None:
        self._world.soon(callback)
