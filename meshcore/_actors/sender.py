"""A sender: an actor, or all of a node's code that is outside any actor (G3)."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import msgspec

from meshcore._actors.context import contexts_var
from meshcore._actors.messages import MeshSpec
from meshcore._actors.routes import Lane, Route
from meshcore._base.errors import Undeliverable
from meshcore._base.loop import Signal, logger
from meshcore._memory.gpu import Contexts

if TYPE_CHECKING:
    from meshcore._actors.legs import Leg

_STRIDE, _PAUSE = 16, 200e-6


class Tally(msgspec.Struct, eq=False):
    """Counts over all of a node's senders."""

    casts_dropped: int = 0


class Sender:
    def __init__(
        self, id: int, name: str, tally: Tally, on_return: Callable[[Undeliverable, Route], bool]
    ) -> None:
        """`on_return` is offered each cast that comes back, and says whether it took it."""
        self.id = id
        self.name = name
        self.rank: int | None = None  # an actor's
        self.fate: str | None = None  # why an actor is stopping
        self.ordinary = Lane(express=False)
        self.express = Lane(express=True)
        self.casts: dict[Leg, None] = {}  # those not yet handled or returned, oldest first
        self.casts_sent = 0
        self.casts_dropped = 0
        self.changed = Signal()
        self.turn: object = None  # the task that runs an actor's serial handlers
        self.before_raising: Callable[[MeshSpec], Awaitable[None]] | None = None  # `ActorDied`
        self.contexts: Contexts = {}  # the current GPU and stream of an actor's own thread
        self._streak, self._latest_cast = 0, 0.0
        self._tally = tally
        self._on_return = on_return

    @property
    def contexts_now(self) -> Contexts:
        """Those of the thread that the running code works for."""
        return contexts_var.get() or self.contexts

    def is_in_stride(self) -> bool:
        """Whether a cast may do without a turn of the loop, which costs as much as the rest of it.

        In an unbroken run, each of the first `_STRIDE` takes one, and then one in every `_STRIDE`.
        """
        now = time.perf_counter()
        self._streak = self._streak + 1 if now - self._latest_cast < _PAUSE else 0
        self._latest_cast = now
        return self._streak > _STRIDE and self._streak % _STRIDE != 0

    def is_at(self, route: Route) -> bool:
        return (self.id, self.rank) == (route.routes.spec.id, route.rank)

    def give_back(self, message: Undeliverable, route: Route) -> None:
        """G4. A return that nobody is left to take goes no further."""
        if not self._on_return(message, route):
            self.drop(message)

    def drop(self, message: Undeliverable) -> None:
        self._tally.casts_dropped += 1
        self.casts_dropped += 1
        if self.casts_dropped == 1:
            logger.warning("%s (its sender is stopping; any more are only counted)", message)

    def report_drops(self) -> None:
        if self.casts_dropped > 1:
            logger.warning("%d casts from %s were not handled", self.casts_dropped, self.name)

    async def wait_for(self, legs: list[Leg]) -> None:
        for leg in legs:
            while leg in self.casts:
                await self.changed.wait()
