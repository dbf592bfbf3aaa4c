"""Handing each arriving message, and the news of each death, to the parts that asked for it.

The parts register themselves, so this knows none of them, and a new kind of message needs no
change here.
- Handlers run in the reactor, in the order of arrival (G3). They never wait.
- Parts hear in the order in which they registered.
- A live peer has one `Association`. A dead one's is forgotten, and sending on it does nothing.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from meshcore._actors.model.messages import Message, decode
from meshcore._actors.wire.association import Association
from meshcore._base.address import NodeRef
from meshcore._delivery.peer import DownReason, Peer
from meshcore._delivery.remoting import Remoting
from meshcore._protocol.frames import ACTORS, Bytes

M = TypeVar("M", bound=Message)
Handler = Callable[[Association, M, Bytes], None]

CLOSED = DownReason(
    "is out of reach, since the block that this handle belongs to has ended", clean=True
)


class Dispatcher:
    def __init__(self, remoting: Remoting) -> None:
        self._remoting = remoting
        self._associations: dict[Peer, Association] = {}
        self._handlers: dict[type, Handler[Any]] = {}
        self._on_peer_down: list[Callable[[Association, DownReason], None]] = []
        remoting.handlers[ACTORS] = self._on_message

    def on(self, kind: type[M], handler: Handler[M]) -> None:
        earlier = self._handlers.get(kind)
        self._handlers[kind] = functools.partial(_both, earlier, handler) if earlier else handler

    def on_peer_down(self, callback: Callable[[Association, DownReason], None]) -> None:
        self._on_peer_down.append(callback)

    def handle(self, association: Association, message: Message, body: Bytes) -> None:
        """One that has come by way of the relays."""
        self._handlers[type(message)](association, message, body)

    @property
    def associations(self) -> list[Association]:
        return list(self._associations.values())

    def association(self, ref: NodeRef) -> Association:
        peer = self._remoting.peer(ref)
        return self._associations.get(peer) or self._associate(peer)

    def close(self) -> None:
        """Fail whatever a task outside the node's block may still be waiting for (G6)."""
        for peer in list(self._remoting.peers.values()):
            peer.mark_down(CLOSED)

    def _associate(self, peer: Peer) -> Association:
        association = Association(peer, self._remoting.reactor)
        if peer.down_reason is None:
            self._associations[peer] = association
            peer.on_death.append(self._on_death)
        return association

    def _on_message(self, peer: Peer, head: bytes, body: Bytes) -> None:
        message = decode(head)
        association = self._associations.get(peer) or self._associate(peer)
        self._handlers[type(message)](association, message, body)

    def _on_death(self, peer: Peer) -> None:
        assert peer.down_reason is not None
        association = self._associations.pop(peer)
        for callback in self._on_peer_down:
            callback(association, peer.down_reason)


def _both(
    first: Handler[M], second: Handler[M], association: Association, message: M, body: Bytes
) -> None:
    first(association, message, body)
    second(association, message, body)
