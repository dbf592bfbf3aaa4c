"""`current_actor`: what an actor's code can ask about itself.

- Within one handler it is the same object each time, and it is made only if it is asked for.
"""

from typing import Any

from anyio.abc import TaskGroup

from meshcore._actors.handles.meshes import ActorMesh
from meshcore._actors.model.context import enclosing_actor
from meshcore._actors.model.messages import Request
from meshcore._actors.node import Node, node_of
from meshcore._actors.portals.actors import ActorPortal
from meshcore._actors.running.cell import ActorCell
from meshcore._base.shape import Shape
from meshcore._delivery.peer import Peer


class ActorContext:
    """What `current_actor` gives."""

    __slots__ = ("_cell", "_peer", "_request")

    def __init__(self, cell: ActorCell, request: Request | None, peer: Peer | None) -> None:
        self._cell = cell
        self._request = request
        self._peer = peer

    @property
    def rank(self) -> int:
        """This actor's rank in the mesh as it was spawned."""
        return self._cell.rank

    @property
    def coords(self) -> dict[str, int]:
        return Shape(self._cell.spec.sizes).coords(self.rank)

    @property
    def replica(self) -> int | None:
        """The number of its replica, if it is in a pool."""
        return self._cell.spec.replica

    @property
    def mesh(self) -> ActorMesh[Any]:
        """The whole mesh that this actor belongs to."""
        return self._cell.mesh

    @property
    def node(self) -> Node:
        return node_of(self._cell.node)

    @property
    def sender(self) -> str | None:
        """Who sent the message that is being handled, in words. `None` if there is none."""
        if self._request is None or self._peer is None:
            return None
        return f"{self._request.sender_name} {self._peer.ref.place}"

    @property
    def portal(self) -> ActorPortal:
        """The way from blocking code to the event loop."""
        return self._cell.portal

    @property
    def nursery(self) -> TaskGroup:
        """The actor's own task group. If one of its tasks raises, the actor fails."""
        return self._cell.nursery


def current_actor() -> ActorContext:
    """The actor whose code is running. Raises `UsageError` outside any."""
    current = enclosing_actor()
    if current.public is None:
        current.public = ActorContext(current.cell, current.request, current.peer)
    context: ActorContext = current.public
    return context
