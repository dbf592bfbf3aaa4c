"""What the actors of one node have going on with one peer.

Most news about a request is a single number, so it is gathered, and sent as one `Acks`.
- Acks wait for at most one turn of the loop.
- An outcome never overtakes the acks of earlier casts, so a reply proves that those were handled.
"""

from meshcore._actors.model.messages import Acks, Message, encode
from meshcore._codec.script.definitions import Definition
from meshcore._delivery.peer import Peer
from meshcore._protocol.frames import ACTORS, Bytes
from meshcore._transport.reactor import Reactor

_ACKS_AT_ONCE = 64
_TAKEN_AT_ONCE = 8  # half a stream's window, so that its generator works while the rest are read


class SharedDefinitions:
    """The definitions that one peer and this node may name to each other."""

    def __init__(self) -> None:
        self.sent: dict[int, bytes] = {}
        self.received: dict[int, bytes] = {}
        self.forgetting: list[tuple[int, bytes]] = []
        self.kept: dict[int, Definition] = {}

    def lacks(self, definition: Definition) -> bool:
        return definition.id not in self.sent and definition.id not in self.received

    def note_forgotten(self, id: int) -> None:
        del self.forgetting[[each for each, _ in self.forgetting].index(id)]

    def data_of(self, id: int) -> bytes:
        return self.received.get(id) or self.sent.get(id) or dict(self.forgetting)[id]


class Association:
    __slots__ = ("_done", "_due", "_reactor", "_started", "_taken", "peer", "ref", "shared")

    def __init__(self, peer: Peer, reactor: Reactor) -> None:
        self.peer = peer
        self.ref = peer.ref
        self.shared = SharedDefinitions()
        self._reactor = reactor
        self._started: dict[int, None] = {}
        self._done: list[int] = []
        self._taken: dict[int, int] = {}
        self._due = False

    def send(self, message: Message, body: Bytes = b"") -> None:
        self.peer.send(ACTORS, encode(message), body)

    def before_outcome(self, id: int) -> None:
        """The last word on that request is about to be sent, and says that it started, too."""
        self._started.pop(id, None)
        if self._done:
            self._send_acks()

    def note_started(self, id: int) -> None:
        self._started[id] = None
        self._send_soon()

    def note_done(self, id: int, *, more_to_come: bool) -> None:
        self._started.pop(id, None)
        self._done.append(id)
        if more_to_come and len(self._done) < _ACKS_AT_ONCE:
            self._send_soon()
        else:
            self._send_acks()

    def note_taken(self, id: int) -> None:
        self._taken[id] = count = self._taken.get(id, 0) + 1
        if count < _TAKEN_AT_ONCE:
            self._send_soon()
        else:
            self._send_acks()

    def _send_acks(self) -> None:
        if self._started or self._done or self._taken:
            self.send(Acks(list(self._started), self._done, self._taken))
            self._started, self._done, self._taken = {}, [], {}

    def _send_soon(self) -> None:
        if not self._due:
            self._due = True
            self._reactor.soon(self._send_when_due)

    def _send_when_due(self) -> None:
        self._due = False
        self._send_acks()
