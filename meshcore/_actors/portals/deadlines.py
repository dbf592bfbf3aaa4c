"""`blocking_deadline`: what a cancel scope's deadline is to async code (G5).

A thread cannot be interrupted, so this only notes a time. Each task that a portal then runs for the
thread is given a cancel scope with what is left.
- A call that is over in time gives its result. One that is not has ended when its thread hears so.
- Entering and leaving a block are bounded as calls are. In between, the block is not.
"""

import contextlib
import functools
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import Generic, TypeVar

import anyio
import msgspec

from meshcore._actors.model.context import node_var
from meshcore._actors.portals.threads import own_thread
from meshcore._base.config import check_number
from meshcore._base.errors import InvalidType, UsageError

T = TypeVar("T")


class BlockingDeadline(msgspec.Struct, frozen=True):
    seconds: float
    at: float
    now: Callable[[], float]  # a thread's clock, which need not be the loop's

    @property
    def by_the_loops_clock(self) -> float:
        return anyio.current_time() + (self.at - self.now())

    def error(self) -> TimeoutError:
        return TimeoutError(f"a blocking_deadline of {self.seconds:g} s has passed")

    async def bound(self, fn: Callable[[], Awaitable[T]]) -> T:
        with anyio.CancelScope(deadline=self.by_the_loops_clock):
            return await fn()
        raise self.error()


NEVER = BlockingDeadline(math.inf, math.inf, time.monotonic)

_deadline: ContextVar[BlockingDeadline] = ContextVar("meshcore_blocking_deadline", default=NEVER)


@contextlib.contextmanager
def blocking_deadline(seconds: float) -> Iterator[None]:
    """Bound the blocking calls in a `with` statement, all together.

    A call that is still waiting after `seconds` is cancelled, with its handlers, and raises
    `TimeoutError`, as does each later one. Entering and leaving a block count as calls. No other
    code is interrupted. Of nested deadlines, the earliest holds.
    """
    check_number("seconds", seconds, 0)
    if (node := node_var.get()) is not None and node.runtime.guard.is_on_its_loop():
        raise UsageError(
            "blocking_deadline is for blocking code; on the event loop, use a cancel scope or "
            "asyncio.timeout"
        )
    now = thread.now if (thread := own_thread()) else time.monotonic
    outer, ours = _deadline.get(), BlockingDeadline(seconds, now() + seconds, now)
    _deadline.set(ours if ours.at < outer.at else outer)
    try:
        yield
    finally:
        _deadline.set(outer)  # no token: a generator may be resumed in another context


def bounded(fn: Callable[[], Awaitable[T]]) -> Callable[[], Awaitable[T]]:
    """On the thread that is about to wait for `fn`."""
    deadline = _deadline.get()
    return fn if deadline is NEVER else functools.partial(deadline.bound, fn)


class BoundedBlock(Generic[T]):
    """A thread makes it just before it enters, and calls `leaving` just before it leaves."""

    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        if not hasattr(manager, "__aenter__"):
            raise InvalidType(
                f"expected an async context manager, such as open_procs(4), not {manager!r:.200}"
            )
        self._manager = manager
        self._deadline = _deadline.get()

    def leaving(self) -> None:
        self._deadline = _deadline.get()

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[T]:
        with anyio.CancelScope(deadline=self._deadline.by_the_loops_clock) as scope:
            async with self._manager as value:
                scope.deadline = math.inf
                if scope.cancel_called:  # just as it got in
                    await anyio.lowlevel.checkpoint()
                self._deadline = NEVER
                try:
                    yield value
                finally:
                    scope.deadline = self._deadline.by_the_loops_clock
        if scope.cancelled_caught:
            raise self._deadline.error()
