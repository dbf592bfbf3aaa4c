"""Extracting large buffers from a pickle, as it is written.

Arrays and `PickleBuffer`s can be caught on their way in, but `bytes` cannot, short of a Python call
for every object. However, the pickler hands a long string to its file by itself and uncopied,
straight after the opcode that announces it. That opcode is swapped for `NEXT_BUFFER`.
"""

import pickle
from typing import Any

from meshcore._memory.parts import Part, Staged

LARGE = 256 << 10  # up to here, copying through the socket is as quick
# A part costs as much as the extra copies of the first of these, which the loop has to make. So
# smaller arrays stay in the pickle until they come to the second, and tiny ones always do.
_WORTH_A_PART, _MOST_KEPT, _TINY = 16 << 10, 8 << 20, 1 << 10

# Each opcode, the width of the length that follows it, and whether it is to be extracted.
_STRINGS = [
    (pickle.BINBYTES, 4, True),
    (pickle.BINBYTES8, 8, True),
    (pickle.BYTEARRAY8, 8, True),
    (pickle.BINUNICODE, 4, False),
    (pickle.BINUNICODE8, 8, False),
]
_STAND_IN = pickle.PickleBuffer(bytearray(1))
_BY_ITSELF = 64 << 10  # the shortest string that the pickler hands over in that way


class BufferExtractor:
    """A pickler's file. `pieces` has what was written and the parts, in order."""

    __slots__ = ("_large", "kept", "pieces", "write")

    def __init__(self, large: int) -> None:
        self._large = large
        self.pieces: list[Any] = []
        self.write = self.pieces.append
        self.kept = 0  # bytes of arrays that were left in the pickle

    def wants(self, size: int) -> bool:
        """Small arrays stay in the pickle, until there are so many that they would be large."""
        most = self._large if size >= _WORTH_A_PART else _MOST_KEPT
        if size >= _TINY and self.kept + size >= most:
            return True
        self.kept += size
        return False

    def extract(self, part: Part | Staged) -> object:
        """What to pickle, straight away, in its place. That arrives as the part's buffer."""
        self.pieces.append(part)
        return _STAND_IN

    def reduce(self, part: Part | Staged) -> tuple[Any, ...]:
        return _same, (self.extract(part),)

    def on_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """The pickler's `buffer_callback`, which says whether to keep the buffer in."""
        if buffer is _STAND_IN:
            return False
        if not self.wants(buffer.raw().nbytes):
            return True
        self.pieces.append(Part.of_buffer(buffer.raw()))
        return False

    def separate(self) -> tuple[bytes, list[Part | Staged]]:
        """The pickle and its parts. If what is left is still large, it is the last part."""
        written: list[bytes | memoryview] = []
        parts: list[Part | Staged] = []
        last = b""  # unless that was a string
        kept, self.kept = self.kept, 0  # a string may be the items of an array that was counted
        for piece in self.pieces:
            if type(piece) is Part or type(piece) is Staged:
                parts.append(piece)
            elif type(piece) is pickle.PickleBuffer:  # one that was kept in
                written.append(piece.raw())
                last = b""
            elif len(piece) < _BY_ITSELF:
                written.append(last := piece)
            else:
                length, extracts = _announcement(last, len(piece))
                if extracts and self.wants(len(piece)):
                    written[-1] = last[:-length] + pickle.NEXT_BUFFER
                    parts.append(Part.of_buffer(piece))
                else:
                    written.append(piece)
                last = b"" if length else piece
        self.kept = kept
        self.pieces.clear()
        body = b"".join(written)
        if len(body) < self._large + LARGE:
            return body, parts
        return b"", [*parts, Part.of_buffer(memoryview(body))]


def _announcement(piece: bytes, size: int) -> tuple[int, bool]:
    """How many bytes at the end of `piece` say that a string of `size` is next, if any do."""
    start = 2 if piece.startswith(pickle.PROTO) else 0
    if piece.startswith(pickle.FRAME, start):
        start += 9 + int.from_bytes(piece[start + 1 : start + 9], "little")
    for opcode, width, extracts in _STRINGS:
        if size < 256**width and piece.endswith(opcode + size.to_bytes(width, "little"), start):
            return 1 + width, extracts
    return 0, False


def _same(buffer: object) -> object:
    return buffer
