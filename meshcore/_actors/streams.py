"""The consumer's end of a generator endpoint."""

from collections import deque
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Generic, Self, TypeVar, cast

import anyio

from meshcore._actors.legs import Leg
from meshcore._actors.messages import Mode
from meshcore._actors.sending import NOTHING, Send
from meshcore._base.errors import UsageError
from meshcore._base.loop import native
from meshcore._base.waits import Waiting
from meshcore._delivery.bulk.arrival import Arrival
from meshcore._protocol.frames import Bytes

T = TypeVar("T")


class StreamSend(Send):
    MODE = Mode.STREAM

    __slots__ = ("errors", "items", "reader", "running")

    def start(self) -> None:
        self.items: deque[tuple[Leg, Any]] = deque()  # bounded: see `Letter.send_item`
        self.errors: dict[int, Exception] = {}
        self.running = len(self.windows)
        self.reader: object = None  # the task that has read it, if only one has
        super().start()

    def committed(self, legs: list[Leg]) -> None:
        super().committed(legs)
        self.changed.notify()

    def close(self) -> None:
        if self.running:
            self.running = 0
            self.withdraw()

    def answered(
        self, leg: Leg, body: Bytes, attachments: Sequence[object], arrival: Arrival | None
    ) -> None:
        if self.running and (item := self.unpack(leg, body, attachments, arrival)) is not NOTHING:
            self.items.append((leg, item))
            self.changed.notify()

    def raised(self, leg: Leg, error: Exception) -> None:
        if self.running:
            self.errors[leg.index] = error
            self.close()
            self.changed.notify()

    def finished(self, leg: Leg) -> None:
        if self.running:
            self.running -= 1
            self.changed.notify()


class Stream(Generic[T]):
    """What `stream` and `stream_one` give: a context manager, and inside it an async iterator.

    It holds no cancel scope and no task, so a generator may yield inside it. Items that came
    before an error are given before it is raised.
    """

    _send: StreamSend

    def __init__(self, make: Callable[[], StreamSend], *, bare: bool) -> None:
        self._make: Callable[[], StreamSend] | None = make
        self._bare = bare
        self._open = False

    async def __aenter__(self) -> Self:
        if self._make is None:
            raise UsageError("a stream can be entered only once")
        send = self._send = self._make()
        self._make = None
        await send.checkpoint()
        send.start()
        try:
            if not send.is_ready:
                await send.stage()
            await self._wait_until(lambda: send.id)
        except BaseException:
            send.close()
            raise
        self._open = True
        self._is_unread = True
        self._holder = send.target.exchange.deadlocks.add_holder()
        self._current_task = native().current_task
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._open = False
        self._send.target.exchange.deadlocks.remove_holder(self._holder)
        self._send.reader = self._holder = None
        self._send.close()
        self._send.items.clear()
        self._send.changed.notify()
        if self._send.began:
            self._send.trace()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        self._check_open()
        send = self._send
        if self._is_unread:
            self._is_unread, send.reader = False, self._current_task()
        elif send.reader is not self._current_task():
            send.reader = None
        if send.items or not send.running:
            await anyio.lowlevel.checkpoint()
        if send.running and not send.items:
            await self._wait_until(lambda: send.items or not send.running)
        self._check_open()
        if send.items:
            leg, item = send.items.popleft()
            if leg.contact is not None:
                leg.contact.note_taken(send.id)
            return cast(T, item if self._bare else (leg.index, item))
        if send.errors:
            await send.before_raising(send.errors)
            raise send.errors[0] if self._bare else send.call_error(send.errors)
        raise StopAsyncIteration

    async def _wait_until(self, is_ready: Callable[[], object]) -> None:
        send = self._send
        wait = send.target.exchange.deadlocks.watch(send.sender, send)
        try:
            while not is_ready():
                if error := send.interruption:
                    send.interruption = None
                    raise error
                await send.changed.wait()
        finally:
            if wait:
                send.target.exchange.deadlocks.unwatch(wait)

    def _describe_wait(self) -> Waiting | None:
        return self._send._describe_wait()

    def _check_open(self) -> None:
        if not self._open:
            raise UsageError("a stream is read inside `async with mesh.stream(...) as items:`")
