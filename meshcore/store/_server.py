"""The store's server: sockets around a `Table`."""

import contextlib
import functools
from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import NoReturn

import anyio
import attrs
from anyio.abc import TaskGroup

from meshcore import AuthenticationError, Config, ProtocolError
from meshcore._base.address import TcpAddress, parse_tcp_address
from meshcore._base.blocking import Block
from meshcore._base.config import check_number, config_or
from meshcore._base.loop import logger, start_protected
from meshcore._base.owner_scope import OwnerScope
from meshcore._lowlevel import current_platform, loop_for
from meshcore._transport.backlog import BYTES_PER_TURN, Backlog, send_some
from meshcore._transport.handshaker import Proved
from meshcore._transport.listening import listen, resolve
from meshcore._transport.reactor import Reactor
from meshcore.abc import Connection, Listener
from meshcore.store._handshake import Errors, handshaker_for, has_stalled
from meshcore.store._table import Session, Table


@attrs.frozen
class StoreServer:
    """What `open_store_server` gives. `address` is "host:port", with the port filled in."""

    address: str


class _Client:
    """It is not read while it has replies that it has not taken, so those are bounded (G7)."""

    def __init__(self, server: "_Server", connection: Connection) -> None:
        self._server = server
        self._connection = connection
        self._session = Session(server.table, self)
        self._output: Backlog = deque()
        self._written = 0  # in this turn
        self._is_handling = False
        self._is_flushing = False
        self._is_watching = False
        server.reactor.selector.register(connection, self._read)

    def write(self, pieces: Sequence[bytes]) -> None:
        self._output += pieces
        self._written += sum(map(len, pieces))
        if not self._is_handling and not self._is_flushing:  # another client has ended its wait
            self._flush_soon()

    def close(self) -> None:
        del self._server.clients[self]
        self._session.close()
        if not self._is_flushing:
            self._server.selector.unregister(self._connection)
        self._connection.close()

    def _read(self) -> None:
        try:
            data = self._connection.receive_nowait()
        except OSError:
            data = b""
        if data:
            self._server.reactor.bytes_received += len(data)
            self._session.reader.buffer += data
            self._handle()
        elif data is not None:
            self.close()
        if self._connection.unfinished_record and not self._is_watching:
            self._is_watching = True
            start_protected(self._server.group, self._watch)

    async def _watch(self) -> None:
        clients, connection = self._server.clients, self._connection
        while connection.unfinished_record and self in clients:
            if await has_stalled(connection) and not self._is_flushing and self in clients:
                logger.warning("the store closed a connection: a request stopped halfway")
                self.close()
        self._is_watching = False

    def _handle(self) -> None:
        session = self._session
        self._is_handling, self._written = True, 0
        try:
            while self._written < BYTES_PER_TURN and session.step() and session.reader.buffer:
                pass
        except ProtocolError as error:
            logger.warning("the store closed a connection: %s", error)
            with contextlib.suppress(OSError):
                send_some(self._connection, self._output)
            return self.close()
        self._is_handling = False
        self._flush_soon(then_handle=self._written >= BYTES_PER_TURN)

    def _flush_soon(self, *, then_handle: bool = False) -> None:
        try:  # noqa: SIM105 - this is the hot path
            send_some(self._connection, self._output)
        except OSError:
            pass  # the task will meet it again
        if self._output or then_handle:
            self._is_flushing = True
            self._server.selector.unregister(self._connection)
            start_protected(self._server.group, self._flush)

    async def _flush(self) -> None:
        try:
            while self._output:
                await self._connection.wait_writable()
                send_some(self._connection, self._output)
        except OSError:
            return self.close()
        self._is_flushing = False
        self._server.selector.register(self._connection, self._read)
        self._handle()


class _Server:
    def __init__(self, table: Table, reactor: Reactor, group: TaskGroup) -> None:
        self.table = table
        self.reactor = reactor
        self.selector = reactor.selector
        self.group = group
        self.clients: dict[_Client, None] = {}

    async def accept(self, listener: Listener) -> NoReturn:
        while True:
            try:
                self.clients[_Client(self, await listener.accept())] = None
            except OSError as error:  # out of descriptors, as a rule
                logger.warning("the store cannot accept on %s: %s", listener.address, error)
                await anyio.sleep(1)

    def adopt(self, connection: Connection, proved: Proved) -> None:
        """A client says nothing more until it has our proof, so nothing is unread."""
        self.clients[_Client(self, connection)] = None

    def close(self) -> None:
        for client in list(self.clients):
            client.close()


def open_store_server(
    address: str = "127.0.0.1:0", *, max_bytes: int = 1 << 30, config: Config | None = None
) -> Block[StoreServer, StoreServer]:
    """Serve a store on exactly `address`, for the length of a block. It needs no node.

    Connections are encrypted, and a client must hold the key (G10). torch's clients can do neither,
    so for them give `config=Config(encrypt=False)`; then anyone who can reach the address can read
    and write. A client that sends garbage, or would pass `max_bytes`, loses its connection.
    """
    check_number("max_bytes", max_bytes, 1, whole=True)
    warn_of = AuthenticationError, ProtocolError  # a client of torch's cannot say why it failed
    place, config = parse_tcp_address(address), config_or(config, Config())
    return Block(open_server(place, config, warn_of, max_bytes), loop_for())


@contextlib.asynccontextmanager
async def open_server(
    address: TcpAddress, config: Config, warn_of: Errors, max_bytes: int = 1 << 30
) -> AsyncIterator[StoreServer]:
    block: OwnerScope[StoreServer] = OwnerScope()
    service = functools.partial(_serve, address, config, warn_of, max_bytes, block)
    async with block.open(service) as server:
        yield server


async def _serve(
    address: TcpAddress,
    config: Config,
    warn_of: Errors,
    max_bytes: int,
    block: OwnerScope[StoreServer],
) -> None:
    platform = current_platform(config)
    network = platform.network
    with contextlib.ExitStack() as stack, block.gently():
        listener = listen(network, await resolve(network, address))
        stack.callback(listener.close)
        reactor = Reactor(platform, config.poll)
        stack.callback(reactor.selector.close)
        async with anyio.create_task_group() as group:
            server = stack.enter_context(
                contextlib.closing(_Server(Table(max_bytes), reactor, group))
            )
            start_protected(group, reactor.run)
            if handshaker := handshaker_for(config, platform, warn_of):
                start_protected(group, handshaker.admit, listener, group, server.adopt)
            else:
                start_protected(group, server.accept, listener)
            await block.serve(StoreServer(str(listener.address)))
            group.cancel_scope.cancel()
