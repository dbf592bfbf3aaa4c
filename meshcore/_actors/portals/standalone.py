"""Portals that have an event loop of their own, on a thread: `Portal`, and that of a plain `with`.

- Closing one ends its tasks and its thread (G1).
- One that is open when Python exits leaves its blocks then, as far as they make progress.
"""

import atexit
import contextlib
import contextvars
import functools
import os
import queue
import threading
from collections.abc import Callable, Coroutine, Iterator, MutableMapping
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Literal, Self, TypeVar
from weakref import WeakKeyDictionary

import anyio

from meshcore._actors.model.context import portal_var
from meshcore._actors.portals.deadlines import BoundedBlock
from meshcore._actors.portals.loops import BLOCK_ENDED, LoopPortal, failure_of
from meshcore._actors.portals.tasks import PortalContext
from meshcore._base.errors import InvalidValue, summarize
from meshcore._base.loop import logger

T = TypeVar("T")

_PARTING = 1.0  # at exit, for what is cancelled. Workers end with this process in any case (G1).


class Portal(LoopPortal):
    """Lets blocking code use meshcore, on a loop and a thread of the portal's own.

    What it runs is as if written inside the blocks that are open: those from `enter`, and the
    calling thread's from `wrap`. If one of those fails, the call in progress raises that error, or
    else the next does. Ctrl-C cancels the call, waits for it to end, and leaves the blocks open.

    A plain `with open_procs(...)` uses it too, inside `with Portal()` or after an `enter`.

    Close it, or use it in a `with` statement. One that is open when Python exits is closed then.
    """

    _CLOSED = "this portal has been closed"

    def __init__(self, *, backend: Literal["trio", "asyncio"] = "trio") -> None:
        if backend not in ("trio", "asyncio"):
            raise InvalidValue(f'backend must be "trio" or "asyncio", not {backend!r}')
        super().__init__()
        self._bounded: MutableMapping[PortalContext, BoundedBlock[Any]] = WeakKeyDictionary()
        self._is_exiting = False
        started: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        main = functools.partial(contextvars.Context().run, self._main, backend, started)
        # A daemon, or Python would wait for it before it ran `_at_exit`.
        self._thread = threading.Thread(target=main, name="meshcore portal", daemon=True)
        self._thread.start()
        if (error := started.get()) is not None:
            raise error
        atexit.register(self._at_exit)

    def enter(self, manager: AbstractAsyncContextManager[T], /) -> T:
        """Enter an async context manager, and stay inside until `close`, or until it fails.

        Since it may outlast them, it is not inside any block from `wrap`.
        """
        block = BoundedBlock(manager)
        held, value = self._hold(block.open(), list(self._entered))
        self._bounded[held] = block
        self._entered.append(held)
        self._enclose()
        return value

    def close(self) -> None:
        """Leave the blocks from `enter`, newest first, and cancel whatever else is running.

        It raises a failure that nothing has raised yet. Closing again does nothing.
        """
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        self._enclose()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._is_closed or self._pid != os.getpid():
            return
        self._check_usable()
        stack = contextlib.ExitStack()
        stack.callback(self._stop)
        entered, self._entered = self._entered, []
        for held in entered:
            self._bounded[held].leaving()
            stack.push(functools.partial(self._leave, held))
        stack.__exit__(kind, error, traceback)

    def _stop(self) -> None:
        atexit.unregister(self._at_exit)
        self._cancel_all()
        self._thread.join()

    def _cancel_all(self) -> None:
        with self._lock:
            self._is_closed = True
        self._call_soon(self._group.cancel_scope.cancel)

    def _at_exit(self) -> None:
        """Leave the blocks as `close` would, except that a stuck cast cannot hang the process."""
        if self._pid != os.getpid():
            return
        self._is_exiting, all_left = True, threading.Event()
        blocks = self._around()  # the main thread has ended, so those that it holds count too
        self._call_soon(
            lambda: self._context.run(self._group.start_soon, self._leave_all, blocks, all_left)
        )
        while self._thread.is_alive() and not all_left.wait(0.1):
            pass
        self._cancel_all()
        self._thread.join(_PARTING)
        for failure in filter(None, map(failure_of, blocks)):
            logger.error("a portal's block had failed: %s", summarize(failure))

    # On the loop's thread

    def _main(self, backend: str, started: "queue.SimpleQueue[BaseException | None]") -> None:
        try:
            anyio.run(self._serve, started, backend=backend)
        except BaseException as error:
            started.put(error)
            if hasattr(self, "_group"):
                raise
        finally:
            with self._lock:
                self._is_closed = True
            for task in list(self._tasks):  # asked for as the loop was ending
                task.end()

    async def _serve(self, started: "queue.SimpleQueue[BaseException | None]") -> None:
        portal_var.set(self)
        self._attach()
        async with anyio.create_task_group() as self._group:
            started.put(None)
            await anyio.sleep_forever()

    def _start(self, fn: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if not self._group.cancel_scope.cancel_called:
            self._group.start_soon(fn, name="meshcore portal")

    async def _leave_all(self, blocks: list[PortalContext], all_left: threading.Event) -> None:
        for held in reversed(blocks):
            held.leave(None)
            while not held.over.is_set():
                await held.changed.wait()
        all_left.set()


class ImplicitPortal(Portal):
    """That of an outermost plain `with`. It closes as the last block on it is left."""

    _CLOSED = BLOCK_ENDED

    def __init__(self) -> None:
        super().__init__()
        self._blocks = 0

    @contextlib.contextmanager
    def _wrap(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        self._count(+1)
        try:
            with super()._wrap(manager) as value:
                yield value
        finally:
            is_last = not self._count(-1)
            if is_last and threading.get_ident() != self._loop_thread:
                self.close()
            elif is_last:  # the collector is leaving it, and cannot wait here
                self._call_soon(lambda: self._context.run(self._start, self._close_when_left))

    async def _close_when_left(self) -> None:
        for held in [task for task in self._tasks if isinstance(task, PortalContext)]:
            while not held.over.is_set():
                await held.changed.wait()
        atexit.unregister(self._at_exit)
        self._cancel_all()

    def _count(self, change: int) -> int:
        with self._lock:
            self._blocks += change
            return self._blocks


def is_exiting(portal: Portal) -> bool:
    """Whether it is being closed because Python exits, so that nobody is there to press Ctrl-C."""
    return portal._is_exiting
