"""Bytes that are waiting for the kernel to have room for them."""

from collections import deque
from typing import TypeAlias

from meshcore.abc import Connection

Backlog: TypeAlias = deque[bytes | memoryview]

BYTES_PER_TURN = 1 << 20  # so that one fast connection does not hold up the loop
_JOIN_LIMIT = 64 << 10  # up to this, a copy is cheaper than another system call


def send_some(connection: Connection, backlog: Backlog) -> int:
    """Take from the front as much as can be sent now, and say how many bytes that was."""
    total = 0
    while backlog and total < BYTES_PER_TURN:
        if len(backlog) > 1:
            _join_the_front(backlog)
        total += (sent := connection.send_nowait(backlog[0]))
        if sent < len(backlog[0]):
            backlog[0] = memoryview(backlog[0])[sent:]
            break
        backlog.popleft()
    return total


def _join_the_front(backlog: Backlog) -> None:
    pieces = [backlog.popleft()]
    size = len(pieces[0])
    while backlog and (size := size + len(backlog[0])) < _JOIN_LIMIT:
        pieces.append(backlog.popleft())
    backlog.appendleft(b"".join(pieces) if len(pieces) > 1 else pieces[0])
