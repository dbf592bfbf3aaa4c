"""Mutual TLS on a non-blocking socket."""

import contextlib
import errno
import socket
import ssl
from collections.abc import Iterator
from typing import Any

from meshcore._base.config import TLS
from meshcore._base.errors import AuthenticationError

WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class _Socket(ssl.SSLSocket):
    def getpeername(self) -> Any:
        """`wrap_socket` asks this first. Left to itself with a connection that has been reset, it
        either leaks the descriptor or raises what looks like a refusal.
        """
        try:
            return super().getpeername()
        except OSError:
            self.close()
            raise _reset() from None


class Contexts:
    """Any certificate that the CA has signed will do. Which node it is, the key's proof settles."""

    def __init__(self, tls: TLS) -> None:
        self._dialler = _context(ssl.PROTOCOL_TLS_CLIENT, tls)
        self._acceptor = _context(ssl.PROTOCOL_TLS_SERVER, tls)
        self._acceptor.num_tickets = 0

    def wrap(self, sock: socket.socket, *, dialler: bool) -> ssl.SSLSocket:
        context = self._dialler if dialler else self._acceptor
        return context.wrap_socket(sock, server_side=not dialler, do_handshake_on_connect=False)


def _context(protocol: int, tls: TLS) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.sslsocket_class = _Socket
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    files = f"the CA {tls.ca!r}"
    try:
        context.load_verify_locations(tls.ca)
        files = f"the certificate {tls.cert!r} and its key {tls.key or tls.cert!r}"
        context.load_cert_chain(tls.cert, tls.key, password=b"")  # or OpenSSL would prompt for one
    except OSError as error:
        raise AuthenticationError(f"cannot use {files}: {error.strerror or error}") from None
    return context


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """Goes round a handshake, and tells a refusal, which is final, from a broken connection."""
    try:
        yield
    except (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError):
        raise _reset() from None
    except ssl.SSLError as error:
        why = getattr(error, "verify_message", None) or str(error.reason).lower().replace("_", " ")
        raise AuthenticationError(
            f"TLS failed: {why}. Both ends need Config.tls, with certificates from one CA"
        ) from None


def _reset() -> ConnectionResetError:
    return ConnectionResetError(errno.ECONNRESET, "closed during the TLS handshake")
