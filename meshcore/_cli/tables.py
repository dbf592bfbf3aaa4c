"""Tables for a terminal."""

import sys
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
    console = Console(width=None if sys.stdout.isatty() else 1000)
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()), flush=True)
