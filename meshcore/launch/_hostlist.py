"""Slurm's and pdsh's way of writing many names: `node[01-04,07],gpu1`."""

import re
from collections.abc import Iterator

from meshcore._base.errors import InvalidValue

_ENTRY = re.compile(r"(?:[^,\s\[]|\[[^\[\]]*\]|\[)+")
_RANGES = re.compile(r"\[([0-9,\s-]+)\]")  # so not an IPv6 address
_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")
_MOST_BRACKETS = 8


def expand_hostlist(text: str) -> Iterator[str]:
    """One at a time, since a few characters can stand for billions."""
    for entry in _ENTRY.finditer(text):
        if entry[0].count("[") > _MOST_BRACKETS:
            raise InvalidValue(f"{entry[0][:80]!r} has more than {_MOST_BRACKETS} ranges")
        yield from _expand(entry[0])


def _expand(entry: str) -> Iterator[str]:
    if not (brackets := _RANGES.search(entry)):
        yield entry
        return
    before, after = entry[: brackets.start()], entry[brackets.end() :]
    for part in brackets[1].split(","):
        if not (ends := _RANGE.fullmatch(part)) or int(ends[1]) > int(ends[2] or ends[1]):
            raise InvalidValue(f"{part[:40]!r} in {entry[:80]!r} is no range; write such as 01-04")
        for number in range(int(ends[1]), int(ends[2] or ends[1]) + 1):
            yield from (f"{before}{number:0{len(ends[1])}}{rest}" for rest in _expand(after))
