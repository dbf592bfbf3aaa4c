"""The numbering between one pair of node incarnations. It outlives any one connection.

1. Each frame gets the next number, and is kept until the peer acknowledges it.
2. Whatever is kept may be sent again, at any time and by any route.
3. The receiver drops a number that it has seen, and holds one that comes early.

So every message comes out once (G2) and in order (G3), however often connections reset.
"""

from collections import deque
from collections.abc import Iterator

from meshcore._base.config import MAX_MESSAGE_SIZE
from meshcore._base.errors import ProtocolError
from meshcore._protocol.frames import MAX_BODY, PART, Bytes, Frame

# Acknowledgements ride on frames that go the other way. One goes by itself only when this much
# is owed, counting each frame as its body and a fixed cost.
ACK_AFTER = 128 << 10
_FRAME_COST = 2 << 10


def split(protocol_id: int, head: bytes, body: Bytes) -> Iterator[tuple[int, bytes, Bytes]]:
    """The protocol id, head and body of each frame of one message."""
    while len(body) > MAX_BODY:
        view = memoryview(body)
        yield PART, b"", view[:MAX_BODY]
        body = view[MAX_BODY:]
    yield protocol_id, head, body


class Assembler:
    """It undoes `split`."""

    __slots__ = ("parts",)

    def __init__(self) -> None:
        self.parts = bytearray()

    def add(self, frame: Frame) -> Frame | None:
        """The message that `frame` completes, which has the number of that frame."""
        if frame.protocol_id != PART and not self.parts:
            return frame
        self.parts += frame.body
        if len(self.parts) > MAX_MESSAGE_SIZE:
            raise ProtocolError(f"a message is past the limit of {MAX_MESSAGE_SIZE} bytes")
        if frame.protocol_id == PART:
            return None
        body, self.parts = self.parts, bytearray()
        return Frame(frame.protocol_id, frame.number, frame.head, body)


class Session:
    __slots__ = ("_assembler", "_early", "acked", "backlog", "owed", "received", "sent", "unacked")

    def __init__(self) -> None:
        self.sent = 0
        self.acked = 0
        self.unacked: deque[Frame] = deque()
        self.backlog = 0  # the cost of `unacked`, in bytes
        self.received = 0
        self._early: dict[int, Frame] = {}
        self._assembler = Assembler()
        self.owed = 0

    def number(self, protocol_id: int, head: bytes, body: Bytes) -> Frame:
        self.sent += 1
        frame = Frame(protocol_id, self.sent, head, body)
        self.unacked.append(frame)
        self.backlog += len(head) + len(body)
        return frame

    def acknowledge(self, ack: int) -> None:
        """The peer has everything up to `ack`."""
        if ack > self.sent:
            raise ProtocolError(f"frame {ack} was acknowledged, but only {self.sent} were sent")
        while self.acked < ack:
            self.acked += 1
            frame = self.unacked.popleft()
            self.backlog -= len(frame.head) + len(frame.body)

    def receive(self, frame: Frame) -> list[Frame]:
        """The whole messages that `frame` makes ready, in order."""
        if frame.number != self.received + 1:
            if frame.number > self.received:
                self._early[frame.number] = frame
            return []
        ready = []
        while True:
            self.received += 1
            self.owed += _FRAME_COST + len(frame.body)
            if frame.protocol_id != PART and not self._assembler.parts:  # spared a call
                ready.append(frame)
            elif message := self._assembler.add(frame):
                ready.append(message)
            if self.received + 1 not in self._early:
                return ready
            frame = self._early.pop(self.received + 1)

    def take_ack(self) -> int:
        """The acknowledgement for a frame that is about to go out."""
        self.owed = 0
        return self.received
