"""Gathering a job's reports, from its owner down through its agents to every worker."""

import functools
import itertools
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import anyio
import msgspec

from meshcore._agent.survey.lookout import examine
from meshcore._agent.survey.reports import HostReport, ProcessReport
from meshcore._base.address import NodeRef
from meshcore._base.loop import Signal, start_protected
from meshcore._delivery.peer import Peer
from meshcore._delivery.post import Post
from meshcore._protocol.frames import SURVEY, Bytes

T = TypeVar("T")

_SHARE = 0.8  # of its patience, which each asker passes on, so that it hears who did not answer


class Question(msgspec.Struct, frozen=True, array_like=True):
    id: int
    patience: float
    with_siblings: bool


class Surveyor:
    def __init__(self, post: Post) -> None:
        self.answer: Callable[[Question], Awaitable[list[HostReport]]] = self._survey_own_node
        self._post = post
        self._ids = itertools.count(1)
        self._answers: dict[int, list[HostReport] | None] = {}
        self._changed = Signal()
        post.handlers[SURVEY] = self._on_message

    async def survey(
        self, ref: NodeRef, patience: float, *, with_siblings: bool = True
    ) -> list[HostReport]:
        """The node at `ref`, and all that is under it."""
        if not ref.shares_machine(self._post.ref.host):
            return await self.ask(ref, patience, with_siblings=with_siblings)
        report = await examine(self._post.seams, ref, patience)
        if with_siblings and report.siblings:
            one = functools.partial(self.survey, patience=patience, with_siblings=False)
            return _merge(await gather(one, report.siblings))
        return [HostReport(ref.hostname, [await self.complete(report, patience)])]

    async def complete(self, report: ProcessReport, patience: float) -> ProcessReport:
        """Add the hosts of the blocks that a process on this machine has open."""
        wardens = [NodeRef(id, report.ref.host, report.ref.hostname, 0) for id in report.wardens]
        for hosts in await gather(functools.partial(self.ask, patience=patience), wardens):
            report.hosts += hosts
        return report

    async def ask(
        self, ref: NodeRef, patience: float, *, with_siblings: bool = False
    ) -> list[HostReport]:
        peer, question = (
            self._post.peer(ref),
            Question(next(self._ids), patience * _SHARE, with_siblings),
        )
        self._answers[question.id] = None
        peer.on_death.append(on_death := lambda _: self._changed.notify())
        peer.send(SURVEY, msgspec.msgpack.encode(question))
        try:
            with anyio.move_on_after(patience):
                while self._answers[question.id] is None and peer.fate is None:
                    await self._changed.wait()
        finally:
            answer = self._answers.pop(question.id)
            if on_death in peer.on_death:
                peer.on_death.remove(on_death)
        trouble = peer.fate.reason if peer.fate else f"did not answer within {patience:.0f} s"
        return [HostReport(ref.hostname, trouble=trouble)] if answer is None else answer

    def _on_message(self, peer: Peer, head: bytes, body: Bytes) -> None:
        question = msgspec.msgpack.decode(head, type=Question)
        if not body:
            start_protected(self._post.group, self._reply, peer, question)
        elif question.id in self._answers:
            self._answers[question.id] = msgspec.msgpack.decode(body, type=list[HostReport])
            self._changed.notify()

    async def _reply(self, peer: Peer, question: Question) -> None:
        encode = msgspec.msgpack.encode
        peer.send(SURVEY, encode(question), encode(await self.answer(question)))

    async def _survey_own_node(self, question: Question) -> list[HostReport]:
        ref = self._post.ref
        return await self.survey(ref, question.patience, with_siblings=question.with_siblings)


async def gather(fn: Callable[[NodeRef], Awaitable[T]], refs: Sequence[NodeRef]) -> list[T]:
    results = {}

    async def run(ref: NodeRef) -> None:
        results[ref] = await fn(ref)

    async with anyio.create_task_group() as group:
        for ref in refs:
            start_protected(group, run, ref)
    return [results[ref] for ref in refs]


def _merge(ranks: list[list[HostReport]]) -> list[HostReport]:
    """The reports of a join's ranks, with one for each host."""
    hosts: dict[tuple[str, str], HostReport] = {}
    for rank, (host,) in enumerate(ranks):
        trouble = host.trouble and f"rank {rank} {host.trouble}"
        for process in host.processes:
            process.label = f"rank {rank}"
        merged = hosts.setdefault((host.name, trouble), HostReport(host.name, trouble=trouble))
        merged.processes += host.processes
    return list(hosts.values())
