"""The launcher for agents that are already waiting, and those agents.

`meshcore agent --listen` is an ordinary node with one actor. For each job that actor starts
`meshcore agent` as any launcher would, and relays its standard streams. Once the agent has
registered, losing that relay ends nothing, for the job's own agents are the better judges (G8).
"""

import contextlib
import functools
import signal
import sys
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, Final

import anyio

from meshcore import (
    Actor,
    ActorMesh,
    Config,
    MeshError,
    Node,
    SendPort,
    current_actor,
    endpoint,
    open_node,
    open_port,
)
from meshcore._base.address import parse_tcp_address
from meshcore._base.errors import InvalidValue
from meshcore.abc import Readable
from meshcore.launch._remote import PathLike, Remote, Shells, words
from meshcore.launch._shells import Relayed, Shell, Subprocess, ending, first_error_only, relaying

_NAME: Final = "meshcore agent"
_STDIN, _EXIT = 0, -1


class Attach(Remote):
    """Uses agents that run as `meshcore agent --listen`, and hold the same key as this program.

    Args:
        addresses: Each one's "host:port".
        python: The interpreter for the job on those hosts. The default is the agent's own.
        code: Folders to copy to the hosts, and put on their `sys.path`.
        timeout: For the agents to be there, and then again for them to start the job (G5).
    """

    _sends_key = False

    def __init__(
        self,
        addresses: str | Sequence[str],
        *,
        python: PathLike | None = None,
        code: Iterable[PathLike] = (),
        timeout: float | None = 60,
    ) -> None:
        given = addresses.replace(",", " ") if isinstance(addresses, str) else addresses
        self._addresses = [str(parse_tcp_address(each)) for each in words("addresses", given)]
        if len(set(self._addresses)) < len(self._addresses):
            raise InvalidValue("addresses has the same one twice")
        super().__init__(len(self._addresses), python, code, timeout)

    @contextlib.asynccontextmanager
    async def _start(self, node: Node, config: Config) -> AsyncIterator[Shells]:
        async def find(index: int) -> None:
            address = self._addresses[index]
            try:
                services[index] = await node.lookup(address, _NAME, self._timeout)
            except MeshError as error:
                error.args = (f"cannot attach to the agent at {address}: {error}",)
                raise

        def start(index: int) -> Shell:
            return add(functools.partial(self._relay, node, services[index]))

        async def restart(index: int) -> Shell:
            """With whatever next waits at that address, as a StatefulSet's new pod does."""
            await find(index)
            return start(index)

        services: dict[int, ActorMesh[Any]] = {}
        with first_error_only():
            async with anyio.create_task_group() as group:
                for index in range(self.hosts):
                    group.start_soon(find, index)
        async with relaying() as add:
            yield Shells(self._addresses, list(map(start, range(self.hosts))), restart)

    async def _relay(self, node: Node, service: ActorMesh[Any], shell: Relayed) -> None:
        async def give_input(stdin: SendPort[bytes | None]) -> None:
            with contextlib.suppress(MeshError):  # the output tells why
                while data := await shell.stdin.receive():
                    await stdin.send(data)
                await stdin.send(b"")
            hung_up.set()

        async def tell_when_registered(stdin: SendPort[bytes | None]) -> None:
            await shell.registered.wait()
            with contextlib.suppress(MeshError):
                await stdin.send(None)

        hung_up = anyio.Event()
        async with open_port(0, node) as (send, receive), anyio.create_task_group() as group:
            try:
                async with send:
                    await service.call_one("start", self._python, send)
                async for kind, data in receive:
                    if kind == _STDIN:
                        group.start_soon(give_input, data)
                        group.start_soon(tell_when_registered, data)
                    elif kind == _EXIT:
                        shell.on_exit(data)
                    else:
                        shell.on_output(kind, data)
                shell.on_loss("`meshcore agent --listen` was stopped")
            except MeshError as error:
                if shell.registered.is_set():
                    await hung_up.wait()
                shell.on_loss(str(error))
            group.cancel_scope.cancel()


class AgentService(Actor):
    def __init__(self) -> None:
        self._jobs: dict[Subprocess, anyio.Event] = {}  # each is set when its job ends
        self._is_closing = False

    @endpoint(concurrent=True)
    async def give_notice(self, number: int) -> None:
        """After SIGTERM it takes no more jobs, and returns when it has none."""
        self._is_closing |= number == signal.SIGTERM
        for shell in self._jobs:
            shell.send_signal(number)
        for ended in list(self._jobs.values()) if number == signal.SIGTERM else ():
            await ended.wait()

    @endpoint
    async def start(self, python: str | None, output: SendPort[tuple[int, Any]]) -> None:
        """`output` gets a port for an agent's stdin, then what that writes, then its exit code."""

        async def keep() -> None:
            await _keep(shell, output)
            self._jobs.pop(shell).set()

        if self._is_closing:
            raise MeshError("`meshcore agent --listen` is stopping")
        shell = Subprocess([python or sys.executable, "-m", "meshcore", "agent"])
        self._jobs[shell] = anyio.Event()
        current_actor().nursery.start_soon(keep)


async def _keep(shell: Subprocess, output: SendPort[tuple[int, Any]]) -> None:
    async def tell(kind: int, data: object) -> None:
        with contextlib.suppress(MeshError):
            await output.send((kind, data))

    async def forward(fd: int, pipe: Readable) -> None:
        while data := await pipe.receive():
            await tell(fd, data)

    async def feed() -> None:
        is_registered = False
        with contextlib.suppress(MeshError):
            async for data in receive:
                if data is None:
                    is_registered = True
                elif data:
                    await shell.send(data)
                else:
                    shell.kill()
        if not is_registered:
            shell.kill()

    async with ending([shell]), output, open_port(0) as (send, receive):
        async with send:
            await tell(_STDIN, send)
        async with anyio.create_task_group() as feeding:
            feeding.start_soon(feed)
            async with anyio.create_task_group() as group:
                group.start_soon(forward, 1, shell.stdout)
                group.start_soon(forward, 2, shell.stderr)
                code = await shell.wait()
                group.cancel_scope.deadline = anyio.current_time() + 1
            feeding.cancel_scope.cancel()
        await tell(_EXIT, code)


@contextlib.asynccontextmanager
async def open_for_jobs(
    address: str, config: Config
) -> AsyncIterator[tuple[str, ActorMesh[AgentService]]]:
    """Take jobs for the length of the block. The address that it gives has its port filled in."""
    async with open_node(str(parse_tcp_address(address)), config) as node:
        service = await node.options(name=_NAME).spawn(AgentService)
        yield node.address, service
        await service.aclose()
