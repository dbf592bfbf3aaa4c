"""Splitting an Arrow table into partitions by its keys.

Sorting a slice by partition copies it, so that is the snapshot, and is done for the whole table
with no checkpoint. Cutting the sorted slices into records is left until there is room to send them.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from meshcore._base.errors import InvalidType, InvalidValue
from meshcore.shuffle._ipc import read_table, table_pieces, with_stand_ins
from meshcore.shuffle._records import Record, encode_rows
from meshcore.shuffle._snapshots import Kept, Snapshot
from meshcore.shuffle._tables.dictionaries import trim, without_views
from meshcore.shuffle._tables.frames import read_frame, without_frame
from meshcore.shuffle._tables.hashing import hash_rows
from meshcore.shuffle._tables.keys import kinds_of
from meshcore.shuffle._tables.nesting import Path, contains, map_children, map_columns, whole
from meshcore.shuffle._tables.slicing import is_view, slices
from meshcore.shuffle._tables.survey import Inspection, Survey


class _Sorted(msgspec.Struct, frozen=True):
    rows: Any  # a table, or one that has been written out
    runs: Kept  # each partition that has any rows, and how many
    digests: dict[Path, bytes]  # for the arrays that are codes


class Split:
    """One table's. Making it checks the table."""

    def __init__(self, table: Any, key: str | Sequence[str]) -> None:
        if isinstance(table, pa.RecordBatch):
            table = pa.Table.from_batches([table])
        if not isinstance(table, pa.Table):
            kind = type(table).__qualname__
            raise InvalidType(
                f"insert_table takes an Arrow table, not a {kind}; try pyarrow.table()"
            )
        self._frame, self._range = read_frame(table)
        self._table = table.replace_schema_metadata(without_frame(table.schema.metadata))
        first = self._with_index(self._table.slice(0, 1), 0)
        self._key = _check_key(first, key)
        names = table.column_names
        self.kinds = kinds_of([(n, (table if n in names else first)[n]) for n in self._key])
        self._schema = first.schema
        self._is_flat = all(map(_is_flat, self._schema.types))
        self._sorted: deque[_Sorted] = deque()

    def sort(self, partitions: int, step: int, survey: Survey, snapshot: Snapshot) -> None:
        """After this, nothing is read of the table. If it raises, nothing has been noted."""
        inspection, start = Inspection(self._schema, self._frame, survey.dictionaries), 0
        inspection.look_at(self._table)
        if self._range is not None:
            inspection.look_at(self._range.ends())
        for rows in slices(self._table, step):
            rows, start = self._with_index(rows, start), start + rows.num_rows
            try:
                self._sorted.append(self._sort(rows, partitions, inspection, snapshot))
            except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
                raise InvalidType(f"Arrow cannot reorder {_blame(rows)}: {error}") from None
        survey.add(inspection.layout)
        del self._table

    async def next_slice(self, snapshot: Snapshot) -> Iterator[tuple[int, Record]] | None:
        """Its rows for each partition, in order."""
        if not self._sorted:
            return None
        rows, runs, digests = msgspec.structs.astuple(self._sorted.popleft())
        if not isinstance(rows, pa.Table):
            rows = read_table(await snapshot.read(rows))
        runs = np.frombuffer(await snapshot.read(runs), np.int32).reshape(2, -1)
        return self._records(rows, runs, digests)

    def _records(
        self, rows: Any, runs: Any, digests: dict[Path, bytes]
    ) -> Iterator[tuple[int, Record]]:
        is_coded = any(contains(kind, pa.types.is_dictionary) for kind in rows.schema.types)
        start = 0
        for partition, count in zip(*runs.tolist(), strict=True):
            some, start = rows.slice(start, count), start + count
            if is_coded:
                some = with_stand_ins(map_columns(some, _trim))
            yield partition, encode_rows(some, digests)

    def _with_index(self, rows: Any, start: int) -> Any:
        return rows if self._range is None else self._range.add_to(rows, start)

    def _sort(
        self, rows: Any, partitions: int, inspection: Inspection, snapshot: Snapshot
    ) -> _Sorted:
        digests: dict[Path, bytes] = {}

        def plain(array: Any, path: Path) -> Any:
            if not pa.types.is_dictionary(array.type):
                return map_children(without_views(array), path, plain)
            if (digest := inspection.digest_of(array)) is None:
                return trim(array)
            digests[path] = digest
            return array.indices

        hashes = hash_rows(whole(rows[name]) for name in self._key)
        hashes >>= np.uint64(32)
        hashes *= np.uint64(partitions)
        hashes >>= np.uint64(32)
        numbers = hashes.astype(np.min_scalar_type(partitions - 1))  # narrow ones sort by radix
        counts = np.bincount(hashes.view(np.int64))
        used = np.flatnonzero(counts)
        runs = snapshot.keep([np.concatenate([used, counts[used]], dtype=np.int32).tobytes()])

        if not self._is_flat:
            rows = map_columns(rows, plain)
        # Only of flat types is `take` sure to copy all. One long row is better not copied twice.
        is_copied = self._is_flat and rows.num_rows > 1
        if rows.num_rows > 1 or not self._is_flat:
            rows = rows.take(np.argsort(numbers, kind="stable"))
        if is_copied and snapshot.make_room(rows.get_total_buffer_size()):
            return _Sorted(rows, runs, digests)
        return _Sorted(snapshot.keep(table_pieces(rows)), runs, digests)


def _check_key(table: Any, key: str | Sequence[str]) -> list[str]:
    names = [key] if isinstance(key, str) else key
    if not (isinstance(names, Sequence) and names and all(isinstance(n, str) for n in names)):
        raise InvalidType(f"key must be a column's name, or a list of them, not {key!r:.80}")
    for name in names:
        if (count := table.column_names.count(name)) != 1:
            columns = ", ".join(map(repr, table.column_names[:32]))
            raise InvalidValue(f"the table has {count} columns named {name!r}; it has {columns}")
    return list(names)


def _is_flat(kind: Any) -> bool:
    is_indirect = pa.types.is_dictionary(kind) or isinstance(kind, pa.BaseExtensionType)
    return not (kind.num_fields or is_indirect or is_view(kind))


def _trim(array: Any, path: Path) -> Any:
    """Otherwise each piece of a slice would carry the values of all."""
    return trim(array) if pa.types.is_dictionary(array.type) else map_children(array, path, _trim)


def _blame(table: Any) -> str:
    for field, column in zip(table.schema, table.columns, strict=True):
        try:
            without_views(whole(column)).take([0])
        except pa.ArrowException:
            return f"the column {field.name!r}, of type {field.type}; cast it to a plainer one"
    return "this table's rows"
