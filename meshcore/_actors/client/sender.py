"""A sender: an actor, or all of a node's code that is outside any actor.

Order and room are kept for each sender, whichever of its tasks sends (G3, G7).
- It keeps each cast until that has been handled or has come back, so it makes any `Undeliverable`
  itself, and no relay has to (G4).
- A cast that comes back is given to somebody, or else counted and logged.
- A deferred call counts among its casts until it is over, so whatever sees casts out waits for it.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeAlias

import msgspec

from meshcore._actors.client.routes import Route, SendQueue
from meshcore._actors.client.subcalls import Part
from meshcore._actors.model.context import Identity
from meshcore._actors.model.messages import MeshSpec
from meshcore._base.errors import Undeliverable
from meshcore._base.loop import Notifier, logger
from meshcore._delivery.remoting import Remoting
from meshcore._transport.turns import Turns


class Counters(msgspec.Struct, eq=False):
    """Counts over all of a node's senders."""

    casts_dropped: int = 0


# It is offered each cast that comes back, and says whether it took it.
OnReturn: TypeAlias = Callable[[Undeliverable, Route], bool]


class Deferred(Protocol):
    """A deferred call that has failed, or may yet, and whose failure nobody has seen."""

    @property
    def spec(self) -> MeshSpec: ...

    def let_go(self) -> None:
        """Nobody is expected to ask for its result any more."""


class Sender(Identity):
    def __init__(
        self, remoting: Remoting, counters: Counters, id: int, name: str, on_return: OnReturn
    ) -> None:
        super().__init__(remoting.ref.id, id, name)
        self.rank: int | None = None  # an actor's
        self.ordinary = SendQueue(priority=False)
        self.priority = SendQueue(priority=True)
        self.casts: dict[Part, None] = {}  # those not yet handled or returned, oldest first
        self.deferred: dict[Deferred, None] = {}
        self.casts_sent = 0
        self.casts_dropped = 0
        self.changed = Notifier()
        self.before_raising: Callable[[MeshSpec], Awaitable[None]] | None = None  # `ActorDied`
        self.turns = Turns(remoting.platform)  # of its casts
        self._counters = counters
        self._on_return = on_return

    def note_casts(self, parts: Sequence[Part]) -> None:
        self.casts_sent += 1
        for part in parts:
            self.casts[part] = None

    def let_go(self, is_meant: Callable[[MeshSpec], bool] = lambda spec: True) -> None:
        """Have its deferred calls to those meshes come back if they fail, or have failed."""
        for call in [call for call in self.deferred if is_meant(call.spec)]:
            call.let_go()

    def is_at(self, route: Route) -> bool:
        return (self.id, self.rank) == (route.spec.id, route.rank)

    def give_back(self, message: Undeliverable, route: Route) -> None:
        if not self._on_return(message, route):
            self.drop(message)

    def drop(self, message: Undeliverable) -> None:
        """Nobody is left to take it, and it goes no further."""
        self._counters.casts_dropped += 1
        self.casts_dropped += 1
        if self.casts_dropped == 1:
            logger.warning("%s (its sender is stopping; any more are only counted)", message)

    def report_drops(self) -> None:
        if self.casts_dropped > 1:
            logger.warning("%d casts from %s were not handled", self.casts_dropped, self.name)

    async def wait_for(self, casts: Sequence[Part]) -> None:
        for cast in casts:
            while cast in self.casts:
                await self.changed.wait()
