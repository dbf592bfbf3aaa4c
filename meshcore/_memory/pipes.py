"""A pipe that any number of processes on this host can put small, tagged values into.

It costs a microsecond more than a ring in shared memory. For that the kernel orders memory, which
Python has no way to do, and wakes a reader that sleeps. A write of up to PIPE_BUF bytes is never
torn, so a value goes in packets of that size. If the pipe fills, the writer gives the value up.
A longer value goes in a slot of shared memory, if one is free, and its one packet says which.
"""

import contextlib
import pickle
import struct
from collections.abc import Callable

from meshcore._memory.slots import SLOT_SIZE, SlotReader, SlotWriter
from meshcore._transport.platform import Platform
from meshcore.abc import Pipe, Pipes

_WORTH_A_SLOT, _MOST_IN_PACKETS = 16 << 10, 64 << 10
_ROOM = 256 << 10
_HEAD = struct.Struct("<QqII")  # the writer, the tag, where this piece starts, and the whole size
_PIECE = 4096 - _HEAD.size  # Linux's PIPE_BUF
_NUDGE = _HEAD.pack(0, 0, 0, 0)
_SLOTS_NAME = (1 << 32) - 1  # as a start: what follows is the name of the writer's slots
_FIRST_SLOT = 1 << 31  # and from here up: the value is in that slot, and nothing follows


class PipeReader:
    """For one thread at a time, apart from `nudge`. Making one may raise `OSError`."""

    def __init__(self, platform: Platform, on_value: Callable[[int, bytes], object]) -> None:
        self._pipe = pipe = platform.pipes.create(_ROOM)
        self.name = pipe.name
        self.block = pipe.block
        self.wait = pipe.wait
        self._clock = platform.clock
        self._yield_core = platform.yield_core
        self._is_open = True
        self._on_value = on_value
        self._buffer = memoryview(bytearray(_ROOM))
        self._pieces: dict[int, list[bytes]] = {}
        self._pipes = platform.pipes
        self._slots: dict[int, SlotReader] = {}

    def spin(self, seconds: float) -> bool:
        """Poll until there is something to read, and say whether there is."""
        is_readable, now = self._pipe.is_readable, self._clock
        until = now() + seconds
        while not is_readable():
            if now() > until:
                return False
            self._yield_core()  # whoever we wait for may need this very core
        return True

    def nudge(self) -> None:
        """End a wait. If the pipe is too full for that, no wait will last."""
        if self._is_open:
            self._pipe.write(_NUDGE)

    def read(self) -> None:
        """The buffer holds all that the pipe can, so no packet is ever cut."""
        data, at = self._buffer, 0
        end = self._pipe.read_into(data) or 0
        while at < end:
            writer, tag, start, size = _HEAD.unpack_from(data, at)
            at += _HEAD.size
            if start == _SLOTS_NAME:
                if slots := SlotReader.open(self._pipes, pickle.loads(data[at : at + size])):
                    self._slots[writer] = slots
                at += size
                continue
            if start >= _FIRST_SLOT:
                self._on_value(tag, self._slots[writer].take(start - _FIRST_SLOT, size))
                continue
            piece = bytes(data[at : at + min(size - start, _PIECE)])
            at += len(piece)
            if len(piece) < size:
                self._gather(writer, tag, start, size, piece)
            elif writer:
                self._on_value(tag, piece)

    def close(self) -> None:
        self._is_open = False
        self._pipe.close()
        self._on_value = lambda tag, value: None
        while self._slots:
            self._slots.popitem()[1].close()

    def _gather(self, writer: int, tag: int, start: int, size: int, piece: bytes) -> None:
        if not start:
            self._pieces[writer] = []  # in place of any value that was given up
        self._pieces[writer].append(piece)
        if start + len(piece) == size:
            self._on_value(tag, b"".join(self._pieces.pop(writer)))


class PipeWriter:
    """For one thread at a time."""

    def __init__(self, pipes: Pipes, pipe: Pipe, id: int) -> None:
        """`id` is not 0, and no other writer has it."""
        self._pipes = pipes
        self._pipe = pipe
        self._id = id
        self._slots: SlotWriter | None = None

    def write(self, tag: int, value: bytes) -> bool:
        """Whether it went. If not, the reader will never see any of it."""
        size, write = len(value), self._pipe.write
        if size <= _PIECE:
            return bool(write(_HEAD.pack(self._id, tag, 0, size) + value))
        if _WORTH_A_SLOT <= size <= SLOT_SIZE and self._write_to_a_slot(tag, value):
            return True
        return size <= _MOST_IN_PACKETS and all(
            write(_HEAD.pack(self._id, tag, start, size) + value[start : start + _PIECE])
            for start in range(0, size, _PIECE)
        )

    def close(self) -> None:
        self._pipe.close()
        if (slots := self._slots) is not None:
            self._slots = None
            slots.close()

    def _write_to_a_slot(self, tag: int, value: bytes) -> bool:
        if (slots := self._slots) is None:
            with contextlib.suppress(OSError):
                self._offer_slots()
        elif (slot := slots.put(value)) is not None:
            if self._pipe.write(_HEAD.pack(self._id, tag, _FIRST_SLOT + slot, len(value))):
                return True
            slots.take_back(slot)
        return False

    def _offer_slots(self) -> None:
        with contextlib.ExitStack() as stack:
            slots = stack.enter_context(contextlib.closing(SlotWriter(self._pipes)))
            name = pickle.dumps(slots.name)
            if self._pipe.write(_HEAD.pack(self._id, 0, _SLOTS_NAME, len(name)) + name):
                self._slots = slots
                stack.pop_all()
