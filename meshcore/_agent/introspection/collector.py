"""Gathering a job's reports, from its owner down through its agents to every worker."""

import functools
import itertools
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import anyio
import msgspec

from meshcore._agent.introspection.examining import examine
from meshcore._agent.introspection.reports import HostReport, ProcessReport, ReportRequest
from meshcore._base.address import NodeRef
from meshcore._base.errors import lone, summarize
from meshcore._base.loop import Notifier, start_protected
from meshcore._delivery.peer import Peer
from meshcore._delivery.remoting import Remoting
from meshcore._protocol.frames import INTROSPECTION, Bytes

T = TypeVar("T")

_SHARE = 0.8  # of its patience, which each asker passes on, so that it hears who did not answer


class ReportCollector:
    """A question's head is its number and a `ReportRequest`. Its answer adds a body."""

    def __init__(self, remoting: Remoting) -> None:
        self.answer: Callable[[ReportRequest], Awaitable[list[HostReport]]]
        self.answer = lambda request: self.collect(remoting.ref, request)
        self._remoting = remoting
        self._numbers = itertools.count(1)
        self._answers: dict[int, list[HostReport] | None] = {}
        self._changed = Notifier()
        remoting.handlers[INTROSPECTION] = self._on_message

    async def collect(self, ref: NodeRef, request: ReportRequest) -> list[HostReport]:
        """The node at `ref`, and all that is under it."""
        if not ref.shares_machine(self._remoting.ref.host):
            return await self.ask(ref, request)
        report = await examine(self._remoting.platform.network, ref, request)
        if request.with_siblings and report.siblings:
            alone = msgspec.structs.replace(request, with_siblings=False)
            return _merge(
                await gather(functools.partial(self.collect, request=alone), report.siblings)
            )
        return [HostReport(ref.hostname, [await self.complete(report, request)])]

    async def complete(self, report: ProcessReport, request: ReportRequest) -> ProcessReport:
        """Add the hosts of the blocks that a process on this machine has open."""
        leaders = [NodeRef(id, report.ref.host, report.ref.hostname, 0) for id in report.leaders]
        for hosts in await gather(functools.partial(self.ask, request=request), leaders):
            report.hosts += hosts
        return report

    async def ask(self, ref: NodeRef, request: ReportRequest) -> list[HostReport]:
        peer, number = self._remoting.peer(ref), next(self._numbers)
        theirs = msgspec.structs.replace(request, patience=request.patience * _SHARE)
        self._answers[number] = None
        peer.on_death.append(on_death := lambda _: self._changed.notify())
        peer.send(INTROSPECTION, msgspec.msgpack.encode((number, theirs)))
        try:
            with anyio.move_on_after(request.patience):
                while self._answers[number] is None and peer.down_reason is None:
                    await self._changed.wait()
        finally:
            answer = self._answers.pop(number)
            if on_death in peer.on_death:
                peer.on_death.remove(on_death)
        trouble = (
            peer.down_reason.reason
            if peer.down_reason
            else f"did not answer within {request.patience:.0f} s"
        )
        return [HostReport(ref.hostname, trouble=trouble)] if answer is None else answer

    def _on_message(self, peer: Peer, head: bytes, body: Bytes) -> None:
        number, request = msgspec.msgpack.decode(head, type=tuple[int, ReportRequest])
        if not body:
            start_protected(self._remoting.group, self._reply, peer, head, request)
        elif number in self._answers:
            self._answers[number] = msgspec.msgpack.decode(body, type=list[HostReport])
            self._changed.notify()

    async def _reply(self, peer: Peer, head: bytes, request: ReportRequest) -> None:
        try:
            body = msgspec.msgpack.encode(await self.answer(request))
        except Exception as error:  # looking must never harm the job (G9)
            trouble = f"could not be surveyed: {summarize(lone(error))}"
            body = msgspec.msgpack.encode(
                [HostReport(self._remoting.ref.hostname, trouble=trouble)]
            )
        peer.send(INTROSPECTION, head, body)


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
