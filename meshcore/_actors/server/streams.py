"""How far a generator may run ahead of its reader (G7).

The reader acknowledges each item as it takes it, so unread items are counted here, wherever they
are. One item always fits, however large.
"""

from collections import deque
from collections.abc import Iterator

from meshcore._actors.model.context import Identity
from meshcore._actors.model.messages import Awaits, Request
from meshcore._actors.model.waits import Edge, WaitKind, Waits
from meshcore._base.address import NodeRef
from meshcore._base.loop import Notifier
from meshcore._base.waits import Awaited, Waiting
from meshcore._transport.reactor import Reactor
from meshcore._transport.turns import Turns

STREAM_ITEMS, STREAM_BYTES = 16, 16 << 20


class StreamWindow:
    wait_kind = WaitKind.UNREAD

    def __init__(self, request: Request, reader: NodeRef) -> None:
        self.most_unread = STREAM_ITEMS
        self._request = request
        self._reader = reader
        self._unread: deque[int] = deque()  # their sizes
        self._size = 0
        self._taken = Notifier()

    def sent(self, size: int) -> None:
        self._unread.append(size)
        self._size += size

    def taken(self, count: int) -> None:
        for _ in range(count):
            self._size -= self._unread.popleft()
        self._taken.notify()

    def has_room(self) -> bool:
        return len(self._unread) < self.most_unread and self._size < STREAM_BYTES

    async def wait_for_room(
        self, actor: Identity, waits: Waits, reactor: Reactor, turns: Turns
    ) -> None:
        if turns.may_skip():
            reactor.poll_now(self.has_room)
        if not self.has_room():
            await reactor.poll_inline(self.has_room)
        while not self.has_room():
            wait = waits.watch(actor, self)
            try:
                await self._taken.wait()
            finally:
                waits.unwatch(wait)

    def edges(self) -> Iterator[Edge]:
        if self.has_room():  # its task has been woken, and has yet to run
            return
        request = self._request
        sentence = f"waits for {request.sender_name} to read {request.method}"
        yield Edge(self._reader, Awaits.READER, 0, request.id, len(self._unread), sentence)

    def interrupt(self, error: Exception) -> None:
        """Nobody would read the error, so the deadlock is left for another party to raise."""

    def _describe_wait(self) -> Waiting:
        reader = Awaited(self._request.sender, self._reader.id)
        return Waiting(f"waits for {self._request.sender_name} to read its stream", [reader])
