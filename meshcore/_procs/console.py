"""The owner's terminal, which workers at a breakpoint take turns at."""

import contextvars
import os
import select
import sys
from collections import deque
from collections.abc import AsyncIterator
from typing import Final

import anyio

from meshcore._actors.client.calls import ask
from meshcore._actors.client.client import Client
from meshcore._actors.client.streams import Stream, StreamCall
from meshcore._actors.core import NodeCore
from meshcore._actors.endpoints import Actor, endpoint
from meshcore._actors.model.messages import Ref
from meshcore._actors.running.cell import start_system_actor
from meshcore._base.address import NodeRef
from meshcore._procs import outlets
from meshcore._procs.printing import text_for

_CONSOLE: Final = 3  # the id of a system actor


class Terminal:
    """Standard input, a line at a time. Nothing is read ahead, so the rest is the program's."""

    def __init__(self) -> None:
        self.turn = anyio.Lock(fast_acquire=True)  # so whoever gets it is the first to say so
        self.hint = ""  # for when a breakpoint has to wait for `turn`
        self.unread: deque[str] = deque()
        self._line = bytearray()

    @property
    def has_input(self) -> bool:
        return bool(self.unread or select.select([0], [], [], 0)[0])

    async def read(self, prompt: str) -> str | None:
        """A line without its ending, or `None` if there are no more."""
        _show(prompt)
        await anyio.lowlevel.checkpoint()
        if self.unread:
            return self.unread.popleft()
        while sys.__stdin__ is not None and not self._line.endswith(b"\n"):
            if not self.has_input:
                await anyio.wait_readable(0)
            if not (byte := os.read(0, 1)):
                break
            self._line += byte
        line, self._line = self._line, bytearray()
        return line.decode("utf-8-sig", "replace").rstrip("\r\n") if line else None


terminal_var: contextvars.ContextVar[Terminal | None] = contextvars.ContextVar(
    "meshcore_terminal", default=None
)


class _Console(Actor):
    """In a worker that has workers of its own, it passes everything on to its owner's."""

    def __init__(self, client: Client, owner: NodeRef | None) -> None:
        self._above = RemoteConsole(client, owner) if owner else None
        self._terminal = terminal_var.get() or Terminal()

    @endpoint(concurrent=True)
    async def turn(self, who: str) -> AsyncIterator[None]:
        """A stream that stays open, and so ends if its caller dies."""
        if self._above is not None:
            async with self._above.turn(who) as granted:
                await anext(granted)
                yield
                await anyio.sleep_forever()
        if self._terminal.turn.locked():
            _show(f"{who} waits at a breakpoint{self._terminal.hint}\n")
        async with self._terminal.turn:
            _show(f"{who} is at a breakpoint\n")
            yield
            await anyio.sleep_forever()

    @endpoint(concurrent=True)
    async def converse(self, output: str, prompt: str | None) -> str | None:
        if self._above is not None:
            return await self._above.converse(output, prompt)
        _show(output)
        try:
            return None if prompt is None else await self._terminal.read(prompt)
        except OSError:  # as under nohup
            return None


def _show(text: str) -> None:
    outlets.put(text_for("stdout", text))


def open_console(node: NodeCore) -> None:
    """It lasts as long as the node."""
    if _CONSOLE not in node.runtime.server.recipients:
        console = _Console(node.runtime.client, node.plan.owner)
        start_system_actor(node.runtime, _CONSOLE, "the terminal", console)


class RemoteConsole:
    def __init__(self, client: Client, owner: NodeRef) -> None:
        self._target = client.target(Ref(owner, _CONSOLE), "the terminal")
        self._loop = client.loop

    def turn(self, who: str) -> Stream[None]:
        """The terminal is ours from its one item until it is left."""
        return Stream(lambda: StreamCall(self._target, "turn", (who,), {}), self._loop, bare=True)

    async def converse(self, output: str, prompt: str | None) -> str | None:
        """Show `output`, and with a `prompt`, read a line."""
        line: str | None = await ask(self._target, "converse", output, prompt)
        return line
