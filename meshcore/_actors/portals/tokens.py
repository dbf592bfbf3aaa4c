"""Which portal a blocking call goes through.

A handle names its loop, and the calling thread decides the rest:
- An actor's thread takes that actor's portal, so it is that sender, and is cancelled with its job.
- Any other takes the loop's own `Portal`, or else a guest on the loop that the user runs.
- The loop's own thread is refused, since it would wait for itself (G6).
"""

import contextlib
import os
import threading
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Self, TypeVar

from meshcore._actors.model.context import actor_var, node_var, portal_var
from meshcore._actors.portals.base import BasePortal, loop_thread_of, run_method
from meshcore._actors.portals.loops import GuestPortal, enclosing_portal
from meshcore._actors.portals.standalone import ImplicitPortal, Portal
from meshcore._base.blocking import Handle, LoopToken, loop_of
from meshcore._base.errors import MeshError, UsageError
from meshcore._base.owner_scope import enclosing_blocks
from meshcore._transport.reactor import Reactor

T = TypeVar("T")

FORKED = "this handle was made before a fork, and is of no use in the child"


class _Token(LoopToken):
    _reactor: Reactor | None = None

    def run(self, fn: Callable[[], Awaitable[T]], instead: str) -> T:
        portal = self.portal_from_here(instead)
        try:
            if portal is not None:
                return run_method(portal, fn, self._reactor)
            # Its block has ended. The method itself knows whether that is an error, and which.
            with Portal() as portal:
                return run_method(portal, fn, None)
        except MeshError as error:
            # A thread that a failed async block waits for is told the first cause (G6).
            for block in enclosing_blocks() if type(error) in (MeshError, UsageError) else ():
                if block.failure is not None and not block.exited.is_set():
                    raise block.failure from block.failure.__cause__
            raise

    def wrap(self, manager: AbstractAsyncContextManager[T]) -> AbstractContextManager[T]:
        return (self.portal_from_here("async with") or ImplicitPortal()).wrap(manager)

    @abstractmethod
    def portal_from_here(self, instead: str) -> BasePortal | None: ...


class RunningLoop(_Token):
    """It is made on that loop, by a block whose handles are bound to it, and closed with that."""

    def __init__(self, reactor: Reactor | None = None) -> None:
        self._reactor = reactor
        self._thread = threading.get_ident()
        self._pid = os.getpid()
        self._is_closed = False
        self.portal: Portal | None = self._if_ours(portal_var.get())  # if that is whose loop it is
        self._for_threads: Portal | GuestPortal = self.portal or GuestPortal()

    def close(self) -> None:
        self._is_closed, self._reactor = True, None
        if isinstance(self._for_threads, GuestPortal):
            self._for_threads.close()

    def portal_from_here(self, instead: str) -> BasePortal | None:
        if self._pid != os.getpid():
            raise UsageError(FORKED)
        if self._is_closed:  # the thread may be inside it yet, and is then told why it ended
            return ENCLOSING.portal_from_here(instead)
        if self._thread == threading.get_ident():
            raise _on_the_loop(instead)
        current = actor_var.get()
        return (current and self._if_ours(current.portal)) or self._for_threads

    def _if_ours(self, portal: Any) -> Any:
        return portal if portal and loop_thread_of(portal) == self._thread else None


class _SharedNode(contextlib.ExitStack):
    """The node that a plain `with open_procs` has opened for want of one.

    A thread's later blocks use it too. Two objects that each own some processes may be closed in
    either order, so it lasts until the last of those blocks is left.
    """

    def __init__(self, portal: BasePortal) -> None:
        super().__init__()
        self.portal = portal
        self.users = 0

    def __enter__(self) -> Self:
        self.users += 1
        return self

    def __exit__(self, *exc_info: Any) -> bool:
        self.users -= 1
        return not self.users and bool(super().__exit__(*exc_info))


_latest = threading.local()


class EnclosingLoop(_Token):
    """That of the block or actor which the calling thread is in, if it is in any."""

    def __init__(self, node: Callable[[], AbstractAsyncContextManager[Any]] | None = None) -> None:
        """`node` is for a block that opens one if it is in none."""
        self._node = node

    @contextlib.contextmanager
    def wrap(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        portal = self.portal_from_here("async with") or ImplicitPortal()
        shared: _SharedNode | None = getattr(_latest, "node", None)
        if not (shared and shared.users and shared.portal is portal):
            shared = _SharedNode(portal)
            if self._node is not None and isinstance(portal, Portal):
                shared.enter_context(portal.wrap(self._node()))
                _latest.node = shared
        with shared, portal.wrap(manager) as value:
            yield value

    def portal_from_here(self, instead: str) -> BasePortal | None:
        node, own = node_var.get(), portal_var.get()
        guard = node.runtime.guard if node else None
        if (guard and guard.is_on_its_loop()) or (
            own and loop_thread_of(own) == threading.get_ident()
        ):
            raise _on_the_loop(instead)
        if portal := enclosing_portal():
            return portal
        # A context can outlive its block, or be carried into a fork.
        return guard.loop.portal_from_here(instead) if guard and guard.is_usable else None


ENCLOSING = EnclosingLoop()


def loop_for(handle: Handle[Any] | None = None) -> LoopToken:
    """That of a block, given the handle that it is opened on, if any."""
    return ENCLOSING if handle is None else loop_of(handle)


def _on_the_loop(instead: str) -> UsageError:
    return UsageError(
        f"this would block meshcore's own event loop, and wait for ever; write `{instead}` here. "
        "Async endpoints run on that loop, as do callbacks such as on_failure, which may be async. "
        "So does the __init__ of an actor with no plain endpoint: use __aenter__."
    )
