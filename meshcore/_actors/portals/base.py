"""What every kind of portal has in common: blocking code asks, and a task on the loop does it.

- The thread waits for the outcome, and gets one however the loop or the actor ends (G6).
- A context manager or a generator is entered, stepped and left by one task, as cancel scopes need.
"""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterator,
)
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Concatenate, ParamSpec, TypeVar, cast, overload

import anyio

from meshcore._actors.portals.deadlines import BoundedBlock, bounded
from meshcore._base.errors import InvalidType
from meshcore._base.loop import Notifier, call_either
from meshcore._transport.reactor import Reactor

A = TypeVar("A")
P = ParamSpec("P")
T = TypeVar("T")

ON_THE_LOOP = "a portal is for other threads; on the event loop, use await"


class Cancelled(BaseException):
    """Unwinds blocking code whose call was cancelled, or whose actor is stopping."""


class BasePortal(ABC):
    _loop_thread: int

    @overload
    def run(  # for `spawn`, since pyright cannot pass on a function that has a ParamSpec too
        self,
        fn: Callable[Concatenate[Callable[P, A], P], Awaitable[T]],
        cls: Callable[P, A],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    def run(self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def run(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` on the loop, wait for it, and give its result."""
        if not callable(fn):
            raise InvalidType(f"run takes a function and its arguments, not {fn!r:.200}")
        return self._run(bounded(functools.partial(call_either, fn, *args, **kwargs)))

    @contextlib.contextmanager
    def wrap(self, manager: AbstractAsyncContextManager[T], /) -> Iterator[T]:
        """Use an async context manager in a `with` statement. A task holds it open meanwhile."""
        block = BoundedBlock(manager)
        with self._wrap(block.open()) as value:
            try:
                yield value
            finally:
                block.leaving()

    def iterate(self, iterable: AsyncIterable[T], /) -> Iterator[T]:
        """Use an async iterable in a `for` statement."""
        with self.wrap(_pulling(iterable)) as pull:
            while (item := self.run(pull)) is not _END:
                yield item

    @abstractmethod
    def _run(self, fn: Callable[[], Awaitable[Any]], reactor: Reactor | None = None) -> Any:
        """With a `reactor` of that loop, `fn` is a handle's method, and any task will do."""

    @abstractmethod
    def _wrap(self, manager: AbstractAsyncContextManager[T]) -> AbstractContextManager[T]: ...


def run_method(portal: BasePortal, fn: Callable[[], Awaitable[T]], reactor: Reactor | None) -> T:
    """`portal.run`, for a method of a handle that is bound to that reactor's node."""
    return cast(T, portal._run(bounded(fn), reactor))


def loop_thread_of(portal: BasePortal) -> int:
    return portal._loop_thread


_END: Any = object()


@contextlib.asynccontextmanager
async def _pulling(iterable: AsyncIterable[T]) -> AsyncIterator[Callable[[], Awaitable[T]]]:
    """Step `iterable` on demand, all in one task, as a generator with a cancel scope needs."""
    changed, wanted = Notifier(), False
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
