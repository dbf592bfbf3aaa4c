"""The reader's end of a generator endpoint.

Items are opened as they arrive, and acknowledged as they are read. The generator pauses when too
many are unread, and that is the only bound on what waits here (G7).
- Items that came before an error are given before it is raised.
- Leaving the block cancels the generators, and does not wait for them.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import Any, Generic, Self, TypeVar, cast

import anyio

from meshcore import blocking  # noqa: F401 - a base class names it
from meshcore._actors.client.sending import NOTHING, ClientCall
from meshcore._actors.client.subcalls import Part, SubCall, edges_of
from meshcore._actors.model.messages import STREAM
from meshcore._actors.model.waits import Edge, WaitKind
from meshcore._actors.wire.payloads import InboundPayload
from meshcore._base.blocking import Handle, LoopToken, PlainWith
from meshcore._base.errors import UsageError
from meshcore._base.waits import Waiting
from meshcore._transport.turns import Turns

T = TypeVar("T")


class StreamCall(ClientCall):
    MODE = STREAM
    IS_REPORTED = True

    __slots__ = ("errors", "items", "reader", "running")

    def start(self) -> None:
        self.items: deque[tuple[SubCall, Any]] = deque()
        self.errors: dict[int, Exception] = {}
        self.running = len(self.target.ranks)
        self.reader: object = None  # the task that has read it, if only one has
        super().start()

    def committed(self, parts: Sequence[Part]) -> None:
        super().committed(parts)
        self.changed.notify()

    def close(self) -> None:
        if self.running:
            self.running = 0
            self.withdraw()

    def answered(self, subcall: SubCall, inbound: InboundPayload) -> None:
        if self.running and (item := self.open(subcall, inbound)) is not NOTHING:
            self.items.append((subcall, item))
            self.changed.notify()

    def raised(self, subcall: SubCall, error: Exception) -> None:
        if self.running:
            self.errors[subcall.index] = error
            self.close()
            self.changed.notify()

    def finished(self, subcall: SubCall) -> None:
        if self.running:
            self.running -= 1
            self.changed.notify()

    @property
    def wait_kind(self) -> WaitKind:
        return WaitKind.ANY_OF if self.id else WaitKind.ALL_OF

    def edges(self) -> Iterator[Edge]:
        if not self.id:
            yield from super().edges()
        elif not (self.items or any(subcall.arriving for subcall in self.subcalls)):
            yield from edges_of(self.subcalls, "yield from")


class Stream(Handle["blocking.Stream[T]"], PlainWith["blocking.Stream[T]"], Generic[T]):
    """What `stream` and `stream_one` give: a context manager, and inside it an async iterator.

    In a plain `with`, it gives a plain iterator.

    It holds no cancel scope and no task, so a generator may yield inside it. Items that came
    before an error are given before it is raised.
    """

    _call: StreamCall

    def __init__(self, make: Callable[[], StreamCall], loop: LoopToken, *, bare: bool) -> None:
        self._token = loop
        self._make: Callable[[], StreamCall] | None = make
        self._bare = bare
        self._open = False

    async def __aenter__(self) -> Self:
        if self._make is None:
            raise UsageError("a stream can be entered only once")
        call = self._call = self._make()
        self._make = None
        await call.checkpoint()
        call.start()
        try:
            if not call.is_ready:
                await call.stage()
            await self._wait_until(lambda: call.id)
        except BaseException:
            call.close()
            call.report(call.errors)
            raise
        self._open = True
        self._is_unread = True
        self._turns = Turns(call.client.remoting.platform)
        self._holder = call.client.waits.add_holder()
        self._current_task = call.client.waits.current_task
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._open, call = False, self._call
        call.client.waits.remove_holder(self._holder)
        call.reader = self._holder = None
        call.close()
        call.items.clear()
        call.changed.notify()
        call.report(call.errors)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        self._check_open()
        call = self._call
        if self._is_unread:
            self._is_unread, call.reader = False, self._current_task()
        elif call.reader is not self._current_task():
            call.reader = None
        if call.running and self._turns.may_skip():
            await call.client.checkpoint_if_cancelled()
            if not call.items:
                call.client.reactor.poll_now(call.items.__len__)
        elif call.items or not call.running:
            await anyio.lowlevel.checkpoint()
        if call.running and not call.items:
            await self._wait_until(lambda: call.items or not call.running)
        self._check_open()
        if call.items:
            subcall, item = call.items.popleft()
            if subcall.association is not None:
                subcall.association.note_taken(call.id)
            return cast(T, item if self._bare else (subcall.index, item))
        if call.errors:
            await call.before_raising(call.errors)
            raise call.errors[0] if self._bare else call.call_error(call.errors)
        raise StopAsyncIteration

    async def _wait_until(self, is_ready: Callable[[], object]) -> None:
        call = self._call
        await call.client.reactor.poll_inline(is_ready)
        wait = call.client.waits.watch(call.sender, call)
        try:
            while not is_ready():
                if error := call.interruption:
                    call.interruption = None
                    raise error
                await call.changed.wait()
        finally:
            call.client.waits.unwatch(wait)

    def _describe_wait(self) -> Waiting | None:
        return self._call._describe_wait()

    def _check_open(self) -> None:
        if not self._open:
            state = "has not been entered" if self._make else "has ended"
            raise UsageError(f"a stream is read inside its `with` or `async with`, which {state}")
