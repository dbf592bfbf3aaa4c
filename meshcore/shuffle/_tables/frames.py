"""What pandas has written in a table's metadata, kept true of rows that have been shuffled."""

import functools
import json
from collections.abc import Sequence
from typing import Any, Final

import msgspec
import numpy as np
import pyarrow as pa

UNNAMED_INDEX: Final = "__index_level_0__"
_METADATA = b"pandas"
_NULLABLE = {"Int": "int", "UInt": "uint", "Float": "float", "boolean": "bool"}
_BINS = "meshcore.bins"


class Frame(msgspec.Struct, frozen=True):
    description: dict[str, Any]
    is_only_numbered: bool = False  # its index is a range with no name, which says nothing

    @property
    def key(self) -> object:
        dtypes = (str(column.get("numpy_type")) for column in self.description["columns"])
        return str(self.description["index_columns"]), self.is_only_numbered, *dtypes


class Range(msgspec.Struct, frozen=True):
    """A `RangeIndex`, which is in the metadata alone, and so has to be made a column."""

    column: str
    labels: range

    def add_to(self, rows: Any, start: int) -> Any:
        labels = self.labels[start : start + rows.num_rows]
        numbers = np.arange(len(labels), dtype=np.int64) * labels.step + labels.start
        return rows.append_column(self.column, pa.array(numbers))

    def ends(self) -> Any:
        ends = [*self.labels[:1], *self.labels[-1:]]
        return pa.table({self.column: pa.array(ends, pa.int64())})


def read_frame(table: Any) -> tuple[Frame | None, Range | None]:
    try:
        description = json.loads((table.schema.metadata or {})[_METADATA])
        index, columns = description["index_columns"], description["columns"]
        if not (len(index) == 1 and isinstance(index[0], dict)):
            return Frame(description), None
        name, labels = index[0]["name"], range(*(index[0][at] for at in ("start", "stop", "step")))
    except (ValueError, LookupError, TypeError):
        return None, None
    if len(labels) != table.num_rows:  # it has been cut since, and `to_pandas` would number afresh
        name, labels = None, range(table.num_rows)
    column = name if isinstance(name, str) and name not in table.column_names else UNNAMED_INDEX
    if column in table.column_names:
        return Frame(description | {"index_columns": []}), None
    entry = _entry(column) | {"name": name, "pandas_type": "int64", "numpy_type": "int64"}
    description |= {"index_columns": [column], "columns": [*columns, entry]}
    return Frame(description, name is None), Range(column, labels)


def without_frame(metadata: dict[bytes, bytes] | None) -> dict[bytes, bytes] | None:
    return {key: value for key, value in (metadata or {}).items() if key != _METADATA} or None


def describe(schema: Any, frames: Sequence[tuple[Frame, dict[str, Any]]]) -> dict[bytes, bytes]:
    """The metadata for `schema`. Each frame comes with the types that its columns had."""
    if not frames:
        return {}
    indexes = (frame.description["index_columns"] for frame, _ in frames)
    index: list[str] = next(
        (each for each in indexes if each and set(each) <= set(schema.names)), []
    )
    entries: dict[str, list[tuple[dict[str, Any], Any]]] = {}
    for frame, kinds in frames:
        for entry in frame.description["columns"]:
            if (name := entry.get("field_name", entry["name"])) in kinds:
                entries.setdefault(name, []).append((entry, kinds[name]))
    columns = [_choose(field, entries[field.name]) for field in schema if field.name in entries]
    description = frames[0][0].description | {"index_columns": index, "columns": columns}
    return {_METADATA: json.dumps(description).encode()}


def _choose(field: Any, entries: list[tuple[dict[str, Any], Any]]) -> dict[str, Any]:
    """An entry for another type would have pandas convert the column back to that."""
    kind, name = field.type, entries[0][0]["name"]
    entry = next((e for e, its in entries if its == kind), _entry(field.name) | {"name": name})
    if pa.types.is_dictionary(kind):
        if getattr(kind.value_type, "extension_name", None) == "pandas.interval":
            return entry | {"numpy_type": _register_bins()}
    elif any(str(each["numpy_type"]).rstrip("0123456789") in _NULLABLE for each, _ in entries):
        plain = str(kind).replace("double", "float64")
        for nullable, prefix in _NULLABLE.items():  # or else a null would make floats of integers
            if plain.startswith(prefix) and plain != "float":
                return entry | {"numpy_type": nullable + plain.removeprefix(prefix)}
    return entry


def _entry(name: str) -> dict[str, Any]:
    kinds = {"pandas_type": "object", "numpy_type": "object"}
    return {"name": name, "field_name": name, **kinds, "metadata": None}


@functools.cache
def _register_bins() -> str:
    """`to_pandas` fails on what `pandas.cut` makes, unless it is given a dtype to do the work."""
    import pandas as pd

    class Bins(pd.api.extensions.ExtensionDtype):  # type: ignore[misc]
        name = _BINS
        type = pd.Interval

        def __from_arrow__(self, column: Any) -> Any:
            kind, parts = column.type, []
            for chunk in getattr(column, "chunks", [column]) or [pa.nulls(0, kind)]:
                bins = kind.value_type.to_pandas_dtype().__from_arrow__(chunk.dictionary)
                codes = chunk.indices.cast(pa.int64()).fill_null(-1).to_numpy()
                parts.append(pd.Categorical.from_codes(codes, bins, ordered=kind.ordered))
            return pd.api.types.union_categoricals(parts)

    pd.api.extensions.register_extension_dtype(Bins)
    return _BINS
