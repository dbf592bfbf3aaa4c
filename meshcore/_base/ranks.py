"""Sets of ranks, and values by rank, that cost as much as their runs and not as their ranks."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import Generic, Self, TypeVar

T = TypeVar("T")


class RankSet:
    """`bounds` has the start and the stop of each run, in order. No two runs touch."""

    __slots__ = ("bounds",)

    def __init__(self, bounds: Iterable[int] = ()) -> None:
        self.bounds = list(bounds)

    @classmethod
    def of(cls, ranks: Iterable[int]) -> Self:
        if isinstance(ranks, range) and ranks.step == 1:
            return cls((ranks.start, ranks.stop) if ranks else ())
        found = cls()
        for rank in sorted(ranks):
            if found.bounds and rank <= found.bounds[-1]:
                found.bounds[-1] = rank + 1
            else:
                found.bounds += rank, rank + 1
        return found

    def runs(self) -> Iterator[tuple[int, int]]:
        """As they are now, so the set may change meanwhile."""
        return zip(self.bounds[::2], self.bounds[1::2], strict=True)

    def copy(self) -> "RankSet":
        return RankSet(self.bounds)

    def within(self, start: int, stop: int) -> "RankSet":
        first, last = bisect_right(self.bounds, start), bisect_left(self.bounds, stop)
        inner = [start] * (first % 2) + self.bounds[first:last] + [stop] * (last % 2)
        return RankSet(inner if start < stop else ())

    def add(self, rank: int) -> None:
        self._set(rank, rank + 1, True)

    def discard(self, rank: int) -> None:
        self._set(rank, rank + 1, False)

    def take(self, other: "RankSet") -> "RankSet":
        """Remove those that are in `other`, and give them."""
        self.__isub__(common := self & other)
        return common

    def __and__(self, other: "RankSet") -> "RankSet":
        few, many = (self, other) if len(self.bounds) < len(other.bounds) else (other, self)
        return RankSet([bound for run in few.runs() for bound in many.within(*run).bounds])

    def __sub__(self, other: "RankSet") -> "RankSet":
        rest = self.copy()
        rest.take(other)
        return rest

    def __ior__(self, other: "RankSet") -> Self:
        for start, stop in other.runs():
            self._set(start, stop, True)
        return self

    def __isub__(self, other: "RankSet") -> Self:
        for start, stop in other.runs():
            self._set(start, stop, False)
        return self

    def __contains__(self, rank: int) -> bool:
        return bisect_right(self.bounds, rank) % 2 == 1

    def __iter__(self) -> Iterator[int]:
        return (rank for run in self.runs() for rank in range(*run))

    def __len__(self) -> int:
        return sum(self.bounds[1::2]) - sum(self.bounds[::2])

    def __bool__(self) -> bool:
        return bool(self.bounds)

    def _set(self, start: int, stop: int, is_in: bool) -> None:
        first, last = bisect_left(self.bounds, start), bisect_right(self.bounds, stop)
        self.bounds[first:last] = [start] * (first % 2 != is_in) + [stop] * (last % 2 != is_in)


class RankMap(Generic[T]):
    """Every rank has a value, at first `None`. Neighbours with equal values are one run."""

    def __init__(self) -> None:
        self._starts = [0]
        self._values: list[T | None] = [None]

    def __getitem__(self, rank: int) -> T | None:
        return self._values[bisect_right(self._starts, rank) - 1]

    def runs(self, start: int, stop: int) -> Iterator[tuple[int, int, T | None]]:
        """As they are now, so the map may change meanwhile."""
        first, last = bisect_right(self._starts, start), bisect_left(self._starts, stop)
        cuts = self._starts[first:last]
        return zip([start, *cuts], [*cuts, stop], self._values[first - 1 : last], strict=True)

    def set(self, start: int, stop: int, value: T | None) -> None:
        first, last = bisect_left(self._starts, start), bisect_right(self._starts, stop)
        new = [] if first and self._values[first - 1] == value else [(start, value)]
        if (after := self._values[last - 1]) != value:
            new.append((stop, after))
        self._starts[first:last] = [at for at, _ in new]
        self._values[first:last] = [each for _, each in new]
