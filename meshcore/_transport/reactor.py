"""The one task that reads all of a node's links, and the callbacks that are to run on its loop.

- What it calls never waits, so one link's messages are handled in the order in which they came.
- A task that polls inline does the reactor's work in the reactor's context, and an error in that
  work is the node's, not that task's (G9).
"""

import contextvars
import functools
import queue
from collections import deque
from collections.abc import Callable
from typing import NoReturn

import anyio
from anyio.lowlevel import checkpoint

from meshcore._base.loop import Notifier, native, protect, start_protected
from meshcore._transport.platform import Platform

_POLLS_PER_TURN = 8  # about what one turn of the loop costs
_FOR_A_THREAD = 100e-6


class Reactor:
    """Reads whatever is readable, then keeps polling for `poll` seconds before it sleeps.

    Most of a round trip's time goes in waking an idle core, and the next message tends to come
    soon after the last.
    """

    def __init__(self, platform: Platform, poll: float) -> None:
        self.selector = selector = platform.network.selector()
        self.platform = platform
        self.bytes_sent = 0
        self.bytes_received = 0
        self._poll = poll if selector.can_poll else 0
        self._checkpoint = native().checkpoint
        self._context = contextvars.copy_context()  # an inline poller's must not reach callbacks
        self._awake = False
        self._has_inline_poller = False
        self._turns_skipped = 0
        self._error: Exception | None = None
        self._traffic, self._until = -1, 0.0
        self._callbacks: list[Callable[[], object]] = []
        self._callback_added = Notifier()
        self._from_threads: deque[Callable[[], object]] = deque()
        self._doorbell: queue.SimpleQueue[None] | None = None  # while the loop blocks for those
        self._call_soon = platform.threads.call_soon
        self._clock = platform.clock
        self._yield_core = platform.yield_core
        for in_any_task in (Reactor.poll_inline, Reactor.poll_now, Reactor.yield_to_thread):
            protect(in_any_task)

    def soon(self, callback: Callable[[], object]) -> None:
        """Run `callback` on a coming turn of the loop, after those that were added before it."""
        self._callbacks.append(callback)
        if not self._awake:
            self._callback_added.notify()

    def later(self, callback: Callable[[], object]) -> None:
        """As `soon`, but after the tasks that have just been woken have had a turn.

        It is for news that nobody is waiting for, which would otherwise delay their answers.
        """
        self.soon(functools.partial(self.soon, callback))

    def soon_from_thread(self, callback: Callable[[], object]) -> None:
        """As `soon`, from any thread. While this polls, it saves waking the loop by a socket."""
        self._from_threads.append(callback)
        if not (self._awake and self._poll):
            self._call_soon(self._do_callbacks_from_threads)
        if (doorbell := self._doorbell) is not None:
            doorbell.put(None)

    def yield_to_thread(self, is_done: Callable[[], object]) -> None:
        """Block for a moment, or until a callback from a thread makes `is_done()` true.

        It is for a task that has just woken a thread. If the loop ran on, that thread would wake
        only to wait for the GIL, and have to be woken again.
        """
        if not (self._awake and self._poll and self.platform.is_real):
            return
        until = self._clock() + min(self._poll, _FOR_A_THREAD)
        doorbell = self._doorbell = queue.SimpleQueue[None]()
        try:
            while not is_done() and (left := until - self._clock()) > 0:
                if not self._from_threads:
                    doorbell.get(timeout=left)
                self._context.run(self._do_callbacks_from_threads)
        except queue.Empty:
            pass
        except Exception as error:
            self._error = error
        finally:
            self._doorbell = None

    async def run(self) -> None:
        async with anyio.create_task_group() as group:
            start_protected(group, self._do_callbacks_while_asleep)
            while True:
                await self.selector.wait()
                self._awake = True
                try:
                    await self._poll_until_quiet()
                finally:
                    self._awake = False
                    self._do_callbacks_from_threads()
                if self._callbacks:
                    self._callback_added.notify()

    async def poll_inline(self, is_done: Callable[[], object]) -> None:
        """Poll in this task until `is_done()`, which saves the turn that would have woken it.

        It gives up after `poll` seconds, or at once and with no checkpoint, so go on to wait.
        """
        if self._has_inline_poller or not (self._awake and self._poll):
            return
        self._has_inline_poller = True
        try:
            until = self._clock() + self._poll
            while not is_done() and self._clock() < until:
                await self._checkpoint()
                if is_done() or not self._awake or not self._context.run(self._take_turn):
                    return
        except Exception as error:  # G9: it is the node's, and this task might swallow it
            self._error = error
        finally:
            self._has_inline_poller = False

    def poll_now(self, is_done: Callable[[], object]) -> None:
        """As `poll_inline`, with no checkpoint, and for no longer than one would have taken."""
        if not (self._awake and self._poll):
            return
        try:
            for _ in range(_POLLS_PER_TURN):
                if not self._context.run(self.selector.dispatch):
                    self._yield_core()
                elif is_done():
                    return
        except Exception as error:
            self._error = error

    async def _poll_until_quiet(self) -> None:
        self.selector.dispatch()
        self._traffic = -1
        while self._poll:
            await self._checkpoint()
            if self._error is not None:
                raise self._error
            # One inline poller after another may be cancelled before it has had a turn.
            if self._has_inline_poller and self._turns_skipped < 2:
                self._turns_skipped += 1
            elif not self._take_turn():
                return

    def _take_turn(self) -> bool:
        """False once it has been quiet for long enough."""
        dispatch, from_threads = self.selector.dispatch, self._from_threads
        self._turns_skipped = 0
        if self._callbacks:
            self._do_callbacks()
        if self._traffic != self.bytes_sent + self.bytes_received:
            self._traffic = self.bytes_sent + self.bytes_received
            self._until = self._clock() + self._poll
            dispatch()
        elif self._clock() > self._until:
            return False
        else:  # the tasks that the last message woke have had their turn
            for _ in range(_POLLS_PER_TURN):
                self._yield_core()  # whoever we wait for may need this very core
                if dispatch() or from_threads:
                    break
        if from_threads:
            self._do_callbacks_from_threads()
            self._traffic = -1
        return True

    def _do_callbacks_from_threads(self) -> None:
        while self._from_threads:
            self._from_threads.popleft()()

    async def _do_callbacks_while_asleep(self) -> NoReturn:
        while True:
            await (checkpoint() if self._callbacks else self._callback_added.wait())
            self._do_callbacks()

    def _do_callbacks(self) -> None:
        callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback()
