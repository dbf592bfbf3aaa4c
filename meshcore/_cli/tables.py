"""Tables for a terminal."""

import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence

from meshcore._cli.jobs import printable


def print_table(
    heads: Sequence[str], rows: Iterable[Sequence[str]], right: Sequence[str] = ()
) -> None:
    """The columns named in `right` are aligned that way. No cell is taken for markup."""
    from rich.console import Console  # agents run this command too, and should start quickly
    from rich.table import Column, Table
    from rich.text import Text

    columns = [
        Column(Text(head), justify="right" if head in right else "left", overflow="fold")
        for head in heads
    ]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=_width())
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()), flush=True)


def fits(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> bool:
    """Whether `print_table` would have no cell to fold."""
    from rich.cells import cell_len

    widths = [
        max(cell_len(printable(it)) for it in cells) for cells in zip(heads, *rows, strict=True)
    ]
    return sum(widths) + 2 * (len(widths) - 1) <= _width()


def print_list(rows: Iterable[tuple[str, Sequence[str]]]) -> None:
    """Each row is an indented name and its phrases. A line is broken only between two of those."""
    from rich.cells import cell_len

    width = _width()
    for name, phrases in rows:
        line, indent = printable(name), " " * (len(name) - len(name.lstrip()) + 4)
        for at, phrase in enumerate(map(printable, phrases)):
            line += "," if at else ":"
            if cell_len(f"{line} {phrase},") > width:
                print(line)
                line = indent[1:]
            line += f" {phrase}"
        print(line, flush=True)


def print_wrapped(lines: Iterable[str]) -> None:
    """What is too long goes on below, indented further than anything that is nested under it."""
    for line in map(printable, lines):
        indent = " " * (len(line) - len(line.lstrip()) + 6)
        print(textwrap.fill(line, max(_width(), len(indent) + 20), subsequent_indent=indent))


def _width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else 1000
