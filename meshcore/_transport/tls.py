"""TLS 1.3 on a non-blocking socket.

OpenSSL works on buffers here, and not on the socket. So this can tell a peer that is in clear from
a damaged one, knows when a record is unfinished, and moves several records in one system call.
"""

import contextlib
import errno
import hashlib
import socket
import ssl
from collections.abc import Iterator
from typing import Any

import anyio

from meshcore._base.errors import AuthenticationError
from meshcore._base.loop import logger
from meshcore._protocol.handshake import ENCRYPTED_ONLY, explain_clear
from meshcore._transport.certificates import Certificates
from meshcore._transport.connections import READ_SIZE, SocketConnection

LONGEST_RECORD = (16 << 10) + 256  # RFC 8446, 5.2
HANDSHAKE_STALL = 2.0

_RECORD = 16 << 10
_BATCH = 7 * _RECORD  # under malloc's threshold for mmap
_REFUSALS = ("CERTIFICATE", "UNKNOWN_CA", "DECRYPT_ERROR")  # no altered byte can cause these


class TlsConnection(SocketConnection):
    """What `send_nowait` has not counted as sent must be the start of what it is given next."""

    _tls: ssl.SSLObject

    def __init__(self, sock: socket.socket, certificates: Certificates) -> None:
        super().__init__(sock)
        self.has_buffered = False  # bytes that epoll cannot see, as `receive_into_nowait` may leave
        self._certificates = certificates
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._unsent: bytes | memoryview = b""
        self._unsent_size = 0  # before it was encrypted
        self._reads = 0

    async def secure(self, *, dialler: bool) -> bytes:
        if dialler:
            context, certificate = self._certificates.for_dialling(), None
        else:
            context, certificate = self._certificates.for_accepting()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=not dialler)
        has_begun = False
        while not await self._shake():
            # An acceptor has a timer of its own, and a dialler may be busy between its turns.
            data = await self._receive_raw(is_due=dialler and has_begun)
            if not has_begun:
                data += await self._receive_raw(is_due=True) if len(data) < 2 else b""
                self._refuse_if_clear(data, dialler)
            has_begun = True
            self._incoming.write(data)
        self.has_buffered = bool(self._incoming.pending)
        return hashlib.sha256(certificate or self._tls.getpeercert(True) or b"").digest()

    async def receive(self) -> bytes:
        """For handshakes, whose connections can be dialled again at no cost."""
        while (data := self.receive_nowait()) is None:
            await self._wait_for_more(is_due=bool(self.unfinished_record))
        return data

    def receive_nowait(self) -> bytes | None:
        incoming = self._incoming
        if self.has_buffered:
            self.has_buffered = False
        elif not (size := self._fill()):
            return None if size is None else b""
        pieces = []
        try:
            piece = self._tls.read(_RECORD)
            while incoming.pending and piece:
                pieces.append(piece)
                piece = self._tls.read(_RECORD)
        except ssl.SSLError as error:
            self._note(error, bool(pieces))
            return b"".join(pieces) or None
        self.unfinished_record = 0
        return b"".join([*pieces, piece]) if pieces else piece

    def receive_into_nowait(self, room: memoryview) -> int | None:
        """It reads ahead of OpenSSL, since the error for an unfinished record is slow to raise."""
        read: Any = self._tls.read  # given a buffer, it gives a size
        incoming, filled, size = self._incoming, 0, len(room)
        try:
            while filled < size:
                if incoming.pending < LONGEST_RECORD:
                    more = self._fill()
                    if not (incoming.pending or self._tls.pending()):
                        if not filled:
                            return more
                        break
                count = 0
                for _ in range(min(incoming.pending, size - filled) // LONGEST_RECORD or 1):
                    filled += (count := read(_RECORD, room[filled:]))
                if not count:
                    return 0  # the peer has ended TLS
        except ssl.SSLError as error:
            self.has_buffered = False
            self._note(error, bool(filled))
            return filled or None
        self.has_buffered = bool(incoming.pending or self._tls.pending())
        self.unfinished_record = 0
        return filled

    def send_nowait(self, data: bytes | memoryview) -> int:
        sent, size = 0, len(data)
        while sent < size:
            if not self._unsent:
                batch = memoryview(data)[sent : sent + _BATCH] if sent or size > _BATCH else data
                self._unsent_size = self._tls.write(batch)
                self._unsent = self._outgoing.read()
            try:
                count = self.socket.send(self._unsent, socket.MSG_NOSIGNAL)
            except OSError as error:
                if sent or isinstance(error, BlockingIOError):  # what has gone must be counted
                    break
                raise
            if count < len(self._unsent):
                self._unsent = memoryview(self._unsent)[count:]
                break
            self._unsent = b""
            sent += self._unsent_size
        return sent

    def _fill(self) -> int | None:
        try:
            data = self.socket.recv(READ_SIZE)
        except BlockingIOError:
            return None
        except OSError:
            return 0  # an end like any other, so that what came before it is still read
        return self._incoming.write(data)

    def _note(self, error: ssl.SSLError, has_read: bool) -> None:
        """Raise it, unless all it means is that the rest of a record is still to come."""
        if not isinstance(error, ssl.SSLWantReadError):
            if not _is_refusal(error):
                logger.warning("dropped a connection whose bytes were altered: %s", _why(error))
            raise error
        if has_read or not self.unfinished_record:
            self.unfinished_record = self._reads = self._reads + 1

    async def _shake(self) -> bool:
        """Go as far as what has arrived allows, and say whether that was to the end."""
        try:
            self._tls.do_handshake()
            is_done = True
        except ssl.SSLWantReadError:
            is_done = False
        except ssl.SSLError:
            self._send_last_words(self._outgoing.read())
            raise
        output = self._outgoing.read()
        while output:
            await self.wait_writable()
            output = output[self.socket.send(output, socket.MSG_NOSIGNAL) :]
        return is_done

    async def _receive_raw(self, *, is_due: bool) -> bytes:
        await self._wait_for_more(is_due=is_due)
        if data := self.socket.recv(READ_SIZE):
            return data
        raise ConnectionResetError(errno.ECONNRESET, "closed during the TLS handshake")

    async def _wait_for_more(self, *, is_due: bool) -> None:
        """A record whose length was altered never ends, but the rest of a true one soon comes."""
        with anyio.move_on_after(HANDSHAKE_STALL if is_due else None):
            return await self.wait_readable()
        try:
            self.socket.recv(1, socket.MSG_PEEK)  # it may be this loop that was held up
        except BlockingIOError:
            raise TimeoutError(errno.ETIMEDOUT, "the TLS handshake stopped halfway") from None

    def _refuse_if_clear(self, data: bytes, dialler: bool) -> None:
        """It goes by two bytes, so that one which was altered is only a broken connection."""
        if data[0] not in (21, 22) and data[1] != 3:
            if not dialler:
                self._send_last_words(ENCRYPTED_ONLY)
            raise explain_clear(data)

    def _send_last_words(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            self.socket.send(data, socket.MSG_NOSIGNAL)


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """Goes round a handshake, and tells a refusal, which is final, from a broken connection."""
    try:
        yield
    except ssl.SSLError as error:
        if not _is_refusal(error):
            raise ConnectionResetError(errno.ECONNRESET, f"TLS failed: {_why(error)}") from None
        raise AuthenticationError(
            f"TLS failed: {_why(error)}. Both ends need Config.tls, with certificates from one CA"
        ) from None


def _is_refusal(error: ssl.SSLError) -> bool:
    return any(word in str(error.reason) for word in _REFUSALS)


def _why(error: ssl.SSLError) -> str:
    return getattr(error, "verify_message", None) or str(error.reason).lower().replace("_", " ")
