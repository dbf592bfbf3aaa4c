"""An origin's part, for one mesh of processes.

Sending and hearing back cost as much as the runs of ranks that have had the same multicast frames.
A rank that has been sent something directly costs a step of its own, once, at the next frame.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import anyio
import msgspec

from meshcore._base.loop import Notifier, sleep_awake, start_protected
from meshcore._base.ranks import RankMap, RankSet
from meshcore._delivery.membership import Membership
from meshcore._delivery.peer import Peer
from meshcore._delivery.relays import messages
from meshcore._delivery.relays.messages import Envelope, Leg, Report
from meshcore._delivery.remoting import Remoting
from meshcore._protocol import castplan, multicast
from meshcore._protocol.castplan import Layout
from meshcore._protocol.frames import FENCE, PING, RELAY, Bytes
from meshcore._protocol.multicast import ANY_INCARNATION, Run
from meshcore._protocol.session import split

_MOST_BOUNDS = 256  # of the open questions, in each envelope
_AT_A_FENCE = 0.1


class Question(Protocol):
    """What becomes of the answers to one message."""

    @property
    def wants_answers(self) -> bool:
        """If not, the ranks keep them to themselves."""

    def awaited(self) -> RankSet:
        """The ranks that have more to say."""

    def answered(self, ranks: RankSet, head: bytes, body: bytes) -> None:
        """Each of those has said that, perhaps not for the first time."""


class Sent(msgspec.Struct, eq=False):
    envelope: Envelope
    body: Bytes
    missing: RankSet  # the ranks whose hosts are not known to have it
    entries: Mapping[int, RankSet] = {}  # these two say how it first left
    first_hops: Sequence[Peer] = ()


class Multicaster:
    def __init__(self, remoting: Remoting, membership: Membership) -> None:
        self.ranks: dict[Peer, int] = {}  # the live peers that have been multicast to
        self.changed = Notifier()
        self._remoting = remoting
        self.membership = membership
        self._peers: dict[int, Peer] = {}
        self._number = 0
        # Each rank's incarnation and latest frame, unless it has been sent another directly since.
        self._latest = RankMap[tuple[int, int]]()
        self._unconfirmed: dict[int, Sent] = {}
        self._questions: dict[int, tuple[Question, RankSet]] = {}
        self._open = RankSet()  # their numbers
        self._lost: list[int] = []  # hosts
        self._suspects = RankSet()  # ranks whose agents seem to have stalled
        self._fenced = RankSet()  # ranks that may be holding direct frames back
        self._is_watching = self._is_repair_due = False
        membership.on_hosts_changed = self._on_hosts_changed
        self._note_lost_hosts()

    @property
    def layout(self) -> Layout:
        assert self.membership.layout is not None
        return self.membership.layout

    def current(self, peers: Mapping[int, Peer]) -> RankSet:
        """One that has been replaced is as good as down, and its successor must get nothing."""
        members, ranks = self.membership.members, []
        for rank, peer in peers.items():
            if members[rank].ref.id == peer.ref.id:
                ranks.append(rank)
                if (known := self._peers.get(rank, peer)) is not peer:
                    self._forget(known)
        return RankSet.of(ranks)

    def send(
        self,
        ranks: RankSet,
        protocol_id: int,
        head: bytes,
        body: Bytes,
        question: Question | None = None,
    ) -> Sent:
        """It gives the message's last frame, by whose number the question is to be closed."""
        *parts, last = split(protocol_id, head, body)
        for part in parts:
            self._send_first(self._number_frame(ranks, *part))
        sent = self._number_frame(ranks, *last)
        sent.envelope.is_question = question is not None
        if question is not None and question.wants_answers:
            self._questions[sent.envelope.number] = question, sent.missing.copy()
            self._open.add(sent.envelope.number)
        self._send_first(sent)
        return sent

    def close(self, number: int) -> None:
        """No more answers to that question are wanted."""
        if self._questions.pop(number, None):
            self._open.discard(number)

    def on_report(self, news: Report) -> None:
        for number, bounds in news.received.items():
            self._suspects -= (ranks := RankSet(bounds))
            if sent := self._unconfirmed.get(number):
                self._confirm(sent, ranks)
        for answer in sorted(news.answers, key=lambda answer: answer.number):  # casts, then replies
            if found := self._questions.get(answer.number):
                found[0].answered(RankSet(answer.ranks), answer.head, answer.body)

    async def wait_until_confirmed(self) -> None:
        while any(it.envelope.protocol_id != PING for it in self._unconfirmed.values()):
            await self.changed.wait()

    # Numbering

    def _number_frame(self, ranks: RankSet, protocol_id: int, head: bytes, body: Bytes) -> Sent:
        self._number = number = self._number + 1
        runs: list[Run] = []
        for start, stop in ranks.runs():
            for first, end, latest in self._latest.runs(start, stop):
                runs += [Run(first, end, *latest)] if latest else self._take_up(range(first, end))
        for run in runs:
            self._latest.set(run.start, run.stop, (run.incarnation, number))
        envelope = Envelope(self._remoting.ref, number, protocol_id, head, False, [], runs)
        return Sent(envelope, body, messages.ranks_of(runs))

    def _take_up(self, ranks: Iterable[int]) -> list[Run]:
        """Those whose latest frame, if any, is in their sessions."""
        runs: list[Run] = []
        for rank in ranks:
            member = self.membership.members[rank]
            if (peer := self._remoting.peer(member.ref)).down_reason is not None:
                continue
            if peer not in self.ranks:
                self.ranks[peer], self._peers[rank] = rank, peer
                peer.on_death.append(self._forget)
                if self._remoting.ref.tcp is None:  # it may want to write, and cannot dial us
                    peer.connect()
            peer.prepare_to_send()
            peer.before_next_send = self._put_up_fence
            told = member.incarnation, 0, peer.session.sent, peer.session.received
            if runs and msgspec.structs.astuple(runs[-1])[1:] == (rank, *told):
                runs[-1] = Run(runs[-1].start, rank + 1, *told)
            else:
                runs.append(Run(rank, rank + 1, *told))
        return runs

    def _put_up_fence(self, peer: Peer) -> None:
        if (rank := self.ranks.get(peer)) is not None and (latest := self._latest[rank]):
            self._latest.set(rank, rank + 1, None)
            peer.send(FENCE, multicast.fence(latest[1]))
            if self._unconfirmed:
                if not self._fenced:
                    start_protected(self._remoting.group, self._lift_fences)
                self._fenced.add(rank)

    def _forget(self, peer: Peer) -> None:
        if (rank := self.ranks.pop(peer, None)) is not None:
            del self._peers[rank]
            self._latest.set(rank, rank + 1, None)
            self._suspects.discard(rank)
            for sent in list(self._unconfirmed.values()):
                self._confirm(sent, RankSet((rank, rank + 1)))

    # Delivering

    def _send_first(self, sent: Sent) -> None:
        self._unconfirmed[sent.envelope.number] = sent
        sent.entries, sent.first_hops = self._transmit(sent, sent.missing)
        if not self._is_watching:
            self._is_watching = True
            start_protected(self._remoting.group, self._watch)

    def _transmit(self, sent: Sent, ranks: RankSet) -> tuple[Mapping[int, RankSet], list[Peer]]:
        layout, envelope, bounds = self.layout, sent.envelope, self._open.bounds
        envelope.questions = bounds[:] if len(bounds) <= _MOST_BOUNDS else [bounds[0], bounds[-1]]
        avoided = {*self._lost, *map(layout.host_of, self._suspects)}
        plan = castplan.plan(layout, ranks, avoided)
        legs = [
            Leg(layout.agents[host], host, multicast.select(envelope.runs, some))
            for host, some in sorted(plan.entries.items())
        ]
        first_hops = messages.pass_on(self._remoting, envelope, legs, sent.body)
        for leg in legs if self._remoting.ref.tcp is None else ():  # they cannot dial us
            self._remoting.peer(leg.agent).connect()
        return plan.entries, first_hops + self._send_directly(sent, plan.direct)

    def _send_directly(self, sent: Sent, ranks: RankSet) -> list[Peer]:
        peers = []
        for run in multicast.select(sent.envelope.runs, ranks):
            for rank in range(run.start, run.stop):
                if peer := self._peers.get(rank):
                    runs = multicast.clip([run], rank, rank + 1)
                    head = messages.encode(msgspec.structs.replace(sent.envelope, runs=runs))
                    peer.send(RELAY, head, sent.body)
                    peers.append(peer)
        self._confirm(sent, ranks)  # their sessions see to it now
        return peers

    async def _lift_fences(self) -> None:
        """What was sent directly must not wait long for a relay, unless that is a large frame's."""
        while self._fenced:
            fenced, newest = self._fenced.copy(), self._number
            await anyio.sleep(_AT_A_FENCE)
            self._fenced -= fenced
            for number, sent in list(self._unconfirmed.items()):
                if number <= newest and not messages.is_chained(sent.body):
                    self._send_directly(sent, sent.missing & fenced)

    def _confirm(self, sent: Sent, ranks: RankSet) -> None:
        sent.missing -= ranks
        if not sent.missing:
            del self._unconfirmed[sent.envelope.number]
            sent.body = b""
        self.changed.notify()

    async def _watch(self) -> None:
        """A rank has stalled if a whole period has not confirmed the oldest frame that it lacks."""
        while (self._unconfirmed or self._questions) and not self.membership.ending:
            seen, oldest, newest = RankSet(), [], self._number
            for sent in self._unconfirmed.values():
                ranks = sent.missing - seen
                seen |= ranks
                oldest.append((sent, ranks))
            await sleep_awake(self._remoting.config.host_timeout / 10, steps=4)
            stalled = RankSet()
            for sent, ranks in oldest:
                stalled |= ranks & sent.missing
            if stalled:
                self._suspects |= castplan.topmost(self.layout, stalled)
                self._send_again(stalled)
            self._ping(newest)
        self._is_watching = False

    def _on_hosts_changed(self) -> None:
        self._note_lost_hosts()
        self._suspects = RankSet()
        if not self._is_repair_due:
            self._is_repair_due = True
            self._remoting.reactor.soon(self._repair)

    def _note_lost_hosts(self) -> None:
        lost = self.membership.lost_hosts
        agents = self.layout.agents if lost else ()
        self._lost = [host for host, agent in enumerate(agents) if agent.id in lost]

    def _repair(self) -> None:
        self._is_repair_due = False
        self._send_again(RankSet.of(range(self.layout.size)))
        self._ping(self._number)

    def _send_again(self, ranks: RankSet) -> None:
        for sent in list(self._unconfirmed.values()):
            if not (some := sent.missing & ranks):
                continue
            if sent.envelope.protocol_id == PING:  # a new one will do better
                self._confirm(sent, some)
            else:
                self._transmit(sent, some)

    def _ping(self, newest: int) -> None:
        """Those that owe an answer to a question that is no newer than that."""
        ranks = RankSet()
        for number, (question, asked) in list(self._questions.items()):
            if number <= newest:
                ranks |= (awaited := question.awaited() & asked)
                if not awaited:
                    self.close(number)
        if ranks:
            self._number += 1
            runs = [Run(start, stop, ANY_INCARNATION) for start, stop in ranks.runs()]
            envelope = Envelope(self._remoting.ref, self._number, PING, b"", False, [], runs)
            self._send_first(Sent(envelope, b"", ranks))
