"""The tree of agents, down which one message reaches ranks on many hosts.

The hosts are cut into at most `fanout` *branches*. The first host of a branch relays for the rest,
which are cut in the same way. So a branch is a run of hosts and a run of ranks, and an agent need
know only its parent and its children.

A sender may enter the tree anywhere. That is how it goes round a relay, and how it reaches a few
hosts without troubling those above them.
"""

from collections import deque
from collections.abc import Iterable, Iterator

import msgspec

from meshcore._base.address import NodeRef
from meshcore._base.ranks import RankSet


class Child(msgspec.Struct, frozen=True, array_like=True):
    agent: NodeRef
    start: int  # these two are the ranks of its branch
    stop: int


class Position(msgspec.Struct, frozen=True, array_like=True):
    """All that one agent knows of the tree."""

    host: int
    start: int  # these two are its own ranks
    stop: int
    parent: NodeRef | None
    children: list[Child]


class Layout(msgspec.Struct, frozen=True, array_like=True):
    """Which host each rank is on: they go to the hosts in runs that are as equal as can be."""

    agents: tuple[NodeRef, ...]
    size: int
    fanout: int

    def host_of(self, rank: int) -> int:
        return rank * len(self.agents) // self.size

    def ranks_of(self, host: int) -> range:
        return self.ranks_in(range(host, host + 1))

    def ranks_in(self, hosts: range) -> range:
        start, stop = (-(-at * self.size // len(self.agents)) for at in (hosts.start, hosts.stop))
        return range(start, stop)

    def ranks_under(self, agent: NodeRef) -> range:
        """None, once it has been replaced."""
        ids = [each.id for each in self.agents]
        return self.ranks_of(ids.index(agent.id)) if agent.id in ids else range(0)

    def branches(self, hosts: range | None = None) -> list[range]:
        """Those into which `hosts` are cut, or by default all."""
        hosts = range(len(self.agents)) if hosts is None else hosts
        count, parts = len(hosts), min(self.fanout, len(hosts))
        return [hosts[count * at // parts : count * (at + 1) // parts] for at in range(parts)]

    def path_to(self, host: int) -> list[range]:
        """The branches that it is in, from the top down to the one that it is the first of."""
        path: list[range] = []
        while not path or path[-1].start != host:
            below = self.branches(path[-1][1:] if path else None)
            path.append(next(branch for branch in below if host in branch))
        return path

    def position_of(self, host: int) -> Position:
        *above, branch = self.path_to(host)
        own, children = self.ranks_of(host), []
        for below in self.branches(branch[1:]):
            ranks = self.ranks_in(below)
            children.append(Child(self.agents[below.start], ranks.start, ranks.stop))
        parent = self.agents[above[-1].start] if above else None
        return Position(host, own.start, own.stop, parent, children)


class Plan(msgspec.Struct, frozen=True):
    entries: dict[int, RankSet]  # the hosts whose agents the sender writes to, and for which ranks
    direct: RankSet  # the ranks that it has to write to itself


def plan(layout: Layout, ranks: RankSet, avoided: Iterable[int]) -> Plan:
    """A way to `ranks` that passes the agents of none of the `avoided` hosts."""
    left, direct = ranks.copy(), RankSet()
    roots = deque[tuple[range, RankSet]]()
    for host in sorted(avoided, reverse=True):  # those below a host come after it
        branch = layout.path_to(host)[-1]
        direct |= left.take(RankSet.of(layout.ranks_of(host)))
        below = left.take(RankSet.of(layout.ranks_in(branch)))
        roots += _share_out(layout, below, branch[1:])
    roots += _share_out(layout, left, None)

    entries: dict[int, RankSet] = {}
    while roots:
        branch, some = roots.popleft()
        if layout.host_of(some.bounds[0]) != branch.start:  # it has none of them itself
            lower = list(_share_out(layout, some, branch[1:]))
            if len(entries) + len(roots) + len(lower) <= layout.fanout:
                roots += lower
                continue
        entries[branch.start] = some
    return Plan(entries, direct)


def topmost(layout: Layout, ranks: RankSet) -> RankSet:
    """Those of `ranks` that have none of the others on a host above theirs."""
    left, found = ranks.copy(), RankSet()
    while left:
        branch = layout.path_to(layout.host_of(left.bounds[0]))[-1]
        found |= left.take(RankSet.of(layout.ranks_of(branch.start)))
        left -= RankSet.of(layout.ranks_in(branch))
    return found


def _share_out(
    layout: Layout, ranks: RankSet, hosts: range | None
) -> Iterator[tuple[range, RankSet]]:
    for branch in layout.branches(hosts):
        if some := ranks & RankSet.of(layout.ranks_in(branch)):
            yield branch, some
