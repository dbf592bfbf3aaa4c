"""Keeping all use of a node on its own loop.

A node's state has no locks, since only its loop touches it. But handles are carried to other
threads, into forks and out of their blocks, and finalizers run anywhere.
- Whatever sends or receives checks first, and a misuse is a `UsageError` that says which.
- Other threads come in only by a portal or by `call_soon`.
- In a fork, and after the node's end, no callback runs and nothing is sent.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from meshcore._actors.portals.loops import BLOCK_ENDED
from meshcore._actors.portals.tokens import FORKED, RunningLoop
from meshcore._base.errors import UsageError
from meshcore._base.system import register_at_fork
from meshcore._transport.reactor import Reactor

T = TypeVar("T")


class LoopGuard:
    def __init__(self, reactor: Reactor) -> None:
        self.is_closed = False
        self.loop = RunningLoop(reactor)
        self._reactor = reactor
        self._pid = os.getpid()
        self._thread: int | None = threading.get_ident()  # None once it is of no use to any
        _guards.add(self)

    @property
    def is_usable(self) -> bool:
        """By any thread, if not by this one."""
        return self._thread is not None

    def is_on_its_loop(self) -> bool:
        return self._thread == threading.get_ident()

    def check_usable(self) -> None:
        if self._thread == threading.get_ident():
            return
        if self._pid != os.getpid():
            raise UsageError(FORKED)
        if self.is_closed:
            raise UsageError(BLOCK_ENDED)
        raise UsageError(
            "this handle belongs to another thread's event loop; from this thread, use "
            "handle.blocking"
        )

    def call_here_or_there(self, fn: Callable[[], T]) -> T:
        """For a plain method that touches the node: another thread has it run on the loop."""
        if self._thread in (None, threading.get_ident()):
            return fn()

        async def call() -> T:
            return fn()

        return self.loop.run(call, instead="")

    def call_soon(self, callback: Callable[[], object]) -> None:
        """It may be called, as a finalizer is, on any thread, in a fork, or after the node's end.

        What an actor's thread asks for here is done before its job is seen to end.
        """
        if self._thread is not None:
            self._reactor.soon_from_thread(lambda: self.is_closed or callback())

    def close(self) -> None:
        self.is_closed = True
        self._thread = None
        self.loop.close()


_guards: weakref.WeakSet[LoopGuard] = weakref.WeakSet()


def _disown_in_child() -> None:
    for guard in _guards:
        guard._thread = None  # a fork's one thread has the identifier of the thread that forked


register_at_fork(after_in_child=_disown_in_child)
