"""Arrays in dictionaries, lists and tuples, and the outline of them that a loan carries."""

import copy
import enum
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from meshcore._base.errors import InvalidType, InvalidValue
from meshcore._loans.wrappers import Wrap, shard_of, unwrap
from meshcore._memory.copying import shaped
from meshcore._memory.kinds import GpuKind, Kind, Shape
from meshcore._memory.libraries import TORCH, TORCH_CUDA, kind_of
from meshcore._memory.pieces import Piece, pieces

_MAX_DEPTH = 100


class Leaf(msgspec.Struct, frozen=True):
    """Stands for one array. An Arrow object has neither shape nor dtype, and is only copied."""

    index: int
    shape: Shape | None
    dtype: Any
    size: int = 0
    ordinal: int | None = None  # of the lender's GPU
    is_wrapped: bool = False
    shard: str | None = None  # of a `DTensor`

    @property
    def on_gpu(self) -> bool:
        return self.ordinal is not None

    def pieces(self, most: int) -> Iterator[Piece]:
        assert self.shape is not None
        return pieces(self.shape, self.size // (math.prod(self.shape) or 1), most)


class Found(msgspec.Struct, frozen=True):
    """One array in a tree."""

    path: str  # Python's way to it
    value: Any
    plain: Any  # these two are as `unwrap` gives them
    wrap: Wrap | None
    kind: Kind | None  # of `plain`

    @classmethod
    def at(cls, path: str, value: Any) -> "Found":
        if kind := kind_of(value):
            return cls(path, value, value, None, kind)
        try:
            plain, wrap = unwrap(value)
        except BufferError as error:
            raise InvalidType(f"a loan cannot use {_describe(value)}{_at(path)}: {error}") from None
        return cls(path, value, plain, wrap, kind_of(plain))

    def check_writable(self, what: str) -> None:
        if (kind := self.kind) is None or not kind.is_writable(self.plain):
            name = type(self.value).__name__
            why = ", being expanded or conjugated" if kind in (TORCH, TORCH_CUDA) else ""
            raise InvalidValue(f"{what}, but the {name}{_at(self.path)} is read-only{why}")


def outline(tree: object) -> tuple[Any, list[Found]]:
    """`tree` with a `Leaf` for each array, and the arrays."""
    found: list[Found] = []

    def replace(path: str, value: Any) -> object:
        each = Found.at(path, value)
        if kind := each.kind:
            array, is_wrapped = shaped(kind, each.plain), each.wrap is not None
            ordinal = kind.ordinal(array) if isinstance(kind, GpuKind) else None
            facts = array.nbytes, ordinal, is_wrapped, shard_of(value)
            leaf = Leaf(len(found), tuple(array.shape), kind.dtype(array), *facts)
        elif type(value).__module__.startswith("pyarrow"):
            leaf = Leaf(len(found), None, None)
        elif _is_plain(value):
            return value
        else:
            raise InvalidType(
                f"cannot lend {_describe(value)}{_at(path)}: lend takes dense arrays and tensors, "
                "bytes and Arrow data, in dictionaries, lists and tuples"
            )
        found.append(each)
        return leaf

    skeleton = _map(replace, tree, "", 0)
    if not found:
        raise InvalidValue(f"there is no array to lend in {_describe(tree)}")
    return skeleton, found


def leaves_of(skeleton: object) -> list[Leaf]:
    if isinstance(skeleton, Leaf):
        return [skeleton]
    if not isinstance(skeleton, dict | list | tuple):
        return []
    parts = skeleton.values() if isinstance(skeleton, dict) else skeleton
    return [leaf for part in parts for leaf in leaves_of(part)]


def fill(skeleton: object, values: dict[int, Any]) -> Any:
    return _map(
        lambda _, each: values[each.index] if isinstance(each, Leaf) else each, skeleton, "", 0
    )


class Match:
    """`mine`, checked to be just like a skeleton."""

    def __init__(self, skeleton: Any, mine: Any) -> None:
        self.arrays: dict[int, Found] = {}  # by the index of its leaf
        self._settings: list[tuple[str, Any, Any, Any]] = []  # that differ: container, key, value
        self._visit(skeleton, mine, "")

    def plain_arrays(self) -> dict[int, Any]:
        return {index: each.plain for index, each in self.arrays.items()}

    def check_settings_agree(self) -> None:
        for path, *_ in self._settings:
            raise InvalidValue(f"only arrays can be written to a loan, and {path} differs from it")

    def check_can_be_read_into(self) -> None:
        for each in self.arrays.values():
            each.check_writable("read_into writes to its argument")
        for path, container, *_ in self._settings:
            if isinstance(container, tuple):
                raise InvalidValue(f"read_into would have to change {path}, which is in a tuple")

    def copy_settings(self) -> None:
        for _, container, key, value in self._settings:
            container[key] = copy.deepcopy(value)

    def _visit(self, skeleton: Any, mine: Any, path: str) -> None:
        if isinstance(skeleton, Leaf):
            self.arrays[skeleton.index] = found = Found.at(path, mine)
            return _check_like(skeleton, found)
        for key in _common_keys(skeleton, mine, path):
            inner, part = f"{path}[{key!r:.100}]", skeleton[key]
            if leaves_of(part):
                self._visit(part, mine[key], inner)
            elif repr(part) != repr(mine[key]):  # it may be NaN, or anything at all
                self._settings.append((inner, mine, key, part))


def _common_keys(skeleton: Any, mine: Any, path: str) -> Iterable[Any]:
    if isinstance(skeleton, dict):
        if not isinstance(mine, dict):
            raise InvalidType(f"the loan has a dictionary{_at(path)}, not {_describe(mine)}")
        for ours, theirs, whose in [(skeleton, mine, "the loan"), (mine, skeleton, "the argument")]:
            if odd := [key for key in ours if key not in theirs]:
                raise InvalidValue(f"only {whose} has the key {odd[0]!r:.100}{_at(path)}")
        return skeleton
    if not isinstance(skeleton, list | tuple):
        raise InvalidType(f"this part of the loan is {skeleton!r:.100}, not an array")
    if not isinstance(mine, list | tuple):
        raise InvalidType(f"the loan has a sequence{_at(path)}, not {_describe(mine)}")
    if len(mine) != len(skeleton):
        raise InvalidValue(f"the loan has {len(skeleton)} items{_at(path)}, not {len(mine)}")
    return range(len(mine))


def _is_plain(value: object) -> bool:
    """A setting, as in an optimiser's state_dict."""
    cls = type(value)
    if cls.__module__.partition(".")[0] in ("numpy", "torch"):
        return not hasattr(cls, "__dlpack__")  # a scalar, a dtype or a device
    return isinstance(value, None | int | float | complex | str | enum.Enum)


def _check_like(leaf: Leaf, found: Found) -> None:
    kind, value, path = found.kind, found.value, found.path
    if leaf.shape is None:
        raise InvalidType(f"the loan has Arrow data{_at(path)}, which can only be borrowed")
    if kind is None:
        raise InvalidType(f"the loan has an array{_at(path)}, not {_describe(value)}")
    if leaf.shard and (shard := shard_of(value)) not in (None, leaf.shard):
        raise InvalidValue(f"the loan has {leaf.shard}{_at(path)}, not {shard}")
    array = shaped(kind, found.plain)
    if tuple(array.shape) != leaf.shape:
        ours, theirs = _shape(leaf.shape, leaf.shard), _shape(array.shape, shard_of(value))
        raise InvalidValue(f"the loan has shape {ours}{_at(path)}, not {theirs}")
    if str(kind.dtype(array)) != str(leaf.dtype):
        raise InvalidValue(f"the loan has dtype {leaf.dtype}{_at(path)}, not {kind.dtype(array)}")


def _shape(shape: Iterable[int], shard: str | None) -> str:
    return f"{tuple(shape)}" + (f" (a DTensor's shard: {shard})" if shard else "")


def _map(fn: Callable[[str, Any], object], tree: Any, path: str, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise InvalidValue(f"cannot lend what is nested over {_MAX_DEPTH} deep, or holds itself")
    if isinstance(tree, dict):
        mapped = copy.copy(tree)  # which keeps its type, and a state_dict's `_metadata`
        for key, part in tree.items():
            mapped[key] = _map(fn, part, f"{path}[{key!r:.100}]", depth + 1)
        return mapped
    if isinstance(tree, list | tuple):
        parts = [_map(fn, part, f"{path}[{at}]", depth + 1) for at, part in enumerate(tree)]
        return getattr(type(tree), "_make", type(tree))(parts)
    return fn(path, tree)


def _describe(value: object) -> str:
    facts = [str(getattr(value, name)) for name in ("dtype", "layout") if hasattr(value, name)]
    if hasattr(value, "is_cuda") and not (value.is_cuda or getattr(value, "is_cpu", True)):
        facts.append(f"on the device {getattr(value, 'device', None)}")
    return f"a {type(value).__name__}" + (f" ({', '.join(facts)})" if facts else "")


def _at(path: str) -> str:
    return f" at {path}" if path else ""
