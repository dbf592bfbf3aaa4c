"""Who has called an actor, and whether that caller is still there.

A coordinator, such as a barrier's, has to notice a party that goes between two of its calls. So it
keeps a call of its own open at that party's node, and hears of an exit or a death as any caller
does (G6).
"""

from collections.abc import Awaitable, Callable, Hashable, Iterator
from typing import Any

from meshcore._actors.client.calls import Call, ask
from meshcore._actors.client.subcalls import SubCall
from meshcore._actors.endpoints import IN_ACTOR
from meshcore._actors.handles.meshes import ActorMesh, view_of
from meshcore._actors.handles.runtime import Runtime
from meshcore._actors.model.context import actor_var
from meshcore._base.errors import ActorDied
from meshcore._base.waits import Awaited
from meshcore._delivery.peer import Peer


class Caller:
    """An actor, or a node's code outside any actor."""

    __slots__ = ("_request", "_runtime", "id", "name", "peer")

    def __init__(self, runtime: Runtime, peer: Peer, id: int, name: str, request: int = 0) -> None:
        self.peer = peer
        self.id = id
        self.name = name
        self._runtime = runtime
        self._request = request

    def __str__(self) -> str:
        return f"{self.name} {self.peer.ref.place}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Caller) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def _key(self) -> Hashable:
        return self.peer, self.id, self.name

    @property
    def awaited(self) -> Awaited:
        return Awaited(self.id, self.peer.ref.id)

    @property
    def death(self) -> str | None:
        """How its process ended, if that is known. It reads on from the caller's name."""
        return self.peer.down_reason.reason if self.peer.down_reason else None

    @property
    def exit_reason(self) -> str | None:
        """If it has cancelled the call because it is stopping, why it is. Ask within the call."""
        runtime = self._runtime
        call = runtime.server.find(runtime.dispatcher.association(self.peer.ref), self._request)
        return call.senders_exit_reason if call else None

    def succeeds(self, other: "Caller") -> bool:
        """Whether they are one actor, before and after its process was restarted."""
        is_the_same_actor = self.id and (self.id, self.name) == (other.id, other.name)
        return bool(is_the_same_actor) and self.peer is not other.peer

    async def wait_until_gone(self) -> str:
        """Wait for its process to die, or for the actor to stop or fail, and say how."""
        try:
            return str(
                await ask(self._runtime.client.node_service(self.peer.ref), "watch", self.id)
            )
        except ActorDied:
            return self.death or "is gone"


def current_caller() -> Caller:
    """The sender of the message that is being handled."""
    current = actor_var.get()
    assert current is not None and current.peer is not None and current.request is not None
    sender = current.request.sender, current.request.sender_name
    return Caller(current.cell.runtime, current.peer, *sender, current.request.id)


class RollCall(Call):
    """Runs a library's function in every actor of a mesh. It goes on whether or not anyone waits.

    It is over at the first error, whose text reads on from that actor's name.
    """

    LOAD = 0

    def __init__(
        self, mesh: ActorMesh[Any], fn: Callable[..., Awaitable[object]], *args: object
    ) -> None:
        super().__init__(view_of(mesh).target, IN_ACTOR, (fn, *args), {})
        self._runtime = view_of(mesh).runtime
        self.start()

    def missed(self, subcall: SubCall, reason: str, *, maybe_ran: bool) -> None:
        self.raised(subcall, ActorDied(reason))

    def callers(self) -> Iterator[tuple[int, Caller]]:
        """Each rank whose process is known, as it would be if it called."""
        spec, members = self.target.spec, self.target.routes.membership.members
        for rank in self.target.ranks:
            if member := members.get(spec.procs[rank]):
                peer = self._runtime.remoting.peer(member.ref)
                yield rank, Caller(self._runtime, peer, spec.id, spec.label(rank))
