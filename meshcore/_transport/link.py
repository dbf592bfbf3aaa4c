"""A connection that has proved itself, carrying frames."""

from collections import deque
from collections.abc import Callable
from typing import TypeVar

import anyio

from meshcore._base.errors import ProtocolError
from meshcore._base.loop import Notifier, logger
from meshcore._protocol.frames import Frame, FrameDecoder, encode_front
from meshcore._transport.backlog import Backlog, send_some
from meshcore._transport.reactor import Reactor
from meshcore._transport.tls import LONGEST_RECORD
from meshcore.abc import Connection

T = TypeVar("T")

_COPY_LIMIT = 96 << 10  # a larger body is cheaper to write by itself than to copy
_STALL = 0.25


class Link:
    """Writing never waits: what the kernel has no room for is queued, and `run` sends it.

    The windows above bound that queue. A link that breaks just closes, because the session has
    kept whatever was on it.

    A TLS record whose length was altered is found out only once that many bytes have come, and the
    peer may have no more to say. Nor can a timer judge it, for the peer may be busy (G8). So when a
    record stays unfinished, `ping` asks the peer for enough bytes to finish any.
    """

    def __init__(
        self,
        connection: Connection,
        reactor: Reactor,
        on_frames: Callable[[list[Frame], int], None],
        ping: Callable[[bytes], None],
    ) -> None:
        self._connection = connection
        self._reactor = reactor
        self._on_frames = on_frames
        self._ping = ping
        self._is_watching = False
        self._pinged_for = 0
        self._decoder = FrameDecoder()
        self._scope = anyio.CancelScope()
        self._backlog: Backlog = deque()
        self._queued = 0  # bytes that have ever been in it
        self._dequeued = 0
        self._changed = Notifier()
        self.closed = False
        reactor.selector.register(connection, self.read)

    def write(self, frame: Frame, ack: int) -> None:
        if len(frame.body) < _COPY_LIMIT:
            self._write(encode_front(frame, ack) + frame.body)
        else:
            self._write(encode_front(frame, ack))
            self._write(memoryview(frame.body))

    @property
    def is_flushed(self) -> bool:
        return not self._backlog and not self.closed

    async def flush(self) -> bool:
        """Wait until the kernel has all that was written so far. False if the link broke first."""
        target = self._queued
        while self._dequeued < target and not self.closed:
            await self._changed.wait()
        return not self.closed

    def read(self) -> bool:
        """Take in what has arrived, and say whether there was anything."""
        if self.closed:
            return False
        room = self._decoder.room
        has_read = self._read() if room is None else self._read_into(room)
        if self._connection.unfinished_record and not self._is_watching:
            self._changed.notify()
        return has_read

    def _read(self) -> bool:
        try:
            data = self._connection.receive_nowait()
        except OSError:
            data = b""
        if data:
            self.feed(data)
        elif data is not None:
            self.close()
        return bool(data)

    def feed(self, data: bytes) -> None:
        self._reactor.bytes_received += len(data)
        self._decode(self._decoder.feed, data)

    def _read_into(self, room: memoryview) -> bool:
        try:
            size = self._connection.receive_into_nowait(room)
        except OSError:
            size = 0
        if size:
            self._reactor.bytes_received += size
            self._decode(self._decoder.filled, size)
        elif size is not None:
            self.close()
        return bool(size)

    def _decode(self, step: Callable[[T], list[Frame]], news: T) -> None:
        try:
            if frames := step(news):
                self._on_frames(frames, self._decoder.ack)
        except ProtocolError as error:
            logger.warning("dropped a connection: %s", error)
            self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._reactor.selector.unregister(self._connection)
            self._scope.cancel()
            self._changed.notify()

    async def run(self) -> None:
        """Send the backlog until the link closes."""
        try:
            with self._scope:
                while True:
                    while not self._backlog:
                        if self._connection.unfinished_record in (0, self._pinged_for):
                            await self._changed.wait()
                        else:
                            await self._watch(self._connection.unfinished_record)
                    await self._connection.wait_writable()
                    self._send_backlog()
        except OSError:
            while self.read():  # the peer's last words may still be there
                pass
        finally:
            self.close()
            self._connection.close()

    async def _watch(self, record: int) -> None:
        self._is_watching = True
        with anyio.move_on_after(_STALL) as scope:
            await self._changed.wait()
        self._is_watching = False
        if scope.cancelled_caught and record == self._connection.unfinished_record:
            self._pinged_for = record
            self._ping(bytes(LONGEST_RECORD))

    def _write(self, data: bytes | memoryview) -> None:
        if not self._backlog:
            try:
                sent = self._connection.send_nowait(data)
            except OSError:
                sent = 0  # `run` will meet the same error, where it is safe to act on it
            self._reactor.bytes_sent += sent
            if sent == len(data):
                return
            data = memoryview(data)[sent:]
            self._changed.notify()
        self._backlog.append(data)
        self._queued += len(data)

    def _send_backlog(self) -> None:
        sent = send_some(self._connection, self._backlog)
        self._reactor.bytes_sent += sent
        self._dequeued += sent
        self._changed.notify()
