"""What a library needs to keep a system actor in a user's process. `_lowlevel` offers this.

Such an actor belongs to the node, so it outlives the user's actor that first needed it.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

from meshcore._actors.client.subcalls import SubCall
from meshcore._actors.endpoints import Actor
from meshcore._actors.handles.library import TerseCall
from meshcore._actors.handles.meshes import ActorMesh, view_of
from meshcore._actors.model.context import contexts_var, node_var, priority_var
from meshcore._actors.model.messages import NODE_SERVICE
from meshcore._actors.model.states import ExitKind, ExitReason
from meshcore._actors.running.cell import ActorCell, start_system_actor
from meshcore._actors.wire.payloads import Bundle, InboundPayload
from meshcore._delivery.bulk.messages import LINK
from meshcore._memory.streams import Contexts


class NodeInfo:
    """Of the node that has a handle."""

    def __init__(self, mesh: ActorMesh[Any]) -> None:
        self._runtime = runtime = view_of(mesh).runtime
        self.ref = runtime.remoting.ref
        bulk_transport = runtime.payloads.bulk_transport
        self.copier = bulk_transport.resources.copier

    @property
    def contexts(self) -> Contexts:
        """Those of the running code. It raises `UsageError` if that may not use this node."""
        return self._runtime.client.current_sender().contexts_now

    def start_service(self, name: str, actor: Actor) -> tuple[ActorMesh[Any], Callable[[], None]]:
        """A handle on it, and what stops it."""
        runtime, context = self._runtime, contextvars.copy_context()
        runtime.guard.check_usable()
        node_service = runtime.server.recipients[NODE_SERVICE]
        assert isinstance(node_service, ActorCell)
        context.run(node_var.set, node_service.node)
        context.run(contexts_var.set, None)
        context.run(priority_var.set, None)
        id = runtime.remoting.platform.new_id()
        cell = context.run(start_system_actor, runtime, id, name, actor)
        reason = ExitReason(ExitKind.CLOSED, "has ended")
        return cell.mesh, functools.partial(cell.stop, reason, drain=False)


class _Fetch(TerseCall):
    __slots__ = ("path",)

    def answered(self, subcall: SubCall, inbound: InboundPayload) -> None:
        buffers = inbound.buffers if isinstance(inbound, Bundle) else None
        self.path = buffers.path if buffers else LINK
        super().answered(subcall, inbound)


async def fetch(one: ActorMesh[Any], method: str, *args: object) -> tuple[Any, str]:
    """As `call_one`, with terse errors. It also gives the path by which the arrays came."""
    call = _Fetch(view_of(one).target, method, args, {})
    await call.run()
    return call.only_result(), call.path
