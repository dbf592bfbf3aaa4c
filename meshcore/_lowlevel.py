"""All that a library may use of the actor core, besides the public names.

The store, the barrier, graphs, the shuffle, pools and weights are written against this alone, so
the core can change under them. No type here shows a node's `Runtime`. A library may also use
`_base` and `_memory`, which know nothing of actors.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from meshcore._actors.client.pooled import Routing, WatchedCall
from meshcore._actors.handles.inboxes import Inbox, InboxSender, OnPush
from meshcore._actors.handles.library import MeshInfo, StartedCall, run_in_actor
from meshcore._actors.handles.lockstep import lead
from meshcore._actors.handles.meshes import ActorMesh, view_of
from meshcore._actors.handles.replicas import ReplicaSet
from meshcore._actors.handles.sealing import Sealer
from meshcore._actors.handles.wrappers import ByReference, Packed, PackedError
from meshcore._actors.model.context import actor_var
from meshcore._actors.model.messages import Ref
from meshcore._actors.model.spans import carry_trace
from meshcore._actors.node import check_node, resolve_node
from meshcore._actors.platform import current_keyring, current_platform
from meshcore._actors.portals.base import Cancelled
from meshcore._actors.portals.threads import Job, thread_context
from meshcore._actors.portals.tokens import RunningLoop, loop_for
from meshcore._actors.running import cell
from meshcore._actors.running.callers import Caller, RollCall, current_caller
from meshcore._actors.running.services import NodeInfo, fetch
from meshcore._actors.server.invoker import Invocation
from meshcore._actors.server.permits import SerialPermit
from meshcore._actors.wire.payloads import InboundPayload
from meshcore._base.config import Bulk
from meshcore._base.errors import InvalidValue
from meshcore._codec.extraction import LARGE
from meshcore._codec.values import Payload
from meshcore._delivery.bulk.messages import CUDA_IPC, SHM, UCX
from meshcore._delivery.bulk.resources import no_bytes
from meshcore._loans.buffers import Buffers, open_buffers
from meshcore._loans.wrappers import is_dtensor, note_write, unwrap
from meshcore._native.cuda import Device
from meshcore._procs.blocks import MAX_PER_HOST, as_block
from meshcore._procs.placement import Env
from meshcore._procs.plans import Folder, Modules, OnNotice, Plan
from meshcore._procs.remote_agent import Health
from meshcore._procs.replicas import Deployment, Replica, ReplicaHosts, open_replica_hosts

__all__ = [  # noqa: RUF022
    # The running actor
    "current_cell",
    "current_exit_reason",
    "current_caller",
    "Caller",
    "SerialPermit",
    "Job",
    "Cancelled",
    # Other actors
    "MeshInfo",
    "run_in_actor",
    "StartedCall",
    "RollCall",
    "check_node",
    "resolve_node",
    "current_platform",
    "current_keyring",
    # Blocking forms, with `_base.blocking`
    "loop_for",
    "RunningLoop",
    # Values
    "open_inbox",
    "Inbox",
    "InboxSender",
    "Ref",
    "Payload",
    "InboundPayload",
    "Packed",
    "pack_error",
    "PackedError",
    "ByReference",
    "new_sealer",
    "Sealer",
    # Weights
    "NodeInfo",
    "fetch",
    "open_buffers",
    "Buffers",
    "Device",
    "unwrap",
    "is_dtensor",
    "note_write",
    "SHM",
    "CUDA_IPC",
    "UCX",
    "no_bytes",
    # Pools
    "Plan",
    "Env",
    "Folder",
    "Modules",
    "OnNotice",
    "as_block",
    "Health",
    "MAX_PER_HOST",
    "open_replica_hosts",
    "ReplicaHosts",
    "Replica",
    "Deployment",
    "ReplicaSet",
    "Routing",
    "WatchedCall",
    "Invocation",
    "lead",
    "thread_context",
    "carry_trace",
]

T = TypeVar("T")


class Cell(Protocol):
    """The running actor."""

    def call_soon(self, callback: Callable[[], object]) -> None:
        """How its thread has something done on the loop."""

    async def run_on_own_thread(self, fn: Callable[[], T]) -> T: ...

    def new_permit(self, on_wanted: Callable[[], object]) -> SerialPermit: ...


def current_cell() -> Cell:
    """Raises `UsageError` outside any actor."""
    return cell.current_cell()


def current_exit_reason() -> str | None:
    """Why the actor is stopping, if there is one and it is. It reads on from the actor's name."""
    current = actor_var.get()
    reason = current.identity.exit_reason if current else None
    return reason.text if reason else None


def open_inbox(
    on_push: OnPush, meshes: Sequence[ActorMesh[Any]] = (), *, keeps: int = LARGE
) -> Inbox:
    """In the node that has these handles, or else in the current actor's.

    `keeps` is how many bytes of a value's arrays stay in its pickle, unless `Config.bulk` is set.
    """
    views = [view_of(mesh) for mesh in meshes]
    runtime = views[0].runtime if views else cell.current_cell().runtime
    if any(view.runtime is not runtime for view in views):
        raise InvalidValue("these actors belong to different nodes; give their blocks one node=")
    bulk: Bulk = views[0].spec.bulk if views else "auto"
    return Inbox(runtime.inboxes, runtime.client.current_sender(), on_push, bulk, keeps)


def new_sealer() -> Sealer:
    """For the current actor."""
    return Sealer(cell.current_cell().runtime)


def pack_error(
    error: BaseException, to: ActorMesh[Any] | None = None, *, within: str = ""
) -> PackedError:
    """For a message from the current actor, or one `to` a mesh. `within` follows its place."""
    runtime = cell.current_cell().runtime if to is None else view_of(to).runtime
    return PackedError.pack(runtime, error, within)
