"""Finding cycles of serial handlers that wait for one another (G6).

A serial handler that has waited a while, in its own task and with no deadline, sends a `Probe`
after each thing that it waits for. An actor passes the probe on if that thing really is stuck
behind its own serial handler, and that handler is waiting too. A probe that gets home has found a
cycle of waits, but not yet that they all held at one moment. So it goes round again, and only if
it meets the very same waits does the least of them raise `DeadlockError`.
"""

from __future__ import annotations

import gc
import math
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

import anyio
import msgspec

from meshcore._actors.casts import Flush
from meshcore._actors.contact import Contact
from meshcore._actors.messages import Hop, Probe
from meshcore._actors.sending import Send
from meshcore._base.errors import DeadlockError
from meshcore._base.loop import Signal, native, start_protected
from meshcore._protocol.frames import Bytes

if TYPE_CHECKING:
    from meshcore._actors.exchange import Exchange
    from meshcore._actors.sender import Sender

_TICK = 0.1
_LONGEST_PAUSE = 256  # in ticks


class Wait(msgspec.Struct, eq=False):
    id: int
    what: Send | Flush
    task: object
    age: int = 0  # in ticks
    seen: dict[int, None] = msgspec.field(default_factory=dict)  # the latest probes
    has_timeout: bool | None = None


class _Edge(msgspec.Struct, frozen=True):
    contact: Contact
    actor: int
    request: int
    queued: int
    sentence: str


class Detector:
    def __init__(self, exchange: Exchange) -> None:
        self._current_task = native().current_task
        self._exchange = exchange
        self._waiting: dict[Sender, None] = {}
        self._someone_waits = Signal()
        start_protected(exchange.post.group, self._probe_long_waits)

    def watch(self, what: Send | Flush) -> bool:
        """Note that this task is about to wait. If that is true, clear `sender.wait` after."""
        sender, task = what.sender, self._current_task()
        if task is not sender.turn or anyio.current_effective_deadline() != math.inf:
            return False
        sender.wait = Wait(self._exchange.next_id(), what, task)
        self._waiting[sender] = None
        self._someone_waits.notify()
        return True

    async def _probe_long_waits(self) -> NoReturn:
        while True:
            while not self._waiting:
                await self._someone_waits.wait()
            await anyio.sleep(_TICK)
            for sender in list(self._waiting):
                if (wait := sender.wait) is None:
                    del self._waiting[sender]
                    continue
                wait.age += 1
                # One probe nearly always does. The rest cover news that was still on its way.
                if wait.age > 1 and (wait.age.bit_count() == 1 or wait.age % _LONGEST_PAUSE == 0):
                    self._spread(sender, wait, self._exchange.post.seams.new_id(), [])

    def on_probe(self, contact: Contact, probe: Probe, body: Bytes) -> None:
        recipient = self._exchange.recipients.get(probe.actor)
        sender = recipient.blocker(contact, probe) if recipient else None
        if sender is None or (wait := sender.wait) is None:
            return
        me, path = (self._exchange.post.ref.id, sender.id, wait.id), probe.path
        if probe.checked or _identity(path[0]) == me:
            if _identity(path[probe.checked % len(path)]) == me and not _has_timeout(wait):
                self._go_round(sender, wait, probe)
        elif probe.id not in wait.seen:
            wait.seen[probe.id] = None
            if len(wait.seen) > 4096:
                del wait.seen[next(iter(wait.seen))]
            self._spread(sender, wait, probe.id, path)

    def _spread(self, sender: Sender, wait: Wait, id: int, path: list[Hop]) -> None:
        for edge in _edges(sender, wait.what):
            hop = Hop(self._exchange.post.ref.id, sender.id, wait.id, edge.sentence)
            edge.contact.send(
                Probe(id, edge.actor, sender.id, edge.request, edge.queued, [*path, hop], 0)
            )

    def _go_round(self, sender: Sender, wait: Wait, probe: Probe) -> None:
        path, at = probe.path, probe.checked % len(probe.path)
        if probe.checked >= len(path) and path[at] == min(path, key=_identity):
            wait.what.interrupt(DeadlockError([hop.sentence for hop in path[at:] + path[:at]]))
            return
        onward = path[(at + 1) % len(path)]
        for edge in _edges(sender, wait.what):
            if (edge.contact.peer.ref.id, edge.actor) == (onward.node, onward.actor):
                checked = probe.checked + 1
                edge.contact.send(
                    Probe(probe.id, edge.actor, sender.id, edge.request, edge.queued, path, checked)
                )


def _identity(hop: Hop) -> tuple[str, int, int]:
    return hop.node, hop.actor, hop.wait


def _edges(sender: Sender, what: Send | Flush) -> Iterator[_Edge]:
    if isinstance(what, Send) and not what.id:
        for channel in what.windows[what.lane.position_of(what) :]:
            route = channel.route
            if route.contact is not None and not channel.shut and not channel.fits(what.size):
                sentence = f"{sender.name} waits for room to send {what.method} to {route.label}"
                yield _Edge(route.contact, route.routes.spec.id, 0, channel.count, sentence)
        return
    latest = {leg.channel.route: leg for leg in what.legs}
    for route, leg in latest.items():
        if leg.contact is not None and leg.is_open:
            verb = "handle" if isinstance(what, Flush) else "answer"
            sentence = f"{sender.name} waits for {route.label} to {verb} {leg.send.method}"
            yield _Edge(leg.contact, route.routes.spec.id, leg.send.id, 0, sentence)


def _has_timeout(wait: Wait) -> bool:
    """Whether the task is inside an `asyncio.timeout`, of which anyio knows nothing.

    Only the timeout knows of its task, hence the search. It is made for a suspected cycle only.
    """
    if wait.has_timeout is None:
        wait.has_timeout = native().name == "asyncio" and any(
            isinstance(holder, sys.modules["asyncio"].Timeout)
            and holder.when() is not None
            and "[active]" in repr(holder)
            for holder in gc.get_referrers(wait.task)
        )
    return wait.has_timeout
