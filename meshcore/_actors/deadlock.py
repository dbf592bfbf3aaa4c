"""Finding cycles of tasks that wait for one another (G6).

The tasks that count are those that hold others up: a serial handler, a stream's generator or its
reader, and an `on_restart`. One that has waited a while, with no deadline, sends a `Probe` after
each thing that it waits for. A node passes the probe on if that thing really is stuck behind such a
task, and that task is waiting too. A probe that gets home has found a cycle of waits, but not yet
that they all held at one moment. So it goes round again, and only if it meets the very same waits
does the least of them raise `DeadlockError`.
"""

from __future__ import annotations

import contextlib
import gc
import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NoReturn

import anyio
import msgspec

from meshcore._actors.casts import Flush
from meshcore._actors.contact import Contact
from meshcore._actors.letters import Letter
from meshcore._actors.messages import Awaits, Hop, Probe
from meshcore._actors.sending import Send
from meshcore._actors.streams import StreamSend
from meshcore._base.errors import DeadlockError
from meshcore._base.loop import Signal, native, start_protected
from meshcore._protocol.frames import Bytes

if TYPE_CHECKING:
    from meshcore._actors.exchange import Exchange
    from meshcore._actors.sender import Sender

_TICK = 0.1
_LONGEST_PAUSE = 256  # in ticks

# A reader of several ranks waits for any one of them, so it alone can tell when all are stuck.
# A generator that waits for its reader could only raise into the stream that is not being read.
_ANY_OF, _ORDINARY, _UNREAD = range(3)


class Wait(msgspec.Struct, eq=False):
    id: int
    sender: Sender
    what: Send | Flush | Letter  # the last is a stream that waits for its reader
    task: object
    age: int = 0  # in ticks
    seen: dict[int, None] = msgspec.field(default_factory=dict)  # the latest probes
    stuck: set[str] = msgspec.field(default_factory=set)  # its edges that are known to be in cycles
    has_timeout: bool | None = None


class _Edge(msgspec.Struct, frozen=True):
    contact: Contact
    awaits: Awaits
    actor: int
    request: int
    count: int
    sentence: str  # reads on from the name of whoever waits


class Detector:
    def __init__(self, exchange: Exchange) -> None:
        self.holders: Counter[object] = Counter()  # tasks that count, besides serial handlers
        self._current_task = native().current_task
        self._exchange = exchange
        self._waits: dict[object, Wait] = {}  # by task
        self._restarts: dict[tuple[int, int], object] = {}  # by mesh and process: the task
        self._someone_waits = Signal()
        start_protected(exchange.post.group, self._probe_long_waits)

    def watch(self, sender: Sender, what: Send | Flush | Letter) -> Wait | None:
        """Note that this task is about to wait. Give what this returns to `unwatch`."""
        task = self._current_task()
        if task is not sender.turn and task not in self.holders:
            return None
        if anyio.current_effective_deadline() != math.inf:
            return None
        wait = self._waits[task] = Wait(self._exchange.next_id(), sender, what, task)
        self._someone_waits.notify()
        return wait

    def unwatch(self, wait: Wait) -> None:
        del self._waits[wait.task]

    def add_holder(self) -> object:
        """Others may now be waiting for this task, which is returned."""
        self.holders[task := self._current_task()] += 1
        return task

    def remove_holder(self, task: object) -> None:
        self.holders[task] -= 1
        if not self.holders[task]:
            del self.holders[task]

    @contextlib.contextmanager
    def holding_back(self, actors: Sequence[tuple[int, int]]) -> Iterator[None]:
        """Messages to these wait for this task, which is their `on_restart`."""
        self._restarts.update(dict.fromkeys(actors, task := self.add_holder()))
        try:
            yield
        finally:
            self.remove_holder(task)
            self._restarts = {key: it for key, it in self._restarts.items() if it is not task}

    async def _probe_long_waits(self) -> NoReturn:
        while True:
            if not self._waits:
                await self._someone_waits.wait()
            await anyio.sleep(_TICK)
            for wait in list(self._waits.values()):
                wait.age += 1
                # One probe nearly always does. The rest cover news that was still on its way.
                if wait.age > 1 and (wait.age.bit_count() == 1 or wait.age % _LONGEST_PAUSE == 0):
                    self._spread(wait, self._exchange.post.seams.new_id(), [])

    def on_probe(self, contact: Contact, probe: Probe, body: Bytes) -> None:
        if (wait := self._waits.get(self._blocker(contact, probe))) is None:
            return
        me, path = (self._exchange.post.ref.id, wait.id), probe.path
        if probe.checked or _identity(path[0]) == me:
            if _identity(path[probe.checked % len(path)]) == me and not _has_timeout(wait):
                self._go_round(wait, probe)
        elif probe.id not in wait.seen:
            wait.seen[probe.id] = None
            if len(wait.seen) > 4096:
                del wait.seen[next(iter(wait.seen))]
            self._spread(wait, probe.id, path)

    def _blocker(self, contact: Contact, probe: Probe) -> object:
        """The task that has to move on before what `probe` is about can happen, if there is one."""
        if probe.awaits is Awaits.RESTART:
            return self._restarts.get((probe.actor, probe.count))
        if probe.awaits is Awaits.READER:
            leg = contact.legs.get(probe.request)
            if leg is None or not isinstance(stream := leg.send, StreamSend):
                return None
            return (
                stream.reader if sum(it is leg for it, _ in stream.items) == probe.count else None
            )
        recipient = self._exchange.recipients.get(probe.actor)
        return recipient.blocker(contact, probe) if recipient else None

    def _spread(self, wait: Wait, id: int, path: list[Hop]) -> None:
        edges = list(self._edges(wait))
        priority = _UNREAD if isinstance(wait.what, Letter) else _ORDINARY
        if isinstance(wait.what, StreamSend) and wait.what.id and len(edges) > 1:
            priority = _ANY_OF
        for edge in edges:
            hop = Hop(priority, self._exchange.post.ref.id, wait.id, self._say(wait, edge))
            _send(wait, edge, id, [*path, hop], 0)

    def _go_round(self, wait: Wait, probe: Probe) -> None:
        path, at = probe.path, probe.checked % len(probe.path)
        edges = {self._say(wait, edge): edge for edge in self._edges(wait)}
        if (edge := edges.get(path[at].sentence)) is None:
            return
        if probe.checked < len(path) or path[at] != min(path, key=msgspec.structs.astuple):
            return _send(wait, edge, probe.id, path, probe.checked + 1)
        if sum(hop.priority == _ANY_OF for hop in path) > 1 or isinstance(wait.what, Letter):
            return
        wait.stuck.add(path[at].sentence)
        if path[at].priority != _ANY_OF or wait.stuck >= edges.keys():
            wait.what.interrupt(DeadlockError([hop.sentence for hop in path[at:] + path[:at]]))

    def _say(self, wait: Wait, edge: _Edge) -> str:
        name = "on_restart" if wait.task in self._restarts.values() else wait.sender.name
        return f"{name} {edge.sentence}"

    def _edges(self, wait: Wait) -> Iterator[_Edge]:
        what = wait.what
        if isinstance(what, Letter):
            request = what.request
            sentence = f"waits for {request.sender_name} to read {request.method}"
            yield _Edge(what.contact, Awaits.READER, 0, request.id, what.unread, sentence)
        elif isinstance(what, Send) and not what.id:
            yield from self._edges_before_commit(what)
        elif not (isinstance(what, StreamSend) and _has_an_item(what)):
            verb = {Flush: "handle", StreamSend: "yield from"}.get(type(what), "answer")
            for route, leg in {leg.channel.route: leg for leg in what.legs}.items():
                if leg.contact is not None and leg.is_open:
                    send, sentence = (
                        leg.send,
                        f"waits for {route.label} to {verb} {leg.send.method}",
                    )
                    yield _Edge(leg.contact, Awaits.HANDLER, send.actor, send.id, 0, sentence)

    def _edges_before_commit(self, send: Send) -> Iterator[_Edge]:
        spec = send.target.routes.spec
        for channel in send.windows[send.lane.position_of(send) :]:
            route = channel.route
            if channel.shut and route.held and spec.keeper:
                owner = self._exchange.contact(spec.keeper.home)
                sentence = f"waits for the restart of {route.label}, to send it {send.method}"
                yield _Edge(owner, Awaits.RESTART, spec.id, 0, route.proc, sentence)
            elif route.contact is not None and not channel.shut and not channel.fits(send.size):
                sentence = f"waits for room to send {send.method} to {route.label}"
                yield _Edge(route.contact, Awaits.HANDLER, spec.id, 0, channel.count, sentence)


def _send(wait: Wait, edge: _Edge, id: int, path: list[Hop], checked: int) -> None:
    edge.contact.send(
        Probe(id, edge.awaits, edge.actor, wait.sender.id, edge.request, edge.count, path, checked)
    )


def _has_an_item(stream: StreamSend) -> bool:
    return bool(stream.items) or any(leg.arriving for leg in stream.legs)


def _identity(hop: Hop) -> tuple[str, int]:
    return hop.node, hop.wait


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
