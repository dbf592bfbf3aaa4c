"""What `meshcore ps` and `meshcore why` learn of a job."""

import enum
from collections.abc import Iterator, Sequence

import msgspec

from meshcore._base.address import NodeRef
from meshcore._base.waits import Waiting


class ReportRequest(msgspec.Struct, frozen=True):
    patience: float = 15.0
    with_stacks: bool = False  # and waits, which is most of the work
    with_siblings: bool = True


class Frame(msgspec.Struct, frozen=True, array_like=True, gc=False):
    file: str
    line: int
    function: str
    source: str
    is_library: bool  # Python's own, or an installed package


class Activity(msgspec.Struct, array_like=True, gc=False):
    """A running handler, with the tasks that it has started; or some other task or thread."""

    handler: str | None = None
    age: float | None = None
    request: tuple[str, int] | None = None  # its sender's node, and its number there
    is_serial: bool = False
    blocks_loop: bool = False
    stack: list[Frame] = []  # outermost first, and none of them the runtime's
    waits: list[Waiting] = []
    other_stacks: list[list[Frame]] = []  # of more tasks that it waits for, in the user's own code


class ActorReport(msgspec.Struct):
    id: int
    rank: int
    mesh: str
    label: str
    state: str
    is_system: bool = False
    mailbox: int = 0
    activities: list[Activity] = []


class ProcessState(enum.StrEnum):
    RUNNING = "running"
    BUSY = "busy"  # its loop is blocked
    SILENT = "holds the GIL"
    STOPPED = "stopped"
    STARTING = "starting"
    DEAD = "dead"
    UNKNOWN = "unknown"


class ProcessReport(msgspec.Struct):
    ref: NodeRef
    state: ProcessState
    label: str = "owner"
    detail: str = ""  # reads on from the label
    memory: int | None = None  # resident bytes
    actors: list[ActorReport] = []  # the program among them, as actor 0
    names: list[str] = []  # for `lookup`
    unanswered: list[tuple[str, int, int]] = []  # node, actor, and how many of our messages it has
    queues: list[tuple[str, int]] = []  # for whom, and how many of its requests wait for a slot
    leaders: list[str] = []  # of the blocks that it has open
    siblings: list[NodeRef] = []  # all the ranks of its `join`
    hosts: "list[HostReport]" = []  # what those two lead to


class HostReport(msgspec.Struct):
    name: str
    processes: list[ProcessReport] = []
    trouble: str = ""  # why nothing is known of it


def processes_in(hosts: Sequence[HostReport]) -> Iterator[ProcessReport]:
    """However deeply nested."""
    for host in hosts:
        for process in host.processes:
            yield process
            yield from processes_in(process.hosts)
