"""The caller's end of `server.holds`: saying when every rank's part of a collective has ended."""

from meshcore._actors.client.client import Target
from meshcore._actors.client.subcalls import SubCall
from meshcore._actors.model.messages import AllEnded
from meshcore._actors.wire.association import Association
from meshcore._base.ranks import RankSet


class Collective:
    def __init__(self, target: Target, id: int) -> None:
        self._target = target
        self._id = id
        self._running = len(target.ranks)
        self._held: dict[int, Association] = {}  # these two may have been cut short
        self._held_alike = RankSet()

    def ended(self, subcall: SubCall, *, is_cut_short: bool) -> None:
        if is_cut_short and subcall.association is not None:
            self._held[subcall.route.proc] = subcall.association
        self._count(1)

    def ended_alike(self, procs: RankSet, *, is_cut_short: bool) -> None:
        if is_cut_short:
            self._held_alike |= procs
        self._count(len(procs))

    def _count(self, ended: int) -> None:
        self._running -= ended
        if not self._running and (self._held or self._held_alike):
            payloads, membership = self._target.client.payloads, self._target.routes.membership
            payloads.tell(membership, self._held, AllEnded(self._id), others=self._held_alike)
