"""The real network: non-blocking sockets and epoll."""

import errno
import os
import select
import socket
from collections.abc import Callable, Sequence
from typing import cast

import anyio

from meshcore._base.address import Address, TcpAddress, UnixAddress
from meshcore._base.config import TLS
from meshcore._base.errors import MeshError
from meshcore._transport.certificates import Certificates
from meshcore._transport.connections import SocketConnection, close_in_children
from meshcore._transport.tls import TlsConnection
from meshcore.abc import Connection, Listener, Network, Selector

_UNIX_BUFFER = 256 << 10  # the kernel doubles it, so that a pickle of this size goes in one write


def host_identity() -> str:
    """Equal for processes that share abstract Unix sockets: one boot, one network namespace."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot_id:
            return f"{boot_id.read(8)}-{os.stat('/proc/self/ns/net').st_ino:x}"
    except OSError as error:
        raise MeshError(f"cannot read {error.filename}: {error.strerror}") from error


class _SocketListener(Listener):
    def __init__(
        self, sock: socket.socket, address: Address, adopt: Callable[[socket.socket], Connection]
    ) -> None:
        self._socket = sock
        self._adopt = adopt
        self.address = address

    async def accept(self) -> Connection:
        await anyio.lowlevel.checkpoint()
        while True:
            try:
                sock, _ = self._socket.accept()
            except (BlockingIOError, ConnectionError):
                await anyio.wait_readable(self._socket)
                continue
            return self._adopt(sock)

    def close(self) -> None:
        self._socket.close()


class _Epoll(Selector):
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callable[[], object]] = {}

    def register(self, connection: Connection, on_readable: Callable[[], object]) -> None:
        def read_it_all() -> None:
            on_readable()
            while fd in self._callbacks and real.has_buffered:
                on_readable()

        real = cast(TlsConnection, connection)
        self._epoll.register(fd := real.socket.fileno(), select.EPOLLIN)
        self._callbacks[fd] = read_it_all if isinstance(connection, TlsConnection) else on_readable

    def unregister(self, connection: Connection) -> None:
        fd = cast(SocketConnection, connection).socket.fileno()
        self._epoll.unregister(fd)
        del self._callbacks[fd]

    def dispatch(self) -> bool:
        events = self._epoll.poll(0, 64)
        for fd, _ in events:
            if callback := self._callbacks.get(fd):  # an earlier callback may have removed it
                callback()
        return bool(events)

    async def wait(self) -> None:
        await anyio.wait_readable(self._epoll.fileno())

    def close(self) -> None:
        self._epoll.close()


class SocketNetwork(Network):
    """A TCP connection whose other end is silent for `patience` seconds is reset."""

    def __init__(self, patience: float, tls: TLS | None = None, *, encrypt: bool = True) -> None:
        self._patience = patience
        self._certificates = Certificates(tls) if encrypt else None

    async def resolve(self, address: TcpAddress) -> Sequence[TcpAddress]:
        found = await anyio.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        return [TcpAddress(host, address.port) for *_, (host, _) in found]

    async def connect(self, address: Address) -> Connection:
        family, target = _native(address)
        sock = socket.socket(family)
        try:
            self._tune(sock)
            if family != socket.AF_UNIX:
                # This also resets a link to a busy peer that has stopped reading. So it is only
                # for the end that dialled, which is sure to be able to dial again (G8).
                patience = max(1000, int(self._patience * 1000))
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience)
            code = sock.connect_ex(target)
            if code == errno.EINPROGRESS:
                await anyio.wait_writable(sock)
                code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            # Dialling a free local port often enough ends in a socket connected to itself.
            if not code and sock.getsockname() == sock.getpeername():
                code = errno.ECONNREFUSED
            if code:
                raise OSError(code, os.strerror(code))
        except BaseException:
            sock.close()
            raise
        return self._wrap(sock)

    def listen(self, address: Address) -> Listener:
        family, target = _native(address)
        if self._certificates and family != socket.AF_UNIX:
            self._certificates.for_accepting()  # so that a failure is the caller's to hear of
        sock = socket.socket(family)
        try:
            self._tune(sock)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            sock.bind(target)
            sock.listen(4096)
        except BaseException:
            sock.close()
            raise
        if isinstance(address, TcpAddress):
            address = TcpAddress(address.host, sock.getsockname()[1])
        return _SocketListener(sock, address, self._adopt)

    def selector(self) -> Selector:
        return _Epoll()

    def _adopt(self, sock: socket.socket) -> Connection:
        self._tune(sock)
        return self._wrap(sock)

    def _wrap(self, sock: socket.socket) -> Connection:
        if self._certificates and sock.family != socket.AF_UNIX:
            return TlsConnection(sock, self._certificates)
        return SocketConnection(sock)

    def _tune(self, sock: socket.socket) -> None:
        close_in_children(sock)
        sock.setblocking(False)
        if sock.family == socket.AF_UNIX:  # TCP's grows by itself, unless it is set
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNIX_BUFFER)
        else:
            probe_every = max(1, int(self._patience / 4))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
            for option, value in [
                (socket.TCP_NODELAY, True),
                (socket.TCP_KEEPIDLE, probe_every),
                (socket.TCP_KEEPINTVL, probe_every),
                (socket.TCP_KEEPCNT, 3),
            ]:
                sock.setsockopt(socket.IPPROTO_TCP, option, value)


def _native(address: Address) -> tuple[socket.AddressFamily, str | tuple[str, int]]:
    if isinstance(address, UnixAddress):
        return socket.AF_UNIX, f"\0{address.name}"
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    return family, (address.host, address.port)
