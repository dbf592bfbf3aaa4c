"""The parts of one node, as a handle holds them, and the ways in which a handle finds them.

- `Runtime` is a record with no behaviour. A new feature goes in a part, or is a part of its own.
- Nothing in an earlier package looks inside it: each part is given only what it uses.
- A handle that arrives in a message belongs to the node that it arrives at. One that was unpickled
  in any other way belongs to the node in which it is first used.
"""

import msgspec

from meshcore._actors.client.client import Client
from meshcore._actors.handles.arrivals import Arrivals
from meshcore._actors.handles.inboxes import Inboxes
from meshcore._actors.model.context import enclosing_node
from meshcore._actors.portals.tokens import ENCLOSING
from meshcore._actors.server.server import Server
from meshcore._actors.wire.dispatcher import Dispatcher
from meshcore._actors.wire.guard import LoopGuard
from meshcore._actors.wire.payloads import Payloads
from meshcore._base.blocking import LoopToken
from meshcore._codec.values import current_unpacking
from meshcore._delivery.remoting import Remoting


class Runtime(msgspec.Struct, frozen=True, eq=False):
    remoting: Remoting
    guard: LoopGuard
    dispatcher: Dispatcher
    payloads: Payloads
    client: Client
    server: Server
    inboxes: Inboxes
    arrivals: Arrivals


def arriving_runtime() -> Runtime | None:
    """For a handle that is being unpickled, if it is in a message."""
    unpacking = current_unpacking()
    return unpacking.receiver if unpacking else None


def loop_of_runtime(runtime: Runtime | None) -> LoopToken:
    """That of a handle, which may not belong to any node yet."""
    return ENCLOSING if runtime is None else runtime.guard.loop


def enclosing_runtime(what: str) -> Runtime:
    runtime: Runtime = enclosing_node(what).runtime
    return runtime
