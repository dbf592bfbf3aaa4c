"""The tasks that a `LoopPortal` runs for other threads.

None is the child of another, since threads open and close blocks in any order. But each
knows the blocks that were open *around* it, and behaves as if it were written inside them: it has
the innermost one's node, and when one of them fails it is cancelled, and ends before that one does.
"""

import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import anyio

from meshcore._actors.model.context import contexts_var, node_var, priority_var
from meshcore._actors.model.spans import carry_trace
from meshcore._actors.model.waits import stand_in_for
from meshcore._actors.portals.base import Cancelled
from meshcore._base.errors import lone
from meshcore._base.loop import Notifier, no_stray_cancellation, split_cancellation
from meshcore._base.owner_scope import OwnerScope, enclosing_blocks
from meshcore._memory.streams import current_contexts


class Latch:
    """A `threading.Event` that the loop sets once, at a fraction of the cost."""

    __slots__ = ("_is_set", "_lock")

    def __init__(self) -> None:
        self._is_set = False
        self._lock = threading.Lock()
        self._lock.acquire()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        if not self._is_set:
            self._is_set = True
            self._lock.release()

    def wait(self) -> None:
        if not self._is_set:
            with self._lock:  # and leaves it free, for the next to wait
                pass


class PortalTask:
    """A thread makes it, and may read it once `over` is set. The methods are for the loop."""

    def __init__(self, fn: Callable[[], Awaitable[Any]], around: Sequence["PortalContext"]) -> None:
        self.around = around
        self.over = Latch()
        self.answered = self.over
        self.result: Any = None
        self.error: BaseException | None = Cancelled()  # until it has a better outcome
        self.caller = threading.get_ident()
        self.is_taken = False  # by the loop
        self._fn: Any = fn
        self._is_main = threading.current_thread() is threading.main_thread()
        self._node, self._priority = node_var.get(), priority_var.get()
        self._async_blocks = enclosing_blocks()  # as for a thread from `to_thread`
        self._contexts = current_contexts()
        self._adopt_trace = carry_trace()
        self._scope: anyio.CancelScope | None = None
        self._is_cancelled = False

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._scope is not None:
            self._scope.cancel()

    def interrupt(self) -> None:
        """For Ctrl-C."""
        self.cancel()

    async def run(self, scope: anyio.CancelScope) -> None:
        """It sets every variable that it goes by, since its task and scope may have run another."""
        stand_in_for(threading.main_thread() if self._is_main else None)
        contexts_var.set(self._contexts)
        priority_var.set(self._priority)
        self._adopt_trace()
        node = self._node if self._node and self._node.runtime.guard.is_on_its_loop() else None
        for held in self.around:
            held.inside[self] = None
            node = held.node or node
        node_var.set(node)
        blocks = [block for block in self._async_blocks if block.is_open_here]
        for block in blocks:
            block.on_failure.append(self.cancel)
            self._is_cancelled |= block.failure is not None
        self._scope = scope
        try:
            if not (self._is_cancelled or self._notice_failures()):
                self.result, self.error = await self._fn(), None
        except anyio.get_cancelled_exc_class():
            raise
        except BaseException as error:
            # The scope is left only later, so it cannot take its cancellations out of a group.
            rest = split_cancellation(error)[1] if scope.cancel_called else error
            self.error = self.error if rest is None else rest
        finally:
            self._scope = None
            for block in blocks:
                block.on_failure.remove(self.cancel)
            self._notice_failures()
            for held in self.around:
                del held.inside[self]
                held.changed.notify()
            self.end()

    def end(self) -> None:
        self._fn = None
        self.over.set()
        self.answered.set()

    def _notice_failures(self) -> bool:
        """A death fails a call and cancels its block at once, and the call may wake first."""
        for held in self.around:
            held.is_failing |= held.waiter is not None and held.waiter.has_pending_cancellation()
        return any(held.is_failing for held in self.around)


class PortalContext(PortalTask):
    """It holds a block open. It is `answered` once it is inside, or has failed to get there."""

    def __init__(
        self, manager: AbstractAsyncContextManager[Any], around: Sequence["PortalContext"]
    ) -> None:
        super().__init__(lambda: self._hold(manager), around)
        self.answered = Latch()
        self.was_entered = False
        self.value: Any = None
        self.node: object = None  # if it brought one
        self.inside: dict[PortalTask, None] = {}
        self.is_failing = False
        self.waiter: anyio.TaskInfo | None = None
        self.changed = Notifier()
        self._blocks: Sequence[OwnerScope[Any]] = ()  # those that the manager has opened
        self._is_left = False
        self._thrown: BaseException | None = None

    def leave(self, error: BaseException | None) -> None:
        self._is_left, self._thrown = True, error
        self.changed.notify()

    def interrupt(self) -> None:
        """If it is being left by an error or an earlier Ctrl-C, this one skips the grace."""
        self.cancel()
        for block in self._blocks:
            block.hurry()

    def end(self) -> None:
        super().end()
        self.changed.notify()

    async def _hold(self, manager: AbstractAsyncContextManager[Any]) -> bool:
        """Whether the manager swallowed the thread's exception."""
        outer, depth = node_var.get(), len(enclosing_blocks())
        try:
            with no_stray_cancellation():
                async with manager as self.value:
                    self.node = None if node_var.get() is outer else node_var.get()
                    self._blocks, self.was_entered = enclosing_blocks()[depth:], True
                    self.answered.set()
                    await self._wait_until_left()
                    if self._thrown is not None:
                        raise self._thrown
        except BaseException as error:
            if lone(error) is not self._thrown:
                raise
            return False
        finally:
            self._thrown = None
        return self._is_left

    async def _wait_until_left(self) -> None:
        self.waiter = anyio.get_current_task()
        try:
            while not self._is_left:
                await self.changed.wait()
        except anyio.get_cancelled_exc_class():
            self.is_failing = True
            for task in list(self.inside):
                task.cancel()
            with anyio.CancelScope(shield=True):
                while self.inside:
                    await self.changed.wait()
            raise
        finally:
            self.waiter = None
