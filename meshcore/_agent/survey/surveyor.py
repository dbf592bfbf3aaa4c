"""Gathering a job's reports, from its owner down through its agents to every worker."""

import functools
import itertools
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import anyio
import msgspec

from meshcore._agent.survey.examining import examine
from meshcore._agent.survey.reports import HostReport, ProcessReport, Wish
from meshcore._base.address import NodeRef
from meshcore._base.errors import lone, summarize
from meshcore._base.loop import Signal, start_protected
from meshcore._delivery.peer import Peer
from meshcore._delivery.post import Post
from meshcore._protocol.frames import SURVEY, Bytes

T = TypeVar("T")

_SHARE = 0.8  # of its patience, which each asker passes on, so that it hears who did not answer


class Surveyor:
    """A question's head is its number and a `Wish`. The answer has the same, and a body."""

    def __init__(self, post: Post) -> None:
        self.answer: Callable[[Wish], Awaitable[list[HostReport]]]
        self.answer = lambda wish: self.survey(post.ref, wish)
        self._post = post
        self._numbers = itertools.count(1)
        self._answers: dict[int, list[HostReport] | None] = {}
        self._changed = Signal()
        post.handlers[SURVEY] = self._on_message

    async def survey(self, ref: NodeRef, wish: Wish) -> list[HostReport]:
        """The node at `ref`, and all that is under it."""
        if not ref.shares_machine(self._post.ref.host):
            return await self.ask(ref, wish)
        report = await examine(self._post.seams.network, ref, wish)
        if wish.with_siblings and report.siblings:
            alone = msgspec.structs.replace(wish, with_siblings=False)
            return _merge(await gather(functools.partial(self.survey, wish=alone), report.siblings))
        return [HostReport(ref.hostname, [await self.complete(report, wish)])]

    async def complete(self, report: ProcessReport, wish: Wish) -> ProcessReport:
        """Add the hosts of the blocks that a process on this machine has open."""
        wardens = [NodeRef(id, report.ref.host, report.ref.hostname, 0) for id in report.wardens]
        for hosts in await gather(functools.partial(self.ask, wish=wish), wardens):
            report.hosts += hosts
        return report

    async def ask(self, ref: NodeRef, wish: Wish) -> list[HostReport]:
        peer, number = self._post.peer(ref), next(self._numbers)
        theirs = msgspec.structs.replace(wish, patience=wish.patience * _SHARE)
        self._answers[number] = None
        peer.on_death.append(on_death := lambda _: self._changed.notify())
        peer.send(SURVEY, msgspec.msgpack.encode((number, theirs)))
        try:
            with anyio.move_on_after(wish.patience):
                while self._answers[number] is None and peer.fate is None:
                    await self._changed.wait()
        finally:
            answer = self._answers.pop(number)
            if on_death in peer.on_death:
                peer.on_death.remove(on_death)
        trouble = peer.fate.reason if peer.fate else f"did not answer within {wish.patience:.0f} s"
        return [HostReport(ref.hostname, trouble=trouble)] if answer is None else answer

    def _on_message(self, peer: Peer, head: bytes, body: Bytes) -> None:
        number, wish = msgspec.msgpack.decode(head, type=tuple[int, Wish])
        if not body:
            start_protected(self._post.group, self._reply, peer, head, wish)
        elif number in self._answers:
            self._answers[number] = msgspec.msgpack.decode(body, type=list[HostReport])
            self._changed.notify()

    async def _reply(self, peer: Peer, head: bytes, wish: Wish) -> None:
        try:
            body = msgspec.msgpack.encode(await self.answer(wish))
        except Exception as error:  # looking must never harm the job (G9)
            trouble = f"could not be surveyed: {summarize(lone(error))}"
            body = msgspec.msgpack.encode([HostReport(self._post.ref.hostname, trouble=trouble)])
        peer.send(SURVEY, head, body)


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
