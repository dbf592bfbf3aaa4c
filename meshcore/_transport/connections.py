"""A connection on a non-blocking socket."""

import socket
import weakref

import anyio

from meshcore._base.system import register_at_fork
from meshcore.abc import Connection

READ_SIZE = 120 << 10  # under malloc's threshold for mmap


def _keep_the_heap() -> None:
    """Have glibc keep a few MiB of freed memory, by freeing a block that was never touched.

    It gives back the top of its heap once that is twice the largest mapped block that it has freed.
    So a message of 200 KiB would spend most of its time in faulting its buffers in afresh.
    """
    bytes(4 << 20)


_keep_the_heap()

# A forked child that kept these open would hide its parent's death from the other end.
_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
close_in_children = _open_sockets.add


def _close_in_child() -> None:
    for sock in list(_open_sockets):
        sock.close()


register_at_fork(after_in_child=_close_in_child)


class SocketConnection(Connection):
    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock

    @staticmethod
    def adopt(sock: socket.socket) -> "SocketConnection":
        close_in_children(sock)
        sock.setblocking(False)
        return SocketConnection(sock)

    def receive_nowait(self) -> bytes | None:
        try:
            return self.socket.recv(READ_SIZE)
        except BlockingIOError:
            return None

    def receive_into_nowait(self, room: memoryview) -> int | None:
        try:
            return self.socket.recv_into(room)
        except BlockingIOError:
            return None

    def send_nowait(self, data: bytes | memoryview) -> int:
        try:
            return self.socket.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0

    async def wait_readable(self) -> None:
        await anyio.wait_readable(self.socket)

    async def wait_writable(self) -> None:
        await anyio.wait_writable(self.socket)

    def close(self) -> None:
        self.socket.close()
