"""Taking things out of lists, tuples and dictionaries, and putting others in their place."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

_MAX_DEPTH = 32


class Gap(msgspec.Struct, frozen=True):
    index: int


class Tree(msgspec.Struct, frozen=True):
    """A container with a gap somewhere in it. Any other is just copied."""

    kind: type
    items: list[Any]
    keys: list[Any] | None


def hollow(value: Any, is_wanted: Callable[[Any], bool]) -> tuple[Any, list[Any]]:
    """A template, and what was taken out of it, each once."""
    taken: list[Any] = []
    return _hollow(value, is_wanted, taken, {}, 0), taken


def _hollow(
    value: Any, is_wanted: Callable[[Any], bool], taken: list[Any], seen: dict[int, Any], depth: int
) -> Any:
    """A closure would refer to itself, and that cycle would keep what was taken."""
    kind = type(value)
    if kind in (list, tuple, dict):
        if id(value) not in seen and depth < _MAX_DEPTH:
            seen[id(value)] = value  # in case it contains itself
            keys, items = (list(value), value.values()) if kind is dict else (None, value)
            items = [_hollow(item, is_wanted, taken, seen, depth + 1) for item in items]
            if not {Gap, Tree}.isdisjoint(map(type, items)):
                seen[id(value)] = Tree(kind, items, keys)
            else:
                seen[id(value)] = _build(kind, items, keys)
    elif id(value) not in seen and is_wanted(value):
        seen[id(value)] = Gap(len(taken))
        taken.append(value)
    return seen.get(id(value), value)


def fill(template: Any, values: Sequence[Any]) -> Any:
    if type(template) is Gap:
        return values[template.index]
    if type(template) is not Tree:
        return template
    items = [fill(item, values) for item in template.items]
    return _build(template.kind, items, template.keys)


def _build(kind: type, items: list[Any], keys: list[Any] | None) -> Any:
    return kind(items) if keys is None else dict(zip(keys, items, strict=True))
