"""The tree down which one message reaches ranks on many hosts.

Whoever holds the message cuts the hosts that still need it into at most `fanout` runs, and gives
each run to the agent of its first host, which does the same. No tree is stored anywhere.

Each destination needs its own frame number. Ranks that have had the same traffic have the same
number, so the list of them packs into a few `Run`s however long it is.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from meshcore._base.address import NodeRef

T = TypeVar("T")


class Layout(msgspec.Struct, frozen=True, array_like=True):
    """Which host each rank is on: they go to the hosts in runs that are as equal as can be."""

    agents: tuple[NodeRef, ...]
    size: int
    fanout: int

    def host_of(self, rank: int) -> int:
        return rank * len(self.agents) // self.size

    def ranks_of(self, host: int) -> range:
        first, last = (-(-at * self.size // len(self.agents)) for at in (host, host + 1))
        return range(first, last)

    def ranks_under(self, agent: NodeRef) -> range:
        """None, once it has been replaced."""
        ids = [each.id for each in self.agents]
        return self.ranks_of(ids.index(agent.id)) if agent.id in ids else range(0)


class Stop(NamedTuple):
    rank: int
    incarnation: int
    number: int


class Run(msgspec.Struct, array_like=True):
    first: int
    step: int
    count: int
    incarnation: int
    number: int


def pack(stops: Iterable[Stop]) -> list[Run]:
    runs: list[Run] = []
    for rank, incarnation, number in stops:
        run = runs[-1] if runs else None
        if run and (run.incarnation, run.number) == (incarnation, number):
            if run.count == 1:
                run.step = rank - run.first
            if rank == run.first + run.step * run.count:
                run.count += 1
                continue
        runs.append(Run(rank, 1, 1, incarnation, number))
    return runs


def unpack(runs: Iterable[Run]) -> Iterator[Stop]:
    for run in runs:
        for at in range(run.count):
            yield Stop(run.first + run.step * at, run.incarnation, run.number)


def branch(layout: Layout, stops: Iterable[Stop]) -> Iterator[tuple[int, list[Run]]]:
    """The hosts whose agents get the message next, and the ranks that each must see to."""
    by_host: dict[int, list[Stop]] = {}
    for stop in stops:
        by_host.setdefault(layout.host_of(stop.rank), []).append(stop)
    for hosts in _cut(list(by_host), layout.fanout):
        yield hosts[0], pack(stop for host in hosts for stop in by_host[host])


def path_to(layout: Layout, ranks: Iterable[int], rank: int) -> list[int]:
    """The hosts whose agents a message to `ranks` passes on its way to `rank`."""
    goal, path = layout.host_of(rank), []
    hosts: Sequence[int] = list(dict.fromkeys(map(layout.host_of, ranks)))
    while goal in hosts:
        first, *hosts = next(run for run in _cut(hosts, layout.fanout) if goal in run)
        path.append(first)
    return path


def _cut(items: Sequence[T], most: int) -> list[Sequence[T]]:
    parts = min(most, len(items))
    return [items[len(items) * at // parts : len(items) * (at + 1) // parts] for at in range(parts)]
