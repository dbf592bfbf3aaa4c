"""Finding the address by which a launcher's hosts reach their owner.

A host's name says little about how to reach it: it may have several interfaces, and resolve to
loopback. So the owner listens for a moment on each address that it has, and each agent tries them
all. The job uses the first that all of them reached, and each host the address that it came from.
"""

import contextlib
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import NoReturn

import anyio
import msgspec
from anyio.abc import TaskGroup

from meshcore import Config, ConnectTimeout, MeshError
from meshcore._actors.platform import current_platform
from meshcore._agent.output import LineReader, describe_exit, watch
from meshcore._base.address import TcpAddress
from meshcore._base.deadline import Deadline
from meshcore._base.loop import logger, native, start_protected
from meshcore.abc import Connection, Listener
from meshcore.launch._handshake import REPLY, VERSIONS, Hello, Reply, line, proof
from meshcore.launch._shells import Shell, first_error_only

_PROBE_PATIENCE = 10.0


class Survey:
    def __init__(
        self,
        names: Sequence[str],
        shells: Sequence[Shell],
        interface: str | None,
        deadline: Deadline,
    ) -> None:
        self._shells = list(zip(names, shells, strict=True))
        self._interface = interface
        self._deadline = deadline
        self._token = os.urandom(16).hex()
        self._replies: dict[int, Reply] = {}
        self._stderr = [LineReader(shell.stderr, _log) for shell in shells]

    async def run(self, addresses: list[str]) -> tuple[str, list[Reply]]:
        """The owner's address, and what each host said."""
        with listening_on(addresses) as listeners, first_error_only():
            await self._hear_from_all(listeners)
        for ip in addresses:
            if all(ip in reply.reached for reply in self._replies.values()):
                return ip, [self._replies[at] for at in range(len(self._shells))]
        found = {
            ", ".join(reply.reached) or "none": self._shells[at][0]
            for at, reply in self._replies.items()
        }
        raise MeshError(
            f"none of our addresses ({', '.join(addresses)}) is reached by every host: "
            + "; ".join(f"{name} reaches {some}" for some, name in found.items())
            + ". Is there a firewall?"
        )

    async def _hear_from_all(self, listeners: list[Listener]) -> None:
        addresses = [each.address for each in listeners if isinstance(each.address, TcpAddress)]
        hello = line(
            Hello(VERSIONS, addresses, self._token, self._interface, _PROBE_PATIENCE, native().name)
        )
        async with anyio.create_task_group() as answering:
            for listener in listeners:
                answering.start_soon(accept_forever, listener, answering, self._answer)
            with anyio.CancelScope(deadline=self._deadline.at):
                async with anyio.create_task_group() as group:
                    for at in range(len(self._shells)):
                        group.start_soon(self._hear_from, at, hello)
            answering.cancel_scope.cancel()
        if silent := [at for at in range(len(self._shells)) if at not in self._replies]:
            names = [self._shells[at][0] for at in silent]
            raise not_started_in_time(names, self._deadline, self._stderr[silent[0]].tail)

    async def _answer(self, connection: Connection) -> None:
        with (
            contextlib.closing(connection),
            contextlib.suppress(OSError, MeshError),
            anyio.move_on_after(_PROBE_PATIENCE),
        ):
            binding = await connection.secure(dialler=False)
            await connection.send_all(proof(self._token, binding))

    async def _hear_from(self, at: int, hello: bytes) -> None:
        (name, shell), stderr = self._shells[at], self._stderr[at]

        def on_stdout(lines: bytes) -> None:
            for each in lines.splitlines():
                if each.startswith(REPLY):
                    self._replies[at] = msgspec.json.decode(each.removeprefix(REPLY), type=Reply)
                    scope.cancel()
                else:  # a login script's, say
                    _log(each)

        with anyio.CancelScope() as scope:
            await shell.send(hello)
            code = await watch(shell, LineReader(shell.stdout, on_stdout), stderr)
            raise not_started(name, shell, code, stderr.tail)


@contextlib.contextmanager
def listening_on(addresses: Iterable[str]) -> Iterator[list[Listener]]:
    network = current_platform(Config()).network  # a host has not been told the job's Config yet
    with contextlib.ExitStack() as stack:
        listeners = []
        for ip in addresses:
            with contextlib.suppress(OSError):  # it is not usable yet, or no longer
                listener = network.listen(TcpAddress(ip, 0))
                listeners.append(stack.enter_context(contextlib.closing(listener)))
        yield listeners


async def accept_forever(
    listener: Listener, group: TaskGroup, serve: Callable[[Connection], Awaitable[None]]
) -> NoReturn:
    while True:
        try:
            start_protected(group, serve, await listener.accept())
        except OSError:  # out of descriptors, until some of those have been served
            await anyio.sleep(0.05)


def not_started(name: str, shell: Shell, code: int, tail: str) -> MeshError:
    how = describe_exit(shell, code, tail)
    return MeshError(f"the agent on {name} could not be started: its launcher {how}")


def not_started_in_time(names: Sequence[str], deadline: Deadline, tail: str) -> ConnectTimeout:
    more = f" and {len(names) - 16} more" if len(names) > 16 else ""
    return ConnectTimeout(
        f"no agent started on {', '.join(names[:16])}{more} within {deadline.timeout:g} s"
        + (f"; the launcher's last output: {tail}" if tail else "")
    )


def _log(lines: bytes) -> None:
    if text := lines.decode(errors="replace").strip():
        logger.info("a launcher says: %s", text)
