"""What a membership says of actors: whether each is open, being restarted, or has ended."""

import enum
from collections.abc import Iterator

import msgspec

from meshcore._base.ranks import RankSet

# Ended meshes are forgotten only when there are more than both of these.
_ENDED_MESHES, _ENDED_ACTORS = 32, 4096


class Phase(enum.IntEnum):
    OPEN = 0
    DOWN = 1  # being restarted
    HELD = 2  # up again, but open only to the restart's own messages
    ENDED = 3


class ActorStatus(msgspec.Struct, frozen=True, array_like=True):
    """The state of one actor, where that has changed since it was spawned."""

    mesh: int  # its number
    rank: int  # of its process
    serial: int  # counts up through all the statuses of one seed node
    generation: int  # the serial at which this incarnation's restart began
    phase: Phase
    reason: str = ""
    # Once it has answered all that it will ever begin: how many frames that has taken, for each
    # node that may not have had them all.
    drained: dict[str, int] | None = None


LONG_ENDED = ActorStatus(0, 0, 0, 0, Phase.ENDED, "ended too long ago for the reason to be known")


class ActorStatuses:
    """The latest of each actor.

    An actor that has none is open, so it must always be known that a mesh has ended. Meshes are
    numbered in order, and the numbers of those long ended take only as much room as their runs.
    """

    def __init__(self) -> None:
        self.forgotten = RankSet()
        self._by_mesh: dict[int, dict[int, ActorStatus]] = {}
        self._ended: dict[int, int] = {}  # how many actors each had, the oldest first

    def __iter__(self) -> Iterator[ActorStatus]:
        return (status for mesh in self._by_mesh.values() for status in mesh.values())

    def get(self, mesh: int, rank: int) -> ActorStatus | None:
        if statuses := self._by_mesh.get(mesh):
            return statuses.get(rank)
        return LONG_ENDED if mesh in self.forgotten else None

    def add(self, status: ActorStatus) -> bool:
        """Whether it was news."""
        before = self.get(status.mesh, status.rank)
        if before is LONG_ENDED or (before is not None and before.serial >= status.serial):
            return False
        self._by_mesh.setdefault(status.mesh, {})[status.rank] = status
        return True

    def note_end(self, mesh: int) -> RankSet:
        """None of its actors can be restarted. It gives the meshes that it is time to forget."""
        ended = self._ended
        ended[mesh] = len(self._by_mesh.get(mesh, ()))
        if len(ended) <= _ENDED_MESHES or sum(ended.values()) <= _ENDED_ACTORS:
            return RankSet()
        entries, half = list(ended.items()), len(ended) // 2
        self._ended = dict(entries[half:])
        return RankSet.of(number for number, _ in entries[:half])

    def forget(self, meshes: RankSet) -> None:
        if meshes:
            self.forgotten |= meshes
            self._by_mesh = {key: it for key, it in self._by_mesh.items() if key not in meshes}
