"""The way to an event loop from threads that are no actor's. `tasks` is the side of the loop.

- A call gets an outcome even if the loop is ending as it is made (G6).
- Ctrl-C returns only once the call's task has ended, so nothing runs on behind the prompt.
- A block's failure is raised once, by the first call, exit or `close` that can raise it.
- A plain `with` that names no loop goes to that of the thread's innermost open block.
"""

import contextlib
import contextvars
import functools
import os
import sys
import threading
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar, TypeVar

import anyio

from meshcore._actors.portals.base import ON_THE_LOOP, BasePortal, Cancelled
from meshcore._actors.portals.tasks import PortalContext, PortalTask
from meshcore._base.errors import MeshError, UsageError
from meshcore._base.loop import name_the_loop, native, threadsafe_scheduler
from meshcore._transport.reactor import Reactor

T = TypeVar("T")

BLOCK_ENDED = "this handle was used after the block that it belongs to had ended"
_CALLS_PER_TURN = 8  # at most, since some methods have no checkpoint


class _Wrapped(threading.local):
    def __init__(self) -> None:
        self.contexts: list[PortalContext] = []


class _Enclosing(threading.local):
    def __init__(self) -> None:
        self.portals: list[LoopPortal] = []


_enclosing = _Enclosing()


class LoopPortal(BasePortal):
    _CLOSED: ClassVar[str] = BLOCK_ENDED

    def __init__(self) -> None:
        self._entered: list[PortalContext] = []
        self._wrapped = _Wrapped()
        self._tasks: dict[PortalTask, None] = {}
        self._methods = 0  # of handles, that are running
        self._is_lingering = False  # a task has finished a call, and is polling for the next
        self._next: tuple[PortalTask, Reactor] | None = None
        self._is_closed = False
        self._lock = threading.RLock()  # a signal handler may make a call within another
        self._pid = os.getpid()

    def _attach(self) -> None:
        """On the loop, before any use."""
        self._loop_thread = threading.get_ident()
        self._call_soon = threadsafe_scheduler()
        self._context = contextvars.copy_context()
        self._context.run(name_the_loop)

    @abstractmethod
    def _start(self, fn: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """On the loop: run `fn` in a new task."""

    def _take(self, task: PortalTask, reactor: Reactor | None) -> None:
        if task.over.is_set():
            return
        task.is_taken = True
        if reactor and self._is_lingering and self._next is None:
            self._next = task, reactor
        else:
            self._context.run(self._start, functools.partial(self._see_through, task, reactor))

    async def _see_through(self, task: PortalTask | None, reactor: Reactor | None) -> None:
        """A task and its scope cost as much as a call, so these take the next, if that is soon."""
        count = 0
        with anyio.CancelScope() as scope:
            while task is not None:
                await self._run_task(task, scope, is_a_method=reactor is not None)
                task, count = None, count + 1
                if reactor is not None and not (self._is_lingering or scope.cancel_called):
                    task, reactor = await self._linger(reactor, count % _CALLS_PER_TURN == 0)

    async def _run_task(
        self, task: PortalTask, scope: anyio.CancelScope, is_a_method: bool
    ) -> None:
        self._methods += is_a_method
        try:
            await task.run(scope)
        finally:
            self._methods -= is_a_method
            del self._tasks[task]

    async def _linger(
        self, reactor: Reactor, owes_a_turn: bool
    ) -> tuple[PortalTask | None, Reactor | None]:
        self._is_lingering = True
        try:
            if not (owes_a_turn or self._methods):
                reactor.yield_to_thread(lambda: self._next)
            await reactor.poll_inline(lambda: self._next)
            return self._next or (None, None)
        finally:
            self._is_lingering, self._next = False, None

    def _enclose(self) -> None:
        """Be this thread's innermost portal from now until it is closed."""
        if enclosing_portal() is not self:
            _enclosing.portals.append(self)

    @contextlib.contextmanager
    def _wrap(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        held, value = self._hold(manager, self._around())
        contexts, portals = self._wrapped.contexts, _enclosing.portals  # another thread may leave
        with contextlib.ExitStack() as stack:
            stack.push(functools.partial(self._leave, held))
            contexts.append(held)
            stack.callback(contexts.remove, held)
            portals.append(self)
            stack.callback(_remove_last, portals, self)
            yield value

    def _run(self, fn: Callable[[], Awaitable[Any]], reactor: Reactor | None = None) -> Any:
        task = PortalTask(fn, self._around())
        self._perform(task, reactor)
        return self._outcome(task)

    def _hold(
        self, manager: AbstractAsyncContextManager[T], around: list[PortalContext]
    ) -> tuple[PortalContext, T]:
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
            raise UsageError(self._CLOSED)
        if threading.get_ident() == self._loop_thread:
            raise UsageError(ON_THE_LOOP)

    def _perform(self, task: PortalTask, reactor: Reactor | None = None) -> None:
        self._check_usable()
        call_soon = reactor.soon_from_thread if reactor else self._call_soon
        try:
            with self._lock:
                if self._is_closed:
                    raise UsageError(self._CLOSED)
                self._tasks[task] = None
                call_soon(functools.partial(self._take, task, reactor))
            task.answered.wait()
        except BaseException:
            self._interrupt(task)
            raise

    def _interrupt(self, task: PortalTask) -> None:
        def on_the_loop() -> None:
            task.interrupt()
            if not (task.is_taken or task.over.is_set()):  # it was never handed over
                del self._tasks[task]
                task.end()

        if task in self._tasks:
            self._call_soon(on_the_loop)
            try:
                task.over.wait()
            except BaseException:  # another Ctrl-C gives this up
                self._call_soon(task.interrupt)
                raise

    def _outcome(self, task: PortalTask) -> Any:
        error, task.error = task.error, None
        if error is None:
            return task.result
        failing = [held for held in task.around if held.is_failing]
        for held in failing:
            held.over.wait()
        self._entered = [held for held in self._entered if held not in failing]
        error = next((each for each in map(failure_of, failing) if each is not None), error)
        if isinstance(error, Cancelled):
            if self._is_closed:
                raise UsageError(self._CLOSED)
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
        if threading.get_ident() == self._loop_thread:  # the collector has found a generator
            self._call_soon(functools.partial(held.leave, error))
            return False
        try:
            self._call_soon(functools.partial(held.leave, error))
            held.over.wait()
        except BaseException:
            self._interrupt(held)
            raise
        if (failure := failure_of(held)) is not None and failure is not error:
            raise failure
        return bool(held.result)


class GuestPortal(LoopPortal):
    """On a loop that the user runs. It is made there, and ends with the block that made it (G1).

    Its tasks are in no group, since that block may have none, but none outlasts `close` by more
    than its own cancellation takes.
    """

    def __init__(self) -> None:
        super().__init__()
        self._attach()

    def close(self) -> None:
        """The loop may never turn again, so the threads are not left to wait for their tasks."""
        with self._lock:
            self._is_closed = True
        for task in list(self._tasks):
            if not task.over.is_set():
                task.cancel()
                task.error = UsageError(BLOCK_ENDED)
                task.end()

    def _start(self, fn: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if self._is_closed:
            return
        options = {"name": "meshcore portal", "context": contextvars.copy_context()}
        if native().name == "trio":
            sys.modules["trio"].lowlevel.spawn_system_task(fn, **options)
        else:  # its cancel scope, which `_tasks` leads to, keeps the task from being collected
            # Not by the loop's factory: an eager one would run it here, inside the reactor's turn.
            sys.modules["asyncio"].Task(fn(), **options)


def enclosing_portal() -> LoopPortal | None:
    portals = _enclosing.portals
    while portals and (portals[-1]._is_closed or portals[-1]._pid != os.getpid()):
        portals.pop()
    return portals[-1] if portals else None


def failure_of(held: PortalContext) -> BaseException | None:
    return None if isinstance(held.error, Cancelled) else held.error


def _remove_last(portals: list[LoopPortal], portal: LoopPortal) -> None:
    if portal in portals:
        del portals[-1 - portals[::-1].index(portal)]
