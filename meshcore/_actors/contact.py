"""What the actors of one node have going on with one peer."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from meshcore._actors.messages import Message, Notices, encode
from meshcore._codec.script.definitions import Definition
from meshcore._delivery.peer import Peer
from meshcore._protocol.frames import ACTORS, Bytes
from meshcore._transport.pump import Pump

if TYPE_CHECKING:
    from meshcore._actors.legs import Leg
    from meshcore._actors.letters import Letter

_NOTICES_AT_ONCE = 64


class Shared:
    """The definitions that one peer and this node may name to each other."""

    def __init__(self) -> None:
        self.sent: dict[int, bytes] = {}
        self.received: dict[int, bytes] = {}
        self.forgetting: deque[tuple[int, bytes]] = deque()
        self.kept: dict[int, Definition] = {}

    def lacks(self, definition: Definition) -> bool:
        return definition.id not in self.sent and definition.id not in self.received

    def data_of(self, id: int) -> bytes:
        return self.received.get(id) or self.sent.get(id) or dict(self.forgetting)[id]


class Contact:
    __slots__ = (
        "_done",
        "_due",
        "_pump",
        "_started",
        "_taken",
        "legs",
        "letters",
        "peer",
        "shared",
    )

    def __init__(self, peer: Peer, pump: Pump) -> None:
        self.peer = peer
        self.legs: dict[int, Leg] = {}  # our requests that it has not finished
        self.letters: dict[int, Letter] = {}  # its requests that we have not finished
        self.shared = Shared()
        self._pump = pump
        self._started: dict[int, None] = {}
        self._done: list[int] = []
        self._taken: list[int] = []
        self._due = False

    def send(self, message: Message, body: Bytes = b"") -> None:
        self.peer.send(ACTORS, encode(message), body)

    def conclude(self, id: int, message: Message, body: Bytes = b"") -> None:
        """Send the last word on a request, which says that it started, too."""
        self._started.pop(id, None)
        if self._done:
            self.send_notices()
        self.peer.send(ACTORS, encode(message), body)

    def note_started(self, id: int) -> None:
        self._started[id] = None
        self._send_soon()

    def note_done(self, id: int, *, more_to_come: bool) -> None:
        self._started.pop(id, None)
        self._done.append(id)
        if more_to_come and len(self._done) < _NOTICES_AT_ONCE:
            self._send_soon()
        else:
            self.send_notices()

    def note_taken(self, id: int) -> None:
        self._taken.append(id)
        self._send_soon()

    def send_notices(self) -> None:
        if self._started or self._done or self._taken:
            self.send(Notices(list(self._started), self._done, self._taken))
            self._started, self._done, self._taken = {}, [], []

    def _send_soon(self) -> None:
        if not self._due:
            self._due = True
            self._pump.soon(self._send_when_due)

    def _send_when_due(self) -> None:
        self._due = False
        self.send_notices()
