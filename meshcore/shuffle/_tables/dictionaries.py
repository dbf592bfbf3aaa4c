"""Dictionaries: sending each once, cutting down those that are too large, and merging them."""

import contextlib
import hashlib
import heapq
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from meshcore.shuffle._ipc import table_pieces
from meshcore.shuffle._tables.slicing import is_view

_LEAST_COST = 1 << 10  # of a dictionary, for the objects that describe it


class Dictionaries:
    """Those that a rank sends whole, once. Its rows then travel as codes, with a digest.

    An ordered one always goes so, since its order is in no row. Others do while there is room.
    """

    def __init__(self, room: float) -> None:
        self.by_digest: dict[bytes, Any] = {}
        self._room = room
        self._largest = room

    def add(self, array: Any) -> bytes | None:
        """The digest of a dictionary array's dictionary, unless there is no room for that."""
        values, is_ordered = array.dictionary, array.type.ordered
        if values.nbytes > self._largest and not is_ordered:
            return None
        values, hasher = without_views(values), hashlib.sha256(str(values.type).encode())
        for piece in table_pieces(pa.table([values], [""])):
            hasher.update(piece)
        digest, cost = hasher.digest()[:16], 0 if is_ordered else values.nbytes + _LEAST_COST
        if digest not in self.by_digest:
            if cost > self._room:
                return None
            self._room -= cost
            self.by_digest[digest] = pa.concat_arrays([values])  # a copy
        return digest


def without_views(array: Any) -> Any:
    """Arrow cannot reorder those, and a slice of one would bring all its parent's bytes."""
    return array.cast(type_without_views(array.type)) if is_view(array.type) else array


def type_without_views(kind: Any) -> Any:
    if not is_view(kind):
        return kind
    return pa.large_string() if pa.types.is_string_view(kind) else pa.large_binary()


def trim(array: Any) -> Any:
    """With a copy of only the values that it uses. A null is always a null code."""
    used = array.indices.unique().drop_null().sort()
    values = without_views(array.dictionary).take(used)
    if values.null_count:
        used, values = used.filter(values.is_valid()), values.drop_null()
    indices = pc.index_in(array.indices, used).cast(array.type.index_type)
    return pa.DictionaryArray.from_arrays(indices, values, ordered=array.type.ordered)


def merge(dictionaries: Sequence[Any], *, ordered: bool) -> tuple[Any, list[Any]] | None:
    """Every value once, and for each dictionary where its own values are among those.

    They are as first seen, as far as every order allows. It is `None` if no order suits all.
    """
    everything = pa.concat_arrays(dictionaries) if dictionaries[1:] else dictionaries[0]
    numbers = _number(everything)
    ends = itertools.accumulate(map(len, dictionaries))
    places = [numbers[end - len(each) : end] for each, end in zip(dictionaries, ends, strict=True)]
    distinct, firsts = np.unique(numbers, return_index=True)
    firsts = firsts[distinct >= 0]
    chains = [_distinct(each) for each in places] if ordered else []
    if any((np.diff(chain) < 0).any() for chain in chains):
        if len(order := _sort_topologically(chains, len(firsts))) < len(firsts):
            return None
        firsts, moved = firsts[order], np.append(np.argsort(order), -1)
        places = [moved[each] for each in places]
    if not np.array_equal(firsts, np.arange(len(everything))):
        everything = everything.take(firsts)
    return everything, [pa.array(each, mask=each < 0) for each in places]


def _number(values: Any) -> Any:
    """Equal values get one number, counting up as they are first seen. A null gets -1."""
    values = getattr(values, "storage", values)
    with contextlib.suppress(pa.ArrowNotImplementedError):  # as for the bins of `pandas.cut`
        return values.dictionary_encode().indices.fill_null(-1).to_numpy()
    numbers: dict[str, int] = {}
    texts = (None if each is None else repr(each) for each in values.to_pylist())
    return np.array([numbers.setdefault(t, len(numbers)) if t else -1 for t in texts], np.int32)


def _distinct(numbers: Any) -> Any:
    numbers = numbers[numbers >= 0]
    return numbers[np.sort(np.unique(numbers, return_index=True)[1])]


def _sort_topologically(chains: Sequence[Any], count: int) -> list[int]:
    """The lowest number that can go next does. Those in a cycle are left out."""
    after: list[list[int]] = [[] for _ in range(count)]
    waits = [0] * count
    for chain in chains:
        for first, second in itertools.pairwise(chain.tolist()):
            after[first].append(second)
            waits[second] += 1
    ready, order = [number for number in range(count) if not waits[number]], []
    while ready:
        order.append(first := heapq.heappop(ready))
        for second in after[first]:
            waits[second] -= 1
            if not waits[second]:
                heapq.heappush(ready, second)
    return order
