"""The way from an actor's threads to its event loop.

Each use starts a task in the actor's own task group, as a stand-in for the job that is blocked.
- Cancelling the job cancels that task, and the thread then sees `Cancelled`.
- While a serial handler waits here, that task counts as the handler, for finding deadlocks (G6).
- Once the actor has ended, no task is started, and every use raises `Cancelled`.
"""

import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from meshcore._actors.model.context import CARRIED, Identity, contexts_var
from meshcore._actors.model.spans import carry_trace
from meshcore._actors.model.waits import stand_in_for
from meshcore._actors.portals.base import ON_THE_LOOP, BasePortal, Cancelled
from meshcore._actors.portals.threads import Job, job_var, own_thread
from meshcore._base.errors import UsageError, lone
from meshcore._base.loop import no_stray_cancellation
from meshcore._memory.streams import current_contexts
from meshcore._transport.reactor import Reactor
from meshcore.abc import Handoff, ThreadRunner

T = TypeVar("T")


class ActorPortal(BasePortal):
    """What `current_actor().portal` gives.

    Once the message that the thread is handling has been cancelled, its methods raise a
    `BaseException` that should be left to propagate.
    """

    def __init__(
        self,
        threads: ThreadRunner,
        group: TaskGroup,
        identity: Identity,
        on_error: Callable[[Exception], None],
    ) -> None:
        self._threads = threads
        self._group: TaskGroup | None = group
        self._identity = identity
        self._on_error = on_error
        self._loop_thread = threading.get_ident()
        self._context = contextvars.copy_context()

    def _run(self, fn: Callable[[], Awaitable[Any]], reactor: Reactor | None = None) -> Any:
        job, actor, thread = job_var.get() or Job(), self._identity, own_thread()
        is_serial = thread and job_var.get() is not None and actor.serial_task is not None
        is_a_method = reactor is not None

        async def call() -> Any:
            displaced = actor.serial_task
            with anyio.CancelScope() as scope:
                job.scopes[scope] = None
                if is_serial:  # the serial handler is this thread, for as long as it waits
                    actor.serial_task = thread
                try:
                    if not job.is_stopped:
                        return await fn()
                    if is_a_method:  # as in async code, where `aclose` then closes at once
                        scope.cancel()
                        with contextlib.suppress(Exception):  # the cancellation outranks it
                            await fn()
                finally:
                    del job.scopes[scope]
                    if is_serial:
                        actor.serial_task = displaced
            raise Cancelled

        return _take(self._start(call, reactor))

    @contextlib.contextmanager
    def _wrap(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        job, entered = job_var.get() or Job(), self._threads.handoff()
        holder = _Holder(manager, job, entered, self._on_error)
        ended = self._start(holder.run)
        value = _take(entered)
        try:
            yield value
        except BaseException as error:
            self._note_contexts()
            self._threads.call_soon(lambda error=error: holder.leave(error))  # type: ignore[misc]
            if not _take(ended):
                raise
        else:
            self._note_contexts()
            self._threads.call_soon(holder.leave)
            _take(ended)
        finally:
            job.failed_blocks.discard(holder)

    def _start(self, fn: Callable[[], Awaitable[Any]], reactor: Reactor | None = None) -> Handoff:
        """Run `fn` in a task. Its outcome comes to the handoff, whatever happens."""
        if threading.get_ident() == self._loop_thread:
            raise UsageError(ON_THE_LOOP)
        self._note_contexts()
        outcome, thread = self._threads.handoff(), own_thread()
        values = [var.get(self._context.get(var)) for var in CARRIED]
        adopt_trace = carry_trace()

        async def task() -> None:
            stand_in_for(thread)
            adopt_trace()
            for var, value in zip(CARRIED, values, strict=True):
                var.set(value)
            try:
                outcome.put((await fn(), None))
            except anyio.get_cancelled_exc_class():
                outcome.put((None, Cancelled()))
                raise
            except BaseException as error:
                outcome.put((None, error))

        def spawn() -> None:
            if self._group is None:
                outcome.put((None, Cancelled()))
            else:
                self._context.run(self._group.start_soon, task)

        if self._group is None:
            raise Cancelled
        (reactor.soon_from_thread if reactor else self._threads.call_soon)(spawn)
        return outcome

    def _note_contexts(self) -> None:
        if job_var.get() is None:
            contexts_var.set(current_contexts())
        else:
            self._identity.contexts = current_contexts()


def close_portal(portal: ActorPortal) -> None:
    """For when its actor has ended. It is no method, since users hold the portal."""
    portal._group = None


def _take(handoff: Handoff) -> Any:
    result, error = handoff.get()
    if error is None:
        return result
    try:
        raise error
    finally:
        del error


class _Holder:
    """The task behind `ActorPortal.wrap`."""

    def __init__(
        self,
        manager: AbstractAsyncContextManager[Any],
        job: Job,
        entered: Handoff,
        on_error: Callable[[Exception], None],
    ) -> None:
        self._manager = manager
        self._job = job
        self._entered = entered
        self._on_error = on_error
        self._error: BaseException | None = None
        self._left: anyio.Event | None = None

    def leave(self, error: BaseException | None = None) -> None:
        assert self._left is not None
        self._error = error
        self._left.set()

    async def run(self) -> bool:
        """Whether the manager swallowed the thread's exception."""
        self._left, job, inside = anyio.Event(), self._job, False
        try:
            with anyio.CancelScope() as scope, no_stray_cancellation():
                job.scopes[scope] = None
                if job.is_stopped:
                    raise Cancelled
                async with self._manager as value:
                    del job.scopes[scope]
                    inside = True
                    self._entered.put((value, None))
                    await self._left.wait()
                    if self._error is not None:
                        raise self._error
            if not inside:
                raise Cancelled
        except BaseException as error:
            if not inside:
                cancelled = isinstance(error, anyio.get_cancelled_exc_class())
                self._entered.put((None, Cancelled() if cancelled else error))
            elif lone(error) is self._error:
                return False
            elif isinstance(error, Exception) and not self._left.is_set():
                # It failed by itself. If the code that entered it is still running, cancel that,
                # as its own body would be. Otherwise the actor holds it, so the actor fails.
                job.fail_block(self) if not job.done else self._on_error(error)
            raise
        return True
