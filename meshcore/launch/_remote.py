"""What all launchers but `Local` have in common, once they have a shell on each host.

A host's name says little about how to reach it: it may have several interfaces, and resolve to
loopback. So the owner listens for a moment on each address that it has, and each agent tries them
all. The job uses the first that all of them reached, and each host the address that it came from.
"""

import contextlib
import os
import shlex
import sys
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import NoReturn, TypeAlias

import anyio
import msgspec
from anyio.abc import TaskGroup

from meshcore import Config, ConnectTimeout, MeshError, Node, UsageError
from meshcore._actors.node import core_of
from meshcore._actors.platform import current_platform
from meshcore._agent.messages import decode_boot
from meshcore._agent.output import LineReader, describe_exit, watch
from meshcore._base.address import TcpAddress
from meshcore._base.config import check_number
from meshcore._base.deadline import Deadline
from meshcore._base.errors import InvalidType, InvalidValue, leaves
from meshcore._base.loop import logger, native, start_protected
from meshcore._procs.launcher import MAX_HOSTS
from meshcore._transport.interfaces import own_addresses
from meshcore._transport.keys import Keyring
from meshcore.abc import Connection, Hosts, Launcher, Listener, Process, ProcessStarter
from meshcore.launch._code import pack_code
from meshcore.launch._handshake import REPLY, SIZE, VERSIONS, Go, Hello, Reply, line, proof
from meshcore.launch._sealing import Recipient, seal
from meshcore.launch._shells import Shell

PathLike: TypeAlias = str | os.PathLike[str]
Shells: TypeAlias = Sequence[tuple[str, Shell]]  # with the name of each one's host

_PROBE_PATIENCE = 10.0


class Remote(Launcher):
    _sends_key = True  # or else its hosts hold the shared one, and use that
    _has_a_queue = False  # time in which `timeout` leaves out

    def __init__(
        self, hosts: int, python: PathLike | None, code: Iterable[PathLike], timeout: float | None
    ) -> None:
        check_number("the number of hosts", hosts, 1, MAX_HOSTS, whole=True)
        if timeout is not None:
            check_number("timeout", timeout, 0)
        self.hosts = hosts
        self._python = None if python is None else word("python", python)
        self._timeout = timeout
        folders = [code] if isinstance(code, str | os.PathLike) else code
        self._code = [Path(os.path.abspath(os.path.expanduser(f))) for f in words("code", folders)]
        for folder in self._code:
            if not folder.is_dir():
                raise InvalidValue(f"code= takes folders, and {str(folder)!r} is not one")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} launcher for {self.hosts} host(s)>"

    @property
    def _agent(self) -> list[str]:
        return [self._python or sys.executable, "-m", "meshcore", "agent"]

    @property
    def _env(self) -> dict[bytes, bytes]:
        """For the agents, if the launcher's own way of passing it on would show it."""
        return {}

    @abstractmethod
    def _start(self, node: Node) -> AbstractAsyncContextManager[Shells]:
        """Have `meshcore agent` running on each host, for the length of the block."""

    @contextlib.asynccontextmanager
    async def open(self, node: Node, config: Config) -> AsyncIterator[Hosts]:
        if not core_of(node).plan.platform.is_real:
            raise UsageError("in a simulation, the launcher is Local(hosts=...)")
        warn_of_ucx(config)
        addresses = own_addresses(config.interface)
        copier = core_of(node).bulk_transport.resources.copier
        code = await copier.run_blocking(lambda: _Code.pack(self._code)) if self._code else _Code()
        deadline = Deadline.after(self._timeout)  # G5
        async with self._start(node) as shells:
            if self._has_a_queue:
                deadline = Deadline.after(self._timeout)
            survey = _Survey(shells, config.interface, deadline)
            address, replies = await survey.run(list(addresses))
            hosts = _RemoteHosts(address, shells, replies, code, self._sends_key, self._env)
            hosts.deadline = deadline.at
            yield hosts


class _Code(msgspec.Struct, frozen=True):
    sealed: bytes = b""
    key: bytes = b""

    @classmethod
    def pack(cls, folders: Sequence[Path]) -> "_Code":
        packed, hosts = pack_code(folders), Recipient()
        return cls(seal(packed, hosts.public), hosts.private) if packed else cls()


class _Survey:
    def __init__(self, shells: Shells, interface: str | None, deadline: Deadline) -> None:
        self._shells = shells
        self._interface = interface
        self._deadline = deadline
        self._token = os.urandom(16).hex()
        self._replies: dict[int, Reply] = {}
        self._stderr = [LineReader(shell.stderr, _log) for _, shell in shells]

    async def run(self, addresses: list[str]) -> tuple[str, list[Reply]]:
        """The owner's address, and what each host said."""
        # An agent has not been told the job's Config yet.
        network = current_platform(Config()).network
        with contextlib.ExitStack() as stack:
            listeners = []
            for ip in addresses:
                with contextlib.suppress(OSError):  # it is not usable yet, or no longer
                    listener = network.listen(TcpAddress(ip, 0))
                    listeners.append(stack.enter_context(contextlib.closing(listener)))
            with first_error_only():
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
                answering.start_soon(self._accept, listener, answering)
            with anyio.CancelScope(deadline=self._deadline.at):
                async with anyio.create_task_group() as group:
                    for at in range(len(self._shells)):
                        group.start_soon(self._hear_from, at, hello)
            answering.cancel_scope.cancel()
        if silent := [at for at in range(len(self._shells)) if at not in self._replies]:
            names = ", ".join(self._shells[at][0] for at in silent[:16])
            more = f" and {len(silent) - 16} more" if len(silent) > 16 else ""
            tail = self._stderr[silent[0]].tail
            raise ConnectTimeout(
                f"no agent started on {names}{more} within {self._deadline.timeout:g} s"
                + (f"; the launcher's last output: {tail}" if tail else "")
            )

    async def _accept(self, listener: Listener, group: TaskGroup) -> NoReturn:
        async def answer(connection: Connection) -> None:
            with (
                contextlib.closing(connection),
                contextlib.suppress(OSError, MeshError),
                anyio.move_on_after(_PROBE_PATIENCE),
            ):
                binding = await connection.secure(dialler=False)
                await connection.send_all(proof(self._token, binding))

        while True:
            try:
                start_protected(group, answer, await listener.accept())
            except OSError:  # out of descriptors, until some of those have been answered
                await anyio.sleep(0.05)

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
            how = describe_exit(
                await watch(shell, LineReader(shell.stdout, on_stdout), stderr), stderr.tail
            )
            raise MeshError(f"the agent on {name} could not be started: its launcher {how}")


@contextlib.contextmanager
def first_error_only() -> Iterator[None]:
    """Hosts tend to fail for one reason, and that is enough to hear of."""
    try:
        yield
    except ExceptionGroup as group:
        first = leaves(group)[0]
        raise first from first.__cause__


def warn_of_ucx(config: Config) -> None:
    """For a job on several hosts."""
    if config.bulk == "ucx" and config.encrypt:
        logger.warning(
            "UCX cannot encrypt, so large data takes the link between hosts. "
            "On a network that you trust, Config(encrypt=False) lets it take UCX"
        )


def _log(lines: bytes) -> None:
    if text := lines.decode(errors="replace").strip():
        logger.info("a launcher says: %s", text)


class _RemoteHosts(Hosts):
    address: str

    def __init__(
        self,
        address: str,
        shells: Shells,
        replies: list[Reply],
        code: _Code,
        sends_key: bool,
        env: dict[bytes, bytes],
    ) -> None:
        self.address = address
        self._shells = shells
        self._replies = replies
        self._env = env
        self._code = code
        self._sends_key = sends_key
        self._path = _users_path()

    def on_registered(self) -> None:
        for _, shell in self._shells:
            shell.on_registered()

    def name(self, index: int) -> str:
        return self._shells[index][0]

    async def start_agent(self, index: int, boot: bytes, local: ProcessStarter) -> Process:
        if not self._sends_key:
            blank = msgspec.structs.replace(decode_boot(boot), keyring=Keyring(b"", b""))
            boot = msgspec.msgpack.encode(blank)
        (name, shell), reply, code = self._shells[index], self._replies[index], self._code
        place = reply.reached[self.address], self._path, os.getcwdb()
        go = Go(name, *place, boot, self._env, len(code.sealed), code.key, self._sends_key)
        sealed = seal(msgspec.msgpack.encode(go), reply.public_key)
        await shell.send(SIZE.pack(len(sealed)) + sealed)
        if code.sealed:
            await shell.send(code.sealed)
        return shell


def _users_path() -> list[bytes]:
    """Such as the script's folder, which a shared file system has on the hosts too."""
    pythons = {sys.prefix, sys.base_prefix, sys.exec_prefix}
    libraries = [Path(prefix, sys.platlibdir) for prefix in pythons]
    entries = [Path(os.path.abspath(each)) for each in sys.path if isinstance(each, str)]
    return [
        os.fsencode(entry)
        for entry in entries
        if entry.name not in ("site-packages", "dist-packages")
        and not any(map(entry.is_relative_to, libraries))
    ]


def word(what: str, value: object) -> str:
    """One argument of a command."""
    if not isinstance(value, str | os.PathLike):
        raise InvalidType(f"{what} must be a string or a path, not {value!r:.80}")
    if "\0" in (text := os.fsdecode(value)):
        raise InvalidValue(f"{what} has a NUL character in it")
    return text


def words(what: str, values: object) -> list[str]:
    """Some arguments of a command, as a list or as a shell would be given them."""
    if isinstance(values, str):
        try:
            values = shlex.split(values)
        except ValueError as error:
            raise InvalidValue(f"{what} cannot be split into words: {error}") from None
    if not isinstance(values, Iterable):
        raise InvalidType(f"{what} must be a list of strings, not {values!r:.80}")
    return [word(f"each of {what}", value) for value in values]
