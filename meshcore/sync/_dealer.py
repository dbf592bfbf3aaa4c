"""The split's coordinator: a barrier at each epoch's start, and then the source's items."""

import contextlib
import functools
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Generator,
    Iterator,
)
from typing import Any, NoReturn, TypeAlias

import anyio
import msgspec

from meshcore import ActorDied, SerializationError, UsageError, current_actor, endpoint
from meshcore._base.deadline import Deadline
from meshcore._base.errors import summarize
from meshcore._base.loop import Notifier, logger, no_stray_cancellation
from meshcore._base.waits import Waiting, name_ranks
from meshcore._lowlevel import (
    Inbox,
    Packed,
    PackedError,
    Payload,
    current_caller,
    current_cell,
    open_inbox,
)
from meshcore.sync._assignment import Alone, Assignment
from meshcore.sync._coordinator import Coordinator
from meshcore.sync._epoch_barrier import Abort, EpochBarrier, call_users

# Some items; and if they are the last, how many were dropped or what went wrong.
Pulled: TypeAlias = tuple[list[Any], int | Abort | None]

_END: Any = object()
_MOMENT, _CLOSING_SECONDS = 0.002, 5.0
_BEFORE_A_RECALL = 0.005  # by then, a rank that kept its pace has used its spares
_CONSTANT = {type(None), bool, int, float, str, bytes}


class Demand(msgspec.Struct, frozen=True):
    """What a consumer says as it asks for more."""

    number: int  # of its pulls in this epoch
    used: int
    held: int
    window: int
    most: int  # to be taken from the common queue


class _Unsendable(Alone):
    """In place of an item that could not be pickled, so that its consumer is the one to hear."""

    def __init__(self, error: SerializationError) -> None:
        self._error = error

    def __reduce__(self) -> NoReturn:
        raise self._error


def _snapshot(item: object, inbox: Inbox) -> tuple[object, Payload | None]:
    """The item as it is now; and a payload, if that must be staged before the source goes on."""
    if item is _END or type(item) in _CONSTANT:
        return item, None
    try:
        payload = inbox.pack(item, "the item")
    except SerializationError as error:
        return _Unsendable(error), None
    return Packed(payload), payload if payload.parts else None


class _Epoch:
    def __init__(self, number: int, deal: Assignment, epoch_barrier: EpochBarrier) -> None:
        self.number = number
        self._epoch_barrier = epoch_barrier
        self.deal = deal
        self.failure: Abort | None = None
        self.finished: set[int] = set()  # ranks that have been told of the end
        self.dealt = Notifier()
        self.wanted = Notifier()
        self.pulls: dict[int, int] = {}  # the number of each rank's latest
        self.recalled: set[int] = set()
        self.recalling = Notifier()
        self.drawing = anyio.CancelScope()
        self.source_closed = anyio.Event()
        self._drawn: deque[Any] = deque()
        self._is_announced = False

    async def pull(self, rank: int, most: int = 1) -> Pulled:
        deal = self.deal
        while not (items := deal.take(rank, most)) and deal.has_more_for(rank):
            self.wanted.notify()
            await (self._wait_or_recall() if deal.spares else self.dealt.wait())
        self.wanted.notify()
        if deal.has_more_for(rank) or (items and not deal.is_equal):  # one may yet be given back
            return items, None
        self.finished.add(rank)
        return items, self.failure or deal.dropped

    def take_back(self, rank: int, used: int) -> bool:
        """As `Assignment.take_back`."""
        self.recalled.discard(rank)
        self.dealt.notify()
        return self.deal.take_back(rank, used)

    async def _wait_or_recall(self) -> None:
        if self.recalled >= self.deal.spares.keys():
            return await self.dealt.wait()
        with anyio.move_on_after(_BEFORE_A_RECALL):
            return await self.dealt.wait()
        self.recalled.update(self.deal.spares)
        self.recalling.notify()

    def _describe_wait(self) -> Waiting:
        if ranks := self.deal.laggards():
            text = f"waits in epoch {self.number} for {name_ranks(ranks)} to catch up"
            return Waiting(text, self._epoch_barrier.parties_at(ranks), True)
        text = f"waits in epoch {self.number} for the source"
        return Waiting(text, self._epoch_barrier.coordinator, True)

    async def draw_from(self, source: Iterator[Any] | AsyncIterator[Any], inbox: Inbox) -> None:
        """Until it ends, or `drawing` is cancelled."""
        deal, call_soon = self.deal, current_cell().call_soon
        while not deal.is_over:
            if (room := deal.room()) <= 0:
                await self.wanted.wait()
            elif isinstance(source, AsyncIterator):
                await self._stage_and_deal(*_snapshot(await anext(source, _END), inbox), inbox)
                await anyio.lowlevel.checkpoint()
            else:
                draw = functools.partial(self._draw, source, room, inbox, call_soon)
                try:
                    large = await current_cell().run_on_own_thread(draw)
                finally:
                    self._deal_what_was_drawn()
                if large is not None:
                    await self._stage_and_deal(*large, inbox)
                    del large

    def _draw(
        self, source: Iterator[Any], count: int, inbox: Inbox, call_soon: Callable[..., None]
    ) -> tuple[object, Payload] | None:
        """On the thread. Each item is passed on at once, since the next may be slow to come.

        It stops at one with large data, which only the loop can stage.
        """
        for _ in range(count):
            item, payload = _snapshot(next(source, _END), inbox)
            if payload is not None:
                return item, payload
            self._drawn.append(item)
            if not self._is_announced:
                self._is_announced = True
                call_soon(self._deal_what_was_drawn)
            if item is _END or self.deal.is_over:
                break
        return None

    async def _stage_and_deal(self, item: object, payload: Payload | None, inbox: Inbox) -> None:
        if payload is not None:
            await inbox.stage([payload], "an item")
        self._drawn.append(item)
        self._deal_what_was_drawn()

    def _deal_what_was_drawn(self) -> None:
        self._is_announced = False
        while self._drawn and not self.deal.is_over:
            if (item := self._drawn.popleft()) is _END:
                self.deal.is_over = True
            else:
                self.deal.put(item)
            self.dealt.notify()


class SplitCoordinator(Coordinator):
    _epoch: _Epoch | None = None

    @endpoint
    async def set_up(
        self, make_source: Callable[[int], Any], size: int, equal: bool, prefetch: int, first: int
    ) -> None:
        self._make_source = make_source
        self._make_deal = functools.partial(Assignment, prefetch=prefetch, equal=equal)
        self._epoch_barrier = EpochBarrier(
            size,
            self._begin,
            action_name="make_source",
            epoch=first,
            on_gone=self._on_gone,
            counts_every_break=False,
        )

    @endpoint(concurrent=True)
    async def wait(self, rank: int, timeout: float, ticket: object) -> tuple[int, Pulled] | Abort:
        deadline = Deadline.after(timeout)
        if too_late := await self.epoch_barrier.outlast_predecessor(rank, deadline):
            return too_late
        if (epoch := self._epoch) and rank in epoch.deal.tickets:
            raise UsageError(f"rank {rank} is still inside epoch {epoch.number}")
        if isinstance(number := await self.epoch_barrier.wait(rank, deadline, ticket), Abort):
            return number
        if (epoch := self._epoch_of(rank, ticket)) and epoch.deal.is_equal:
            with anyio.move_on_after(_MOMENT):  # a quick source saves each rank a round trip
                return number, await epoch.pull(rank)
        return number, ([], None)

    @endpoint(concurrent=True)
    async def pull(self, rank: int, ticket: object, demand: Demand) -> Pulled:
        epoch = self._epoch_of(rank, ticket)
        if epoch is None:
            raise ActorDied("it does not count this consumer as inside the epoch")
        epoch.deal.note(rank, demand.held, demand.window)
        if not epoch.deal.is_equal:
            epoch.pulls[rank] = demand.number
            epoch.take_back(rank, demand.used)
        return await epoch.pull(rank, demand.most)

    @endpoint(concurrent=True)
    async def wait_for_recall(self, rank: int, ticket: object) -> bool:
        """True once another rank wants this one's spares, and false if it is not in the epoch."""
        while (epoch := self._epoch_of(rank, ticket)) and rank not in epoch.recalled:
            await epoch.recalling.wait()
        return epoch is not None

    @endpoint
    async def give_back(self, rank: int, ticket: object, pulls: int, used: int) -> None:
        if (epoch := self._epoch_of(rank, ticket)) and epoch.pulls[rank] == pulls:
            epoch.take_back(rank, used)

    @endpoint
    async def leave(
        self,
        rank: int,
        ticket: object,
        used: int,
        was_told: bool,
        why: str,
        error: PackedError | None,
    ) -> None:
        if epoch := self._epoch_of(rank, ticket):
            is_the_last = epoch.deal.tickets.keys() <= {rank, *epoch.finished}
            if epoch.take_back(rank, used) and is_the_last:
                text = "rank %d left epoch %d with an item that nobody is left to take"
                logger.warning(text, rank, epoch.number)
            self._leave(epoch, rank)
            if was_told:
                self.epoch_barrier.note_told(rank)
            elif why and not epoch.failure:
                news = Abort.caused(epoch.number, f"rank {rank}, {current_caller()}, {why}", error)
                self.epoch_barrier.announce(self._abandon(epoch, news), by=rank)

    def _epoch_of(self, rank: int, ticket: object) -> _Epoch | None:
        epoch = self._epoch
        return epoch if epoch and epoch.deal.tickets.get(rank) == ticket else None

    def _on_gone(self, rank: int, why: str) -> Abort | None:
        epoch = self._epoch
        if epoch is None or rank not in epoch.deal.tickets:
            return None  # it has had its share, so the others can finish theirs
        self._leave(epoch, rank)
        news = Abort.caused(epoch.number, why, ActorDied(why))
        return news if epoch.failure else self._abandon(epoch, news)

    def _leave(self, epoch: _Epoch, rank: int) -> None:
        epoch.deal.leave(rank)
        for waiters in (epoch.dealt, epoch.wanted, epoch.recalling):
            waiters.notify()
        if not epoch.deal.tickets:
            epoch.deal.abandon()
            epoch.drawing.cancel()

    def _abandon(self, epoch: _Epoch, failure: Abort) -> Abort:
        epoch.failure = failure
        epoch.deal.abandon()
        epoch.drawing.cancel()
        epoch.dealt.notify()
        return failure

    async def _begin(self, number: int, tickets: dict[int, object]) -> None:
        if self._epoch is not None and not self._epoch.source_closed.is_set():
            await self._epoch.source_closed.wait()
        self.epoch_barrier.is_used = True
        source = await call_users(self._make_source, number, then=_iterator_of)
        if not isinstance(source, Iterator | AsyncIterator):  # it came from async code
            source = await current_cell().run_on_own_thread(functools.partial(_iterator_of, source))
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._epoch = _Epoch(number, self._make_deal(tickets), self.epoch_barrier)
        current_actor().nursery.start_soon(self._run_source, self._epoch, source)

    async def _run_source(self, epoch: _Epoch, source: Iterator[Any] | AsyncIterator[Any]) -> None:
        try:
            with no_stray_cancellation():
                try:
                    with epoch.drawing, contextlib.closing(open_inbox(lambda *_: None)) as inbox:
                        await epoch.draw_from(source, inbox)
                finally:
                    # Shielded, since the block may be ending.
                    with anyio.move_on_after(_CLOSING_SECONDS, shield=True):
                        await _close(source)
        except (Exception, SystemExit) as error:
            if epoch.failure is None:  # the items that came before it are still dealt
                why = f"its source raised {summarize(error)}"
                epoch.failure = Abort.caused(epoch.number, why, error)
                epoch.deal.is_over = True
                self.epoch_barrier.announce(epoch.failure)
                epoch.dealt.notify()
        finally:
            epoch.source_closed.set()


def _iterator_of(source: Any) -> Any:
    """This may block: a DataLoader starts its workers here."""
    return aiter(source) if isinstance(source, AsyncIterable) else iter(source)


async def _close(source: object) -> None:
    if isinstance(source, AsyncGenerator):
        await source.aclose()
    elif isinstance(source, Generator) and getattr(source, "gi_frame", True):
        await current_cell().run_on_own_thread(source.close)
