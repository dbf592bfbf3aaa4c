"""Arrow tables as IPC streams. Arrow is imported only once there is one."""

import io
import pickle
from typing import Any

_SCHEMA = b"meshcore.schema"


class _Pieces(io.RawIOBase):
    def __init__(self) -> None:
        self.pieces: list[memoryview] = []

    def writable(self) -> bool:
        return True

    def write(self, piece: Any) -> int:
        self.pieces.append(memoryview(piece).cast("B"))
        return len(piece)


def table_pieces(table: Any) -> list[memoryview]:
    """The stream, with nothing copied that need not be."""
    _write(with_stand_ins(table), sink := _Pieces())
    return sink.pieces


def write_table(table: Any) -> memoryview:
    """For one that needs no stand-ins, or has them."""
    import pyarrow as pa

    _write(table, sink := pa.BufferOutputStream())
    return memoryview(sink.getvalue()).cast("B")


def read_table(stream: bytes | memoryview, *, as_batch: bool = False) -> Any:
    import pyarrow as pa

    reader = pa.ipc.open_stream(pa.py_buffer(stream))
    table = reader.read_next_batch() if as_batch else reader.read_all()
    if pickled := (reader.schema.metadata or {}).get(_SCHEMA):
        return table.cast(pickle.loads(pickled))
    return table


def _write(table: Any, sink: Any) -> None:
    import pyarrow as pa

    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)


def with_stand_ins(table: Any) -> Any:
    """`read_table` gives the columns their own types back."""
    import pyarrow as pa

    schema = table.schema
    for at, kind in enumerate(schema.types):
        if (other := _stand_in(pa, kind)) is not None:
            schema = schema.set(at, schema.field(at).with_type(other))
            schema = schema.with_metadata({_SCHEMA: pickle.dumps(table.schema)})
    return table.cast(schema) if _SCHEMA in (schema.metadata or {}) else table


def _stand_in(pa: Any, kind: Any) -> Any:
    """The type to travel as, if not its own."""
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return pa.large_binary()  # or a slice would bring all its parent's bytes
    # Arrow cannot read back a dictionary of an extension type, which `pandas.cut` makes.
    if type(kind) is pa.DictionaryType and isinstance(kind.value_type, pa.BaseExtensionType):
        return pa.dictionary(kind.index_type, kind.value_type.storage_type, kind.ordered)
    return None
