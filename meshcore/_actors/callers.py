"""Who has called an actor, and whether that caller is still there."""

import msgspec

from meshcore._actors.context import current_actor
from meshcore._actors.exchange import Exchange
from meshcore._actors.host import HOST
from meshcore._actors.meshes import ask, target_of
from meshcore._actors.messages import Ref
from meshcore._base.errors import ActorDied
from meshcore._base.waits import Awaited
from meshcore._delivery.peer import Peer


class Caller(msgspec.Struct, frozen=True):
    """An actor, or a node's code outside any actor."""

    exchange: Exchange
    peer: Peer
    id: int
    name: str

    def __str__(self) -> str:
        return f"{self.name} {self.peer.ref.place}"

    @property
    def awaited(self) -> Awaited:
        return Awaited(self.id, self.peer.ref.id)

    @property
    def death(self) -> str | None:
        """How its process ended, if that is known. It reads on from the caller's name."""
        return self.peer.fate.reason if self.peer.fate else None

    def succeeds(self, other: "Caller") -> bool:
        """Whether they are one actor, before and after its process was restarted."""
        is_the_same_actor = self.id and (self.id, self.name) == (other.id, other.name)
        return bool(is_the_same_actor) and self.peer is not other.peer

    async def wait_until_gone(self) -> str:
        """Wait for its process to die, or for the actor to stop or fail, and say how."""
        host = target_of(self.exchange, Ref(self.peer.ref, HOST), "the node")
        try:
            return str(await ask(host, "watch", self.id))
        except ActorDied:
            return self.death or "is gone"


def current_caller() -> Caller:
    """The sender of the message that is being handled."""
    context = current_actor()
    assert context._origin is not None
    request, peer = context._origin
    return Caller(context._runner.exchange, peer, request.sender, request.sender_name)


def current_callers_fate() -> str | None:
    """If the caller cancelled this message because it is stopping, why it is."""
    context = current_actor()
    assert context._origin is not None
    request, peer = context._origin
    letter = context._runner.exchange.contact(peer.ref).letters.get(request.id)
    return getattr(letter, "senders_fate", None)
