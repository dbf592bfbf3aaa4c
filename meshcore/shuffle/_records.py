"""Chunks as records of plain bytes, which is how they are batched, sent, held and spilled.

A record is a header, an outline if it needs one, and the payload. Any payload but a string of
bytes starts at a multiple of `ALIGNMENT`, so that it can be used where it lies.
"""

import enum
import pickle
import struct
import sys
from typing import Any

import msgspec

from meshcore._base.errors import InvalidType, summarize
from meshcore._lowlevel import Inbox
from meshcore._memory.copier import BLOCKING, Copier
from meshcore._memory.flat import Outline, flatten, is_array, rebuild
from meshcore.shuffle._ipc import read_table, table_pieces, write_table
from meshcore.shuffle._snapshots import Kept, Snapshot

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
    ROWS = 7  # of a table that was split


class Record(msgspec.Struct, frozen=True):
    form: int
    payload: Kept
    outline: bytes = b""

    def head(self, at: int) -> bytes:
        """All that goes before the payload, in a record that starts `at` bytes into a pile."""
        head = _HEADER.pack(self.form, len(self.outline), len(self.payload)) + self.outline
        return head + bytes(_padding(self.form, at + len(head)))


class Rows(msgspec.Struct, frozen=True):
    """Not yet in the schema that the ranks agreed on."""

    table: Any
    digests: dict[Any, bytes]


def _padding(form: int, at: int) -> int:
    return 0 if form < _Form.ARRAY else -at % ALIGNMENT


async def encode(chunk: Any, inbox: Inbox, snapshot: Snapshot) -> Record:
    """Its payload is not the user's to change. This is no checkpoint."""
    if isinstance(chunk, bytes):
        return Record(_Form.BYTES, chunk)
    if isinstance(chunk, bytearray):
        return Record(_Form.BYTEARRAY, snapshot.keep([memoryview(chunk)]))
    if isinstance(chunk, memoryview):
        is_dense = chunk.c_contiguous and chunk.nbytes
        items = memoryview(pickle.PickleBuffer(chunk).raw() if is_dense else chunk.tobytes())
        return Record(_Form.BYTES, snapshot.keep([items]))
    if is_array(chunk):
        described, items = await _flatten(chunk, BLOCKING, inbox)
        return Record(_Form.ARRAY, snapshot.keep([items]), described)
    if pa := sys.modules.get("pyarrow"):
        if isinstance(chunk, pa.Table | pa.RecordBatch):
            form = _Form.TABLE if type(chunk) is pa.Table else _Form.RECORD_BATCH
            return Record(form, snapshot.keep(table_pieces(chunk)))
        if isinstance(chunk, pa.Array | pa.ChunkedArray):
            form = _Form.ARROW_ARRAY if isinstance(chunk, pa.Array) else _Form.CHUNKED_ARRAY
            return Record(form, snapshot.keep(table_pieces(pa.table([chunk], [""]))))
    raise InvalidType(
        f"this {type(chunk).__qualname__} cannot be a chunk. One is bytes, Arrow data, or an array "
        "that is not sparse, masked or of objects; pickle anything else first"
    )


async def encode_from_gpu(chunk: Any, inbox: Inbox) -> tuple[bytes, memoryview]:
    """The head and the payload of a record that starts a pile."""
    described, items = await _flatten(chunk, inbox.copier, inbox)
    return Record(_Form.ARRAY, items, described).head(0), items


async def _flatten(chunk: Any, copier: Copier, inbox: Inbox) -> tuple[bytes, memoryview]:
    outline, items = await flatten(chunk, copier, inbox.owner.contexts_now)
    try:
        return pickle.dumps(msgspec.structs.astuple(outline)), items
    except Exception as error:
        raise InvalidType(f"this array's type cannot be pickled: {summarize(error)}") from error


def encode_rows(table: Any, digests: dict[Any, bytes]) -> Record:
    return Record(_Form.ROWS, write_table(table), pickle.dumps(digests) if digests else b"")


async def decode(pile: memoryview, at: int, inbox: Inbox) -> tuple[Any, int]:
    """The chunk whose record starts `at` bytes into `pile`, and where the next one starts."""
    form, described, size = _HEADER.unpack_from(pile, at)
    at += _HEADER.size + described
    start = at + _padding(form, at)
    payload = pile[start : start + size]
    if form < _Form.ARRAY:
        chunk = bytes(payload) if form == _Form.BYTES else bytearray(payload)
    elif form == _Form.ARRAY:
        outline = Outline(*pickle.loads(pile[at - described : at]))
        chunk = await rebuild(outline, payload, inbox.copier, inbox.owner.contexts_now)
    else:
        chunk = _decode_table(form, payload, pile[at - described : at])
    return chunk, start + size


def _decode_table(form: int, payload: memoryview, outline: memoryview) -> Any:
    table = read_table(payload, as_batch=form == _Form.RECORD_BATCH)
    if form == _Form.ROWS:
        return Rows(table, pickle.loads(outline) if outline else {})
    if form in (_Form.TABLE, _Form.RECORD_BATCH):
        return table
    column = table.column(0)
    return column if form == _Form.CHUNKED_ARRAY else column.combine_chunks()
