"""The streaming split, as its consumers see it."""

import contextlib
import os
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

import anyio
import attrs

from meshcore import ActorMesh, BarrierBroken, Node, ProcMesh, UsageError, blocking
from meshcore._base.blocking import Block, Handle, LoopToken, PlainWith, loop_of
from meshcore._base.config import check_number
from meshcore._base.deadline import Deadline
from meshcore._base.errors import InvalidType, summarize
from meshcore._lowlevel import StartedCall, current_exit_reason, loop_for, pack_error
from meshcore.sync._coordinator import (
    MAX_PARTIES,
    check_place,
    meet,
    needing_the_coordinator,
    open_coordinator,
)
from meshcore.sync._dealer import Demand, SplitCoordinator
from meshcore.sync._epoch_barrier import Abort

T = TypeVar("T")

MAX_PREFETCH = 1 << 16
# With no `prefetch`, a consumer's window keeps to about this many seconds' worth of items. That
# spreads the cost of a message over small items, and cannot come to much memory with large ones.
_LEAST, _MOST, _SECONDS = 4, 256, 0.02
# With `equal=False`, it takes about this many seconds' worth at a time.
_SPARE_SECONDS = 0.002


@attrs.frozen
class Shard(Handle["blocking.Shard[T]"], Generic[T]):
    """One consumer's handle on a split. It can be pickled."""

    rank: int
    _coordinator: ActorMesh[Any] = attrs.field(repr=False)
    _equal: bool = attrs.field(repr=False)
    _prefetch: int | None = attrs.field(repr=False)

    @property
    def _loop(self) -> LoopToken:
        return loop_of(self._coordinator)

    def epoch(self, timeout: float | None = 60) -> "Batches[T]":
        """`async with shard.epoch() as batches` waits for every consumer, and begins an epoch.

        Entering raises as `Barrier.wait` does. Leaving early holds up nobody. Leaving by an
        exception or a cancellation gives each of the others one `BarrierBroken` that names it.
        """
        check_number("timeout", 0 if timeout is None else timeout, 0)
        return Batches(self, timeout)


class Batches(Handle["blocking.Batches[T]"], PlainWith["blocking.Batches[T]"], Generic[T]):
    """One consumer's items in one epoch. It holds no cancel scope and no task.

    Cancelling a wait for the next item loses none. If the source or another consumer fails, the
    iteration raises `BarrierBroken`, with that as its cause (G6).

    Attributes:
        epoch: The number that `make_source` was given.
        dropped: Once the items have ended: how many `equal=True` left over.
    """

    epoch: int
    dropped: int

    def __init__(self, shard: Shard[T], timeout: float | None) -> None:
        self.dropped = 0
        self._shard = shard
        self._timeout = timeout
        self._ticket = b""  # names this stay, so that no item can reach another epoch
        self._is_open = False
        self._items: deque[T] = deque()
        self._pull: StartedCall | None = None
        self._ending: Exception | None = None
        self._was_told = False
        self._window = shard._prefetch or _LEAST
        self._used = 0
        self._weighed = (0, 0.0)  # how many had been used, and when
        self._pulls = 0
        self._latest = (0, 0.0)  # how many came last, and when
        self._recall: StartedCall | None = None

    async def __aenter__(self) -> Self:
        if self._ticket:
            raise UsageError("an epoch can be entered only once; call shard.epoch() again")
        shard, self._ticket = self._shard, os.urandom(12)
        try:
            self.epoch, first = await meet(
                shard._coordinator, shard.rank, Deadline.after(self._timeout), self._ticket
            )
        except BaseException as error:
            if not isinstance(error, UsageError):
                self._leave(error)  # it may have been let in just then
            raise
        self._is_open, self._weighed = True, (0, anyio.current_time())
        self._add(*first)
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._is_open = False
        self._items.clear()
        for call in filter(None, (self._pull, self._recall)):
            call.cancel()
        self._leave(None if isinstance(exc, GeneratorExit) else exc)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if self._items or self._ending:
            await anyio.lowlevel.checkpoint()
        while True:
            if not self._is_open:
                raise UsageError("batches are read inside `async with shard.epoch() as batches:`")
            if self._pull is not None and self._pull.is_over:
                self._take_in(self._pull)
            if self._items:
                item = self._items.popleft()
                self._used += 1
                if self._shard._equal and len(self._items) <= self._window // 2:
                    self._ask()
                return item
            if self._ending is not None:
                self._was_told = isinstance(self._ending, BarrierBroken)
                raise self._ending
            self._ask()
            assert self._pull is not None
            await self._pull.wait()

    @property
    def _loop(self) -> LoopToken:
        return loop_of(self._shard)

    def _ask(self) -> None:
        shard = self._shard
        if self._pull is not None or self._ending is not None:
            return
        if shard._prefetch is None and self._used - self._weighed[0] >= self._window // 2:
            self._weigh_window()
        if len(self._items) <= self._window // 2:  # a pull that left no room would never end
            self._pulls += 1
            most = 1 if shard._equal else self._most_to_take()
            self._pull = self._start(
                "pull", Demand(self._pulls, self._used, len(self._items), self._window, most)
            )
            if most > 1 and self._recall is None:
                self._recall = self._start("wait_for_recall", on_result=self._on_recall)

    def _start(
        self, method: str, *args: object, on_result: Callable[[Any], object] | None = None
    ) -> StartedCall:
        coordinator, rank = self._shard._coordinator, self._shard.rank
        return StartedCall(coordinator, method, rank, self._ticket, *args, on_result=on_result)

    def _most_to_take(self) -> int:
        count, then = self._latest
        fitting = count * _SPARE_SECONDS / max(anyio.current_time() - then, 1e-9)
        return int(max(1, min(fitting, 2 * count, self._window)))

    def _on_recall(self, is_wanted: bool) -> None:
        """The consumer may be anywhere, so this gives its spares back without it."""
        self._recall = None
        if is_wanted and self._pull is not None and not self._pull.is_over:
            self._recall = self._start("wait_for_recall", on_result=self._on_recall)
        elif is_wanted:
            if self._pull is not None:
                self._take_in(self._pull)
            self._items.clear()
            self._latest = 0, 0.0
            self._start("give_back", self._pulls, self._used)

    def _weigh_window(self) -> None:
        (used, then), now = self._weighed, anyio.current_time()
        fitting = (self._used - used) * _SECONDS / max(now - then, 1e-9)
        self._window = int(max(_LEAST, min(fitting, 2 * self._window, _MOST)))
        self._weighed = self._used, now

    def _take_in(self, pull: StartedCall) -> None:
        self._pull = None
        try:
            with needing_the_coordinator():
                self._add(*pull.result())
        except Exception as error:  # such as an item that cannot be pickled
            self._ending = error

    def _add(self, items: list[T], end: int | Abort | None) -> None:
        self._items += items
        self._latest = len(items), anyio.current_time()
        if isinstance(end, Abort):
            self._ending = end.to_error()
        elif end is not None:
            self.dropped, self._ending = end, StopAsyncIteration()

    def _leave(self, error: BaseException | None) -> None:
        """It does not wait, so no cancellation stops it. G3 puts it before the next entry."""
        shard, why, packed = self._shard, "", None
        with contextlib.suppress(UsageError):  # its node has closed, which says as much
            if isinstance(error, Exception):
                why, packed = f"raised {summarize(error)}", pack_error(error, shard._coordinator)
            elif error is not None:
                why = current_exit_reason() or "was cancelled"
            self._start("leave", self._used, self._was_told, why, packed)


def open_split(
    make_source: Callable[
        [int], Iterable[T] | AsyncIterable[T] | Awaitable[Iterable[T] | AsyncIterable[T]]
    ],
    consumers: int,
    *,
    equal: bool = False,
    prefetch: int | None = None,
    start_epoch: int = 0,
    proc: "ProcMesh | blocking.ProcMesh | None" = None,
    node: "Node | blocking.Node | None" = None,
) -> Block[tuple[Shard[T], ...], tuple["blocking.Shard[T]", ...]]:
    """Split a source among consumers, epoch after epoch. Gives a `Shard` for each.

    Args:
        make_source: Given the epoch, it gives that epoch's items. Plain code runs on a thread.
        consumers: How many there are. Each item goes to exactly one.
        equal: Deal the same number to each, and drop the fewer than `consumers` that are left.
            Otherwise a faster consumer takes more.
        prefetch: How many items, for each consumer, may be drawn before they are used (G7). The
            default is what it uses in 20 ms, but from 4 to 256.
        start_epoch: The first epoch's number.
        proc: A process to run the source in, which is otherwise this one.
        node: The default is that of the enclosing block or actor.
    """
    if not callable(make_source):
        raise InvalidType(
            f"make_source must be a function of the epoch, not a {type(make_source).__name__}; "
            "for the same items each time, pass `lambda epoch: items`"
        )
    if not isinstance(equal, bool):
        raise InvalidType(f"equal must be True or False, not {equal!r}")
    check_number("consumers", consumers, 1, MAX_PARTIES, whole=True)
    check_number("prefetch", _LEAST if prefetch is None else prefetch, 1, MAX_PREFETCH, whole=True)
    check_number("start_epoch", start_epoch, 0, whole=True)
    place = check_place(proc, node)

    @contextlib.asynccontextmanager
    async def opened() -> AsyncIterator[tuple[Shard[T], ...]]:
        settings = consumers, equal, prefetch or _LEAST, start_epoch
        async with open_coordinator(
            SplitCoordinator, "open_split()", place, make_source, *settings
        ) as coordinator:
            yield tuple(Shard(rank, coordinator, equal, prefetch) for rank in range(consumers))

    return Block(opened(), loop_for(place))
