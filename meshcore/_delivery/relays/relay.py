"""An agent's part: passing frames down, and merging what comes back.

- What it has gathered goes up as soon as all the ranks below are done with some frame, and
  otherwise after `_GATHERING`. That is the longest that one rank delays another, at each level.
- It vouches for its own workers, so that one whose loop is blocked is not taken for a stalled relay
  (G8). But not for one that is far behind, so that a transfer keeps to its pace.
- What it expects is only a hint for when to report, and is forgotten once pings stop coming.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NoReturn

import anyio
import msgspec

from meshcore._base.address import NodeRef
from meshcore._base.loop import Notifier, start_protected
from meshcore._base.ranks import RankSet
from meshcore._delivery.peer import Peer
from meshcore._delivery.relays import messages
from meshcore._delivery.relays.messages import Answer, Envelope, Leg, Report
from meshcore._delivery.remoting import Remoting
from meshcore._protocol.castplan import Position
from meshcore._protocol.frames import ANSWERS, PING, RELAY, Bytes
from meshcore._protocol.multicast import clip

_GATHERING = 0.02
_FAR_BEHIND = 4 << 20
_MAX_BACKLOG = 256 << 20  # past which a frame is left for the origin to send again

_Way = tuple[NodeRef, int]  # up: to an origin, by a root


class _Gathered:
    def __init__(self) -> None:
        self.answers = defaultdict[tuple[int, bytes, bytes], RankSet](RankSet)
        self.received = defaultdict[int, RankSet](RankSet)
        self.done = defaultdict[int, RankSet](RankSet)

    def add(self, news: Report) -> None:
        for answer in news.answers:
            self.answers[answer.number, answer.head, answer.body] |= RankSet(answer.ranks)
        for ours, theirs in ((self.received, news.received), (self.done, news.done)):
            for number, bounds in theirs.items():
                ours[number] |= RankSet(bounds)

    def as_report(self, mesh: str, way: _Way) -> Report:
        answers = [Answer(*key, ranks.bounds) for key, ranks in self.answers.items()]
        received, done = (
            {number: ranks.bounds for number, ranks in table.items()}
            for table in (self.received, self.done)
        )
        return Report(mesh, *way, answers, received, done)


class Relay:
    def __init__(self, remoting: Remoting, worker_at: Callable[[int, int], Peer | None]) -> None:
        """`worker_at` takes a rank and an incarnation."""
        self._remoting = remoting
        self._worker_at = worker_at
        self._mesh = ""
        self._position: Position | None = None
        self._early: list[tuple[Peer, bytes, Bytes]] = []
        self._gathered = defaultdict[_Way, _Gathered](_Gathered)
        self._expected: dict[tuple[_Way, int], tuple[RankSet, float]] = {}  # and since when
        self._has_news = Notifier()
        remoting.handlers[RELAY] = self._on_envelope
        remoting.handlers[ANSWERS] = lambda _, head, body: self._take(messages.decode_report(body))

    def take_position(self, mesh: str, position: Position) -> None:
        if self._position is None:
            start_protected(self._remoting.group, self._report_in_time)
        self._mesh, self._position = mesh, position
        early, self._early = self._early, []
        for message in early:  # its parent may have been told of it first
            self._on_envelope(*message)

    def flush(self) -> None:
        for way in list(self._gathered):
            self._report(way)

    def _on_envelope(self, sender: Peer, head: bytes, body: Bytes) -> None:
        if (position := self._position) is None:
            return self._early.append((sender, head, body))
        envelope = messages.decode_envelope(head)
        way, number, runs = (envelope.origin, envelope.root), envelope.number, envelope.runs
        self._expect(way, envelope)
        below = [
            Leg(child.agent, envelope.root, some)
            for child in position.children
            if (some := clip(runs, child.start, child.stop))
        ]
        for legs in (envelope.chain, below):
            clear = [it for it in legs if _has_room(self._remoting.peer(it.agent))]
            messages.pass_on(self._remoting, envelope, clear, body)

        vouched, done = RankSet(), RankSet()
        for run in clip(runs, position.start, position.stop):
            for rank in range(run.start, run.stop):
                worker = self._worker_at(rank, run.incarnation)
                if worker is None or not _has_room(worker):
                    done.add(rank)
                    continue
                is_behind = worker.session.backlog >= _FAR_BEHIND
                own = msgspec.structs.replace(
                    envelope, runs=clip([run], rank, rank + 1), chain=(), wants_receipt=is_behind
                )
                worker.send(RELAY, messages.encode(own), body)
                if not is_behind:
                    vouched.add(rank)
        if not envelope.is_question:
            done |= vouched
        self._take(Report(self._mesh, *way, [], {number: vouched.bounds}, {number: done.bounds}))

    def _expect(self, way: _Way, envelope: Envelope) -> None:
        now, table = anyio.current_time(), self._expected
        if envelope.protocol_id == PING:
            questions = RankSet(envelope.questions)
            for key in [key for key in table if key[0] == way and key[1] in questions]:
                table[key] = table.pop(key)[0], now
        while table and next(iter(table.values()))[1] < now - self._remoting.config.host_timeout:
            del table[next(iter(table))]
        expected, _ = table.setdefault((way, envelope.number), (RankSet(), now))
        expected |= messages.ranks_of(envelope.runs)

    def _take(self, news: Report) -> None:
        way, is_due = (news.origin, news.root), False
        self._gathered[way].add(news)
        for number, bounds in news.done.items():
            if (way, number) in self._expected:
                expected, _ = self._expected[way, number]
                expected -= RankSet(bounds)
                if not expected:
                    del self._expected[way, number]
                    is_due = True
        if is_due:
            self._report(way)
        else:
            self._has_news.notify()

    def _report(self, way: _Way) -> None:
        assert self._position is not None
        (origin, root), parent = way, self._position.parent
        above = self._remoting.peer(parent if parent and root != self._position.host else origin)
        above.is_heard_by_relay = True
        messages.report(above, self._gathered.pop(way).as_report(self._mesh, way))

    async def _report_in_time(self) -> NoReturn:
        while True:
            while not self._gathered:
                await self._has_news.wait()
            await anyio.sleep(_GATHERING)
            self.flush()


def _has_room(peer: Peer) -> bool:
    return peer.session.backlog < _MAX_BACKLOG
