"""Splitting an Arrow table into partitions by its keys."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from meshcore._lowlevel import InvalidType, InvalidValue
from meshcore.shuffle._hashing import hash_rows

_INSTEAD_OF_VIEWS = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}


def check_table(table: Any, key: str | Sequence[str]) -> tuple[Any, list[str]]:
    """As a table, and the names of its key columns."""
    if isinstance(table, pa.RecordBatch):
        table = pa.Table.from_batches([table])
    if not isinstance(table, pa.Table):
        kind = type(table).__qualname__
        raise InvalidType(f"insert_table takes an Arrow table, not a {kind}; try pyarrow.table()")
    names = [key] if isinstance(key, str) else key
    if not (isinstance(names, Sequence) and names and all(isinstance(n, str) for n in names)):
        raise InvalidType(f"key must be a column's name, or a list of them, not {key!r:.80}")
    for name in names:
        if (count := table.column_names.count(name)) != 1:
            columns = ", ".join(map(repr, table.column_names[:32]))
            raise InvalidValue(f"the table has {count} columns named {name!r}; it has {columns}")
    return table, list(names)


def split(table: Any, key: list[str], partitions: int, step: int) -> Iterator[tuple[int, Any]]:
    """Each partition's rows, in order, out of about `step` bytes of the table at a time."""
    rows = max(1, table.num_rows * step // max(table.nbytes, 1))
    for start in range(0, table.num_rows, rows):
        some = _without_views(table.slice(start, rows))
        hashes = hash_rows(_whole(some[name]) for name in key)
        hashes >>= np.uint64(32)
        hashes *= np.uint64(partitions)
        hashes >>= np.uint64(32)
        numbers = hashes.astype(np.min_scalar_type(partitions - 1))  # narrow ones sort by radix
        counts = np.bincount(hashes.view(np.int64))
        some, at = _take(some, np.argsort(numbers, kind="stable")), 0
        for partition in np.flatnonzero(counts).tolist():
            yield partition, some.slice(at, counts[partition])
            at += counts[partition]


def _without_views(table: Any) -> Any:
    """Arrow cannot reorder those, and a slice of one would bring all its parent's bytes."""
    for at, field in enumerate(table.schema):
        if kind := _INSTEAD_OF_VIEWS.get(field.type.id):
            table = table.set_column(at, field.with_type(kind), table.column(at).cast(kind))
    return table


def _whole(column: Any) -> Any:
    if column.num_chunks == 1:
        return column.chunk(0)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    return column.combine_chunks()


def _take(table: Any, rows: Any) -> Any:
    try:
        return table.take(rows)
    except pa.ArrowNotImplementedError as error:
        raise InvalidType(f"Arrow cannot reorder this table's rows: {error}") from None
