"""Chunks as records of plain bytes, which is how they are batched, sent, held and spilled.

A record is a header, an outline if it is an array, and the payload. Any payload but a string of
bytes starts at a multiple of `ALIGNMENT`, so that it can be used where it lies.
"""

import enum
import pickle
import struct
import sys
from typing import Any

import msgspec

from meshcore._lowlevel import InvalidType, summarize
from meshcore._lowlevel.dataflow import Outline, Tray, flatten, is_array, rebuild

ALIGNMENT = 16
_HEADER = struct.Struct("<BIQ")  # the form, and the lengths of the outline and the payload


class _Form(enum.IntEnum):
    BYTES = 0
    BYTEARRAY = 1
    ARRAY = 2
    TABLE = 3
    RECORD_BATCH = 4
    ARROW_ARRAY = 5
    CHUNKED_ARRAY = 6


class Record(msgspec.Struct, frozen=True):
    form: int
    payload: bytes | memoryview
    is_borrowed: bool  # the payload is the user's, and may change
    outline: bytes = b""

    def head(self, at: int) -> bytes:
        """All that goes before the payload, in a record that starts `at` bytes into a pile."""
        head = _HEADER.pack(self.form, len(self.outline), len(self.payload)) + self.outline
        return head + bytes(_padding(self.form, at + len(head)))


def _padding(form: int, at: int) -> int:
    return 0 if form < _Form.ARRAY else -at % ALIGNMENT


async def encode(chunk: Any, tray: Tray) -> Record:
    if isinstance(chunk, bytes):
        return Record(_Form.BYTES, chunk, False)
    if isinstance(chunk, bytearray):
        return Record(_Form.BYTEARRAY, memoryview(chunk), True)
    if isinstance(chunk, memoryview):
        return Record(_Form.BYTES, chunk.tobytes(), False)
    if is_array(chunk):
        outline, items = await flatten(chunk, tray.mover, tray.sender.contexts_now)
        try:
            described = pickle.dumps(msgspec.structs.astuple(outline))
        except Exception as error:
            raise InvalidType(f"this array's type cannot be pickled: {summarize(error)}") from error
        return Record(_Form.ARRAY, items, True, described)
    if pa := sys.modules.get("pyarrow"):
        if isinstance(chunk, pa.Table | pa.RecordBatch):
            return encode_table(
                chunk, _Form.TABLE if type(chunk) is pa.Table else _Form.RECORD_BATCH
            )
        if isinstance(chunk, pa.Array | pa.ChunkedArray):
            form = _Form.ARROW_ARRAY if isinstance(chunk, pa.Array) else _Form.CHUNKED_ARRAY
            return encode_table(pa.table([chunk], [""]), form)
    raise InvalidType(
        f"this {type(chunk).__qualname__} cannot be a chunk. One is bytes, Arrow data, or an array "
        "that is not sparse, masked or of objects; pickle anything else first"
    )


def encode_table(table: Any, form: int = _Form.TABLE) -> Record:
    """Unlike a pickle, this has only the rows of a slice."""
    import pyarrow as pa

    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return Record(form, memoryview(sink.getvalue()).cast("B"), False)


async def decode(pile: memoryview, at: int, tray: Tray) -> tuple[Any, int]:
    """The chunk whose record starts `at` bytes into `pile`, and where the next one starts."""
    form, described, size = _HEADER.unpack_from(pile, at)
    at += _HEADER.size + described
    start = at + _padding(form, at)
    payload = pile[start : start + size]
    if form < _Form.ARRAY:
        chunk = bytes(payload) if form == _Form.BYTES else bytearray(payload)
    elif form == _Form.ARRAY:
        outline = Outline(*pickle.loads(pile[at - described : at]))
        chunk = await rebuild(outline, payload, tray.mover, tray.sender.contexts_now)
    else:
        chunk = _decode_table(form, payload)
    return chunk, start + size


def _decode_table(form: int, payload: memoryview) -> Any:
    import pyarrow as pa

    reader = pa.ipc.open_stream(pa.py_buffer(payload))
    if form == _Form.RECORD_BATCH:
        return reader.read_next_batch()
    table = reader.read_all()
    if form == _Form.TABLE:
        return table
    column = table.column(0)
    return column if form == _Form.CHUNKED_ARRAY else column.combine_chunks()
