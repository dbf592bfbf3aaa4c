"""All that the libraries built on the core may use, besides the public names."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import Context
from typing import TYPE_CHECKING, Any, TypeVar

from meshcore._actors.callers import Caller, current_caller
from meshcore._actors.context import actor_var, current_actor
from meshcore._actors.meshes import ActorMesh, StartedCall, enclosing_node
from meshcore._actors.messages import Ref
from meshcore._actors.node import Node, check_node, current_seams, open_bystander, seams_var
from meshcore._actors.portals.base import Cancelled
from meshcore._actors.threads import Job
from meshcore._actors.trays import Courier, Sealed, Tray
from meshcore._actors.turns import Turn
from meshcore._actors.visits import find_endpoint, identify, visit, with_casts_unstarted
from meshcore._actors.wrappers import ByReference, PackedError
from meshcore._agent.agent import run_agent
from meshcore._agent.messages import Boot, decode_boot
from meshcore._agent.output import LineReader, MemoryPipe, describe_exit, watch
from meshcore._agent.processes import OutputPipe
from meshcore._agent.survey.jobs import Listing, find_jobs
from meshcore._agent.survey.reports import (
    Activity,
    ActorReport,
    HostReport,
    ProcessReport,
    ProcessState,
    Wish,
    processes_in,
)
from meshcore._agent.survey.stacks import is_runtime, thread_frames
from meshcore._agent.template import kill_session
from meshcore._base.address import Address, NodeRef, TcpAddress, parse_address, parse_tcp_address
from meshcore._base.block import Block
from meshcore._base.config import Config, as_whole, check_number, config_or
from meshcore._base.errors import (
    CausedError,
    InvalidType,
    InvalidValue,
    barrier_timeout,
    leaves,
    lone,
    summarize,
)
from meshcore._base.loop import (
    TASK_PREFIX,
    Signal,
    is_cancelled,
    logger,
    native,
    no_stray_cancellation,
    split_cancellation,
    start_protected,
    stray_cancellation,
)
from meshcore._base.release import RELEASE
from meshcore._base.shape import MAX_SIZE as MAX_RANKS
from meshcore._base.shape import Shape
from meshcore._base.waits import Awaited, Waiting, find_wait, name_ranks
from meshcore._codec.values import Parcel
from meshcore._delivery.post import Post
from meshcore._memory.flat import Outline, flatten, is_array, is_on_gpu, rebuild
from meshcore._memory.gpu import Contexts, current_contexts
from meshcore._memory.pipes import PipeName, PipeReader, PipeWriter
from meshcore._memory.probes import GpuProbe, Missing, describe_gpus, describe_ucx, turn_over_on_gpu
from meshcore._procs.console import Terminal, terminal_var
from meshcore._procs.launcher import MAX_HOSTS, Local
from meshcore._procs.looking import node_at, survey, survey_own, whereabouts
from meshcore._procs.main import run_template
from meshcore._procs.procs import ProcMesh
from meshcore._procs.worker import run_worker
from meshcore._transport.dial import LAST_WORD, Deadline, Dialler
from meshcore._transport.interfaces import own_addresses
from meshcore._transport.keys import Keyring, shared_key
from meshcore._transport.listening import listen, resolve
from meshcore._transport.pump import Pump
from meshcore._transport.seams import Seams
from meshcore._transport.sockets import SocketConnection, host_identity

if TYPE_CHECKING:
    from meshcore._procs.joined import Joiner

__all__ = [
    "LAST_WORD",
    "MAX_HOSTS",
    "MAX_RANKS",
    "RELEASE",
    "TASK_PREFIX",
    "Activity",
    "ActorReport",
    "Address",
    "Awaited",
    "Block",
    "Boot",
    "ByReference",
    "Caller",
    "Cancelled",
    "CausedError",
    "Contexts",
    "Courier",
    "Deadline",
    "Dialler",
    "GpuProbe",
    "HostReport",
    "InvalidType",
    "InvalidValue",
    "Job",
    "Keyring",
    "LineReader",
    "Listing",
    "Local",
    "MemoryPipe",
    "Missing",
    "NodeRef",
    "Outline",
    "OutputPipe",
    "PackedError",
    "Parcel",
    "PipeName",
    "PipeReader",
    "PipeWriter",
    "ProcessReport",
    "ProcessState",
    "Pump",
    "Ref",
    "Sealed",
    "Seams",
    "Shape",
    "Signal",
    "SocketConnection",
    "StartedCall",
    "TcpAddress",
    "Terminal",
    "Tray",
    "Turn",
    "Waiting",
    "Wish",
    "actor_name",
    "as_whole",
    "awaited",
    "barrier_timeout",
    "check_node",
    "check_number",
    "config_or",
    "current_actors_fate",
    "current_caller",
    "current_contexts",
    "current_scheduler",
    "current_seams",
    "decode_boot",
    "describe_exit",
    "describe_gpus",
    "describe_ucx",
    "enclosing_node",
    "find_endpoint",
    "find_jobs",
    "find_wait",
    "flatten",
    "host_identity",
    "identify",
    "is_array",
    "is_cancelled",
    "is_current_actor",
    "is_on_gpu",
    "is_runtime",
    "kill_session",
    "leaves",
    "listen",
    "locate",
    "logger",
    "lone",
    "name_ranks",
    "native",
    "new_turn",
    "no_stray_cancellation",
    "node_at",
    "open_bystander",
    "open_joiner",
    "open_tray",
    "own_addresses",
    "pack_error",
    "parse_address",
    "parse_tcp_address",
    "post_of",
    "processes_in",
    "rebuild",
    "resolve",
    "run_agent",
    "run_blocking",
    "run_on_own_thread",
    "run_template",
    "run_worker",
    "seams_var",
    "shared_key",
    "split_cancellation",
    "start_protected",
    "stray_cancellation",
    "summarize",
    "survey",
    "survey_own",
    "terminal_var",
    "thread_frames",
    "turn_over_on_gpu",
    "visit",
    "watch",
    "whereabouts",
    "with_casts_unstarted",
]

T = TypeVar("T")


def pack_error(
    error: BaseException, to: ActorMesh[Any] | None = None, *, within: str = ""
) -> PackedError:
    """For a message from the current actor, or one `to` a mesh. `within` follows its place."""
    exchange = current_actor()._runner.exchange if to is None else to._bound
    return PackedError.pack(exchange, error, within)


async def run_on_own_thread(fn: Callable[[], T]) -> T:
    """On the current actor's thread, which it is given if it has none. Cancelling it waits."""
    return await current_actor()._runner.thread.run(fn)


def current_scheduler() -> Callable[[Callable[[], object]], None]:
    """How the current actor's thread has a callback run on the loop."""
    return current_actor()._runner.exchange.call_soon


def new_turn(on_wanted: Callable[[], object]) -> Turn:
    """In the current actor."""
    return current_actor()._runner.handlers.new_turn(on_wanted)


def open_tray(
    on_slip: Callable[[int, Sealed], object], meshes: Sequence[ActorMesh[Any]] = ()
) -> Tray:
    """In the node that has these handles, or else in the current actor's."""
    if not meshes:
        return Tray(current_actor()._runner.exchange, on_slip)
    if any(mesh._bound is not meshes[0]._bound for mesh in meshes):
        raise InvalidValue("these actors belong to different nodes; give their blocks one node=")
    return Tray(meshes[0]._bound, on_slip, meshes[0]._spec.bulk)


def current_actors_fate() -> str | None:
    """Why it is stopping, if it is. It reads on from the actor's name."""
    fate = current_actor()._runner.fate
    return fate[0] if fate else None


def is_current_actor(one: ActorMesh[Any]) -> bool:
    actor = actor_var.get()
    return actor is not None and identify(actor.mesh[actor.rank])[0] == identify(one)[0]


def open_joiner(
    rank: int, size: int, seams: Seams, config: Config
) -> AbstractAsyncContextManager["Joiner"]:
    from meshcore._procs import joined  # few programs need it, and every process imports this

    return joined.open_joiner(rank, size, seams, config)


def post_of(node: Node) -> Post:
    return node._exchange.post


async def run_blocking(node: Node, fn: Callable[[], T]) -> T:
    """On a new thread, which runs on if this is cancelled."""
    return await node._exchange.freight.depot.mover.run_blocking(fn)


def awaited(mesh: ActorMesh[Any], ranks: Iterable[int]) -> list[Awaited]:
    """Some ranks of a handle, for a `Waiting`."""
    return [Awaited(mesh._spec.id, rank=mesh._selection.ranks[rank]) for rank in ranks]


def locate(mesh: ActorMesh[Any] | ProcMesh) -> tuple[str, Sequence[int]]:
    """The id of a handle's anchor, and the rank under that anchor of each of its processes."""
    if isinstance(mesh, ProcMesh):
        return mesh._anchor, mesh._selection.ranks
    if isinstance(mesh, ActorMesh):
        return mesh._spec.anchor.id, [mesh._spec.procs[rank] for rank in mesh._selection.ranks]
    raise InvalidType(f"expected a mesh of actors or processes, not {mesh!r}")


def actor_name(context: Context) -> str | None:
    """The actor that a task with this context belongs to."""
    actor = context.get(actor_var)
    return actor._runner.sender.name if actor else None
