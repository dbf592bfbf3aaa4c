"""The seams: everything that the runtime asks of the operating system.

Nothing above the implementations of these classes touches a socket, a process or a thread, so
replacing them runs the same runtime somewhere else. The names are public for annotations. Their
methods are not, so start agents in a way of your own with `meshcore.launch.Command`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, Protocol

import anyio

from meshcore._base.address import Address, TcpAddress
from meshcore._base.config import Config
from meshcore._base.errors import MeshError

__all__ = ["Launcher", "Network", "ProcessStarter", "ThreadRunner"]


class Readable(ABC):
    """A source of bytes that never blocks."""

    @abstractmethod
    def receive_nowait(self) -> bytes | None:
        """Some bytes, `b""` at the end, or `None` if there are none yet. May raise `OSError`."""

    @abstractmethod
    async def wait_readable(self) -> None: ...

    async def receive(self) -> bytes:
        while True:
            await self.wait_readable()
            if (data := self.receive_nowait()) is not None:
                return data


class Connection(Readable):
    """A byte stream in both directions."""

    # While only part of a TLS record has come, a number that no other record has had. Otherwise 0.
    unfinished_record = 0

    @abstractmethod
    def send_nowait(self, data: bytes | memoryview) -> int:
        """Hand over as much as there is room for, and say how much. May raise `OSError`."""

    @abstractmethod
    def receive_into_nowait(self, room: memoryview) -> int | None:
        """As `receive_nowait`, but it gives how many bytes it has put into `room`."""

    @abstractmethod
    async def wait_writable(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    async def secure(self, *, dialler: bool) -> bytes:
        """Begin TLS, if this connection is to have it. May raise `OSError`.

        It gives 32 bytes that the two ends have alike, unless somebody between them can read.
        """
        return bytes(32)

    async def send_all(self, data: bytes | memoryview) -> None:
        while data := data[self.send_nowait(data) :]:
            await self.wait_writable()


class Listener(ABC):
    address: Address

    @abstractmethod
    async def accept(self) -> Connection: ...

    @abstractmethod
    def close(self) -> None: ...


class Selector(ABC):
    """Watches all of a node's connections at once."""

    can_poll = True  # whether its node may spin on it

    @abstractmethod
    def register(self, connection: Connection, on_readable: Callable[[], object]) -> None: ...

    @abstractmethod
    def unregister(self, connection: Connection) -> None: ...

    @abstractmethod
    def dispatch(self) -> bool:
        """Run the callback of each readable connection, and say whether there was one."""

    @abstractmethod
    async def wait(self) -> None:
        """Return once some connection is readable."""

    @abstractmethod
    def close(self) -> None: ...


class Network(ABC):
    """Connects and listens. It raises `OSError` as the socket module does."""

    @abstractmethod
    async def resolve(self, address: TcpAddress) -> Sequence[TcpAddress]:
        """Every numeric address of a name."""

    @abstractmethod
    async def connect(self, address: Address) -> Connection:
        """One attempt, on a Unix or numeric address."""

    @abstractmethod
    def listen(self, address: Address) -> Listener: ...

    @abstractmethod
    def selector(self) -> Selector: ...


class Pipe(Protocol):
    """Any process on its host can write to it. Each of these may be used on any thread."""

    name: Any  # it can be pickled

    def write(self, packet: bytes, /) -> object:
        """Up to PIPE_BUF bytes. It is true if there was room: all of them go, or none."""

    def read_into(self, room: memoryview, /) -> int | None:
        """What there is, which may be nothing."""

    def is_readable(self) -> object: ...

    def block(self) -> object:
        """As `wait`, for a thread."""

    async def wait(self) -> None:
        """Until it is readable."""

    def close(self) -> None: ...


class Pipes(ABC):
    @abstractmethod
    def create(self, size: int) -> Pipe:
        """It holds at most `size` bytes. May raise `OSError`."""

    @abstractmethod
    def open(self, name: Any) -> Pipe | None:
        """Another process's, if it can be had."""


class Process(ABC):
    pid: int
    stdout: Readable
    stderr: Readable
    verdict = ""  # how it ended, where an exit code cannot say: "was silent for 30 s"

    @abstractmethod
    async def wait(self, on_stop: Callable[[], object] = lambda: None) -> int:
        """The exit code, or minus the number of the signal that killed it.

        `on_stop` is called whenever a signal suspends it, if that can be known.
        """

    @abstractmethod
    def kill(self) -> None:
        """End it, and the processes that it started."""

    @abstractmethod
    def close(self) -> None:
        """Kill it if need be, and release what is held for it."""

    # For a worker's agent. None of them needs the worker's help, since it may be stuck.

    async def wait_for_sigterm(self) -> None:
        """Until it has been sent one, which does not end it."""
        await anyio.sleep_forever()

    def is_stopped(self) -> bool:
        return False

    def read_status_table(self, node_id: str) -> bytes:
        return b""


class ProcessStarter(ABC):
    """Starts agents for an owner, or workers for an agent."""

    @abstractmethod
    async def start(self, boot: bytes, env: Mapping[str, str]) -> Process:
        """`boot` holds the key, so it must not go on a command line or into the environment."""

    def preloading(
        self, boot: bytes, env: Mapping[str, str], on_end: Callable[[str], object]
    ) -> AbstractAsyncContextManager["ProcessStarter"]:
        """One whose workers begin with `Boot.preload` imported. Raises `UsageError` if none can.

        `on_end` is told how, if it ends before its time, and its workers with it.
        """
        return nullcontext(self)


class Hosts(ABC):
    """Those that a launcher has got, for the length of one block."""

    # This machine's, as they reach it. `None` if they are all played by it.
    address: str | None = None

    deadline = math.inf  # for their agents to be running

    is_alone = False  # there is only this machine, so its agent is the leader too
    are_shared = False  # with other blocks, so each agent is a guest of one that is running
    can_replace = False
    have_successors = False  # one that is lost gets one anyway, which had better be a spare

    def on_registered(self, index: int) -> None:  # noqa: B027
        """From now on, the agents themselves judge whether that host is still there."""

    def name(self, index: int) -> str:
        return f"host {index}"

    @abstractmethod
    async def start_agent(self, index: int, boot: bytes, local: ProcessStarter) -> Process:
        """Start the agent of host number `index`. `local` starts one on this machine."""

    async def start_leader(self, boot: bytes, local: ProcessStarter) -> Process:
        return await local.start(boot, {})

    async def replace(self, index: int, *, is_lost: bool) -> None:
        """Have the next `start_agent` for that number use another host, or raise `MeshError`.

        A host that is not lost has had notice.
        """
        raise MeshError("its launcher cannot get another host")


class Launcher(ABC):
    """Starts one agent on each of `hosts` hosts. That is all that a launcher does."""

    hosts: int

    @abstractmethod
    def open(self, node: Any, config: Config) -> AbstractAsyncContextManager[Hosts]:
        """Get the hosts, and give them back at the end, even if that is a cancellation."""


class Handoff(Protocol):
    """A queue on which a thread blocks. `put` never does."""

    def put(self, item: Any, /) -> None: ...

    def get(self) -> Any: ...


class ThreadRunner(ABC):
    """Starts threads, and lets them reach the loop."""

    @abstractmethod
    def start(self, fn: Callable[[], object], name: str, on_exit: Callable[[], object]) -> None:
        """Run `fn` on a new thread, and `on_exit` on the loop once that thread is gone."""

    @abstractmethod
    def handoff(self) -> Handoff: ...

    @abstractmethod
    def now(self) -> float:
        """The time, for those threads' deadlines."""

    @abstractmethod
    def call_soon(self, callback: Callable[[], object]) -> None:
        """Run `callback` on the loop. Safe from any thread, and from a finalizer."""
