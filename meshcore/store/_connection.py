"""One connection to a store, which many tasks may share.

Replies come in the order of the requests. There is no task of its own: one of the callers does the
I/O for all, and if that one is cancelled another takes over. A cancelled request is still sent
whole and its reply still read, so the connection stays in step.
"""

import os
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from meshcore import MeshError, ProtocolError
from meshcore._base.loop import Notifier
from meshcore._transport.backlog import Backlog, send_some
from meshcore.abc import Connection
from meshcore.store._handshake import has_stalled
from meshcore.store._wire import Parser, Reader

_POLL = 150e-6  # most of a round trip would otherwise go in waking this process


class StoreError(MeshError):
    """The store has gone, or has closed the connection. The client is of no more use."""

    __module__ = "meshcore.store"


class Reply:
    __slots__ = ("is_here", "parser", "value")

    def __init__(self, parser: Parser[Any]) -> None:
        self.parser = parser
        self.is_here = False
        self.value: Any = None


class ClientConnection:
    def __init__(self, connection: Connection, *, can_poll: bool) -> None:
        self.reader = Reader()
        self.due: deque[Reply] = deque()
        self.failure: Exception | None = None
        self._connection = connection
        self._output: Backlog = deque()
        self._driver: anyio.CancelScope | None = None
        self._changed = Notifier()
        # Polling is no use when the server is slow, or on this very loop. So a miss rests it.
        self._rest, self._next_rest = 2 if can_poll else -1, 1

    def send(self, request: bytes, parser: Parser[Any]) -> Reply:
        self.due.append(reply := Reply(parser))
        self.tell(request)
        return reply

    def tell(self, request: bytes) -> None:
        self._output.append(request)
        self._exchange(self._write)

    async def wait_for(self, reply: Reply) -> bool:
        """False if there is a `failure` instead."""
        if self._rest > 0:
            self._rest -= 1
        elif self._rest == 0 and len(self.due) == 1:
            await anyio.lowlevel.cancel_shielded_checkpoint()
            self._poll(reply)
        while not reply.is_here and self.failure is None:
            await (self._changed.wait() if self._driver else self._drive())
        return reply.is_here

    def close(self, why: Exception) -> None:
        self.failure = self.failure or why
        if self._driver is None:
            self._connection.close()
        else:
            self._driver.cancel()  # it is waiting on the socket, and will close it

    def _poll(self, reply: Reply) -> None:
        until = time.perf_counter() + _POLL
        while not reply.is_here and self._driver is None and self.failure is None:
            self._exchange(self._read)
            if reply.is_here:
                self._next_rest = 1
            elif time.perf_counter() > until:
                self._rest = self._next_rest
                self._next_rest = min(2 * self._next_rest, 256)
                return
            else:
                os.sched_yield()

    async def _drive(self) -> None:
        connection = self._connection
        try:
            with anyio.CancelScope() as self._driver:
                if self._output:  # the server may not read until we have
                    await _first(connection.wait_readable, connection.wait_writable)
                elif connection.unfinished_record:
                    await _first(connection.wait_readable, self._give_up_if_stalled)
                else:
                    await connection.wait_readable()
                self._exchange(self._write)
                self._exchange(self._read)
        finally:
            self._driver = None
            self._changed.notify()
            if self.failure is not None:
                connection.close()

    async def _give_up_if_stalled(self) -> None:
        if await has_stalled(self._connection):
            self.close(TimeoutError("a reply stopped halfway"))

    def _exchange(self, step: Callable[[], None]) -> None:
        try:
            if self.failure is None:
                step()
        except (OSError, ProtocolError) as error:
            self.close(error)

    def _write(self) -> None:
        send_some(self._connection, self._output)

    def _read(self) -> None:
        if (data := self._connection.receive_nowait()) is None:
            return
        if not data:
            raise ConnectionResetError("it closed the connection")
        self.reader.buffer += data
        while self.due:
            try:
                return next(self.due[0].parser)
            except StopIteration as done:
                reply = self.due.popleft()
                reply.value, reply.is_here = done.value, True
        if self.reader.buffer:
            raise ProtocolError("it sent what was not asked for")


async def _first(*waits: Callable[[], Awaitable[None]]) -> None:
    async def wait_and_cancel(wait: Callable[[], Awaitable[None]]) -> None:
        await wait()
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        for wait in waits:
            group.start_soon(wait_and_cancel, wait)
