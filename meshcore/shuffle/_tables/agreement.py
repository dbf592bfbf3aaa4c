"""The schema that rows come out in. Every rank works it out alike, from every rank's report.

Tables with the same names for their columns are one *family*, and get one schema. Others, such as
the two sides of a join, stay apart. So do the types of a column that no one type can hold.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from meshcore.shuffle._faults import Disagreement
from meshcore.shuffle._tables import frames
from meshcore.shuffle._tables.dictionaries import merge
from meshcore.shuffle._tables.keys import Kinds, find_clash
from meshcore.shuffle._tables.nesting import (
    ITEMS,
    Path,
    column_paths,
    is_list,
    is_struct,
    map_children,
    whole,
)
from meshcore.shuffle._tables.promotion import common_type, index_type
from meshcore.shuffle._tables.survey import Layout, Notes, Report

Seen: TypeAlias = list[tuple[int, Notes]]  # and by which rank

_INDEX: Path = (frames.UNNAMED_INDEX, 0)


class Agreement:
    def __init__(self, step: int) -> None:
        self.families: dict[frozenset[Path], Family] = {}
        self._step = step
        self._kinds: dict[int, Kinds] = {}
        self._layouts: dict[int, list[Layout]] = {}
        self._dictionaries: dict[bytes, Any] = {}
        self._latest: tuple[list[str], Family] | None = None

    def take(self, rank: int, news: Kinds | Report) -> None:
        """Raises `Disagreement`, as does `settle`."""
        if isinstance(news, Report):
            self._layouts[rank] = news.layouts
            for digest, values in news.dictionaries.items():
                self._dictionaries.setdefault(digest, values)
            return
        self._kinds.setdefault(rank, {}).update(news)
        for other in sorted(self._kinds):
            low, high = sorted((rank, other))
            if clash := find_clash(self._kinds[high], self._kinds[low]):
                raise Disagreement(
                    high,
                    f"has the key {clash[0]}, which cannot be compared with rank {low}'s key "
                    f"{clash[1]}; cast one of them",
                )

    def settle(self) -> None:
        members: dict[frozenset[Path], list[tuple[int, Layout]]] = {}
        for rank, layouts in sorted(self._layouts.items()):
            for layout in layouts:
                members.setdefault(_name(layout.schema), []).append((rank, layout))
        for name, some in members.items():
            self.families[name] = Family(some, self._dictionaries, self._step)

    def family_of(self, rows: Any) -> "Family":
        if self._latest is None or self._latest[0] != rows.schema.names:
            self._latest = rows.schema.names, self.families[_name(rows.schema)]
        return self._latest[1]


def _name(schema: Any) -> frozenset[Path]:
    """Whether pandas makes a column of an index depends on its labels."""
    return frozenset(column_paths(schema)) - {_INDEX}


class Family:
    def __init__(
        self, members: Sequence[tuple[int, Layout]], dictionaries: dict[bytes, Any], step: int
    ) -> None:
        self._dictionaries = dictionaries
        self._seen: dict[Path, Seen] = {}
        self._types: dict[Path, Any] = {}  # where there is one for all
        self._merged: dict[Path, tuple[Any, dict[bytes, Any]]] = {}  # and where each one's are
        self._longest = 0  # of the values that have to be decoded
        fields: dict[Path, Any] = {}
        for rank, layout in members:
            for path, notes in layout.notes.items():
                self._seen.setdefault(path, []).append((rank, notes))
            for path, field in zip(column_paths(layout.schema), layout.schema, strict=True):
                first = fields.setdefault(path, field)
                fields[path] = first.with_nullable(first.nullable or field.nullable)
        if all(_INDEX not in m.notes or (m.frame and m.frame.is_only_numbered) for _, m in members):
            fields.pop(_INDEX, None)

        self._paths = list(fields)
        self._schema = pa.schema(f.with_type(self._settle(path)) for path, f in fields.items())
        described = [
            (layout.frame, dict(zip(layout.schema.names, layout.schema.types, strict=True)))
            for _, layout in members
            if layout.frame
        ]
        self._pandas = frames.describe(self._schema, described)
        self._metadata = members[0][1].schema.metadata
        self._most_rows = max(1, step // self._longest) if self._longest else None
        self._is_simple = not (self._pandas or self._merged)

    def empty(self) -> Any:
        return self._table([self._nulls(path, 0) for path in self._paths], self._metadata)

    def conform(self, rows: Any, digests: dict[Path, bytes]) -> Iterator[Any]:
        """As one table, unless decoding them would make that large."""
        if self._is_simple and not digests and rows.schema.equals(self._schema):
            yield rows
            return
        most = self._most_rows or rows.num_rows
        for start in range(0, rows.num_rows, most):
            some = rows.slice(start, most)
            columns = dict(zip(column_paths(some.schema), map(whole, some.columns), strict=True))
            arrays = [
                self._conform(columns.get(path, pa.nulls(some.num_rows)), path, digests)
                for path in self._paths
            ]
            yield self._table(arrays, rows.schema.metadata)

    def _table(self, arrays: list[Any], metadata: dict[bytes, bytes] | None) -> Any:
        fields = (f.with_type(array.type) for f, array in zip(self._schema, arrays, strict=True))
        return pa.table(arrays, schema=pa.schema(fields, (metadata or {}) | self._pandas or None))

    def _conform(self, array: Any, path: Path, digests: dict[Path, bytes]) -> Any:
        kind = self._types.get(path)
        if kind is not None and array.null_count == len(array):
            return self._nulls(path, len(array))
        if path not in digests:
            array = map_children(array, path, lambda child, to: self._conform(child, to, digests))
        elif path in self._merged:
            values, places = self._merged[path]
            return _coded(places[digests[path]].take(array), values, kind)
        elif kind is not None and not pa.types.is_dictionary(kind):
            array = self._dictionaries[digests[path]].take(array)
        else:
            its = next(n.type for _, n in self._seen[path] if digests[path] in n.digests)
            array = _coded(array, self._dictionaries[digests[path]], its)
        return array if kind is None or array.type == kind else _cast(array, kind)

    def _nulls(self, path: Path, count: int) -> Any:
        if path in self._merged:
            return _coded(pa.nulls(count), self._merged[path][0], self._types[path])
        return pa.nulls(count, self._types.get(path, _telling(self._seen[path])[0][1].type))

    def _settle(self, path: Path) -> Any:
        """The type for all at `path`, or else the first."""
        seen = _telling(self._seen[path])
        kinds = [notes.type for _, notes in seen]
        if all(map(pa.types.is_dictionary, kinds)):
            kind = self._settle_dictionaries(path, seen)
        elif all(map(is_list, kinds)) or all(map(is_struct, kinds)):
            kind = self._settle_children(path, kinds)
        else:
            kind = _common(seen)
            digests = {digest for _, notes in seen for digest in notes.digests if digest}
            self._longest += max((_longest(self._dictionaries[d]) for d in digests), default=0)
        if kind is None and not seen[0][1].has_values:
            kind = kinds[0]
        if kind is None:
            return kinds[0]
        self._types[path] = kind
        return kind

    def _settle_children(self, path: Path, kinds: list[Any]) -> Any:
        fields: dict[Any, list[Any]] = {}
        for kind in kinds:
            for field in [kind.value_field] if is_list(kind) else kind:
                fields.setdefault(ITEMS if is_list(kind) else field.name, []).append(field)
        settled = [
            some[0]
            .with_type(self._settle((*path, step)))
            .with_nullable(len(some) < len(kinds) or any(each.nullable for each in some))
            for step, some in fields.items()
        ]
        if not all((*path, step) in self._types for step in fields):
            return None
        if not is_list(kinds[0]):
            return pa.struct(settled)
        return (pa.list_ if all(map(pa.types.is_list, kinds)) else pa.large_list)(*settled)

    def _settle_dictionaries(self, path: Path, seen: Seen) -> Any:
        # A column that is all null still has its categories.
        wider = [
            (rank, notes)
            for rank, notes in self._seen[path]
            if any(not digest or len(self._dictionaries[digest]) for digest in notes.digests)
        ]
        if wider and _common(wider) is not None:
            seen = wider
        if (kind := _common(seen)) is None:
            return None
        is_ordered = all(notes.type.ordered for _, notes in seen)
        indexes = [notes.type.index_type for _, notes in seen]
        if any(None in notes.digests for _, notes in seen):  # so `to_pandas` has to merge them
            return pa.dictionary(index_type(indexes, 2**31), kind)

        ranks = {digest: rank for rank, notes in seen for digest in notes.digests if digest}
        each = [_cast(self._dictionaries[digest], kind) for digest in ranks]
        if (merged := merge(each, ordered=is_ordered)) is None:
            raise _out_of_order(path, each, list(ranks.values()))
        self._merged[path] = merged[0], dict(zip(ranks, merged[1], strict=True))
        return pa.dictionary(index_type(indexes, len(merged[0])), kind, is_ordered)


def _telling(seen: Seen) -> Seen:
    """The type of a column that is all null is only a guess, and so is the last resort."""
    return (
        [each for each in seen if each[1].has_values]
        or [each for each in seen if not pa.types.is_null(each[1].type)]
        or seen
    )


def _common(seen: Seen) -> Any:
    """For the values, be they in dictionaries or not."""
    kinds = [n.type.value_type if pa.types.is_dictionary(n.type) else n.type for _, n in seen]
    bounds = min(n.bounds[0] for _, n in seen), max(n.bounds[1] for _, n in seen)
    return common_type(kinds, bounds)


def _cast(array: Any, kind: Any) -> Any:
    if pa.types.is_dictionary(array.type) and not pa.types.is_dictionary(kind):
        array = array.dictionary_decode()
    if array.type == kind:
        return array
    return pa.nulls(len(array), kind) if array.null_count == len(array) else array.cast(kind)


def _coded(codes: Any, values: Any, kind: Any) -> Any:
    codes = codes.cast(kind.index_type)
    return pa.DictionaryArray.from_arrays(codes, values, ordered=kind.ordered, safe=False)


def _longest(values: Any) -> int:
    try:
        return pc.max(pc.binary_length(values)).as_py() or 0
    except pa.ArrowNotImplementedError:  # they are not strings
        return int(values.nbytes // max(len(values), 1))


def _out_of_order(path: Path, dictionaries: list[Any], ranks: list[int]) -> Disagreement:
    def first_to_clash(order: Sequence[int]) -> int:
        some = itertools.accumulate([dictionaries[at]] for at in order)
        return next(
            at for at, each in zip(order, some, strict=True) if not merge(each, ordered=True)
        )

    last = first_to_clash(range(len(ranks)))
    other = first_to_clash([last, *range(last)])
    return Disagreement(
        ranks[last],
        f"has the ordered categories of {path[0]!r} in an order that contradicts rank "
        f"{ranks[other]}'s; give them the same categories",
    )
