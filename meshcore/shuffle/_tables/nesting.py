"""The arrays inside structs and lists. A *path* leads from a table to one of them."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, Final, TypeAlias

import numpy as np
import pyarrow as pa

Path: TypeAlias = tuple[Hashable, ...]

ITEMS: Final = 0  # the step into a list. That into a struct is a field's name


def is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def is_struct(kind: Any) -> bool:
    """One whose fields can be told apart by name."""
    return bool(pa.types.is_struct(kind) and 0 < len(kind) == len({each.name for each in kind}))


def column_paths(schema: Any) -> list[Path]:
    """Two columns may have one name."""
    counts: dict[str, int] = {}
    paths: list[Path] = []
    for name in schema.names:
        counts[name] = counts.get(name, -1) + 1
        paths.append((name, counts[name]))
    return paths


def contains(kind: Any, is_wanted: Callable[[Any], bool]) -> bool:
    if is_wanted(kind):
        return True
    if isinstance(kind, pa.BaseExtensionType):
        return contains(kind.storage_type, is_wanted)
    return any(contains(kind.field(at).type, is_wanted) for at in range(kind.num_fields))


def children(array: Any) -> Iterator[tuple[Hashable, Any]]:
    """Each with the step to it, and with no more than belongs to this slice."""
    if is_list(array.type):
        offsets = _offsets(array)
        yield ITEMS, array.values.slice(offsets[0], offsets[-1] - offsets[0])
    elif is_struct(array.type):
        yield from ((field.name, array.field(at)) for at, field in enumerate(array.type))


def map_children(array: Any, path: Path, change: Callable[[Any, Path], Any]) -> Any:
    """`array` itself, unless `change` gives another for some child."""
    pairs = [(child, change(child, (*path, step))) for step, child in children(array)]
    if all(old is new for old, new in pairs):
        return array
    kind, arrays = array.type, [new for _, new in pairs]
    fields = [kind.field(at).with_type(new.type) for at, new in enumerate(arrays)]
    mask = array.is_null() if array.null_count else None
    if not is_list(kind):
        return pa.StructArray.from_arrays(arrays, fields=fields, mask=mask)
    offsets, kind = (
        _offsets(array),
        (pa.list_ if pa.types.is_list(kind) else pa.large_list)(*fields),
    )
    return type(array).from_arrays(pa.array(offsets - offsets[0]), *arrays, type=kind, mask=mask)


def map_columns(table: Any, change: Callable[[Any, Path], Any]) -> Any:
    for at, path in enumerate(column_paths(table.schema)):
        old = whole(table.column(at))
        if (new := change(old, path)) is not old:
            table = table.set_column(at, table.field(at).with_type(new.type), new)
    return table


def whole(column: Any) -> Any:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _offsets(array: Any) -> Any:
    width = np.dtype("i4" if pa.types.is_list(array.type) else "i8")
    if not len(array):  # which need have no buffer
        return np.zeros(1, width)
    return np.frombuffer(array.buffers()[1], width, len(array) + 1, array.offset * width.itemsize)
