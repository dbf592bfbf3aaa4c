"""All that the libraries built on the core may use, besides the public names.

Here is what any of them may need: errors, deadlines, dialling, tasks, and the current actor. The
rest is by trade, in `dataflow`, `hosting` and `looking`, so that no process imports all of it.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from meshcore._actors.callers import Caller, current_caller, current_callers_fate
from meshcore._actors.context import actor_var, current_actor, node_var
from meshcore._actors.meshes import ActorMesh, StartedCall, enclosing_node
from meshcore._actors.node import check_node, current_seams
from meshcore._actors.wrappers import ByReference, PackedError
from meshcore._base.address import Address, TcpAddress, parse_address, parse_tcp_address
from meshcore._base.block import Block
from meshcore._base.config import as_whole, check_number, config_or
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
    Signal,
    cancellations,
    has_changed,
    is_cancelled,
    logger,
    native,
    no_stray_cancellation,
    sleep_awake,
    split_cancellation,
    start_protected,
    stray_cancellation,
)
from meshcore._base.shape import Shape
from meshcore._base.waits import Awaited, Waiting, name_ranks
from meshcore._procs.launcher import Local
from meshcore._protocol.handshake import Service
from meshcore._transport.backlog import BYTES_PER_TURN, Backlog, send_some
from meshcore._transport.dial import LAST_WORD, Deadline, Dialler
from meshcore._transport.gate import Gate, Proved
from meshcore._transport.keys import Keyring, shared_key
from meshcore._transport.listening import listen, resolve
from meshcore._transport.pump import Pump
from meshcore._transport.seams import Seams

__all__ = [
    "BYTES_PER_TURN",
    "LAST_WORD",
    "Address",
    "Awaited",
    "Backlog",
    "Block",
    "ByReference",
    "Caller",
    "CausedError",
    "Deadline",
    "Dialler",
    "Gate",
    "InvalidType",
    "InvalidValue",
    "Local",
    "PackedError",
    "Proved",
    "Pump",
    "Seams",
    "Service",
    "Shape",
    "Signal",
    "StartedCall",
    "TcpAddress",
    "Waiting",
    "as_whole",
    "awaited",
    "barrier_timeout",
    "cancellations",
    "check_node",
    "check_number",
    "config_or",
    "current_actors_fate",
    "current_caller",
    "current_callers_fate",
    "current_keyring",
    "current_scheduler",
    "current_seams",
    "enclosing_node",
    "has_changed",
    "is_cancelled",
    "leaves",
    "listen",
    "logger",
    "lone",
    "name_ranks",
    "native",
    "no_stray_cancellation",
    "pack_error",
    "parse_address",
    "parse_tcp_address",
    "resolve",
    "run_on_own_thread",
    "send_some",
    "sleep_awake",
    "split_cancellation",
    "start_protected",
    "stray_cancellation",
    "summarize",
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


def current_keyring(seams: Seams) -> Keyring:
    """The enclosing node's. Outside any, one that leaves only the key that programs share."""
    if node := node_var.get():
        return node._exchange.post.keyring
    if seams.keyring is None:
        shared_key()  # a key file that cannot be used is better heard of now
    return seams.keyring or Keyring.generate()


def current_scheduler() -> Callable[[Callable[[], object]], None]:
    """How the current actor's thread has a callback run on the loop."""
    return current_actor()._runner.exchange.call_soon


def current_actors_fate() -> str | None:
    """Why it is stopping, if there is one and it is. It reads on from the actor's name."""
    actor = actor_var.get()
    return actor._runner.sender.fate if actor else None


def awaited(mesh: ActorMesh[Any], ranks: Iterable[int]) -> list[Awaited]:
    """Some ranks of a handle, for a `Waiting`."""
    return [Awaited(mesh._spec.id, rank=mesh._selection.ranks[rank]) for rank in ranks]
