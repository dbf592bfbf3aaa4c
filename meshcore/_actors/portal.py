"""The way from blocking code to the event loop."""

import contextlib
import contextvars
import threading
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterator,
)
from contextlib import AbstractAsyncContextManager
from typing import Any, ParamSpec, TypeVar, cast, overload

import anyio
from anyio.abc import TaskGroup

from meshcore._actors.context import CARRIED, contexts_var
from meshcore._actors.sender import Sender
from meshcore._actors.threads import Job, job_var
from meshcore._base.errors import UsageError, lone
from meshcore._base.loop import Signal, call_either, native, no_stray_cancellation
from meshcore._memory.gpu import current_contexts
from meshcore.abc import Handoff, ThreadRunner

P = ParamSpec("P")
T = TypeVar("T")


class Cancelled(BaseException):
    """Unwinds blocking code whose call was cancelled, or whose actor is stopping."""


class Portal:
    """Lets a thread run async code on its actor's loop. Get it from `current_actor().portal`.

    Once the message that the thread is handling has been cancelled, these methods raise a
    `BaseException` that should be left to propagate.
    """

    def __init__(
        self,
        threads: ThreadRunner,
        group: TaskGroup,
        sender: Sender,
        on_error: Callable[[Exception], None],
    ) -> None:
        self._threads = threads
        self._group: TaskGroup | None = group
        self._sender = sender
        self._on_error = on_error
        self._loop_thread = threading.get_ident()
        self._context = contextvars.copy_context()

    @overload
    def run(self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def run(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` on the loop, wait for it, and give its result."""
        job, sender = job_var.get() or Job(), self._sender
        has_turn = job_var.get() is not None and sender.turn is not None

        async def call() -> Any:
            turn = sender.turn
            with anyio.CancelScope() as scope:
                job.scopes[scope] = None
                if has_turn:  # the serial handler is this task, for as long as it waits
                    sender.turn = native().current_task()
                try:
                    if not job.cancelled:
                        return await call_either(fn, *args, **kwargs)
                finally:
                    del job.scopes[scope]
                    if has_turn:
                        sender.turn = turn
            raise Cancelled

        return _take(self._start(call))

    @contextlib.contextmanager
    def wrap(self, manager: AbstractAsyncContextManager[T], /) -> Iterator[T]:
        """Use an async context manager in a `with` statement. A task holds it open meanwhile."""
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

    def iterate(self, iterable: AsyncIterable[T], /) -> Iterator[T]:
        """Use an async iterable in a `for` statement."""
        with self.wrap(_pulling(iterable)) as pull:
            while (item := self.run(pull)) is not _END:
                yield item

    def _start(self, fn: Callable[[], Awaitable[Any]]) -> Handoff:
        """Run `fn` in a task. Its outcome comes to the handoff, whatever happens."""
        if threading.get_ident() == self._loop_thread:
            raise UsageError("a portal is for other threads; on the event loop, use await")
        self._note_contexts()
        outcome = self._threads.handoff()
        values = [var.get(self._context.get(var)) for var in CARRIED]

        async def task() -> None:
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
        self._threads.call_soon(spawn)
        return outcome

    def _note_contexts(self) -> None:
        if job_var.get() is None:
            contexts_var.set(current_contexts())
        else:
            self._sender.contexts = current_contexts()

    def _close(self) -> None:
        self._group = None


def _take(handoff: Handoff) -> Any:
    result, error = handoff.get()
    if error is None:
        return result
    try:
        raise error
    finally:
        del error


class _Holder:
    """The task behind `Portal.wrap`."""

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
                if job.cancelled:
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
                job.cancel() if not job.done else self._on_error(error)
            raise
        return True


_END: Any = object()


@contextlib.asynccontextmanager
async def _pulling(iterable: AsyncIterable[T]) -> AsyncIterator[Callable[[], Awaitable[T]]]:
    """Step `iterable` on demand, all in one task, as a generator with a cancel scope needs."""
    changed, wanted = Signal(), False
    outcomes: list[tuple[Any, Exception | None]] = []

    async def step() -> None:
        nonlocal wanted
        iterator = aiter(iterable)
        try:
            while True:
                while not wanted:
                    await changed.wait()
                wanted = False
                outcomes.append((await call_either(anext, iterator, _END), None))
                changed.notify()
        except Exception as error:
            outcomes.append((None, error))
            changed.notify()
        finally:
            if isinstance(iterator, AsyncGenerator):
                await iterator.aclose()

    async def pull() -> T:
        nonlocal wanted
        wanted = True
        changed.notify()
        while not outcomes:
            await changed.wait()
        item, error = outcomes.pop()
        if error is not None:
            raise error
        return cast(T, item)

    async with anyio.create_task_group() as group:
        group.start_soon(step)
        yield pull
        group.cancel_scope.cancel()
