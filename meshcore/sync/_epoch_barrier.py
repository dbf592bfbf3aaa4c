"""The coordinator's rules for meeting at an epoch. The barrier is this, and the split adds to it.

1. A round is decided once: by its last arrival and its action, or by the first thing to break it.
2. Every rank hears of a break once. One that was not there is *owed* it, at its next wait.
   But until an epoch passes it is owed only one, deaths apart. Otherwise ranks that are retried
   together would take turns for ever: one leaving with old news, and the rest missing it.
3. Whoever last waited at a rank is its party, and is watched. When it goes, that is a break for
   the others (G6). Its successor is owed nothing, and may come before the news does.
4. A party that has just caused a break, as it will on its way out, causes no second one by going.
"""

import functools
import inspect
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from typing import Any

import anyio
import msgspec

from meshcore import ActorDied, BarrierBroken, BarrierTimeout, UsageError, current_actor
from meshcore._base.deadline import Deadline
from meshcore._base.errors import barrier_timeout, summarize
from meshcore._base.loop import Notifier, no_stray_cancellation
from meshcore._base.waits import Awaited, Waiting, name_ranks
from meshcore._lowlevel import (
    Caller,
    MeshInfo,
    PackedError,
    current_caller,
    current_cell,
    pack_error,
)


class Abort(msgspec.Struct, frozen=True):
    """Why an epoch broke, as it travels to each rank."""

    epoch: int
    text: str
    cause: PackedError | None = None
    missing: list[int] | None = None  # if it was a timeout

    @classmethod
    def caused(
        cls, epoch: int, why: str, error: BaseException | PackedError | None = None
    ) -> "Abort":
        cause = pack_error(error) if isinstance(error, BaseException) else error
        return cls(epoch, f"epoch {epoch} is broken: {why}", cause)

    def to_error(self) -> BarrierBroken:
        if self.missing is not None:
            return BarrierTimeout(self.text, self.missing)
        error = BarrierBroken(self.text)
        error.__cause__ = self.cause.unpack() if self.cause else None
        return error


class Round:
    def __init__(self) -> None:
        self.arrived: dict[int, object] = {}  # each rank's ticket
        self.tasks: dict[int, anyio.TaskInfo] = {}
        self.outcome: int | Abort | None = None
        self.decided = anyio.Event()
        self.action = anyio.CancelScope()


class EpochBarrier:
    """It lives in an actor, whose concurrent handlers call `wait`."""

    def __init__(
        self,
        size: int,
        action: Callable[[int, dict[int, object]], Awaitable[object]] | None,
        *,
        action_name: str = "its action",
        epoch: int = 0,
        on_gone: Callable[[int, str], Abort | None] = lambda rank, why: None,
        counts_every_break: bool = True,  # otherwise the action says when an epoch `is_used`
    ) -> None:
        self.size = size
        self.epoch = epoch
        self.is_used = False
        self._action = action
        self._action_name = action_name
        self._on_gone = on_gone
        self._counts_every_break = counts_every_break
        self._owed: dict[int, Abort] = {}
        self._lost = Notifier()
        self._told: set[int] = set()  # since an epoch last passed
        self._round = Round()
        self._parties: dict[int, tuple[Caller, anyio.CancelScope]] = {}
        self._gone: dict[int, str] = {}
        self._has_broken: set[int] = set()  # since they last arrived
        self._acting = anyio.Lock(fast_acquire=True)
        self._nursery = current_actor().nursery
        self.coordinator = MeshInfo(current_actor().mesh).awaited([0])

    async def outlast_predecessor(self, rank: int, deadline: Deadline) -> Abort | None:
        """If the caller has taken over from this rank's party, wait to hear how that one ended."""
        caller = current_caller()

        def is_early() -> bool:
            return rank in self._parties and caller.succeeds(self._parties[rank][0])

        while is_early():
            if anyio.current_time() >= deadline.at:  # the news will break it for the others
                text = f"epoch {self.epoch} had not heard how rank {rank}'s predecessor ended"
                return Abort(self.epoch, f"{text} after {deadline.timeout:g} s", missing=[rank])
            with anyio.CancelScope(deadline=deadline.at):
                await self._lost.wait()
        return None

    async def wait(self, rank: int, deadline: Deadline, ticket: object = None) -> int | Abort:
        if (task := self._round.tasks.get(rank)) and task.has_pending_cancellation():
            await self._round.decided.wait()  # which that is about to bring about
        round, caller = self._round, current_caller()
        if rank in round.arrived:
            raise UsageError(
                f"rank {rank} is already waiting at epoch {self.epoch}, as {self._parties[rank][0]}"
            )
        self._enrol(rank, caller)
        self._has_broken.discard(rank)
        if rank in self._owed:
            owed = self._owed[rank]
            self.note_told(rank)
            if self._counts_every_break:
                self.epoch = max(self.epoch, owed.epoch + 1)
            return owed
        round.arrived[rank], round.tasks[rank] = ticket, anyio.get_current_task()
        if len(round.arrived) == self.size:
            self._complete(round)
        return await self.wait_for(round, rank, deadline)

    @property
    def is_clear(self) -> bool:
        """Whether nobody is waiting, and nothing has broken since an epoch last passed."""
        return not (self._round.arrived or self._owed or self._told or self._gone)

    def let_in(self, ranks: Collection[int]) -> Round:
        """Those have arrived, by some other way than `wait`. It must have been clear."""
        round, are_all = self._round, len(ranks) == self.size
        round.arrived = self._everyone if are_all else dict.fromkeys(ranks)
        self._has_broken.clear()
        if are_all:
            self._complete(round)
        return round

    def adopt(self, parties: Iterable[tuple[int, Caller]], gone: Mapping[int, str]) -> None:
        """Those have been meeting by that other way, and some have ended, as `gone` says."""
        new = {
            rank: it for rank, it in parties if not (rank in self._parties or rank in self._gone)
        }
        for rank, caller in new.items():
            self._enrol(rank, caller)
        for rank in sorted(gone.keys() & new.keys()):
            self._lose(new[rank], gone[rank])

    def give_up(self, rank: int, caller: Caller) -> None:
        """Its wait has been cancelled."""
        how = caller.exit_reason or "was cancelled"
        self.announce(Abort.caused(self.epoch, f"rank {rank}, {caller}, {how}"), rank)

    async def wait_for(self, round: Round, rank: int, deadline: Deadline) -> int | Abort:
        """For a rank that has arrived at that round."""
        caller = current_caller()
        try:
            with anyio.CancelScope(deadline=deadline.at):
                await round.decided.wait()
        except anyio.get_cancelled_exc_class():
            if caller.death is not None:
                self._lose(caller, caller.death)
            elif round.outcome is None:
                self.give_up(rank, caller)
            raise
        if round.outcome is None:
            self.announce(self._timed_out(deadline.timeout))
        assert round.outcome is not None
        return round.outcome

    def announce(self, news: Abort, by: int | None = None, *, is_death: bool = False) -> None:
        """Tell every other rank: now if it is waiting, and otherwise when it next does."""
        self._told.update(self._round.arrived)
        if by is not None:
            self._has_broken.add(by)
            self._told.add(by)
        for rank in range(self.size):
            is_away = rank not in self._round.arrived and rank not in self._gone
            if is_away and (is_death or rank not in self._told):
                self._owed.setdefault(rank, news)
        if self._round.arrived:
            self._decide(news)

    def _describe_wait(self) -> Waiting:
        missing = [rank for rank in range(self.size) if rank not in self._round.arrived]
        what = name_ranks(missing) if missing else self._action_name
        on = self.parties_at(missing) if missing else self.coordinator
        return Waiting(f"waits at epoch {self.epoch} for {what}", on, speaks_for_caller=True)

    def parties_at(self, ranks: list[int]) -> list[Awaited]:
        """One that has never come is most likely that rank of the mesh that the others are in."""
        meshes = {party.id for party, _ in self._parties.values()} - {0}
        known = [self._parties[rank][0].awaited for rank in ranks if rank in self._parties]
        unknown = [rank for rank in ranks if rank not in self._parties]
        return known + [Awaited(id, rank=rank) for id in meshes for rank in unknown]

    def note_told(self, rank: int) -> None:
        self._owed.pop(rank, None)
        self._told.add(rank)

    @functools.cached_property
    def _everyone(self) -> dict[int, object]:
        return dict.fromkeys(range(self.size))

    def _complete(self, round: Round) -> None:
        if self._action is None:
            self._decide(self.epoch)
        else:
            self._nursery.start_soon(self._act, round)

    def _decide(self, outcome: int | Abort) -> None:
        round, self._round = self._round, Round()
        round.outcome = outcome
        round.decided.set()
        round.action.cancel()
        self.epoch += self._counts_every_break or self.is_used
        self.is_used = False
        if not isinstance(outcome, Abort):
            self._told.clear()

    async def _act(self, round: Round) -> None:
        assert self._action is not None
        with round.action:
            async with self._acting:  # one that was broken off may still be running
                try:
                    with no_stray_cancellation():
                        await self._action(self.epoch, round.arrived)
                except (Exception, SystemExit) as error:
                    if round.outcome is None:
                        why = f"{self._action_name} raised {summarize(error)}"
                        self.announce(Abort.caused(self.epoch, why, error))
                if round.outcome is None:
                    self._decide(self.epoch)

    def _timed_out(self, timeout: float) -> Abort:
        missing = [rank for rank in range(self.size) if rank not in self._round.arrived]
        if not missing:
            text = f"epoch {self.epoch} has all its ranks, but {self._action_name} had not finished"
            return Abort(self.epoch, f"{text} after {timeout:g} s", missing=[])
        text = str(barrier_timeout(f"epoch {self.epoch}", self.size, missing, timeout))
        for rank in [rank for rank in missing if rank in self._gone][:1]:
            text += f" ({self._gone[rank]})"
        return Abort(self.epoch, text, missing=missing)

    def _enrol(self, rank: int, caller: Caller) -> None:
        known, watch = self._parties.get(rank, (None, None))
        if known != caller:
            if watch is not None:
                watch.cancel()
            self._gone.pop(rank, None)
            self._parties[rank] = caller, (watch := anyio.CancelScope())
            self._nursery.start_soon(self._watch, caller, watch)

    async def _watch(self, caller: Caller, scope: anyio.CancelScope) -> None:
        with scope:
            how = await caller.wait_until_gone()
            if not scope.cancel_called:
                self._lose(caller, how)

    def _lose(self, caller: Caller, how: str) -> None:
        news = []
        for rank in [rank for rank, (party, _) in self._parties.items() if party == caller]:
            self._parties.pop(rank)[1].cancel()
            self.note_told(rank)
            why = self._gone[rank] = f"rank {rank}, {caller}, {how}"
            if rank not in self._has_broken:
                news.append(
                    self._on_gone(rank, why) or Abort.caused(self.epoch, why, ActorDied(why))
                )
        self._lost.notify()
        if news:
            self.announce(news[0], is_death=True)


async def call_users(
    fn: Callable[[int], Any], epoch: int, then: Callable[[Any], Any] = lambda result: result
) -> Any:
    """A plain function runs on the coordinator's own thread, so that no deadline waits for it.

    `then` is applied to its result in the same trip, if it makes one.
    """

    def call() -> Any:
        return result if inspect.isawaitable(result := fn(epoch)) else then(result)

    is_async = inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn)
    result = fn(epoch) if is_async else await current_cell().run_on_own_thread(call)
    return await result if inspect.isawaitable(result) else result
