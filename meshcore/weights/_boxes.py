"""The geometry of shards: boxes in an array of any number of dimensions."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from meshcore._memory.kinds import Shape


class Box(msgspec.Struct, frozen=True, array_like=True):
    """The items from `start` up to `stop`, in each dimension. A scalar's has none, and one item."""

    start: Shape
    stop: Shape

    @classmethod
    def at(cls, offset: Sequence[int], shape: Sequence[int]) -> "Box":
        return cls(tuple(offset), tuple(map(operator.add, offset, shape)))

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def shape(self) -> Shape:
        return tuple(map(operator.sub, self.stop, self.start))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"[{', '.join(map('{}:{}'.format, self.start, self.stop))}]"

    def intersection(self, other: "Box") -> "Box | None":
        start = tuple(map(max, self.start, other.start))
        stop = tuple(map(min, self.stop, other.stop))
        return Box(start, stop) if all(map(operator.lt, start, stop)) else None

    def without(self, inner: "Box") -> Iterator["Box"]:
        """The rest of this one, in boxes that are not empty and do not overlap."""
        rest = self
        for axis, (start, stop) in enumerate(zip(inner.start, inner.stop, strict=True)):
            if rest.start[axis] < start:
                yield rest._along(axis, rest.start[axis], start)
            if stop < rest.stop[axis]:
                yield rest._along(axis, stop, rest.stop[axis])
            rest = rest._along(axis, start, stop)

    def index(self, outer: "Box") -> tuple[Any, ...]:
        """Picks this box out of an array that is `outer`, as a view even if that is a scalar."""
        edges = zip(self.start, self.stop, outer.start, strict=True)
        return (*(slice(start - base, stop - base) for start, stop, base in edges), ...)

    def span(self, outer: "Box") -> range:
        """From its first item to its last, counted in C order in `outer`."""
        first = last = 0
        for axis, length in enumerate(outer.shape):
            first = first * length + self.start[axis] - outer.start[axis]
            last = last * length + self.stop[axis] - outer.start[axis] - 1
        return range(first, last + 1)

    def split(self, most: int, outer: "Box | None" = None) -> Iterator["Box"]:
        """In C order, into boxes that each span at most so many items of `outer` or of this one."""
        outer = outer or self
        if len(self.span(outer)) <= most:
            yield self
            return
        axis = next(axis for axis, length in enumerate(self.shape) if length > 1)
        step = most // math.prod(outer.shape[axis + 1 :]) or 1
        for at in range(self.start[axis], self.stop[axis], step):
            yield from self._along(axis, at, min(at + step, self.stop[axis])).split(most, outer)

    def _along(self, axis: int, start: int, stop: int) -> "Box":
        return Box(
            (*self.start[:axis], start, *self.start[axis + 1 :]),
            (*self.stop[:axis], stop, *self.stop[axis + 1 :]),
        )


def take(boxes: Iterable[Box], offered: Box) -> tuple[list[Box], list[Box]]:
    """What `offered` has of those boxes, and what is left of them."""
    taken: list[Box] = []
    left: list[Box] = []
    for box in boxes:
        if common := box.intersection(offered):
            taken.append(common)
            left += box.without(common)
        else:
            left.append(box)
    return taken, left
