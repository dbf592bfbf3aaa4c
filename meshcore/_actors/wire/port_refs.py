"""Counting the send ends of a port, wherever they are.

The port's own node keeps a count for each node that holds send ends. Whoever puts one in a
message adds 1 for the receiver, and the receiver takes 1 off when its `PortRef` goes.
- The two reports can cross, so one count may be negative for a while.
- The first is always sent before the sender's own reference goes, so the counts are never all zero
  while an end exists.
"""

import functools
import gc
from collections.abc import Callable

import anyio

from meshcore._actors.model.messages import PortCount, Ref
from meshcore._actors.wire.association import Association
from meshcore._actors.wire.dispatcher import Dispatcher
from meshcore._actors.wire.guard import LoopGuard
from meshcore._base.address import NodeRef
from meshcore._base.loop import start_protected
from meshcore._delivery.peer import Peer
from meshcore._delivery.remoting import Remoting
from meshcore._protocol.frames import Bytes


class PortRef:
    """One count, given up when the last reference to this object goes, on whichever thread."""

    __slots__ = ("_release", "port")

    def __init__(self, port: Ref, release: Callable[[Ref], None] | None = None) -> None:
        self.port = port
        self._release = release

    def release(self) -> None:
        release, self._release = self._release, None
        if release is not None:
            release(self.port)

    __del__ = release


class PortRefs:
    """Those that one node holds, and the counts that it is sent about its own ports."""

    def __init__(self, remoting: Remoting, guard: LoopGuard, dispatcher: Dispatcher) -> None:
        self.on_count: dict[int, Callable[[Peer, int], None]] = {}  # by the id of an open port
        self._remoting = remoting
        self._call_soon = guard.call_soon
        self._dispatcher = dispatcher
        self._held = 0
        self._collecting = False
        dispatcher.on(PortCount, self._on_count)

    def report(self, port: Ref, holder: NodeRef, change: int) -> None:
        self._dispatcher.association(port.home).send(PortCount(port.id, holder, change))

    def take(self, port: Ref) -> PortRef:
        self._held += 1
        return PortRef(port, self._release_soon)

    def collect_soon(self) -> None:
        """For when a handler has raised or an actor has ended, which tends to leave cycles.

        An idle process never collects them, and a reference in one would keep its port open (G6).
        """
        if self._held and not self._collecting:
            self._collecting = True
            start_protected(self._remoting.group, self._collect)

    async def _collect(self) -> None:
        await anyio.sleep(0.1)
        self._collecting = False
        if self._held:
            gc.collect()

    def _release_soon(self, port: Ref) -> None:
        self._call_soon(functools.partial(self._release, port))

    def _release(self, port: Ref) -> None:
        self._held -= 1
        self.report(port, self._remoting.ref, -1)

    def _on_count(self, association: Association, count: PortCount, body: Bytes) -> None:
        if on_count := self.on_count.get(count.port):
            on_count(self._remoting.peer(count.holder), count.change)
