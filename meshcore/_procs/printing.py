"""Workers' output on the owner's streams, each line behind the name of whoever wrote it."""

import io
import re
import sys

from meshcore._procs.outlets import Text

_LINE_STARTS = re.compile(r"(\n|\r(?![\r\n]))(?!\Z)")


class Printer:
    """A line that is being redrawn, as a progress bar's is, comes in pieces. Others come whole."""

    def __init__(self, stream: str) -> None:
        """`stream` is a name in `sys`, which is looked up each time."""
        self._stream = stream
        self._unfinished: str | None = None  # whose line the cursor is in
        self._is_at_start = True

    def render(self, prefix: str, data: bytes) -> Text:
        text = data.decode(errors="replace")
        is_redrawn = text.startswith("\r") and not text.startswith("\r\n")
        margin = prefix and f"{prefix} "
        shown = _LINE_STARTS.sub(lambda start: start[0] + margin, text)
        # One rank's bar is drawn over another's, or each redrawing would take a new line.
        if self._unfinished not in (None, prefix) and not is_redrawn:
            shown = f"\n{margin}{shown}"
        elif self._is_at_start and not is_redrawn and not (self._unfinished and text[0] == "\n"):
            shown = margin + shown
        self._unfinished = None if text.endswith("\n") else prefix
        self._is_at_start = text.endswith(("\n", "\r"))
        return text_for(self._stream, shown)


def text_for(stream: str, text: str) -> Text:
    file = getattr(sys, stream)
    encoding = getattr(file, "encoding", None) or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    return Text(io.StringIO() if file is None else file, text, 1 if stream == "stdout" else 2)
