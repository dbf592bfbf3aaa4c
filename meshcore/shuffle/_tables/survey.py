"""What a rank notes of the tables that it inserts, so that all can agree on their schema."""

from typing import Any

import msgspec
import pyarrow as pa

from meshcore.shuffle._tables.dictionaries import Dictionaries, type_without_views
from meshcore.shuffle._tables.frames import Frame
from meshcore.shuffle._tables.nesting import Path, children, column_paths
from meshcore.shuffle._tables.promotion import Bounds, bounds_of


class Notes(msgspec.Struct):
    """On the arrays at one path, in tables of one schema."""

    type: Any
    has_values: bool = False
    bounds: Bounds = (0, 0)
    digests: dict[bytes | None, None] = {}  # of their dictionaries; `None` if one is not sent whole

    def update(self, other: "Notes") -> None:
        self.has_values |= other.has_values
        self.bounds = min(self.bounds[0], other.bounds[0]), max(self.bounds[1], other.bounds[1])
        self.digests |= other.digests


class Layout(msgspec.Struct):
    """Of all a rank's tables that have one schema."""

    schema: Any
    frame: Frame | None
    notes: dict[Path, Notes]


class Report(msgspec.Struct, frozen=True):
    layouts: list[Layout]
    dictionaries: dict[bytes, Any]


class Survey:
    def __init__(self, room_for_dictionaries: float) -> None:
        self.dictionaries = Dictionaries(room_for_dictionaries)
        self._layouts: dict[object, Layout] = {}

    def add(self, new: Layout) -> None:
        key = new.schema.remove_metadata().serialize().to_pybytes(), new.frame and new.frame.key
        if (layout := self._layouts.setdefault(key, new)) is not new:
            for path, notes in new.notes.items():
                layout.notes.setdefault(path, notes).update(notes)

    def report(self) -> Report:
        return Report(list(self._layouts.values()), self.dictionaries.by_digest)


class Inspection:
    """Of one table. It must not change meanwhile, for its dictionaries are known by address."""

    def __init__(self, schema: Any, frame: Frame | None, dictionaries: Dictionaries) -> None:
        self.layout = Layout(schema, frame, {})
        self._dictionaries = dictionaries
        self._digests: dict[object, tuple[bytes | None, Bounds]] = {}

    def look_at(self, table: Any) -> None:
        for path, column in zip(column_paths(table.schema), table.columns, strict=True):
            for chunk in column.chunks or [pa.nulls(0, column.type)]:
                self._note(chunk, path)

    def digest_of(self, array: Any) -> bytes | None:
        return self._digests[_identity(array)][0]

    def _note(self, array: Any, path: Path) -> None:
        kind = array.type
        notes = Notes(type_without_views(kind), array.null_count < len(array))
        if pa.types.is_dictionary(kind):
            if (identity := _identity(array)) not in self._digests:
                self._digests[identity] = self._dictionaries.add(array), bounds_of(array.dictionary)
            digest, notes.bounds = self._digests[identity]
            values = type_without_views(kind.value_type)
            notes.type = pa.dictionary(kind.index_type, values, kind.ordered)
            notes.digests[digest] = None
        elif notes.has_values:
            notes.bounds = bounds_of(array)
        self.layout.notes.setdefault(path, notes).update(notes)
        for step, child in children(array):
            self._note(child, (*path, step))


def _identity(array: Any) -> object:
    values = array.dictionary
    addresses = [None if each is None else each.address for each in values.buffers()]
    return str(array.type), values.offset, len(values), *addresses
