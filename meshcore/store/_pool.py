"""A client's connections. Requests share one, but a wait has one to itself while it lasts."""

import contextlib
import errno
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import anyio
import attrs

from meshcore import Config, ConnectTimeout, ProtocolError, UsageError
from meshcore._base.address import TcpAddress
from meshcore._base.deadline import Deadline
from meshcore._lowlevel import current_platform
from meshcore._transport.dial import Dialler
from meshcore.abc import Connection
from meshcore.store._connection import ClientConnection, Reply, StoreError
from meshcore.store._handshake import handshaker_for
from meshcore.store._wire import DONE, MAGIC, Op, Parser, Reader, encode, request

Parse: TypeAlias = Callable[[Reader], Parser[Any]]
Pending: TypeAlias = tuple[ClientConnection, Reply]

# Older servers have no PING, but any gives back what was expected of a key that is missing.
_ECHO = request(Op.COMPARE_SET, b"meshcore/echo", b"meshcore/echo", b"")
_ECHOED = b"".join(encode("v", b"meshcore/echo"))
_TRIAL = b"meshcore/trial"
_TRIALS = {
    Op.QUEUE_LEN: request(Op.QUEUE_LEN, _TRIAL),
    Op.LIST_KEYS: request(Op.LIST_KEYS),
    Op.BARRIER: request(Op.BARRIER, _TRIAL, 1) + request(Op.DELETE_KEY, _TRIAL),
}
_SPARE = 4
_MAY_BE_CLEAR = " One of torch's, or any other in clear, needs config=Config(encrypt=False)."
_CLOSED = "this store was used after its block had ended"


class ConnectionPool:
    def __init__(self, address: TcpAddress, timeout: float | None, config: Config) -> None:
        self._address = address
        self._timeout = timeout
        # The kernel gives up on a silent server after a quarter of this: a minute.
        self._platform = current_platform(attrs.evolve(config, host_timeout=240))
        self._handshaker = handshaker_for(config, self._platform)
        self._free: list[ClientConnection] = []
        self._all: dict[ClientConnection, None] = {}
        self._unsettled: list[Pending] = []  # cancelled writes, which nothing later may overtake
        self._dialling = anyio.Lock(fast_acquire=True)
        self._dial_scope = anyio.CancelScope()
        self._ending: Exception | None = None
        self._thread = threading.get_ident()
        self._known = dict.fromkeys(_TRIALS if self._handshaker else (), True)

    async def open(self, deadline: Deadline) -> None:
        self._adopt(await self._dial(deadline, lambda error: False))

    async def knows(self, op: Op) -> bool:
        """A server closes the connection at a request that is newer, so one is spent on asking."""
        if op not in self._known:
            await self._check_alive()
            with contextlib.closing(await self._connect_again()) as stream:
                answer = b""
                with contextlib.suppress(ConnectionError):
                    await stream.send_all(_TRIALS[op] + _ECHO)
                    while not answer.endswith(_ECHOED) and (more := await stream.receive()):
                        answer = answer[-len(_ECHOED) :] + more
            # In case it was not the request that it closed the connection for.
            await self._check_alive()
            self._known[op] = answer.endswith(_ECHOED)
        return self._known[op]

    async def ask(self, what: str, data: bytes, parse: Parse) -> Any:
        """Once this has sent its request, cancelling it does not undo that."""
        return await self.finish(what, await self.start(data, parse))

    async def start(self, data: bytes, parse: Parse) -> Pending:
        await self._have_a_connection(self._free.__len__)
        connection = self._free[0]
        return connection, connection.send(data, parse(connection.reader))

    async def finish(self, what: str, pending: Pending) -> Any:
        connection, reply = pending
        if not await connection.wait_for(reply):
            self._lose(f"during {what}", connection.failure)
        return reply.value

    async def wait(self, what: str, data: bytes, *, writes: bool = False) -> None:
        """`data` ends with the request that waits."""
        await self._have_a_connection(self._can_spare_one)
        connection, is_cancelled = self._free.pop(), False

        def parse() -> Parser[None]:
            if (yield from connection.reader.number("B")) == DONE and is_cancelled:
                yield from connection.reader.number("B")  # the two crossed

        reply = connection.send(data, parse())  # whatever is due before it still comes before it
        try:
            await self.finish(what, (connection, reply))
        finally:
            if not reply.is_here:
                is_cancelled = True
                connection.tell(request(Op.CANCEL_WAIT))
            if is_cancelled and writes and self._free:  # or else this will be the shared one
                self._unsettled.append((connection, reply))
            else:
                self._give_back(connection)

    def close(self, why: Exception | None = None) -> None:
        self._ending = self._ending or why or UsageError(_CLOSED)
        self._free.clear()
        self._dial_scope.cancel()
        while self._all:
            self._all.popitem()[0].close(self._ending)

    def _can_spare_one(self) -> bool:
        """Not the shared one while it is busy, or later requests might overtake what is on it."""
        return len(self._free) > 1 or not all(connection.due for connection in self._free)

    async def _have_a_connection(self, is_enough: Callable[[], object]) -> None:
        if self._thread != threading.get_ident():
            raise UsageError(
                "this store belongs to another thread's event loop; use store.blocking"
            )
        await anyio.lowlevel.checkpoint_if_cancelled()
        while self._unsettled:
            await self.finish("a barrier", pending := self._unsettled[0])
            if pending in self._unsettled:
                self._unsettled.remove(pending)
                self._give_back(pending[0])
        while not is_enough():  # there is none once this has closed
            await self._add_a_connection(is_enough)

    def _check(self) -> None:
        if self._ending is not None:
            raise type(self._ending)(*self._ending.args)

    def _lose(self, when: str, error: Exception | None) -> None:
        """For good, since whatever answers there next may not hold what this one did (G6)."""
        why = (getattr(error, "strerror", None) or str(error)).lower()
        self.close(StoreError(f"lost the store at {self._address} {when}: {why}"))
        self._check()

    def _give_back(self, connection: ClientConnection) -> None:
        if connection not in self._all:
            return
        if len(self._free) < _SPARE or len(connection.due) > 1:
            self._free.append(connection)
        else:
            del self._all[connection]
            connection.close(UsageError(_CLOSED))

    async def _add_a_connection(self, is_enough: Callable[[], object]) -> None:
        async with self._dialling:
            self._check()
            if not is_enough():
                with anyio.CancelScope() as self._dial_scope:
                    self._adopt(await self._connect_again())
                if self._ending is not None:
                    self.close()
                    self._check()

    async def _check_alive(self) -> None:
        await self.ask("a trial", request(Op.NUM_KEYS), lambda reader: reader.number("q"))

    async def _connect_again(self) -> Connection:
        try:
            return await self._dial(Deadline.after(self._timeout), _is_refusal)
        except ConnectTimeout:
            raise
        except OSError as error:
            self._lose("on connecting again", error)
            raise

    async def _dial(self, deadline: Deadline, is_final: Callable[[OSError], bool]) -> Connection:
        platform = self._platform
        dialler = Dialler(platform.network, platform.random, self._address, self._greet, is_final)
        hint = "Is the store running there?" + (_MAY_BE_CLEAR if self._handshaker else "")
        stream, _ = await dialler.dial(deadline, hint)
        return stream

    def _adopt(self, stream: Connection) -> None:
        self._all[connection := ClientConnection(stream, can_poll=self._platform.is_real)] = None
        self._free.append(connection)

    async def _greet(self, connection: Connection) -> None:
        """A reset in here is only a failed attempt, so it is tried again."""
        if self._handshaker is not None:
            await self._handshaker.prove(connection, dialler=True)
        if (answer := await ping(connection)) is None:
            return
        if answer.startswith(b"m"):  # the start of meshcore's own handshake
            raise ProtocolError(
                f"what listens at {self._address} encrypts, and this client has "
                "Config(encrypt=False); that must be the same at both ends"
            )
        raise ProtocolError(f"what listens at {self._address} is not a TCPStore")


async def ping(connection: Connection) -> bytes | None:
    """Open TCPStore's protocol. It gives the answer only if that is the wrong one."""
    answer = b""
    await connection.send_all(request(Op.VALIDATE, MAGIC) + _ECHO)
    while answer != _ECHOED:
        if not (more := await connection.receive()):
            raise ConnectionResetError(errno.ECONNRESET, "closed before it answered")
        if not _ECHOED.startswith(answer := answer + more):
            return answer
    return None


def _is_refusal(error: OSError) -> bool:
    return error.errno == errno.ECONNREFUSED
