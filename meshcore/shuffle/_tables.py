"""Splitting an Arrow table into partitions by its keys."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from meshcore._lowlevel import InvalidType, InvalidValue
from meshcore.shuffle._hashing import hash_rows

_SMALL_DICTIONARY = 4 << 10  # bytes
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
    schema = pa.schema([_without_views(field) for field in table.schema], table.schema.metadata)
    coded = [at for at, kind in enumerate(schema.types) if pa.types.is_dictionary(kind)]
    for some in _slices(table, step, by_batch=bool(coded)):
        try:
            some = some if some.schema == schema else some.cast(schema)
            hashes = hash_rows(_whole(some[name]) for name in key)
            hashes >>= np.uint64(32)
            hashes *= np.uint64(partitions)
            hashes >>= np.uint64(32)
            numbers = hashes.astype(np.min_scalar_type(partitions - 1))  # narrow ones sort by radix
            some, start = some.take(np.argsort(numbers, kind="stable")), 0
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
            raise InvalidType(f"Arrow cannot reorder {_blame(some)}: {error}") from None
        counts = np.bincount(hashes.view(np.int64))
        for partition in np.flatnonzero(counts).tolist():
            yield partition, _trim_dictionaries(some.slice(start, counts[partition]), coded)
            start += counts[partition]


def _slices(table: Any, step: int, *, by_batch: bool) -> Iterator[Any]:
    """Batches with different dictionaries cannot always be made one."""
    rows = max(1, table.num_rows * step // max(table.nbytes, 1))
    parts = (pa.Table.from_batches([each]) for each in table.to_batches()) if by_batch else [table]
    for part in parts:
        for start in range(0, part.num_rows, rows):
            yield part.slice(start, rows)


def _without_views(field: Any) -> Any:
    """Arrow cannot reorder those, and a slice of one would bring all its parent's bytes."""
    kind, types = field.type, pa.types
    if types.is_dictionary(kind):
        values = _without_views(field.with_type(kind.value_type)).type
        kind = pa.dictionary(kind.index_type, values, kind.ordered)
    elif types.is_struct(kind):
        kind = pa.struct(map(_without_views, kind))
    elif types.is_list(kind) or types.is_large_list(kind):
        kind = (pa.list_ if types.is_list(kind) else pa.large_list)(
            _without_views(kind.value_field)
        )
    return field.with_type(_INSTEAD_OF_VIEWS.get(kind.id, kind))


def _trim_dictionaries(rows: Any, coded: list[int]) -> Any:
    """Otherwise each piece of a table would carry all of a large one."""
    for at in coded:
        column = _whole(rows.column(at))
        if column.dictionary.nbytes > _SMALL_DICTIONARY:
            used = column.indices.unique().drop_null().sort()
            indices = pc.index_in(column.indices, used).cast(column.type.index_type)
            values, ordered = column.dictionary.take(used), column.type.ordered
            column = pa.DictionaryArray.from_arrays(indices, values, ordered=ordered)
            rows = rows.set_column(at, rows.field(at), column)
    return rows


def _whole(column: Any) -> Any:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _blame(table: Any) -> str:
    for field, column in zip(table.schema, table.columns, strict=True):
        try:
            column.take([0])
        except pa.ArrowException:
            return f"the column {field.name!r}, of type {field.type}; cast it to a plainer one"
    return "this table's rows"
