"""A prompt that stays at the bottom of the terminal, with whatever is printed going above it.

- While a prompt is up, `sys.stdout` and `sys.stderr` write to a pipe that is read here.
- Descriptors 1 and 2 stay as they are. Native code may write to those while it holds the GIL, and
  then nobody could empty the pipe.
- All but `holding_streams` and `redirected` runs on the editor's own loop.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from typing import TextIO

import anyio
from prompt_toolkit import Application, PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.utils import is_dumb_terminal

from meshcore._procs.outlets import share_outlet

_PIPEFUL = 1 << 16


class Screen:
    def __init__(self, file: TextIO, source: int, sink: int) -> None:
        """`file` is the terminal, by a descriptor of its own. The other two are a pipe's ends."""
        os.set_blocking(source, False)
        self._file, self._source, self._sink = file, source, sink
        self._output = Vt100_Output.from_pty(file, term=os.environ.get("TERM"))
        self._output.enable_cpr = False  # its answers would reach whatever reads after a prompt
        self._app: Application[str] | None = None  # while its prompt is up
        self._unshown = b""
        self._streams: list[int] = []
        self._outlet = share_outlet(file.fileno(), sink)  # so that output keeps its order

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Prompts are to be made, and run, inside this."""
        return create_app_session(output=self._output)

    async def prompt(self, session: PromptSession[str], text: str, typed: str) -> str:
        if not is_dumb_terminal():  # this wraps only if the last print left its line unfinished
            self._write(b" " * self._output.get_size().columns + b"\r")
        try:
            # A dumb terminal's prompt comes before its raw mode, which would lose a Ctrl-D.
            with self.current(), session.input.raw_mode():
                self._app = session.app
                return await session.prompt_async(text, default=typed, handle_sigint=False)
        finally:
            self._app = None

    async def run(self) -> None:
        """It goes on between prompts, since a write may have begun during one."""
        while True:
            await anyio.wait_readable(self._source)
            self.show()

    def show(self) -> None:
        """All that is in the pipe."""
        with contextlib.suppress(BlockingIOError):
            self._unshown += os.read(self._source, _PIPEFUL)
        end = len(self._unshown)
        if self._app is not None and end < _PIPEFUL:
            end = self._unshown.rfind(b"\n") + 1  # or the prompt would be drawn over the rest
        data, self._unshown = self._unshown[:end], self._unshown[end:]
        if data and self._app is not None and not is_dumb_terminal():
            self._app.renderer.erase()
            self._app.invalidate()
        self._write(data)

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # it has hung up
            self._file.buffer.write(data)
            self._file.flush()

    @contextlib.contextmanager
    def holding_streams(self) -> Iterator[None]:
        """Give each of Python's streams that goes to this terminal a descriptor of its own."""
        with contextlib.ExitStack() as stack:
            for stream, replace in (sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr):
                if os.path.sameopenfile(stream.fileno(), self._file.fileno()):
                    stream.flush()
                    self._streams.append(fd := os.dup(stream.fileno()))
                    # It is left open for any log handler that has kept it.
                    own = open(fd, "w", encoding=stream.encoding, errors=stream.errors)  # noqa: SIM115
                    stack.callback(own.flush)
                    stack.enter_context(replace(own))
            yield

    @contextlib.contextmanager
    def redirected(self) -> Iterator[None]:
        """For the session's loop, so that this falls between two writes of workers' output."""
        for fd in self._streams:
            os.dup2(self._sink, fd, inheritable=False)
        try:
            yield
        finally:
            for fd in self._streams:
                os.dup2(self._file.fileno(), fd, inheritable=False)
