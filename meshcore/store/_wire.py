"""TCPStore's protocol, with no I/O.

A request is an opcode byte and its fields, in native byte order. A reply is fields alone, and
there is no way to say that a request failed. Each letter of a format is one field:

    B  u8      I  u32      q  i64
    k  a key, v  a value: a u64 length, and that many bytes
    K  a u64 count, and that many keys;   P  the same, of keys each with its value
"""

import enum
import struct
from collections.abc import Generator, Sequence
from typing import Any, Final, TypeAlias, TypeVar

from meshcore import ProtocolError

T = TypeVar("T")
Parser: TypeAlias = Generator[None, None, T]  # it yields when it needs more bytes

MAGIC: Final = 0x3C85F7CE
DONE, CANCELLED = 0, 1  # how a wait ends

# The first three are torch's own.
MAX_KEY: Final = 8 << 10
MAX_VALUE: Final = 8 << 20
MAX_COUNT: Final = 128 << 10
MAX_REQUEST: Final = 256 << 20


class Op(enum.IntEnum):
    format: str

    VALIDATE = 0, "I"
    SET = 1, "kv"
    COMPARE_SET = 2, "kvv"
    GET = 3, "k"
    ADD = 4, "kq"
    CHECK = 5, "K"
    WAIT = 6, "K"
    NUM_KEYS = 7, ""
    DELETE_KEY = 8, "k"
    APPEND = 9, "kv"
    MULTI_GET = 10, "K"
    MULTI_SET = 11, "P"
    CANCEL_WAIT = 12, ""
    PING = 13, "I"
    QUEUE_PUSH = 14, "kv"
    QUEUE_POP = 15, "k"
    QUEUE_LEN = 16, "k"
    LIST_KEYS = 17, ""
    BARRIER = 18, "kq"

    def __new__(cls, code: int, format: str) -> "Op":
        op = int.__new__(cls, code)
        op._value_, op.format = code, format
        return op


_OPS, _VALIDATE = list(Op), Op.VALIDATE
_NUMBERS = {letter: struct.Struct(f"={letter}") for letter in "BIqQ"}
_PACK = {letter: layout.pack for letter, layout in _NUMBERS.items()}
_pack_length = _PACK["Q"]


def encode(format: str, *fields: Any) -> list[bytes]:
    """In pieces, so that a long value is not copied."""
    pieces: list[bytes] = []
    for letter, field in zip(format, fields):  # noqa: B905 - the keyword doubles its cost
        if letter in _PACK:
            pieces.append(_PACK[letter](field))
        elif letter in "kv":
            pieces += (_pack_length(len(field)), field)
        else:
            pieces.append(_pack_length(len(field)))
            for item in field:
                pieces += encode("k", item) if letter == "K" else encode("kv", *item)
    return pieces


def request(op: Op, *fields: Any) -> bytes:
    return b"".join([bytes([op]), *encode(op.format, *fields)])


class Reader:
    """Bytes go into `buffer`, and its parsers take them out. They raise `ProtocolError`."""

    __slots__ = ("buffer", "taken")

    def __init__(self) -> None:
        self.buffer = bytearray()
        self.taken = 0  # by the request that is being read

    def request(self, *, is_first: bool) -> Parser[tuple[Op, list[Any]]]:
        code = yield from self.number("B")
        if code >= len(_OPS) or (is_first and code != _VALIDATE):
            raise ProtocolError(f"{code} is not an opcode that may come here")
        op, fields = _OPS[code], []
        for letter in op.format:
            field = yield from (self.number(letter) if letter in _NUMBERS else self._field(letter))
            fields.append(field)
        if op is _VALIDATE and fields != [MAGIC]:
            raise ProtocolError("it is not a TCPStore client")
        self.taken = 0
        return op, fields

    def number(self, letter: str) -> Parser[int]:
        layout, buffer = _NUMBERS[letter], self.buffer
        while len(buffer) < layout.size:
            yield
        (number,) = layout.unpack_from(buffer)
        del buffer[: layout.size]
        return number  # type: ignore[no-any-return]

    def string(self, most: int, what: str) -> Parser[bytes]:
        size, buffer = (yield from self.number("Q")), self.buffer
        if size > most:
            raise ProtocolError(f"{what} of {size} bytes is past the limit of {most}")
        while len(buffer) < size:
            yield
        string = bytes(buffer[:size])
        del buffer[:size]
        return string

    def _field(self, letter: str) -> Parser[bytes | Sequence[Any]]:
        if letter in "kv":
            limit = (MAX_KEY, "a key") if letter == "k" else (MAX_VALUE, "a value")
            string = yield from self.string(*limit)
            self.taken += len(string) + 8
            if self.taken > MAX_REQUEST:
                raise ProtocolError(f"a request is past the limit of {MAX_REQUEST} bytes")
            return string
        items: list[Any] = []
        if (count := (yield from self.number("Q"))) > MAX_COUNT:
            raise ProtocolError(f"a request of {count} keys is past the limit of {MAX_COUNT}")
        for _ in range(count):
            key = yield from self._field("k")
            items.append(key if letter == "K" else (key, (yield from self._field("v"))))
        return items
