"""Arrays in dictionaries, lists and tuples, and the outline of them that a loan carries."""

import copy
import enum
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from meshcore._base.errors import InvalidType, InvalidValue
from meshcore._memory.kinds import Kind, Shape
from meshcore._memory.libraries import kind_of

_MAX_DEPTH = 100


class Leaf(msgspec.Struct, frozen=True):
    """Stands for one array. An Arrow object has neither shape nor dtype, and is only copied."""

    index: int
    shape: Shape | None
    dtype: Any


def outline(tree: object) -> tuple[Any, list[tuple[str, Any]]]:
    """`tree` with a `Leaf` for each array; and each array, after Python's way to it."""
    found: list[tuple[str, Any]] = []

    def replace(path: str, value: Any) -> object:
        if kind := kind_of(value):
            array, _ = kind.undress(value)
            leaf = Leaf(len(found), tuple(array.shape), kind.dtype(array))
        elif type(value).__module__.startswith("pyarrow"):
            leaf = Leaf(len(found), None, None)
        elif _is_plain(value):
            return value
        else:
            raise InvalidType(
                f"cannot lend {_describe(value)}{_at(path)}: lend takes dense arrays and tensors, "
                "bytes and Arrow data, in dictionaries, lists and tuples"
            )
        found.append((path, value))
        return leaf

    skeleton = _map(replace, tree, "", 0)
    if not found:
        raise InvalidValue(f"there is no array to lend in {_describe(tree)}")
    return skeleton, found


def leaves_of(skeleton: object) -> list[Leaf]:
    found: list[object] = []
    _map(lambda _, each: found.append(each), skeleton, "", 0)
    return [each for each in found if isinstance(each, Leaf)]


def fill(skeleton: object, values: dict[int, Any]) -> Any:
    return _map(
        lambda _, each: values[each.index] if isinstance(each, Leaf) else each, skeleton, "", 0
    )


class Match:
    """`mine`, checked to be just like a skeleton."""

    def __init__(self, skeleton: Any, mine: Any) -> None:
        self.arrays: list[tuple[str, Leaf, Any]] = []
        self._settings: list[tuple[str, Any, Any, Any]] = []  # that differ: container, key, value
        self._visit(skeleton, mine, "")

    def check_settings_agree(self) -> None:
        for path, *_ in self._settings:
            raise InvalidValue(f"only arrays can be written to a loan, and {path} differs from it")

    def check_can_be_read_into(self) -> None:
        for path, _, array in self.arrays:
            check_writable(kind_of(array), array, path, "read_into writes to its argument")
        for path, container, *_ in self._settings:
            if isinstance(container, tuple):
                raise InvalidValue(f"read_into would have to change {path}, which is in a tuple")

    def copy_settings(self) -> None:
        for _, container, key, value in self._settings:
            container[key] = copy.deepcopy(value)

    def _visit(self, skeleton: Any, mine: Any, path: str) -> None:
        if isinstance(skeleton, Leaf):
            _check_like(skeleton, mine, path)
            return self.arrays.append((path, skeleton, mine))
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


def check_writable(kind: Kind | None, value: object, path: str, what: str) -> None:
    if kind is None or not kind.is_writable(value):
        raise InvalidValue(f"{what}, but the {type(value).__name__}{_at(path)} is read-only")


def _is_plain(value: object) -> bool:
    """A setting, as in an optimiser's state_dict."""
    cls = type(value)
    if cls.__module__.partition(".")[0] in ("numpy", "torch"):
        return not hasattr(cls, "__dlpack__")  # a scalar, a dtype or a device
    return isinstance(value, None | int | float | complex | str | enum.Enum)


def _check_like(leaf: Leaf, value: object, path: str) -> None:
    kind = kind_of(value)
    if leaf.shape is None:
        raise InvalidType(f"the loan has Arrow data{_at(path)}, which can only be borrowed")
    if kind is None:
        raise InvalidType(f"the loan has an array{_at(path)}, not {_describe(value)}")
    array, _ = kind.undress(value)
    if tuple(array.shape) != leaf.shape:
        raise InvalidValue(f"the loan has shape {leaf.shape}{_at(path)}, not {tuple(array.shape)}")
    if str(kind.dtype(array)) != str(leaf.dtype):
        raise InvalidValue(f"the loan has dtype {leaf.dtype}{_at(path)}, not {kind.dtype(array)}")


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
    return f"a {type(value).__name__}" + (f" ({', '.join(facts)})" if facts else "")


def _at(path: str) -> str:
    return f" at {path}" if path else ""
