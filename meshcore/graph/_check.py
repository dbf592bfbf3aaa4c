"""Whether a schedule can finish.

Each channel has one writer and one reader, and no actor ever has a choice. So a step that can be
taken stays possible until it is, and every order of steps ends in the same state. Running one of
them is therefore exact, and takes linear time. An actor that is stuck at the end waits for just
one other, and following those waits leads to a cycle.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from meshcore import DeadlockError
from meshcore._base.errors import InvalidType, InvalidValue
from meshcore.graph._schedule import Compute, Operation, Read, Schedule, Write, as_capacity


class Unbalanced(DeadlockError, InvalidValue):
    """A channel's reads and writes differ in number, and the schedule cannot finish."""


class _Channel:
    __slots__ = ("capacity", "ends", "held", "name", "uses")

    def __init__(self, name: Hashable, capacity: float) -> None:
        self.name = name
        self.capacity = capacity
        self.ends: list[_Actor | None] = [None, None]  # both lists are indexed by `is_write`
        self.uses = [0, 0]
        self.held = 0


class _Actor:
    __slots__ = ("left", "name")

    def __init__(self, name: object) -> None:
        self.name = name
        self.left: list[tuple[_Channel, bool]] = []  # with the next step last


def check(
    schedule: Mapping[Any, Iterable[Operation]], capacity: Mapping[Any, float] | None = None
) -> None:
    """Raise `DeadlockError` if and only if the actors cannot all finish their operations.

    Args:
        schedule: Each actor's `Read`, `Compute` and `Write` operations, in order.
        capacity: How many unread values each channel holds. The default is 0, or for a plan's
            `Schedule` its own.

    Raises:
        DeadlockError: Its `cycle` has a sentence for each wait.
        ValueError: A channel has two writers or two readers, or its reads and writes differ in
            number. In the last case it is a `DeadlockError` too, if the schedule cannot finish.
    """
    if not isinstance(schedule, Mapping):
        raise InvalidType(f"a schedule maps each actor to its operations, unlike {schedule!r:.80}")
    if not isinstance(capacity, Mapping | None):
        raise InvalidType(f"capacity must map channels to numbers, unlike {capacity!r:.80}")
    given = {
        name: as_capacity(f"the capacity of {name}", size)
        for name, size in (capacity or {}).items()
    }
    if isinstance(schedule, Schedule):
        given = {**schedule.capacity, **given}
    channels: dict[Hashable, _Channel] = {}
    actors = [_parse(name, operations, channels, given) for name, operations in schedule.items()]
    _run(actors)
    stuck = next((actor for actor in actors if actor.left), None)
    if unequal := [_count(each) for each in channels.values() if each.uses[0] != each.uses[1]]:
        raise Unbalanced(unequal[:8]) if stuck else InvalidValue("; ".join(unequal[:8]))
    if stuck:
        raise DeadlockError([_describe_wait(actor) for actor in _cycle_from(stuck)])


def _parse(
    name: object,
    operations: Iterable[Operation],
    channels: dict[Hashable, _Channel],
    capacity: Mapping[Hashable, float],
) -> _Actor:
    actor = _Actor(name)
    if not isinstance(operations, Iterable):
        raise InvalidType(f"{name} needs a list of operations, not {operations!r:.80}")
    for operation in operations:
        if isinstance(operation, Compute):
            continue
        if not isinstance(operation, Read | Write):
            raise InvalidType(f"{name} has {operation!r:.80}, which is no Read, Compute or Write")
        key, is_write = operation.channel, isinstance(operation, Write)
        try:
            channel = channels.get(key)
        except TypeError:
            raise InvalidType(f"a channel's name must be hashable, unlike {key!r:.80}") from None
        if channel is None:
            channel = channels[key] = _Channel(key, capacity.get(key, 0))
        if (other := channel.ends[is_write] or actor) is not actor:
            role = "writers" if is_write else "readers"
            raise InvalidValue(f"channel {key} has two {role}, {other.name} and {name}")
        channel.ends[is_write] = actor
        channel.uses[is_write] += 1
        actor.left.append((channel, is_write))
    actor.left.reverse()
    return actor


def _run(actors: list[_Actor]) -> None:
    awake = list(actors)
    while awake:
        left = awake.pop().left
        while left:
            channel, is_write = left[-1]
            other = channel.ends[not is_write]
            is_met = other is not None and other.left[-1:] == [(channel, not is_write)]
            if channel.held < channel.capacity if is_write else channel.held:
                channel.held += 1 if is_write else -1
            elif other is not None and is_met and not channel.capacity:
                other.left.pop()
            else:
                break
            left.pop()
            if other is not None and is_met:
                awake.append(other)


def _awaited(actor: _Actor) -> _Actor:
    channel, is_write = actor.left[-1]
    other = channel.ends[not is_write]
    assert other is not None
    return other


def _cycle_from(actor: _Actor) -> list[_Actor]:
    path: dict[_Actor, int] = {}
    while actor not in path:
        path[actor] = len(path)
        actor = _awaited(actor)
    return list(path)[path[actor] :]


def _describe_wait(actor: _Actor) -> str:
    (channel, is_write), other = actor.left[-1], _awaited(actor)
    mine, theirs = ("write", "reads") if is_write else ("read", "writes")
    full = f" (full, at capacity {channel.capacity})" if is_write and channel.capacity else ""
    if other is actor:
        when = f"it {theirs} itself, only later"
    else:
        when = f"{other.name} {theirs} only after {other.left[-1][0].name}"
    return f"{actor.name} waits to {mine} {channel.name}{full}, which {when}"


def _count(channel: _Channel) -> str:
    reads, writes = (
        f"{uses} {verb}{'s' * (uses != 1)}" + (f" by {end.name}" if end else "")
        for verb, uses, end in zip(("read", "write"), channel.uses, channel.ends, strict=True)
    )
    return f"channel {channel.name} has unequal reads and writes: {writes}, and {reads}"
