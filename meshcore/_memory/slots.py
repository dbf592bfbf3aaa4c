"""Shared memory in which a pipe's writer leaves a value that is too long for the pipe itself.

The writer makes a segment of a few slots, and tells the reader its name. Once that has mapped it,
it sends back a token for each slot, by a second pipe. The writer fills only a slot whose token it
has, and the reader returns the token when it has copied the value out.
- So no slot is written while it may be read (G11), and the two pipes order the memory.
- Neither end waits for the other. With no token, the value has to go some other way.
- A page is touched only once a value needs it, and the slot that came back last is used first.
"""

from typing import Any

import msgspec

from meshcore._memory.copier import BLOCKING
from meshcore._memory.mappings import Access, Segment, SegmentName, open_segment
from meshcore._memory.regions import Region
from meshcore.abc import Pipe, Pipes

SLOT_SIZE, _SLOTS = 1280 << 10, 6


class SlotsName(msgspec.Struct, frozen=True):
    segment: SegmentName
    tokens: Any


class SlotWriter:
    """Making one may raise `OSError`."""

    def __init__(self, pipes: Pipes) -> None:
        self._segment = segment = Segment(BLOCKING, _SLOTS * SLOT_SIZE)
        self._memory = Region(segment.address, segment.size, segment).view()
        self._tokens = pipes.create(4096)
        self._buffer = memoryview(bytearray(_SLOTS))
        self._free = bytearray()
        self.name = SlotsName(segment.name, self._tokens.name)

    def put(self, value: bytes) -> int | None:
        """Which slot has it, unless none was free."""
        self._free += self._buffer[: self._tokens.read_into(self._buffer) or 0]
        if not self._free:
            return None
        start = (slot := self._free.pop()) * SLOT_SIZE
        self._memory[start : start + len(value)] = value
        return slot

    def take_back(self, slot: int) -> None:
        """The reader was never told of it."""
        self._free.append(slot)

    def close(self) -> None:
        self._tokens.close()
        self._segment.seal()


class SlotReader:
    def __init__(self, memory: memoryview, tokens: Pipe) -> None:
        self._memory = memory
        self._tokens = tokens
        self.close = tokens.close
        tokens.write(bytes(range(_SLOTS)))

    @classmethod
    def open(cls, pipes: Pipes, name: SlotsName) -> "SlotReader | None":
        """`None` if the writer has gone, or we are at a limit."""
        mapping = open_segment(BLOCKING, name.segment, Access.SHARED)
        if mapping is None or (tokens := pipes.open(name.tokens)) is None:
            return None
        return cls(Region(mapping.address, mapping.size, mapping).view(), tokens)

    def take(self, slot: int, size: int) -> bytes:
        value = bytes(self._memory[slot * SLOT_SIZE :][:size])
        self._tokens.write(bytes([slot]))
        return value
