"""Frames: what two nodes send each other once the handshake is done.

    protocol_id u8 | head size u32 | body size u32 | number u64 | ack u64 | head | body

`number` counts the frames of one session from 1, and `ack` is the highest number up to which
the sender has received them all. A body over `MAX_BODY` goes as `PART` frames, followed by one
with the `protocol_id`, the head and the rest. `ACK`, `PING` and `BYE` frames have no number.
"""

import struct
from typing import Final, TypeAlias

import msgspec

from meshcore._base.errors import ProtocolError

Bytes: TypeAlias = bytes | bytearray | memoryview

ACK: Final = 0
PING: Final = 1  # asks for an ACK; if it has a head, for one with that head on every link
BYE: Final = 2  # the session is over; a head says why, unless the sender is simply leaving
PART: Final = 3
MEMBERSHIP: Final = 4  # each protocol id from here on belongs to the part that it is named for
RELAY: Final = 5
AGENT: Final = 6
ACTORS: Final = 7
BULK: Final = 8
INTROSPECTION: Final = 9
ANSWERS: Final = 10  # the relays' way back
FENCE: Final = 11

MAX_HEAD: Final = 4 << 20
MAX_BODY: Final = 1 << 20
_LONG: Final = 64 << 10
# A view keeps all that was read with it, so it must be much of that.
_WORTH_A_VIEW: Final = 48 << 10

HEADER: Final = struct.Struct("<BIIQQ")


class Frame(msgspec.Struct, gc=False):
    protocol_id: int
    number: int
    head: bytes
    body: Bytes


def encode_front(frame: Frame, ack: int) -> bytes:
    """All of `frame` but its body."""
    head = frame.head
    return HEADER.pack(frame.protocol_id, len(head), len(frame.body), frame.number, ack) + head


class FrameDecoder:
    """Finds the frames in a stream of bytes, holding at most one that is incomplete."""

    __slots__ = ("_long", "_missing", "_pieces", "ack", "room")

    def __init__(self) -> None:
        self.ack = 0  # from the latest frame
        self._pieces: list[bytes] = []
        self._missing = 0
        self._long: tuple[Frame, int] | None = None  # with its acknowledgement
        self.room: memoryview | None = None  # the rest of a long body: read into it, then `filled`

    def filled(self, size: int) -> list[Frame]:
        """The next `size` bytes have been put at the start of `room`."""
        assert self.room is not None and self._long is not None
        self.room = self.room[size:]
        if self.room:
            return []
        (frame, self.ack), self._long, self.room = self._long, None, None
        return [frame]

    def feed(self, data: bytes) -> list[Frame]:
        """The frames that `data` completes. After a `ProtocolError`, drop the connection."""
        if self.room is not None:
            size = min(len(data), len(self.room))
            self.room[:size] = data[:size]
            return self.filled(size) + (self.feed(data[size:]) if size < len(data) else [])
        if self._pieces:
            self._pieces.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                return []
            data = b"".join(self._pieces)
            self._pieces.clear()

        frames = []
        start, size = 0, len(data)
        while start < size:
            end = head_at = start + HEADER.size
            if end <= size:
                protocol_id, head_size, body_size, number, ack = HEADER.unpack_from(data, start)
                if protocol_id > FENCE or (number == 0) != (protocol_id < PART):
                    raise ProtocolError(f"no frame has protocol {protocol_id} and number {number}")
                if head_size > MAX_HEAD or body_size > MAX_BODY:
                    raise ProtocolError(
                        f"a frame of {head_size} + {body_size} bytes is past the limit "
                        f"of {MAX_HEAD} + {MAX_BODY}"
                    )
                body_at = head_at + head_size
                end = body_at + body_size
                if end - size > _LONG:
                    if body_at <= size:
                        body = bytearray(body_size)
                        body[: size - body_at] = memoryview(data)[body_at:]
                        self._long = Frame(protocol_id, number, data[head_at:body_at], body), ack
                        self.room = memoryview(body)[size - body_at :]
                        break
                    end = body_at
            if end > size:
                self._pieces.append(data[start:])
                self._missing = end - size
                break
            source = memoryview(data) if body_size > _WORTH_A_VIEW else data
            frames.append(Frame(protocol_id, number, data[head_at:body_at], source[body_at:end]))
            self.ack = ack
            start = end
        return frames
