"""Schedules: what each actor does, in order."""

import itertools
import math
import types
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs

from meshcore._base.config import as_whole


@attrs.frozen
class Read:
    """Take the next value from a channel, waiting until there is one."""

    channel: Hashable

    def __str__(self) -> str:
        return f"read {self.channel}"


@attrs.frozen
class Compute:
    """Work that waits for no other actor."""

    label: object = ""

    def __str__(self) -> str:
        return str(self.label)


@attrs.frozen
class Write:
    """Put a value into a channel, waiting for room; at capacity 0, waiting until it is read."""

    channel: Hashable

    def __str__(self) -> str:
        return f"write {self.channel}"


Operation: TypeAlias = Read | Compute | Write


def as_capacity(name: str, value: object) -> float:
    return math.inf if isinstance(value, float) and value == math.inf else as_whole(name, value, 0)


class Schedule(Mapping[str, tuple[Operation, ...]]):
    """One run of a plan: the operations of each actor, and of the caller. It prints as a table.

    `capacity` has that of each channel.
    """

    def __init__(
        self, columns: Mapping[str, Sequence[Operation]], capacity: Mapping[Hashable, float]
    ) -> None:
        self._columns = {name: tuple(operations) for name, operations in columns.items()}
        self._capacity = capacity

    @property
    def capacity(self) -> Mapping[Hashable, float]:
        return types.MappingProxyType(self._capacity)

    def __getitem__(self, actor: str) -> tuple[Operation, ...]:
        return self._columns[actor]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        columns = [[_one_line(cell) for cell in (name, *self[name])] for name in self]
        widths = [max(map(len, column)) for column in columns]
        head, *rows = itertools.zip_longest(*columns, fillvalue="")
        return "\n".join(
            " | ".join(map(str.ljust, row, widths)).rstrip()
            for row in [head, ["-" * width for width in widths], *rows]
        )


def _one_line(cell: object) -> str:
    return text if (text := str(cell)).isprintable() else repr(text)
