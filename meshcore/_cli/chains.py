"""Who waits for whom, worked out from a job's reports."""

from collections.abc import Hashable, Iterator, Sequence

import msgspec

from meshcore._agent.introspection.reports import (
    Activity,
    ActorReport,
    HostReport,
    ProcessReport,
    ProcessState,
    processes_in,
)
from meshcore._base.waits import Awaited

_MUTE = (ProcessState.STOPPED, ProcessState.SILENT)


class Link:
    """One activity, or an actor that has none."""

    group: "Group"

    def __init__(
        self, process: ProcessReport, actor: ActorReport, activity: Activity | None = None
    ) -> None:
        self.process = process
        self.actor = actor
        self.activity = activity


class Group(msgspec.Struct, eq=False):
    """The links of one mesh that are at the same place, and wait for the same."""

    waits: tuple[str, ...]
    links: dict[Link, None] = {}
    awaited: "dict[Group, None]" = {}


class Chains:
    def __init__(self, hosts: Sequence[HostReport]) -> None:
        self._links: dict[tuple[str, int], list[Link]] = {}  # by node and actor
        self._by_rank: dict[tuple[int, int], list[Link]] = {}
        self._by_request: dict[tuple[str, tuple[str, int] | None], Link] = {}
        self._blockers: dict[str, list[Link]] = {}  # of each node's loop
        self._groups: dict[Hashable, Group] = {}
        for process in processes_in(hosts):
            self._index(process)

        active = [link for links in self._links.values() for link in links if link.activity]
        waits = {link: list(self._follow(link)) for link in active}
        awaited = {link: [it for _, some in waits[link] for it in some] for link in active}
        for link in dict.fromkeys([*active, *(it for some in awaited.values() for it in some)]):
            link.group = self._group(link, [text for text, _ in waits.get(link, ())])
        for link in active:
            link.group.awaited |= dict.fromkeys(each.group for each in awaited[link])

    def walk(self) -> Iterator[tuple[int, Group, bool]]:
        """Depth first, each with its depth and whether it closes a cycle. Each is followed once."""
        groups = [group for group in self._groups.values() if _is_of_interest(group)]
        awaited = {each for group in groups for each in group.awaited}
        seen: set[Group] = set()
        for root in sorted(groups, key=lambda group: group in awaited):
            path: dict[Group, None] = {}
            pending = [(0, root)]
            while pending:
                depth, group = pending.pop()
                while len(path) > depth:
                    path.popitem()
                if group in path:
                    yield depth, group, True
                elif group not in seen:
                    seen.add(group)
                    path[group] = None
                    yield depth, group, False
                    # Those that wait come first, so that what they wait for is shown under them.
                    onward = sorted(group.awaited, key=lambda each: not each.awaited)
                    pending += [(depth + 1, each) for each in reversed(onward)]

    def _index(self, process: ProcessReport) -> None:
        node = process.ref.id
        for actor in process.actors:
            links = [Link(process, actor, each) for each in actor.activities]
            for link, activity in zip(links, actor.activities, strict=True):
                self._by_request[node, activity.request] = link
                if activity.blocks_loop:
                    self._blockers.setdefault(node, []).append(link)
            links.append(Link(process, actor))
            self._links[node, actor.id] = self._by_rank[actor.id, actor.rank] = links

    def _follow(self, link: Link) -> Iterator[tuple[str, list[Link]]]:
        """Each of its waits, and whom that is for."""
        for waiting in link.activity.waits if link.activity else ():
            node, links = link.process.ref.id, []
            for awaited in waiting.on:
                for each in self._resolve(awaited, node):
                    if _speaks_for(each, (node, awaited.request)):
                        yield from self._follow(each)
                    else:
                        links.append(each)
            if links or not any(self._resolve(awaited, node) for awaited in waiting.on):
                yield waiting.text, links

    def _resolve(self, awaited: Awaited, waiter: str) -> list[Link]:
        if awaited.node is None:
            links = self._by_rank.get((awaited.actor, awaited.rank or 0), [])
        else:
            links = self._links.get((awaited.node, awaited.actor), [])
        if not links:
            return []
        node = links[0].process.ref.id
        blockers = self._blockers.get(node, [])
        if running := self._by_request.get((node, (waiter, awaited.request))):
            return list(dict.fromkeys([running, *blockers]))
        serial = [link for link in links if link.activity and link.activity.is_serial]
        others = [link for link in links if _has_a_place(link)]
        return list(dict.fromkeys([*serial, *blockers])) or others or links[-1:]

    def _group(self, link: Link, texts: list[str]) -> Group:
        activity, waits = link.activity or Activity(), tuple(dict.fromkeys(texts))
        mesh = (link.actor.id, link.actor.is_system and link.process.ref.id)
        key = (
            mesh,
            link.process.state,
            activity.handler,
            tuple(map(tuple, (activity.stack, *activity.other_stacks))),
            waits,
            link.activity is None,
        )
        group = self._groups.setdefault(key, Group(waits))
        group.links[link] = None
        return group


def _has_a_place(link: Link) -> bool:
    """A library's handlers have no stack, and nor has any in a process that is stopped."""
    activity = link.activity
    is_stackless_call = activity and activity.waits and activity.request is None
    return bool(activity and (activity.stack or is_stackless_call or link.process.state in _MUTE))


def _speaks_for(link: Link, request: tuple[str, int]) -> bool:
    activity = link.activity or Activity()
    return activity.request == request and any(each.speaks_for_caller for each in activity.waits)


def _is_of_interest(group: Group) -> bool:
    """Whether to show it even if nothing waits for it."""
    link = next(iter(group.links))
    if link.activity is None:
        return False
    if link.process.state in _MUTE:
        return not link.actor.is_system or bool(link.activity.stack)
    if link.activity.is_serial and not link.activity.waits:  # in C, it may have no stack
        return True
    is_background = link.actor.id and link.activity.request is None
    return _has_a_place(link) and bool(
        not is_background or group.waits or link.activity.blocks_loop
    )
