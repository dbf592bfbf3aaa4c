"""What all launchers but `Local` have in common, once they have a shell on each host."""

import contextlib
import os
import shlex
import sys
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TypeAlias

import msgspec

from meshcore import Config, Node, UsageError
from meshcore._actors.node import core_of
from meshcore._agent.messages import decode_boot
from meshcore._base.config import check_number
from meshcore._base.deadline import Deadline
from meshcore._base.errors import InvalidType, InvalidValue
from meshcore._base.loop import logger
from meshcore._base.paths import absolute
from meshcore._procs.launcher import MAX_HOSTS
from meshcore._transport.interfaces import own_addresses
from meshcore._transport.keys import Keyring
from meshcore.abc import Hosts, Launcher, Process, ProcessStarter
from meshcore.launch._code import pack_code
from meshcore.launch._handshake import SIZE, Go, Reply
from meshcore.launch._sealing import Recipient, seal
from meshcore.launch._shells import Shell
from meshcore.launch._survey import Survey

PathLike: TypeAlias = str | os.PathLike[str]


class Shells(msgspec.Struct, frozen=True):
    """Each runs `meshcore agent` on one host."""

    names: Sequence[str]
    shells: Sequence[Shell]
    # If the launcher can: start one on a new host, in place of the lost host of that number.
    restart: Callable[[int], Awaitable[Shell]] | None = None
    have_successors: bool = False


class Remote(Launcher):
    _sends_key = True  # or else its hosts hold the shared one, and use that
    _passes_shared_key = False  # sealed, since the launcher's own way would show it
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
        self._code = [Path(absolute(f)) for f in words("code", folders)]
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
        names = [b"MESHCORE_KEY"] * self._passes_shared_key
        return {name: os.environb[name] for name in names if name in os.environb}

    @abstractmethod
    def _start(self, node: Node, config: Config) -> AbstractAsyncContextManager[Shells]:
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
        async with self._start(node, config) as shells:
            if self._has_a_queue:
                deadline = Deadline.after(self._timeout)
            survey = Survey(shells.names, shells.shells, config.interface, deadline)
            address, replies = await survey.run(list(addresses))
            terms = _Terms(code, self._sends_key, self._env, config.interface, self._timeout)
            hosts = _RemoteHosts(address, shells, replies, terms)
            hosts.deadline = deadline.at
            yield hosts


class _Code(msgspec.Struct, frozen=True):
    sealed: bytes = b""
    key: bytes = b""

    @classmethod
    def pack(cls, folders: Sequence[Path]) -> "_Code":
        packed, hosts = pack_code(folders), Recipient()
        return cls(seal(packed, hosts.public), hosts.private) if packed else cls()


def warn_of_ucx(config: Config) -> None:
    """For a job on several hosts."""
    if config.bulk == "ucx" and config.encrypt:
        logger.warning(
            "UCX cannot encrypt, so large data takes the link between hosts. "
            "On a network that you trust, Config(encrypt=False) lets it take UCX"
        )


class _Terms(msgspec.Struct, frozen=True):
    """What is the same for every host of a job, those that come later too."""

    code: _Code
    sends_key: bool
    env: dict[bytes, bytes]
    interface: str | None
    timeout: float | None


class _RemoteHosts(Hosts):
    address: str

    def __init__(self, address: str, shells: Shells, replies: list[Reply], terms: _Terms) -> None:
        self.address = address
        self.can_replace = shells.restart is not None
        self.have_successors = shells.have_successors
        self._names = shells.names
        self._shells = list(shells.shells)
        self._restart = shells.restart
        self._replies = replies
        self._terms = terms
        self._path = _users_path()

    def on_registered(self, index: int) -> None:
        self._shells[index].on_registered()

    def name(self, index: int) -> str:
        return self._names[index]

    async def replace(self, index: int, *, is_lost: bool) -> None:
        if self._restart is None or not is_lost:  # or the new one could be the same machine
            return await super().replace(index, is_lost=is_lost)
        shell, deadline = await self._restart(index), Deadline.after(self._terms.timeout)
        try:
            survey = Survey([self._names[index]], [shell], self._terms.interface, deadline)
            _, (self._replies[index],) = await survey.run([self.address])
        except BaseException:
            shell.kill()
            raise
        self._shells[index], self.deadline = shell, max(self.deadline, deadline.at)

    async def start_agent(self, index: int, boot: bytes, local: ProcessStarter) -> Process:
        terms, shell, reply = self._terms, self._shells[index], self._replies[index]
        if not terms.sends_key:
            blank = msgspec.structs.replace(decode_boot(boot), keyring=Keyring(b"", b""))
            boot = msgspec.msgpack.encode(blank)
        place = self._names[index], reply.reached[self.address], self._path, os.getcwdb()
        code = terms.code
        go = Go(*place, boot, terms.env, len(code.sealed), code.key, terms.sends_key)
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
