"""Where connections prove themselves, on their way in or out (G10)."""

import contextlib
import errno
import logging
import os
from collections.abc import Callable
from typing import NoReturn

import anyio
import msgspec
from anyio.abc import TaskGroup

from meshcore._base.address import NodeRef
from meshcore._base.errors import AuthenticationError, ProtocolError
from meshcore._base.loop import logger, start_protected
from meshcore._protocol.handshake import NONCE_SIZE, Handshake, Service
from meshcore._transport.keys import Keyring
from meshcore._transport.tls import refusals
from meshcore.abc import Connection, Listener

# These bound what strangers can cost. A real peer that is cut off by either just dials again.
HANDSHAKE_TIMEOUT = 10.0
MAX_UNPROVED = 512


class Proved(msgspec.Struct, frozen=True):
    peer: NodeRef
    unread: bytes


class Handshaker:
    def __init__(
        self,
        me: Callable[[], NodeRef],
        keyring: Keyring,
        service: Service = Service.NODE,
        warn_of: tuple[type[Exception], ...] = (),
    ) -> None:
        """`warn_of` are the reasons for turning a connection away that deserve a warning."""
        self._warn_of = warn_of
        self._service = service
        self._me = me
        self._keyring = keyring
        self._unproved: dict[anyio.CancelScope, None] = {}  # oldest first

    async def prove(
        self, connection: Connection, *, dialler: bool, wanted: str | None = None
    ) -> Proved:
        """Run the handshake. A connection that ends during it raises `OSError`."""
        with refusals():
            binding = await connection.secure(dialler=dialler)
            return await self._prove(connection, dialler, binding, wanted)

    async def _prove(
        self, connection: Connection, dialler: bool, binding: bytes, wanted: str | None
    ) -> Proved:
        handshake = Handshake(
            self._me(),
            dialler=dialler,
            tree=self._keyring.tree,
            key_for=self._keyring.key_for,
            nonce=os.urandom(NONCE_SIZE),
            binding=binding,
            service=self._service,
            wanted=wanted,
        )
        while True:
            if output := handshake.take_output():  # even an empty send fails if the peer closed
                await connection.send_all(output)
            if handshake.peer is not None:
                return Proved(handshake.peer, handshake.unread)
            if not (data := await connection.receive()):
                raise ConnectionResetError(errno.ECONNRESET, "closed during the handshake")
            try:
                handshake.feed(data)
            except (AuthenticationError, ProtocolError):
                with contextlib.suppress(OSError):
                    await connection.send_all(handshake.take_output())
                raise

    async def admit(
        self,
        listener: Listener,
        group: TaskGroup,
        on_proved: Callable[[Connection, Proved], object],
    ) -> NoReturn:
        """Accept for ever. Whatever a stranger does costs that connection only."""
        while True:
            try:
                connection = await listener.accept()
            except OSError as error:  # out of descriptors, as a rule
                if self._unproved:
                    self._evict_oldest()
                    await anyio.lowlevel.checkpoint()
                else:
                    logger.warning("cannot accept on %s: %s", listener.address, error)
                    await anyio.sleep(1)
                continue
            if len(self._unproved) >= MAX_UNPROVED:
                self._evict_oldest()
            start_protected(group, self._admit_one, connection, listener, on_proved)

    def _evict_oldest(self) -> None:
        scope = next(iter(self._unproved))
        del self._unproved[scope]
        scope.cancel()

    async def _admit_one(
        self,
        connection: Connection,
        listener: Listener,
        on_proved: Callable[[Connection, Proved], object],
    ) -> None:
        proved = None
        with anyio.move_on_after(HANDSHAKE_TIMEOUT) as scope:
            self._unproved[scope] = None
            try:
                proved = await self.prove(connection, dialler=False)
            except (AuthenticationError, ProtocolError, OSError) as error:
                # An agent that is ended while it redials hangs up, and that is no news.
                level = logging.DEBUG if isinstance(error, ConnectionError) else logging.INFO
                level = logging.WARNING if isinstance(error, self._warn_of) else level
                logger.log(level, "turned away a connection to %s: %s", listener.address, error)
            finally:
                self._unproved.pop(scope, None)
                if proved is None:
                    connection.close()
        if proved is not None:
            on_proved(connection, proved)
