"""Reading whole statements, from a terminal or a pipe."""

import ast
import codeop
import contextlib
import itertools
import json
import os
import re
import rlcompleter
import signal
import socket
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import trio

from meshcore._base.errors import InvalidValue
from meshcore._base.paths import absolute
from meshcore._base.system import termios
from meshcore._procs.console import Terminal

_CONTINUES = re.compile(r"\s|#|(else|elif|except|finally)\b")


class Editor(Terminal):
    """A terminal with history and completion."""

    def __init__(self, channel: trio.SocketStream, namespace: dict[str, Any]) -> None:
        super().__init__()
        self.hint = "; press Enter to go there"
        self.was_interrupted = False
        self._channel = channel
        self._completer = rlcompleter.Completer(namespace)
        self._is_reading = False
        self._received = b""

    async def read(self, prompt: str) -> str | None:
        """If this is cancelled, the next read gets the line that is being typed."""
        if self.unread:
            return self.unread.popleft()
        if not self._is_reading:
            sys.stdout.flush()
            await self._tell(prompt)
            self._is_reading = True
        while "complete" in (message := await self._hear()):
            await self._tell(self._complete(message["complete"]))
        self._is_reading, self.was_interrupted = False, message["interrupted"]
        return message["line"]  # type: ignore[no-any-return]

    def _complete(self, text: str) -> list[str]:
        if not text.strip():
            return ["    "]
        with contextlib.suppress(Exception):  # it evaluates the user's attributes
            each = (self._completer.complete(text, state) for state in itertools.count())
            return list(map(str, itertools.takewhile(bool, each)))
        return []

    async def _tell(self, message: object) -> None:
        with trio.CancelScope(shield=True), contextlib.suppress(trio.BrokenResourceError):
            await self._channel.send_all(json.dumps(message).encode() + b"\n")

    async def _hear(self) -> Any:
        while b"\n" not in self._received:
            with contextlib.suppress(trio.BrokenResourceError):
                if data := await self._channel.receive_some():
                    self._received += data
                    continue
            return {"line": None, "interrupted": False}
        line, _, self._received = self._received.partition(b"\n")
        return json.loads(line)


@contextlib.contextmanager
def open_terminal(namespace: dict[str, Any]) -> Iterator[Terminal]:
    if not os.isatty(0):
        yield Terminal()
        return
    script, history = Path(__file__).with_name("editor.py"), ""  # which is kept nowhere
    with contextlib.suppress(InvalidValue):
        folder = absolute(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
        history = os.path.join(folder, "meshcore", "history")
    (ours, theirs), settings = socket.socketpair(), termios.tcgetattr(0)
    with theirs:
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # which the editor starts with
        command = [sys.executable, "-P", str(script), str(theirs.fileno()), history]
        editor = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        signal.signal(signal.SIGINT, handler)
    with editor, trio.socket.from_stdlib_socket(ours) as sock:
        try:
            yield Editor(trio.SocketStream(sock), namespace)
        finally:
            editor.kill()
            editor.wait()
            with contextlib.suppress(termios.error):  # it has hung up
                termios.tcsetattr(0, termios.TCSADRAIN, settings)


async def read_statement(terminal: Terminal) -> str | None:
    """`None` at the end of the input. A block ends at a blank line, or at the next statement."""
    lines: list[str] = []
    while True:
        prompt = ("... " if lines else ">>> ") if isinstance(terminal, Editor) else ""
        line = await terminal.read(prompt)
        if isinstance(terminal, Editor) and line is None and (terminal.was_interrupted or lines):
            print("KeyboardInterrupt" * terminal.was_interrupted, file=sys.stderr)
            return ""
        if line is None:
            return "\n".join(lines) or None
        if lines and line.strip() and not _CONTINUES.match(line) and _is_whole([*lines, ""]):
            terminal.unread.appendleft(line)
            return "\n".join(lines)
        lines.append(line if line.strip() or not _is_whole([*lines, ""]) else "")
        if _is_whole(lines) and (lines[-1] or not await _block_goes_on(terminal)):
            return "\n".join(lines)


async def _block_goes_on(terminal: Terminal) -> bool:
    """A script has blank lines inside its classes, and what follows them is there to be seen."""
    while not isinstance(terminal, Editor) and terminal.has_input:
        if (line := await terminal.read("")) is None:
            break
        if line.strip() and not line.startswith("#"):
            terminal.unread.appendleft(line)
            return bool(_CONTINUES.match(line))
    return False


def _is_whole(lines: list[str]) -> bool:
    """One with an error is as whole as it will ever be."""
    compiler = codeop.CommandCompiler()
    compiler.compiler.flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings(action="ignore"):
        try:
            return compiler("\n".join(lines), "<stdin>", "single") is not None
        except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
            return True
