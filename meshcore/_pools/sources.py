"""Reading a map's items, a bounded way ahead (G7).

- Each item is sealed before the next is asked for, so a source may fill the same buffer again.
- Plain code runs on a thread, since it may block, and results must go on arriving meanwhile.
- A source that has been begun is not closed: its owner may go on with it.
"""

import functools
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from typing import Any

import anyio
import msgspec

from meshcore import SerializationError, TransferError
from meshcore._base.loop import Notifier, no_stray_cancellation
from meshcore._lowlevel import Sealer, thread_context
from meshcore._pools.results import goes_on

_MOST_BYTES = 16 << 20  # before the last
_NEVER_BLOCK = (list, tuple, range)  # nor do their iterators
_END: Any = object()


class Item(msgspec.Struct, gc=False):
    index: int
    sealed: object
    size: int
    error: Exception | None = None  # why it could not be sealed
    deaths: int = 0  # of replicas that may have been running it


class Source:
    def __init__(self, items: Any, sealer: Sealer, on_news: Callable[[], object]) -> None:
        self.items: deque[Item] = deque()
        self.drawn = 0
        self.is_over = False  # no more will be added to `items`
        self.error: Exception | None = None
        self.patience = 0.05  # how long its thread is waited for, once this is cancelled
        self.is_abandoned = False  # that was not enough
        self._iterable: Iterable[Any] | AsyncIterable[Any] = items
        self._sealer = sealer
        self._on_news = on_news
        self._ahead = 1
        self._bytes_drawn = self._bytes_taken = 0  # each has only one writer
        self._wanted = Notifier()
        self._is_stopped = self._is_announced = False
        self._unstaged: Item | None = None

    def take(self) -> Item:
        self._bytes_taken += (item := self.items.popleft()).size
        return item

    def want(self, count: int) -> None:
        """Keep that many in `items`."""
        self._ahead = count
        if 2 * len(self.items) <= count:
            self._wanted.notify()

    async def run(self) -> None:
        try:
            with no_stray_cancellation():
                if isinstance(self._iterable, AsyncIterable):
                    await self._read_async(aiter(self._iterable))
                elif type(self._iterable) in _NEVER_BLOCK:
                    await self._read_here(iter(self._iterable))
                else:
                    await self._read_on_a_thread(self._iterable)
        except Exception as error:
            self.error = error
        self.is_over = True
        self._on_news()

    async def _read_async(self, iterator: AsyncIterator[Any]) -> None:
        while True:
            try:
                if (value := await anext(iterator, _END)) is _END:
                    return
                self._add(value)
            except Exception as error:
                if not goes_on(iterator):
                    raise
                self._append(Item(self.drawn, None, 0, error))  # and so does this
            await self._make_room()

    async def _read_here(self, iterator: Iterator[Any]) -> None:
        while self._draw(iterator):
            await self._make_room()

    async def _read_on_a_thread(self, iterable: Iterable[Any]) -> None:
        threads, call_soon = self._sealer.platform.threads, self._sealer.call_soon
        orders, paused, exited = threads.handoff(), Notifier(), anyio.Event()
        errors: list[BaseException] = []
        is_drawing = True

        def on_pause() -> None:
            nonlocal is_drawing
            is_drawing = False
            paused.notify()

        def on_exit() -> None:
            exited.set()
            on_pause()

        def read() -> None:
            try:
                iterator = iter(iterable)
                while self._draw(iterator, call_soon) and not self._is_stopped:
                    call_soon(on_pause)
                    orders.get()
            except BaseException as error:
                errors.append(error)

        threads.start(functools.partial(thread_context().run, read), "meshcore map", on_exit)
        try:
            while not exited.is_set():
                while is_drawing:
                    await paused.wait()
                await self._make_room()
                is_drawing = True
                orders.put(None)
        finally:
            self._is_stopped = True
            orders.put(None)
            with anyio.move_on_after(self.patience, shield=True):
                await exited.wait()
            self.is_abandoned = not exited.is_set()
        if errors:
            raise errors.pop()

    def _draw(self, iterator: Iterator[Any], call_soon: Callable[..., None] | None = None) -> bool:
        """Until the loop is needed. It says whether there may be more."""
        while self._has_room() and not (self._unstaged or self._is_stopped):
            if (value := next(iterator, _END)) is _END:
                return False
            self._add(value)
            if call_soon and not self._is_announced:  # the next may be slow to come
                self._is_announced = True
                call_soon(self._announce)
        return True

    def _announce(self) -> None:
        self._is_announced = False
        self._on_news()

    def _add(self, value: object) -> None:
        sealer = self._sealer
        try:
            sealed = sealer.seal(value, "the item")
            item = Item(self.drawn, sealed, sealer.size_of(sealed))
        except SerializationError as error:
            item = Item(self.drawn, None, 0, error)
        if sealer.needs_staging(item.sealed):
            self._unstaged = item
        else:
            self._append(item)

    def _append(self, item: Item) -> None:
        self._bytes_drawn += item.size
        self.drawn += 1
        self.items.append(item)

    def _has_room(self) -> bool:
        return len(self.items) < self._ahead and self._bytes_drawn - self._bytes_taken < _MOST_BYTES

    async def _make_room(self) -> None:
        if (item := self._unstaged) is not None:
            try:
                await self._sealer.stage(item.sealed, "the item")
            except TransferError as error:
                item = Item(item.index, None, 0, error)
            self._append(item)
            self._unstaged = None
        self._on_news()
        while not self._has_room():
            await self._wanted.wait()
