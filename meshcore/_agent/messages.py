"""What an agent is told and what it says, and the log records that a worker sends its owner."""

import os
from collections.abc import Callable, Mapping

import msgspec

from meshcore._agent.interpreter import Script
from meshcore._base.address import NodeRef
from meshcore._base.config import Config
from meshcore._delivery.peer import Peer
from meshcore._protocol.castplan import Layout, Position
from meshcore._protocol.frames import AGENT
from meshcore._transport.keys import Keyring
from meshcore._transport.platform import Platform


def output_window(hosts: int) -> int:
    """How much of one host's stdout, or of its stderr, may be waiting to be printed (G7)."""
    return max((16 << 20) // hosts, 256 << 10)


class Boot(msgspec.Struct):
    """What a new agent or worker needs in order to open its node. It holds the key."""

    id: str
    keyring: Keyring
    config: Config
    owner: NodeRef
    tcp_host: str | None
    host: str
    hostname: str
    script: Script = Script()
    preload: tuple[str, ...] = ()
    inherited_path: list[bytes] | None = None  # for a guest: that of the script at `open_hosts`
    rank: int = 0  # these three are for a worker
    agent: NodeRef | None = None
    leader: NodeRef | None = None

    def ref(self, platform: Platform) -> NodeRef:
        return NodeRef(self.id, self.host, self.hostname, platform.pid, leader=self.leader)


class _Message(msgspec.Struct, array_like=True, tag=True):
    pass


class Register(_Message):
    """From the owner, first of all, and again when a host that it has to know of is replaced."""

    leader: NodeRef
    hosts: int
    position: Position | None  # unless it is a leader that runs no workers
    layout: Layout | None  # for the leader alone, since it is as long as there are hosts


class NewWorker(msgspec.Struct, array_like=True):
    rank: int
    incarnation: int
    env: dict[bytes, bytes]
    neighbours: int  # how many of the block's workers share its machine, itself included
    label: str
    hung_after: float | None  # for as long as it has no actor with a limit of its own


class Start(_Message):
    workers: list[NewWorker]


class Kill(_Message):
    rank: int


class Release(_Message):
    """The worker at that rank has gone, and is to have no successor. That frees its GPUs."""

    rank: int


class Signalled(_Message):
    """To the owner: this host has had that notice. From the owner: so have I."""

    number: int
    age: float = 0  # a busy owner is late to say so


class Terminate(_Message):
    """To a worker, which is to stop in good order."""

    reason: str  # reads on from an actor's name


class Watch(_Message):
    """From a worker, about an actor that is under `Restart(hung_after=)`."""

    actor: int
    seconds: float


class Dismiss(_Message):
    guest: str


class FindPort(_Message):
    """Gives a free `TcpAddress`."""


class Preload(_Message):
    """Gives `None` once workers can begin with `Boot.preload` imported, under that environment."""

    env: dict[bytes, bytes]


class Describe(_Message):
    """Gives `Resources`."""


class Claim(_Message):
    """Gives each rank's GPUs, as their names by position. A rank that has some keeps them."""

    ranks: dict[int, list[int]]  # with the positions that it had on a host that it has left
    amount: float  # for each
    holder: str


class CountRoom(_Message):
    """Gives how many more processes could each claim that amount."""

    amount: float


class StartGuest(_Message):
    """Gives the `NodeRef` of a new agent in this one's process, for another block."""

    guest: str
    boot: bytes


class WaitForGuest(_Message):
    """Gives how it ended, once its workers have."""

    guest: str


Question = FindPort | Preload | Describe | Claim | CountRoom | StartGuest | WaitForGuest


class Ask(_Message):
    id: int
    question: Question


class Answer(_Message):
    id: int
    value: bytes
    refusal: str = ""


class Flush(_Message):
    """The agent sends it back, behind all the output that it has read."""


class FlushTree(_Message):
    """For the agent and all below it, which answer with `Flushed`."""

    number: int


class Flushed(_Message):
    """It comes behind the statistics of those hosts."""

    number: int
    hosts: list[int]  # the bounds of a `RankSet`
    outputs: dict[int, int]  # how many times each has sent the owner `Output`, if it has


class Output(_Message):
    rank: int
    is_stderr: bool
    lines: bytes  # whole ones, but for one that is being redrawn

    @property
    def cost(self) -> int:
        """What it takes to hold it."""
        return len(self.lines) + 1024


class Printed(_Message):
    """The owner has room again for `Output` of that cost."""

    is_stderr: bool
    cost: int


class Logged(_Message):
    """A log record, for one of the owner's handlers. It may come twice, by two nodes."""

    leader: str
    worker: str
    number: int
    handler: int
    record: bytes
    wants_answer: bool = False


class Handled(_Message):
    """The answer to `Logged`: the records up to that one have been written."""

    number: int


class Counted(_Message):
    """Statistics, on their way to the owner. Those with one key are to be added up."""

    rows: dict[tuple[str, tuple[str, str, int]], float]
    is_last: bool = False  # of a worker that has been told to exit


class Suspended(_Message):
    rank: int


class Hello(_Message):
    """From a worker, once it listens."""


class Heartbeat(_Message):
    """From the leader, or passed on from it."""


class Alive(_Message):
    """The answer to that."""

    hosts: list[int]  # the bounds of a `RankSet`


Message = (
    Register
    | Start
    | Kill
    | Release
    | Signalled
    | Terminate
    | Watch
    | Dismiss
    | Ask
    | Answer
    | Flush
    | FlushTree
    | Flushed
    | Output
    | Printed
    | Logged
    | Handled
    | Counted
    | Suspended
    | Hello
    | Heartbeat
    | Alive
)

encode = msgspec.msgpack.encode
decode = msgspec.msgpack.Decoder(Message).decode
decode_boot = msgspec.msgpack.Decoder(Boot).decode


def tell(peer: Peer, message: Message) -> None:
    peer.send(AGENT, b"", encode(message))


def listen(peer: Peer, on_message: Callable[[Message], None]) -> None:
    """To that one peer, whatever its node does with those of others."""
    peer.handlers = {**peer.handlers, AGENT: lambda _, head, body: on_message(decode(body))}


def decode_env(env: Mapping[bytes, bytes]) -> dict[str, str]:
    return {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
