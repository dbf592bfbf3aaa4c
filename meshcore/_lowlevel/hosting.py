"""For whatever starts agents and workers: the launchers, and the simulator."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from meshcore._actors.meshes import ActorMesh
from meshcore._actors.node import Node, seams_var
from meshcore._agent.agent import run_agent
from meshcore._agent.descendants import kill_session
from meshcore._agent.messages import Boot, decode_boot
from meshcore._agent.output import LineReader, MemoryPipe, describe_exit, watch
from meshcore._agent.processes import OutputPipe
from meshcore._base.address import NodeRef
from meshcore._base.config import config_or
from meshcore._base.errors import InvalidType
from meshcore._base.release import RELEASE
from meshcore._base.shape import MAX_SIZE as MAX_RANKS
from meshcore._delivery.post import Post
from meshcore._native.linux import SYS_PIDFD_OPEN, pidfd_open, pidfd_send_signal
from meshcore._procs.joined import open_joiner
from meshcore._procs.launcher import MAX_HOSTS
from meshcore._procs.main import run_template
from meshcore._procs.procs import ProcMesh
from meshcore._procs.worker import run_worker
from meshcore._protocol.handshake import VERSION as PROTOCOL
from meshcore._transport.certificates import Certificates
from meshcore._transport.connections import SocketConnection
from meshcore._transport.interfaces import own_addresses
from meshcore._transport.keys import Keyring, shared_key
from meshcore._transport.seams import Seams
from meshcore._transport.sockets import host_identity
from meshcore._transport.tls import TlsConnection

__all__ = [
    "MAX_HOSTS",
    "MAX_RANKS",
    "PROTOCOL",
    "RELEASE",
    "SYS_PIDFD_OPEN",
    "Boot",
    "Certificates",
    "Keyring",
    "LineReader",
    "MemoryPipe",
    "NodeRef",
    "OutputPipe",
    "Seams",
    "SocketConnection",
    "TlsConnection",
    "config_or",
    "decode_boot",
    "describe_exit",
    "host_identity",
    "kill_session",
    "locate",
    "open_joiner",
    "own_addresses",
    "pidfd_open",
    "pidfd_send_signal",
    "post_of",
    "run_agent",
    "run_blocking",
    "run_template",
    "run_worker",
    "seams_var",
    "shared_key",
    "watch",
]

T = TypeVar("T")


def post_of(node: Node) -> Post:
    return node._exchange.post


async def run_blocking(node: Node, fn: Callable[[], T]) -> T:
    """On a new thread, which runs on if this is cancelled."""
    return await node._exchange.freight.depot.mover.run_blocking(fn)


def locate(mesh: ActorMesh[Any] | ProcMesh) -> tuple[str, Sequence[int]]:
    """The id of a handle's anchor, and the rank under that anchor of each of its processes."""
    if isinstance(mesh, ProcMesh):
        return mesh._anchor, mesh._selection.ranks
    if isinstance(mesh, ActorMesh):
        return mesh._spec.anchor.id, [mesh._spec.procs[rank] for rank in mesh._selection.ranks]
    raise InvalidType(f"expected a mesh of actors or processes, not {mesh!r}")
