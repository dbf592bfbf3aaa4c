"""The heads of the messages between actors. Pickled values, if any, are in the body.

Where `bulk` is set, the body is a manifest of large data, with the pickle inside it.

A `Request` ends in exactly one of `Reply`, `Raised`, `Refused`, a place in `Notices.done`, or
the death of the node that had it (G2).
"""

import enum
from collections.abc import Sequence

import msgspec

from meshcore._actors.endpoints import Endpoint
from meshcore._base.address import NodeRef
from meshcore._base.config import Bulk


class Mode(enum.IntEnum):
    CALL = 0
    CAST = 1
    STREAM = 2


class Loss(enum.IntEnum):
    """What a refusal means for later messages to the same actor."""

    NONE = 0
    UNTIL_RESTART = 1
    FOR_GOOD = 2


class Ref(msgspec.Struct, frozen=True, array_like=True):
    """An actor or a port that lives in one node and is never restarted."""

    home: NodeRef
    id: int


# The ports in a message's values, and then the ids of the definitions that they name.
Attached = Sequence[Ref | int]


class MeshSpec(msgspec.Struct, frozen=True, array_like=True, weakref=True):
    """A mesh of actors as it was spawned. A handle is this, and a selection of its ranks."""

    id: int  # of the actor, in each of the processes
    name: str
    anchor: NodeRef
    sizes: dict[str, int]
    procs: Sequence[int]  # the rank of each actor's process
    endpoints: dict[str, Endpoint]
    window: int
    window_bytes: int
    grace: float
    keeper: Ref | None = None  # the supervisor
    restarts: bool = False  # whether a message to a failed rank should wait for its successor
    bulk: Bulk = "auto"


class _Message(msgspec.Struct, array_like=True, gc=False):
    pass


class Request(_Message, tag=0):
    id: int
    actor: int
    method: str
    mode: Mode
    arity: int
    keywords: Sequence[str]
    sender: int
    sender_name: str
    version: int  # of the sender's roster, which says which incarnation it meant
    express: bool  # part of a restart, so it passes where other messages are held
    attached: Attached = ()
    bulk: bool = False


class Reply(_Message, tag=1):
    id: int
    attached: Attached = ()
    bulk: bool = False


class Item(_Message, tag=2):
    id: int
    attached: Attached = ()
    bulk: bool = False


class Raised(_Message, tag=3):
    id: int
    attached: Attached = ()


class Refused(_Message, tag=4):
    id: int
    reason: str  # reads on from the actor's name: "was stopped"
    loss: Loss
    maybe_ran: bool = False


class Cancel(_Message, tag=5):
    id: int
    fate: str | None = None  # its sender's, if that is an actor that is stopping


class Notices(_Message, tag=6):
    """Small news about requests, gathered."""

    started: list[int]  # the sender has its room back
    done: list[int]  # a cast was handled, a stream has ended, or a cancellation has taken effect
    taken: list[int]  # the other way: the consumer has taken one of this stream's items


class Define(_Message, tag=7):
    """The body is a definition. `sharing` has the rules of this and the next three."""

    id: int


class Forget(_Message, tag=13):
    id: int


class Forgotten(_Message, tag=14):
    pass


class Apply(_Message, tag=15):
    ids: list[int]


class PortCount(_Message, tag=8):
    """`holder` has been sent a port's send end (+1), or has let one go (-1)."""

    port: int
    holder: NodeRef
    change: int


class Failed(_Message, tag=9):
    """To a supervisor. The body is the exception, if there was one."""

    keeper: int
    actor: int
    rank: int
    born: int
    reason: str
    fatal: bool  # whatever `on_failure` says
    attached: Attached = ()


class Slip(_Message, tag=11):
    """A value for a tray. Nothing answers it."""

    tray: int
    tag: int
    attached: Attached = ()
    bulk: bool = False


class Traced(_Message, tag=12):
    """The body is events for `Config.trace`."""


class Hop(msgspec.Struct, frozen=True, array_like=True):
    """One wait on the way round a possible deadlock. The least in a cycle is the one to raise."""

    priority: int
    node: str
    wait: int
    sentence: str


class Awaits(enum.IntEnum):
    """What a probe follows, which gives the meanings of its `request` and `count`."""

    HANDLER = 0  # a request, or 0 for room; how many the sender believes that it has in the mailbox
    READER = 1  # a stream; how many items its generator believes to be unread
    RESTART = 2  # nothing; the process of the actor that is held


class Probe(_Message, tag=10):
    id: int
    awaits: Awaits
    actor: int
    sender: int
    request: int
    count: int
    path: list[Hop]
    checked: int  # once the path is a cycle: how many hops have been seen for a second time


Message = (
    Request
    | Reply
    | Item
    | Raised
    | Refused
    | Cancel
    | Notices
    | Define
    | Forget
    | Forgotten
    | Apply
    | PortCount
    | Failed
    | Probe
    | Slip
    | Traced
)

encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Message).decode


def name_of_argument(index: int, arity: int, keywords: Sequence[str]) -> str:
    return f"argument {index + 1}" if index < arity else f"argument {keywords[index - arity]!r}"
