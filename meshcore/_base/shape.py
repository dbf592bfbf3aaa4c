"""Named dimensions, and which ranks a slice of them selects."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import SupportsIndex, TypeAlias

import msgspec

from meshcore._base.errors import InvalidIndex, InvalidType, InvalidValue

MAX_SIZE = 1 << 20

Index: TypeAlias = SupportsIndex | slice


class Shape(Mapping[str, int]):
    """The size of each named dimension of a mesh. Ranks count through them row-major."""

    __slots__ = ("_sizes",)

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._sizes = dict(sizes)

    def __getitem__(self, dimension: str) -> int:
        return self._sizes[dimension]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def __hash__(self) -> int:
        return hash(frozenset(self._sizes.items()))

    def __repr__(self) -> str:
        return repr(self._sizes)

    @property
    def size(self) -> int:
        return math.prod(self._sizes.values())

    def coords(self, rank: int) -> dict[str, int]:
        """The position of `rank` along each dimension."""
        coords = dict.fromkeys(self._sizes, 0)
        for dimension, size in reversed(self._sizes.items()):
            rank, coords[dimension] = divmod(rank, size)
        return coords

    def label(self, rank: int, replica: int | None = None) -> str:
        """`rank` as people read it: "[3]", "[dp=1, tp=0]" or "[replica=2, tp=0]"."""
        coords = self.coords(rank)
        if replica is not None:
            coords = {"replica": replica} | (coords if self.size > 1 else {})
        elif list(coords) in ([], ["rank"]):
            return f"[{rank}]"
        return f"[{', '.join(f'{name}={at}' for name, at in coords.items())}]"


def _check_dimension(name: object) -> str:
    if not (isinstance(name, str) and name.isidentifier()):
        raise InvalidValue(f"a dimension is named like a variable, not {name!r}")
    return name


def parse_shape(shape: int | Mapping[str, int]) -> Shape:
    sizes = {}
    for name, size in shape.items() if isinstance(shape, Mapping) else [("rank", shape)]:
        _check_dimension(name)
        if isinstance(size, bool) or not isinstance(size, SupportsIndex):
            raise InvalidType(
                f'a shape is a whole number or a mapping such as {{"dp": 2}}, not {shape!r}'
            )
        sizes[name] = operator.index(size)
    if not sizes or min(sizes.values()) < 1:
        raise InvalidValue(f"the shape {shape!r} holds no process; every size must be at least 1")
    if math.prod(sizes.values()) > MAX_SIZE:
        raise InvalidValue(f"the shape {shape!r} is past the limit of {MAX_SIZE} processes")
    return Shape(sizes)


class Selection(msgspec.Struct, frozen=True):
    """Some ranks of a whole mesh, arranged in a shape of their own."""

    shape: Shape
    ranks: Sequence[int]  # a range or a tuple, so that it can be hashed

    @classmethod
    def whole(cls, shape: Shape) -> "Selection":
        return cls(shape, range(shape.size))

    def at(self, index: Index) -> "Selection":
        """The rank at `index`, or the ranks in a slice of the flattened mesh."""
        picked = _pick("rank", len(self.ranks), index)
        shape = Shape({"rank": len(picked)}) if isinstance(index, slice) else _POINT
        return Selection(shape, tuple(self.ranks[at] for at in picked))

    def slice(self, indexes: Mapping[str, Index]) -> "Selection":
        """Narrow some dimensions. One that is given a single index is dropped, as in NumPy."""
        self._check_known(indexes)
        offsets, sizes = [0], {}
        for name, size in self.shape.items():
            index = indexes.get(name, slice(None))
            picked = _pick(name, size, index)
            offsets = [offset * size + at for offset in offsets for at in picked]
            if isinstance(index, slice):
                sizes[name] = len(picked)
        return Selection(Shape(sizes), tuple(self.ranks[offset] for offset in offsets))

    def flatten(self, name: str) -> "Selection":
        return self._arranged([(name, len(self.ranks))])

    def split(self, name: str, sizes: Mapping[str, int]) -> "Selection":
        self._check_known([name])
        if not sizes:
            raise InvalidValue("split takes the size of each new dimension, as in dp=2, tp=4")
        if (parts := parse_shape(sizes)).size != self.shape[name]:
            raise InvalidValue(
                f"cannot split {name!r}, of size {self.shape[name]}, into {parts!r}, "
                f"of size {parts.size}"
            )
        whole = (parts.items() if old == name else [(old, n)] for old, n in self.shape.items())
        return self._arranged([dimension for some in whole for dimension in some])

    def rename(self, names: Mapping[str, str]) -> "Selection":
        self._check_known(names)
        return self._arranged([(names.get(old, old), size) for old, size in self.shape.items()])

    def beside(self, member: int, name: str) -> Sequence[int]:
        """Those of `ranks` that share that one's coordinate in a dimension."""
        return self.slice({name: self.shape.coords(self.ranks.index(member))[name]}).ranks

    def _arranged(self, dimensions: Sequence[tuple[str, int]]) -> "Selection":
        names = [_check_dimension(name) for name, _ in dimensions]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InvalidValue(f"this mesh would have two dimensions named {twice[0]!r}")
        return Selection(Shape(dict(dimensions)), self.ranks)

    def _check_known(self, names: Iterable[str]) -> None:
        for name in names:
            if not isinstance(name, str) or name not in self.shape:
                known = ", ".join(self.shape) or "none"
                raise InvalidValue(f"there is no dimension {name!r}; this mesh has: {known}")


_POINT = Shape({})


def _pick(name: str, size: int, index: Index) -> Sequence[int]:
    try:
        picked = range(size)[index]
    except IndexError:
        raise InvalidIndex(f"{name}={index} is out of range; it runs to {size - 1}") from None
    except (TypeError, ValueError) as error:
        raise InvalidType(f"{name}={index!r} is not an index or a slice: {error}") from None
    if isinstance(picked, int):
        return (picked,)
    if not picked:
        raise InvalidIndex(f"{name}={index} selects nothing; it runs from 0 to {size - 1}")
    return picked


def in_block(block: str, who: str) -> str:
    """`who` as errors name it: "train/Trainer", if its block has a name."""
    return f"{block}/{who}" if block else who
