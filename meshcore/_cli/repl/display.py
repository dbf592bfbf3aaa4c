"""Showing values. Meshes and their results are short tables."""

import builtins
import inspect
from collections.abc import Sequence
from typing import Any

from meshcore import ActorMesh, ProcMesh, ValueMesh
from meshcore._base.shape import Shape
from meshcore._cli.tables import print_table
from meshcore._procs.introspection import whereabouts

_FIRST, _LAST, _WIDEST = 12, 4, 120


def display(value: object) -> None:
    if value is None:
        return
    builtins._ = value  # type: ignore[attr-defined]
    if isinstance(value, ValueMesh):
        _print_ranks(value, ["value"], [[_short(value[rank])] for rank in _shown(value)])
    elif isinstance(value, ActorMesh | ProcMesh):
        print(repr(value))
        _print_ranks(value, ["host", "pid", "state"], whereabouts(value, _shown(value)))
    else:
        print(repr(value) + "  # not run: put await before it" * inspect.iscoroutine(value))


def _shown(mesh: Any) -> Sequence[int]:
    ranks = range(len(mesh))
    return ranks if len(ranks) <= _FIRST + _LAST + 1 else [*ranks[:_FIRST], *ranks[-_LAST:]]


def _print_ranks(mesh: Any, heads: list[str], cells: Sequence[Sequence[str]]) -> None:
    shape = Shape(mesh.shape)
    names = [name for name in shape if list(shape) != ["rank"]]
    rows = [
        [str(rank), *(str(shape.coords(rank)[name]) for name in names), *some]
        for rank, some in zip(_shown(mesh), cells, strict=True)
    ]
    if len(rows) < len(mesh):
        rows.insert(_FIRST, ["..."])
    print_table(["rank", *names, *heads], rows, right=["rank", *names, "pid"])


def _short(value: object) -> str:
    text = repr(value)
    text = " ".join(line.strip() for line in text.splitlines())
    return text if len(text) <= _WIDEST else f"{text[: _WIDEST - 3]}..."
