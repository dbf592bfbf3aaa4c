"""What was typed in earlier runs.

The file has a line for each entry, as GNU readline writes it. A carriage return stands for a line
break inside one.
"""

import contextlib
import functools
import os
import re
from collections.abc import Iterable
from typing import IO

from prompt_toolkit.history import History, InMemoryHistory

from meshcore._base.errors import InvalidValue
from meshcore._base.paths import absolute

_KEPT = 1000
_LIBEDIT = "_HiStOrY_V2_"  # the first line of libedit's form, which has escapes in octal


def open_history() -> History:
    try:
        folder = absolute(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    except InvalidValue:  # there is no home
        return InMemoryHistory()
    return _FileHistory(os.path.join(folder, "meshcore", "history"))


class _FileHistory(History):
    """A prompt that cannot write its history is of use all the same."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path

    def load_history_strings(self) -> Iterable[str]:
        entries: list[str] = []
        with contextlib.suppress(OSError):
            with self._open("r") as file:
                lines = [line.removesuffix("\n") for line in file]
            kept = list(map(_unescape, lines[1:])) if lines[:1] == [_LIBEDIT] else lines
            entries = kept[-_KEPT:]
            if entries != lines:
                with self._open("w") as file:
                    file.writelines(f"{entry}\n" for entry in entries)
        return [entry.replace("\r", "\n") for entry in reversed(entries)]

    def store_string(self, string: str) -> None:
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            with self._open("a") as file:
                file.write(string.replace("\n", "\r") + "\n")

    def _open(self, mode: str) -> IO[str]:
        private = functools.partial(os.open, mode=0o600)  # people type secrets
        return open(self._path, mode, -1, "utf-8", "replace", newline="\n", opener=private)


def _unescape(line: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), line)
