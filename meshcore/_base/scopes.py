"""A cancel scope and a child task for a block that, on asyncio, another task may leave.

asyncio has no rule against that, and a pytest-asyncio fixture and a notebook's cells do it. But
anyio's scopes and groups must be left by the task that entered them, as trio's must.
"""

import contextlib
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from types import TracebackType
from typing import Any, Self, TypeVarTuple

import anyio

from meshcore._base.loop import native, start_on_asyncio, start_protected

Ts = TypeVarTuple("Ts")


class BodyScope:
    """Cancels the task that entered it, until that task ends or another takes the block over.

    Then it is abandoned, since only its own task could take it off that task's stack. A scope
    cannot be uncancelled, so on asyncio it has an inner one, which can become a shield.
    """

    def __init__(self) -> None:
        self._scope = anyio.CancelScope()
        self._entered = contextlib.ExitStack()
        self._host: Any = None  # on asyncio
        self._is_abandoned = False

    @property
    def cancelled_caught(self) -> bool:
        return self._scope.cancelled_caught

    def cancel(self) -> None:
        if not self._is_abandoned:
            self._scope.cancel()

    def note_leaver(self) -> None:
        """For the task that is about to leave."""
        if self._host is not None and self._host is not native().current_task():
            self._abandon()

    def __enter__(self) -> Self:
        self._entered.enter_context(self._scope)
        if native().name == "asyncio":
            self._inner = self._entered.enter_context(anyio.CancelScope())
            self._host = native().current_task()
            self._host.add_done_callback(self._abandon)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self.note_leaver()
        if self._host is not None:
            self._host.remove_done_callback(self._abandon)
            self._host = None
        return not self._is_abandoned and bool(self._entered.__exit__(kind, error, traceback))

    def _abandon(self, *_: object) -> None:
        self._is_abandoned = True
        self._inner.shield = self._scope.cancel_called


@contextlib.asynccontextmanager
async def open_task(
    fn: Callable[[*Ts], Awaitable[object]], *args: *Ts, on_cancelled: Callable[[], object]
) -> AsyncIterator[None]:
    """Run `fn` in a task that Ctrl-C passes over. Leaving waits for it, however it is cancelled.

    `on_cancelled` is for when asyncio cancels that task itself, perhaps before `fn` has begun.
    """
    if native().name == "trio":
        async with anyio.create_task_group() as group:
            start_protected(group, fn, *args)
            yield
        return

    def on_done(task: Any) -> None:
        if task.cancelled():
            on_cancelled()

    task = start_on_asyncio(fn, *args)
    task.add_done_callback(on_done)
    try:
        yield
    finally:
        await _outlast(task)


async def _outlast(task: Any) -> None:
    asyncio, cancellation = sys.modules["asyncio"], None
    with anyio.CancelScope(shield=True):
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:  # asyncio's own, which no shield keeps out
                cancellation = error
    if cancellation is not None:
        raise cancellation
