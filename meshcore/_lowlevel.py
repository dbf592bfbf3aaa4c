"""All that the libraries built on the core may use, besides the public names."""

from collections.abc import Sequence
from contextvars import Context
from types import FrameType
from typing import Any

from meshcore._actors.casts import Flush
from meshcore._actors.context import actor_var
from meshcore._actors.meshes import ActorMesh
from meshcore._actors.node import seams_var
from meshcore._actors.sending import Send
from meshcore._actors.streams import Stream
from meshcore._agent.agent import run_agent
from meshcore._agent.messages import Boot, decode_boot
from meshcore._base.address import Address, TcpAddress
from meshcore._base.config import check_number
from meshcore._base.errors import InvalidType, lone
from meshcore._base.loop import TASK_PREFIX, Signal, logger
from meshcore._procs.launcher import Local
from meshcore._procs.procs import ProcMesh
from meshcore._procs.worker import run_worker
from meshcore._transport.keys import Keyring
from meshcore._transport.seams import Seams

__all__ = [
    "TASK_PREFIX",
    "Address",
    "Boot",
    "Keyring",
    "Local",
    "Seams",
    "Signal",
    "TcpAddress",
    "actor_name",
    "check_number",
    "decode_boot",
    "describe_wait",
    "locate",
    "logger",
    "lone",
    "run_agent",
    "run_worker",
    "seams_var",
]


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


def describe_wait(frame: FrameType) -> str | None:
    """What a suspended frame waits for, if it is one of meshcore's that can say."""
    owner = frame.f_locals.get("self")
    if isinstance(owner, Stream):
        owner = owner._send
    return owner.describe_wait() if isinstance(owner, Send | Flush) else None
