"""Where the running code is: in which node, which actor, and for which message."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from meshcore._base.errors import UsageError
from meshcore._base.shape import Shape
from meshcore._memory.gpu import Contexts

if TYPE_CHECKING:
    from anyio.abc import TaskGroup

    from meshcore._actors.letters import Letter
    from meshcore._actors.meshes import ActorMesh
    from meshcore._actors.node import Node
    from meshcore._actors.portals.actors import ActorPortal
    from meshcore._actors.runner import Runner

node_var: ContextVar[Node | None] = ContextVar("meshcore_node", default=None)
actor_var: ContextVar[ActorContext | None] = ContextVar("meshcore_actor", default=None)


class ActorContext:
    """What `current_actor` gives."""

    __slots__ = ("_origin", "_runner")

    def __init__(self, runner: Runner, letter: Letter | None = None) -> None:
        self._runner = runner
        self._origin = (letter.request, letter.contact.peer) if letter else None

    @property
    def rank(self) -> int:
        """This actor's rank in the mesh as it was spawned."""
        return self._runner.rank

    @property
    def coords(self) -> dict[str, int]:
        return Shape(self._runner.spec.sizes).coords(self.rank)

    @property
    def mesh(self) -> ActorMesh[Any]:
        """The whole mesh that this actor belongs to."""
        return self._runner.mesh

    @property
    def node(self) -> Node:
        return self._runner.node

    @property
    def sender(self) -> str | None:
        """Who sent the message that is being handled, in words. `None` if there is none."""
        if self._origin is None:
            return None
        request, peer = self._origin
        return f"{request.sender_name} {peer.ref.place}"

    @property
    def _is_in_a_handler(self) -> bool:
        """Not so for a task that has outlived the handler that started it."""
        running = self._runner.handlers.running
        return self._origin is not None and any(it.request is self._origin[0] for it in running)

    @property
    def portal(self) -> ActorPortal:
        """The way from blocking code to the event loop."""
        return self._runner.portal

    @property
    def nursery(self) -> TaskGroup:
        """The actor's own task group. If one of its tasks raises, the actor fails."""
        return self._runner.nursery


def current_actor() -> ActorContext:
    """The actor whose code is running. Raises `UsageError` outside any."""
    if context := actor_var.get():
        return context
    raise UsageError("current_actor() was called outside any actor")


class Express:
    """While `valid`, sends from this context pass where a restart holds other messages back.

    It follows calls from actor to actor, or `on_restart` could wait for a call that waits for it.
    It expires, so that a task which inherited the context does not keep the right.
    """

    valid = True


express_var: ContextVar[Express | None] = ContextVar("meshcore_express", default=None)

# The current GPU and stream of a thread that is using a portal, and is not the actor's own.
contexts_var: ContextVar[Contexts | None] = ContextVar("meshcore_gpu_contexts", default=None)

# What goes along when work passes between the loop and a thread.
CARRIED: tuple[ContextVar[Any], ...] = (node_var, actor_var, express_var, contexts_var)


@contextlib.contextmanager
def express() -> Iterator[None]:
    right = Express()
    token = express_var.set(right)
    try:
        yield
    finally:
        right.valid = False
        express_var.reset(token)
