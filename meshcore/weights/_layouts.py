"""Which boxes of which keys one rank has, and whether those of all ranks make up a version."""

import functools
import hashlib
from collections.abc import Mapping, Sequence

import msgspec

from meshcore._memory.kinds import Shape
from meshcore.weights._boxes import Box, take


class Shard(msgspec.Struct, frozen=True, array_like=True):
    """One box of one key. In a snapshot its items are in C order, from a byte of some buffer."""

    key: str
    dtype: str  # by NumPy's name, or torch's for one that NumPy lacks
    itemsize: int
    shape: Shape  # of the whole
    box: Box
    buffer: int = 0
    start: int = 0

    @property
    def nbytes(self) -> int:
        return self.box.size * self.itemsize


class Layout:
    """It seldom changes from version to version, so it is known by its digest, and read lazily."""

    def __init__(self, encoded: bytes) -> None:
        self.encoded = encoded
        self.digest = hashlib.sha256(encoded).digest()[:16]

    @classmethod
    def of(cls, shards: Sequence[Shard]) -> "Layout":
        return cls(msgspec.msgpack.encode(shards))

    @functools.cached_property
    def shards(self) -> list[Shard]:
        return msgspec.msgpack.decode(self.encoded, type=list[Shard])

    @functools.cached_property
    def by_key(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {}
        for index, shard in enumerate(self.shards):
            indices.setdefault(shard.key, []).append(index)
        return indices

    def __reduce__(self) -> tuple[type["Layout"], tuple[bytes]]:
        return Layout, (self.encoded,)


def find_flaw(layouts: Mapping[int, Layout]) -> str | None:
    """Why these, by rank, are not a whole version."""
    firsts: dict[str, tuple[int, Shard]] = {}
    gaps: dict[str, list[Box]] = {}
    for rank in sorted(layouts):
        for shard in layouts[rank].shards:
            first_rank, first = firsts.setdefault(key := shard.key, (rank, shard))
            for what in ("shape", "dtype"):
                if (ours := getattr(first, what)) != (theirs := getattr(shard, what)):
                    on = f"{ours} on rank {first_rank}, and {theirs} on rank {rank}"
                    hint = "; give a shard as a Region or a DTensor" if what == "shape" else ""
                    return f"{key!r:.200} has the {what} {on}{hint}"
            _, gaps[key] = take(gaps.get(key, [Box.whole(shard.shape)]), shard.box)
    for key, boxes in gaps.items():
        if boxes and boxes[0].size:
            return f"no rank has {boxes[0]} of {key!r:.200}, whose shape is {firsts[key][1].shape}"
    return None
