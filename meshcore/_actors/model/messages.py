"""The heads of the messages between actors. Pickled values, if any, are in the body.

- A `Request` ends in exactly one of `Result`, `Raised`, `Refused`, a place in `Acks.done`, or the
  death of the node that had it (G2).
- A message with values ends in `attached` and `bulk`, which only `wire.Payloads` sets.
  Where `bulk` is set, the body is a manifest of large data, with the pickle inside it.
- A head has to fit in one frame, so whatever a user can put in one has a limit.
"""

import enum
import math
from collections.abc import Sequence
from typing import Final

import msgspec

from meshcore._actors.endpoints import Endpoint
from meshcore._actors.model.states import Retryability
from meshcore._base.address import NodeRef
from meshcore._base.config import Bulk, Config
from meshcore._base.shape import Shape, in_block


class Mode(enum.IntEnum):
    CALL = 0
    CAST = 1
    STREAM = 2
    RESERVE = 3  # a slot, as `server.slots` explains


CALL, CAST, STREAM, RESERVE = Mode  # on Python 3.11, `Mode.CALL` takes as long as a function call


class Ref(msgspec.Struct, frozen=True, array_like=True):
    """An actor or a port that lives in one node and is never restarted."""

    home: NodeRef
    id: int


# The id of the system actor that every node has, through which others start and stop its actors.
NODE_SERVICE: Final = 1

# The ports in a message's values, and then the ids of the definitions that they name.
Attachments = Sequence[Ref | int]


class MeshSpec(msgspec.Struct, frozen=True, array_like=True, weakref=True):
    """A mesh of actors as it was spawned. A handle is this, and a selection of its ranks."""

    id: int  # of the actor, in each of the processes
    name: str
    seed_node: NodeRef
    sizes: dict[str, int]
    procs: Sequence[int]  # the rank of each actor's process
    endpoints: dict[str, Endpoint]
    window: int
    window_bytes: int
    grace: float
    supervisor: Ref | None = None  # a system actor or a port has none
    restarts: bool = False  # whether a message to a failed rank should wait for its successor
    bulk: Bulk = "auto"
    replica: int | None = None  # in a pool
    block: str = ""  # its `name=`
    fails_on_error: bool = False  # these two are its `Restart`'s
    hung_after: float | None = None
    has_collectives: bool = False  # see `server.holds`
    scope: str = ""  # of its counts
    number: int = 0  # by which its membership knows it, if it is supervised

    @property
    def full_name(self) -> str:
        return in_block(self.block, self.name)

    def endpoint(self, method: str) -> str:
        """As statistics and spans name it."""
        return f"{self.full_name}/{method}"

    def label(self, rank: int) -> str:
        """Such as `Trainer[dp=1, tp=0]`."""
        place = Shape(self.sizes).label(rank, self.replica) if self.sizes else ""
        return self.full_name + place


class Trace(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A place in one of OpenTelemetry's traces, as in W3C's headers."""

    id: bytes
    span: int
    flags: int
    state: str = ""
    baggage: dict[str, str] = {}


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
    version: int  # of the sender's membership, which says which incarnation it meant
    priority: bool  # part of a restart, so it passes where other messages are held
    needs_slot: bool = False  # it is refused, and not queued, if it cannot start at once
    has_driver: bool = False  # its first argument, which is given an `Invocation` and the rest
    is_collective: bool = False  # see `server.holds`
    trace: Trace | None = None
    is_last_try: bool = False  # see `server.slots`
    attached: Attachments = ()
    bulk: bool = False


class Result(_Message, tag=1):
    id: int
    attached: Attachments = ()
    bulk: bool = False


class Item(_Message, tag=2):
    id: int
    attached: Attachments = ()
    bulk: bool = False


class Raised(_Message, tag=3):
    id: int
    attached: Attachments = ()
    bulk: bool = False


class Refused(_Message, tag=4):
    id: int
    reason: str  # reads on from the actor's name: "was stopped"
    retryability: Retryability
    maybe_ran: bool = False


class Cancel(_Message, tag=5):
    id: int
    exit_reason: str | None = None  # its sender's, if that is an actor that is stopping


class AllEnded(_Message, tag=16):
    """Every rank's part of a collective request is over."""

    id: int


class Acks(_Message, tag=6):
    """Small news about requests, gathered."""

    started: list[int]  # the sender has its room back
    done: list[int]  # a cast was handled, a stream has ended, or a cancellation has taken effect
    taken: dict[int, int]  # the other way: how many more of each stream's items have been read


class Define(_Message, tag=7):
    """The body is a definition. `sharing` has the rules of this and the next three."""

    id: int


class Forget(_Message, tag=13):
    id: int


class Forgotten(_Message, tag=14):
    id: int


class Apply(_Message, tag=15):
    ids: list[int]


class PortCount(_Message, tag=8):
    """`holder` has been sent a port's send end (+1), or has let one go (-1)."""

    port: int
    holder: NodeRef
    change: int


class Failed(_Message, tag=9):
    """To a supervisor. The body is the exception, if there was one."""

    supervisor: int
    actor: int
    rank: int
    generation: int
    reason: str
    fatal: bool  # whatever `on_failure` says
    is_answered: bool = False  # it is a handler's exception, which its caller is sent too
    attached: Attachments = ()
    bulk: bool = False


class Push(_Message, tag=11):
    """A value for an inbox. Nothing answers it."""

    inbox: int
    tag: int
    attached: Attachments = ()
    bulk: bool = False


class Traced(_Message, tag=12):
    """The body is events for `Config.trace`."""


class EndedSpans(_Message, tag=17):
    """The body is spans, for the provider of the owner or of its owner."""


class Hop(msgspec.Struct, frozen=True, array_like=True):
    """One wait on the way round a possible deadlock. The least in a cycle is the one to raise."""

    kind: int  # a `WaitKind`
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
    | Result
    | Item
    | Raised
    | Refused
    | Cancel
    | AllEnded
    | Acks
    | Define
    | Forget
    | Forgotten
    | Apply
    | PortCount
    | Failed
    | Probe
    | Push
    | Traced
    | EndedSpans
)

WithPayload = Request | Result | Item | Raised | Failed | Push

encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Message).decode


def spec_of_one(ref: Ref, name: str, endpoints: dict[str, Endpoint], config: Config) -> MeshSpec:
    """A system actor or a port, as a mesh."""
    window = config.window, config.window_bytes
    return MeshSpec(ref.id, name, ref.home, {}, (0,), endpoints, *window, grace=math.inf)


def name_of_argument(index: int, arity: int, keywords: Sequence[str]) -> str:
    return f"argument {index + 1}" if index < arity else f"argument {keywords[index - arity]!r}"
