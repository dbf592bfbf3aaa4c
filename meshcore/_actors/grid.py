"""What all kinds of mesh share, and the simplest of them.

A mesh is a `Selection` of ranks from something that it does not own. Slicing makes a new one and
does no I/O, so it works on any thread, and after the block has ended.
- Two handles are equal if they select the same ranks of the same mesh, in the same shape.
- Users keep pickles of a `ValueMesh`, so it keeps its module, its name and its slots.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Self, SupportsIndex, TypeVar, overload

from meshcore._base.shape import Index, Selection

T_co = TypeVar("T_co", covariant=True)


class Grid:
    """Ranks arranged along named dimensions, counted row-major from 0."""

    __slots__ = ("_selection",)

    _selection: Selection

    @property
    def shape(self) -> Mapping[str, int]:
        return self._selection.shape

    def __len__(self) -> int:
        return len(self._selection.ranks)

    def slice(self, /, **dimensions: Index) -> Self:
        """Narrow some dimensions, each to an index, which drops it, or to a `slice`."""
        return self._select(self._selection.slice(dimensions))

    def flatten(self, dim: str = "rank") -> Self:
        """The same ranks in the same order, along one dimension of that name."""
        return self._select(self._selection.flatten(dim))

    def split(self, /, dim: str = "rank", **sizes: int) -> Self:
        """The same ranks, with several dimensions in place of `dim`. The last varies fastest."""
        return self._select(self._selection.split(dim, sizes))

    def rename(self, /, **names: str) -> Self:
        """The same ranks, with new names for some dimensions, as in `rename(old="new")`."""
        return self._select(self._selection.rename(names))

    def _select(self, selection: Selection) -> Self:
        raise NotImplementedError


class HandleGrid(Grid):
    """A grid whose items are grids of one."""

    __slots__ = ()

    def __getitem__(self, rank: Index) -> Self:
        return self._select(self._selection.at(rank))

    def __iter__(self) -> Iterator[Self]:
        return (self[rank] for rank in range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, HandleGrid):
            return NotImplemented
        return self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        return self._identity(), self.shape, tuple(self._selection.ranks)

    def _identity(self) -> object:
        """What is equal for all handles on any part of one mesh."""
        raise NotImplementedError


class ValueMesh(Grid, Sequence[T_co]):
    """One value from each rank of a mesh: a sequence in rank order, that knows its shape."""

    __slots__ = ("_values",)

    def __init__(self, selection: Selection, values: Sequence[T_co]) -> None:
        self._selection = selection
        self._values = values

    @overload
    def __getitem__(self, rank: SupportsIndex) -> T_co: ...
    @overload
    def __getitem__(self, rank: slice) -> "ValueMesh[T_co]": ...
    def __getitem__(self, rank: Index) -> "T_co | ValueMesh[T_co]":
        picked = self._select(self._selection.at(rank))
        return picked if isinstance(rank, slice) else picked._values[0]

    def __iter__(self) -> Iterator[T_co]:
        return iter(self._values)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, ValueMesh):
            return self.shape == other.shape and list(self) == list(other)
        return list(self) == other if isinstance(other, list) else NotImplemented

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"ValueMesh({self.shape!r}, {list(self)!r})"

    def _select(self, selection: Selection) -> Self:
        values = [self._values[rank] for rank in selection.ranks]
        return type(self)(Selection(selection.shape, range(len(values))), values)
