"""The life of one `async with` block, whose resources are held by a task of their own.

asyncio's native cancellation goes through anyio's shields, so no clean-up can be trusted to
the user's task. A block's *service* runs in a shielded child instead, which nothing outside
can cancel, and the user's task only says how the block ended and waits for it (G1).

    service                                  user's task
    with block.gently():
        ...start...
        await block.serve(value)     ---->   the body runs
        ...finish in good order...   <----   the body has returned
    with block.within(grace):        <----   or: an error, a cancellation, `block.fail()`
        ...clean up...

On asyncio, the task that leaves need not be the one that entered.
"""

import contextlib
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import anyio

from meshcore._base.errors import MeshError, follows_from_a_death, lone, summarize
from meshcore._base.loop import logger
from meshcore._base.scopes import BodyScope, open_task
from meshcore._base.waits import Waiting

T = TypeVar("T")

# The blocks whose bodies the running code is in, and so a thread that it has started.
_open: ContextVar[tuple["OwnerScope[Any]", ...]] = ContextVar("meshcore_blocks", default=())
enclosing_blocks = _open.get


class OwnerScope(Generic[T]):
    _value: T

    def __init__(self) -> None:
        self.is_aborted = False
        self.failure: BaseException | None = None
        self.describe_leaving: Callable[[], Waiting | None] = lambda: None
        self.on_failure: list[Callable[[], object]] = []  # to cancel what is done for its body
        self._thread = threading.get_ident()
        self._body = BodyScope()
        self._gentle = anyio.CancelScope()
        self._failures = 0
        self._grace: anyio.CancelScope | None = None
        self._ready = anyio.Event()
        self._left = anyio.Event()
        self._done = anyio.Event()
        self.exited = anyio.Event()  # the user's task has got past the block

    @property
    def is_left(self) -> bool:
        """Whether the body has returned."""
        return self._left.is_set()

    @property
    def is_open_here(self) -> bool:
        """On this thread's loop. A context may outlive its block, or be carried elsewhere."""
        return self._thread == threading.get_ident() and not self.exited.is_set()

    async def serve(self, value: T) -> None:
        """Run the body with `value`, and return if it ends normally."""
        self._value = value
        self._ready.set()
        await self._left.wait()

    def fail(self, error: BaseException) -> None:
        """Cancel the body, and have the block raise `error`. The first cause wins (G6)."""
        if self.failure is None:
            self.failure = error
            self._body.cancel()
            for cancel in self.on_failure:
                cancel()
            self._abort()
        elif not follows_from_a_death(error):
            self._failures += 1
            log = logger.warning if self._failures <= 3 else logger.info
            log("while a failed block was ending: %s", summarize(error))

    def gently(self) -> anyio.CancelScope:
        """A scope for work that is pointless once the block has been aborted."""
        self._gentle = anyio.CancelScope()
        if self.is_aborted:
            self._gentle.cancel()
        return self._gentle

    @contextlib.contextmanager
    def within(self, grace: float) -> Iterator[anyio.CancelScope]:
        """A deadline for clean-up, which a second Ctrl-C brings forward."""
        with anyio.move_on_after(grace) as self._grace:
            yield self._grace

    def hurry(self) -> None:
        if self._grace is not None:
            self._grace.cancel()

    @contextlib.asynccontextmanager
    async def open(self, service: Callable[[], Awaitable[None]]) -> AsyncIterator[T]:
        error: BaseException | None = None
        try:
            async with open_task(self._run, service, on_cancelled=self._done.set):
                try:
                    with self._body:
                        await self._ready.wait()
                        if self.failure is not None:
                            raise self.failure
                        with self._enclosing():
                            yield self._value
                        self._body.note_leaver()
                        self._left.set()
                        await self._done.wait()
                except BaseException as raised:
                    error = raised  # held here, so that the task group does not wrap it
                self._abort()
                await self._wait_until_done()
        except BaseException as interruption:
            if error is None or isinstance(error, anyio.get_cancelled_exc_class()):
                error = lone(interruption)
        self.exited.set()
        error = self._outcome(error)
        if error is not None:
            try:
                raise error
            finally:
                del error

    @contextlib.contextmanager
    def _enclosing(self) -> Iterator[None]:
        _open.set((*(before := _open.get()), self))
        try:
            yield
        finally:
            _open.set(before)  # no token: it may be left in another context

    def _describe_wait(self) -> Waiting:
        if self._left.is_set() or self.is_aborted:
            return self.describe_leaving() or Waiting("waits for its block to end")
        return Waiting("waits for its block to start")

    def _abort(self) -> None:
        self.is_aborted = True
        self._gentle.cancel()

    async def _run(self, service: Callable[[], Awaitable[None]]) -> None:
        try:
            with anyio.CancelScope(shield=True):
                await service()
            if not (self.is_aborted or self._left.is_set()):
                raise MeshError("a task that this block depends on was cancelled from outside")
        except anyio.get_cancelled_exc_class():
            raise
        except BaseException as error:  # G9
            self.fail(lone(error))
        finally:
            self._done.set()

    async def _wait_until_done(self) -> None:
        with anyio.CancelScope(shield=True):
            try:
                await self._done.wait()
            except KeyboardInterrupt:
                self.hurry()
                raise

    def _outcome(self, error: BaseException | None) -> BaseException | None:
        """What to raise, given what the body raised and what failed behind it."""
        failure = self.failure
        if failure is None:
            return error
        if (
            error is None
            or error is failure
            or isinstance(error, anyio.get_cancelled_exc_class())
            or follows_from_a_death(error)
        ):
            if failure.__context__ is None:
                failure.__suppress_context__ = True  # or our own cancellation would show there
            return failure
        if not isinstance(error, Exception):
            logger.warning("while the block was being interrupted: %s", summarize(failure))
            return error
        both = BaseExceptionGroup("the block and something it owned both failed", [failure, error])
        both.__suppress_context__ = True
        return both
