"""A rank's waits for others, and how the code in its block comes to hear of a fault."""

from collections.abc import Callable, Sequence

import anyio

from meshcore import UsageError
from meshcore._base.loop import loop_clock
from meshcore._base.scopes import BodyScope
from meshcore._base.waits import Waiting, name_ranks
from meshcore._lowlevel import MeshInfo
from meshcore.shuffle._rank_group import RankGroup

_BURST = 0.001  # how long a run of calls may keep the loop, which has to take in batches too

Ranks = Callable[[], Sequence[int]]


class Waits:
    def __init__(self, rank_group: RankGroup) -> None:
        self.body = BodyScope()
        self.inserts = 0  # that are under way
        self.refusal: str | None = None  # why the shuffle is of no more use here
        self._rank_group = rank_group
        self._waits: list[tuple[str, Ranks]] = []
        self._waited = self._waiting_since = self._burst_ends = 0.0
        self._is_told = False
        self._now = loop_clock()  # a blocking `statistics` is asked on a thread

    @property
    def seconds(self) -> float:
        return self._waited + (self._now() - self._waiting_since if self._waits else 0)

    def check(self) -> None:
        self._rank_group.inbox.check_usable()
        if self.refusal is not None:
            raise UsageError(self.refusal)
        if self._rank_group.fault is not None:
            self._is_told = True
            raise self._rank_group.fault.to_error()

    def see_that_it_is_told(self) -> None:
        """Cancel the body of a broken shuffle, unless one of its methods will raise or has (G6)."""
        if self._rank_group.fault and not (self._is_told or self._waits or self.inserts):
            self.body.cancel()

    async def take_a_breath(self) -> None:
        """A checkpoint for each small chunk would take longer than the chunk."""
        if anyio.current_time() > self._burst_ends:
            await anyio.lowlevel.checkpoint()
            self._burst_ends = anyio.current_time() + _BURST
            self.check()

    async def until_none(self, what: str, ranks: Ranks) -> None:
        self.check()
        if not ranks():
            return
        if not self._waits:
            self._waiting_since = anyio.current_time()
        self._waits.append(wait := (what, ranks))
        try:
            while ranks():
                await self._rank_group.changed.wait()
                self.check()
        finally:
            self._waits.remove(wait)
            if not self._waits:
                self._waited += anyio.current_time() - self._waiting_since
            self.see_that_it_is_told()

    def _describe_wait(self) -> Waiting | None:
        for what, ranks in self._waits:
            text = f"waits in shuffle {self._rank_group.name!r} for {what} at {name_ranks(ranks())}"
            return Waiting(text, MeshInfo(self._rank_group.mesh).awaited(ranks()))
        return None
