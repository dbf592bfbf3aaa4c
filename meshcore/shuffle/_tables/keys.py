"""Which keys can be compared. Those of one *kind* can, whatever their types."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import pyarrow as pa
from pyarrow import types

from meshcore._base.errors import InvalidType
from meshcore.shuffle._tables.hashing import STRINGS
from meshcore.shuffle._tables.nesting import Path

# For each part of a key that is not all null: its kind, and the whole key in words.
Kinds: TypeAlias = dict[Path, tuple[str, str]]


def kinds_of(key: Sequence[tuple[str, Any]]) -> Kinds:
    """Of some named columns. Raises `InvalidType` for a type that no key can have."""
    words = ", ".join(f"{name!r} ({column.type})" for name, column in key)
    kinds: Kinds = {(): (f"{len(key)} columns", words)} if len(key[0][1]) else {}

    def visit(kind: Any, arrays: list[Any], path: Path) -> None:
        arrays = [each for each in arrays if each.null_count < len(each)]
        name = _kind_of(kind)
        if arrays and name:
            kinds[path] = name, words
        if types.is_dictionary(kind):
            visit(kind.value_type, [each.dictionary for each in arrays], path)
        elif isinstance(kind, pa.BaseExtensionType):
            visit(
                kind.storage_type, [each.storage for each in arrays], (*path, 0) if name else path
            )
        elif types.is_struct(kind):
            for at, field in enumerate(kind):
                visit(field.type, [each.flatten()[at] for each in arrays], (*path, field.name))

    for at, (_, column) in enumerate(key):
        visit(column.type, column.chunks, (at,))
    return kinds


def find_clash(ours: Kinds, theirs: Kinds) -> tuple[str, str] | None:
    """Each side's key in words, if they cannot be compared."""
    for path, (kind, words) in ours.items():
        if path in theirs and theirs[path][0] != kind:
            return words, theirs[path][1]
    return None


def _kind_of(kind: Any) -> str | None:
    """`None` if it is that of what is inside, or if it is null."""
    if types.is_null(kind) or types.is_dictionary(kind):
        return None
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name.startswith("arrow."):  # such as a UUID, which equals its bytes
            return None
        has_unit = isinstance(kind, pa.ExtensionType) and not kind.storage_type.num_fields
        return f"{kind.extension_name} {kind.__arrow_ext_serialize__() if has_unit else ''!r}"
    numbers = types.is_integer, types.is_floating, types.is_decimal, types.is_boolean
    if any(test(kind) for test in numbers):
        return "number"
    if kind in STRINGS or types.is_fixed_size_binary(kind):
        return "string"
    if types.is_timestamp(kind) or types.is_date(kind):
        return "instant" if getattr(kind, "tz", None) else "date"
    if types.is_time(kind):
        return "time"
    if types.is_duration(kind):
        return "duration"
    if types.is_struct(kind) and kind.num_fields:
        return f"struct of {sorted(field.name for field in kind)}"
    raise InvalidType(f"a key cannot have the type {kind}")
