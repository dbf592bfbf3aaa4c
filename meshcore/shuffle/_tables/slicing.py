"""Cutting a table into slices that each take about the same memory to work on (G7)."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from meshcore.shuffle._tables.nesting import children, contains, is_list, is_struct

_LEAST_A_ROW = 16  # bytes. Its hash and its place in the sort take that, however narrow it is
_OFFSETS: dict[int, str] = {
    **dict.fromkeys([pa.string().id, pa.binary().id], "i4"),
    **dict.fromkeys([pa.large_string().id, pa.large_binary().id], "i8"),
}


def is_view(kind: Any) -> bool:
    return bool(pa.types.is_string_view(kind) or pa.types.is_binary_view(kind))


def slices(table: Any, step: int) -> Iterator[Any]:
    """In order. None weighs over twice `step` bytes, unless it is one row."""
    parts = [table]
    if any(contains(kind, pa.types.is_dictionary) for kind in table.schema.types):
        # Batches with different dictionaries cannot always be made one.
        parts = [pa.Table.from_batches([each]) for each in table.to_batches()]
    rows = max(1, step // _LEAST_A_ROW)
    for part in parts:
        for start in range(0, part.num_rows, rows):
            yield from _cut(part.slice(start, rows), step)


def _cut(table: Any, step: int) -> Iterator[Any]:
    weight = sum(_weight(chunk, step) for column in table.columns for chunk in column.chunks)
    if weight <= 2 * step or table.num_rows == 1:
        yield table
        return
    rows = max(1, table.num_rows * step // weight)
    for start in range(0, table.num_rows, rows):
        yield from _cut(table.slice(start, rows), step)


def _weight(array: Any, step: int) -> int:
    """The bytes that these rows would take apart from the others."""
    kind = array.type
    if not len(array):
        return 0
    if pa.types.is_dictionary(kind):
        if array.dictionary.nbytes <= step // 4:
            return int(array.indices.nbytes)
        return int(array.indices.nbytes) + _size_of(array.dictionary, array.indices.drop_null())
    if is_view(kind):
        return int(_view_lengths(array).sum()) + 16 * len(array)
    if is_list(kind) or is_struct(kind):
        return 8 * len(array) + sum(_weight(child, step) for _, child in children(array))
    if kind.num_fields or isinstance(kind, pa.BaseExtensionType):
        return int(array.nbytes - array.slice(0, 0).nbytes)  # less what every slice refers to
    return int(array.nbytes)


def _size_of(values: Any, indices: Any) -> int:
    at = indices.to_numpy()
    if is_view(values.type):
        return int(_view_lengths(values)[at].sum())
    if width := _OFFSETS.get(values.type.id):
        offsets = np.frombuffer(values.buffers()[1], width, values.offset + len(values) + 1)
        offsets = offsets[values.offset :]
        return int((offsets[1:][at] - offsets[:-1][at]).sum()) + 8 * len(at)
    return int(len(at) * values.nbytes // len(values))


def _view_lengths(array: Any) -> Any:
    return np.frombuffer(array.buffers()[1], "u4", 4 * len(array), 16 * array.offset)[::4]
