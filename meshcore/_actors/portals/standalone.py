"""`Portal`: an event loop on a thread, for scripts and notebooks.

This is the side of the threads that call it, and `tasks` is the side of its loop.
- A call gets an outcome even if the loop is ending as it is made (G6).
- Ctrl-C returns only once the call's task has ended, so nothing runs on behind the prompt.
- A block's failure is raised once, by the first call, exit or `close` that can raise it.
"""

import atexit
import contextlib
import contextvars
import functools
import os
import queue
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Literal, Self, TypeVar

import anyio

from meshcore._actors.model.context import portal_var
from meshcore._actors.portals.base import ON_THE_LOOP, BasePortal, Cancelled
from meshcore._actors.portals.tasks import PortalContext, PortalTask
from meshcore._base.errors import InvalidType, InvalidValue, MeshError, UsageError, summarize
from meshcore._base.loop import logger, name_the_loop, threadsafe_scheduler

T = TypeVar("T")

_CLOSED = "this portal has been closed"
_PARTING = 1.0  # at exit, for what is cancelled. Workers end with this process in any case (G1).


class _Wrapped(threading.local):
    def __init__(self) -> None:
        self.contexts: list[PortalContext] = []


class Portal(BasePortal):
    """Lets blocking code use meshcore, on a loop and a thread of the portal's own.

    What it runs is as if written inside the blocks that are open: those from `enter`, and the
    calling thread's from `wrap`. If one of those fails, the call in progress raises that error, or
    else the next does. Ctrl-C cancels the call, waits for it to end, and leaves the blocks open.

    Close it, or use it in a `with` statement. One that is open when Python exits is closed then.
    """

    def __init__(self, *, backend: Literal["trio", "asyncio"] = "trio") -> None:
        if backend not in ("trio", "asyncio"):
            raise InvalidValue(f'backend must be "trio" or "asyncio", not {backend!r}')
        self._entered: list[PortalContext] = []
        self._wrapped = _Wrapped()
        self._tasks: set[PortalTask] = set()
        self._is_closed = False
        self._is_exiting = False
        self._lock = threading.Lock()
        self._pid = os.getpid()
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
        held, value = self._hold(manager, list(self._entered))
        self._entered.append(held)
        return value

    @contextlib.contextmanager
    def wrap(self, manager: AbstractAsyncContextManager[T], /) -> Iterator[T]:
        """Use an async context manager in a `with` statement. A task holds it open meanwhile."""
        held, value = self._hold(manager, self._around())
        (contexts := self._wrapped.contexts).append(held)
        with contextlib.ExitStack() as stack:
            stack.push(functools.partial(self._leave, held))
            stack.callback(contexts.remove, held)
            yield value

    def close(self) -> None:
        """Leave the blocks from `enter`, newest first, and cancel whatever else is running.

        It raises a failure that nothing has raised yet. Closing again does nothing.
        """
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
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
            stack.push(functools.partial(self._leave, held))
        stack.__exit__(kind, error, traceback)

    def _run(self, fn: Callable[[], Awaitable[Any]]) -> Any:
        task = PortalTask(fn, self._around())
        self._perform(task)
        return self._outcome(task)

    def _hold(
        self, manager: AbstractAsyncContextManager[T], around: list[PortalContext]
    ) -> tuple[PortalContext, T]:
        if not hasattr(manager, "__aenter__"):
            raise InvalidType(
                f"expected an async context manager, such as open_procs(4), not {manager!r:.200}"
            )
        self._perform(held := PortalContext(manager, around))
        if not held.was_entered:
            self._outcome(held)
        return held, held.value

    def _around(self) -> list[PortalContext]:
        return self._entered + self._wrapped.contexts

    def _check_usable(self) -> None:
        if self._pid != os.getpid():
            raise UsageError("this portal was made before a fork, and is of no use in the child")
        if self._is_closed:
            raise UsageError(_CLOSED)
        if threading.current_thread() is self._thread:
            raise UsageError(ON_THE_LOOP)

    def _perform(self, task: PortalTask) -> None:
        self._check_usable()
        with self._interruptible(task):
            with self._lock:
                if self._is_closed:
                    raise UsageError(_CLOSED)
                self._tasks.add(task)
                self._call_soon(lambda: self._context.run(self._start, task))
            task.answered.wait()

    @contextlib.contextmanager
    def _interruptible(self, task: PortalTask) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if task in self._tasks:
                self._call_soon(task.cancel)
                task.over.wait()  # a second Ctrl-C gives this up
            raise

    def _outcome(self, task: PortalTask) -> Any:
        error, task.error = task.error, None
        if error is None:
            return task.result
        failing = [held for held in task.around if held.is_failing]
        for held in failing:
            held.over.wait()
        self._entered = [held for held in self._entered if held not in failing]
        error = next((each for each in map(_failure_of, failing) if each is not None), error)
        if isinstance(error, Cancelled):
            if self._is_closed:
                raise UsageError(_CLOSED)
            raise MeshError("this was cancelled, since a block that is open on its portal ended")
        try:
            raise error
        finally:
            del error

    def _leave(
        self, held: PortalContext, kind: object, error: BaseException | None, _: object
    ) -> bool:
        if self._pid != os.getpid():
            return False
        if threading.current_thread() is self._thread:  # the collector has found a generator
            self._call_soon(functools.partial(held.leave, error))
            return False
        with self._interruptible(held):
            self._call_soon(functools.partial(held.leave, error))
            held.over.wait()
        if (failure := _failure_of(held)) is not None and failure is not error:
            raise failure
        return bool(held.result)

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
        self._call_soon(
            lambda: self._context.run(self._group.start_soon, self._leave_all, all_left)
        )
        while self._thread.is_alive() and not all_left.wait(0.1):
            pass
        self._cancel_all()
        self._thread.join(_PARTING)
        for failure in filter(None, map(_failure_of, self._entered)):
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
        name_the_loop()
        self._call_soon = threadsafe_scheduler()
        self._context = contextvars.copy_context()
        async with anyio.create_task_group() as self._group:
            started.put(None)
            await anyio.sleep_forever()

    def _start(self, task: PortalTask) -> None:
        async def run() -> None:
            try:
                await task.run()
            finally:
                self._tasks.remove(task)

        if not self._group.cancel_scope.cancel_called:
            self._group.start_soon(run, name="meshcore portal")

    async def _leave_all(self, all_left: threading.Event) -> None:
        for held in reversed(self._entered):
            held.leave(None)
            while not held.over.is_set():
                await held.changed.wait()
        all_left.set()


def is_exiting(portal: Portal) -> bool:
    """Whether it is being closed because Python exits, so that nobody is there to press Ctrl-C."""
    return portal._is_exiting


def _failure_of(held: PortalContext) -> BaseException | None:
    return None if isinstance(held.error, Cancelled) else held.error
