"""Which source gives which box of a puller's arrays."""

import difflib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec

from meshcore._base.errors import InvalidValue
from meshcore.weights._boxes import Box, take
from meshcore.weights._dtypes import can_fill
from meshcore.weights._layouts import Layout, Shard
from meshcore.weights._messages import Source
from meshcore.weights._values import Local

# Each relay of a chain is a few batches behind the last, so a batch is a small share of its pull.
_BATCHES, _SMALLEST, _LARGEST = 128, 256 << 10, 1 << 20


class Piece(msgspec.Struct, frozen=True):
    """Its fields are indices: of the puller's array, of its source and of that one's shard."""

    local: int
    box: Box
    source: int
    shard: int


class Planner:
    def __init__(
        self, locals: Sequence[Local], sources: Sequence[Source], layouts: Mapping[bytes, Layout]
    ) -> None:
        self._locals = locals
        self._sources = sources
        self._layouts = [layouts[source.digest] for source in sources]
        self._publishers = [at for at, source in enumerate(sources) if source.rank is not None]
        share = sum(local.shard.nbytes for local in locals) // _BATCHES
        self._batch = min(max(share, _SMALLEST), _LARGEST)  # bytes
        self._published: dict[str, Shard] = {}
        for layout in {self._layouts[at] for at in self._publishers}:
            self._published |= {key: layout.shards[some[0]] for key, some in layout.by_key.items()}

    def shard_of(self, piece: Piece) -> Shard:
        return self._layouts[piece.source].shards[piece.shard]

    def check(self, locals: Iterable[Local], version: int) -> None:
        """Raise a `UsageError` unless the version can fill them."""
        for local in locals:
            ours, name = local.shard, f"{local.shard.key!r:.200}"
            if (theirs := self._published.get(ours.key)) is None:
                near = difflib.get_close_matches(ours.key[:200], self._published, 1)
                hint = f"; the nearest is {near[0]!r:.200}" if near else ""
                raise InvalidValue(f"version {version} has no key {name}{hint}")
            if theirs.shape != ours.shape:
                raise InvalidValue(
                    f"{name} has the shape {theirs.shape} in version {version}, not {ours.shape}; "
                    "ask for part of it with a Region or a DTensor"
                )
            if not can_fill(local.kind, ours.dtype, theirs.dtype):
                raise InvalidValue(
                    f"{name} has the dtype {theirs.dtype} in version {version}, which cannot be "
                    f"cast to this array's {ours.dtype}"
                )

    def plan(self) -> Iterator[Piece]:
        for index, local in enumerate(self._locals):
            yield from self._cover(index, local.shard.box, range(len(self._sources)))

    def from_publishers(self, piece: Piece) -> Iterator[Piece]:
        return self._cover(piece.local, piece.box, self._publishers)

    def split(self, pieces: Iterable[Piece], most: int | None = None) -> list[Piece]:
        """Into those of at most so many bytes, in the order in which every puller takes them."""
        small = [
            Piece(piece.local, box, piece.source, piece.shard)
            for piece in pieces
            for box in piece.box.split((most or self._batch) // self.shard_of(piece).itemsize)
        ]
        return sorted(small, key=lambda piece: (piece.local, piece.box.start))

    def batch(self, pieces: Iterable[Piece]) -> list[list[Piece]]:
        """Each is one request to one source.

        A relay answers once all of a batch has landed, so its pieces must be close in the order.
        """
        batches: list[list[Piece]] = []
        last: dict[int, tuple[list[Piece], int]] = {}  # by source, and where that began
        in_all, by_source = 0, Counter[int]()  # bytes so far
        for piece in pieces:
            size = piece.box.size * self.shard_of(piece).itemsize
            at = in_all if self._sources[piece.source].rank is None else by_source[piece.source]
            if piece.source not in last or at + size > last[piece.source][1] + self._batch:
                batches.append([])
                last[piece.source] = batches[-1], at
            last[piece.source][0].append(piece)
            in_all += size
            by_source[piece.source] += size
        return batches

    def _cover(self, index: int, box: Box, sources: Iterable[int]) -> Iterator[Piece]:
        ours, left = self._locals[index].shard, [box]
        exact = ours.dtype, self._published[ours.key].dtype  # a relay may have rounded its items
        for source in sources:
            layout = self._layouts[source]
            for at in layout.by_key.get(ours.key, ()):
                theirs = layout.shards[at]
                if theirs.dtype in exact and theirs.shape == ours.shape:
                    taken, left = take(left, theirs.box)
                    yield from (Piece(index, each, source, at) for each in taken)
            if not left:
                return
        raise AssertionError("a version has no gaps")
