"""A shell: a process, here or elsewhere, with all three of its standard streams."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import TypeAlias

import anyio

from meshcore import MeshError
from meshcore._agent.descendants import kill_session
from meshcore._agent.output import LineReader, MemoryPipe, watch
from meshcore._agent.processes import OutputPipe
from meshcore._base.errors import leaves
from meshcore._base.loop import Notifier
from meshcore._native.exits import watch_exit
from meshcore._transport.connections import SocketConnection
from meshcore.abc import Process

_PATIENCE = 2.0  # for each of: the end of its stdin, SIGTERM and SIGKILL

# If the owner is killed, a command's stdin ends, which lets an agent clean up. One that waits in a
# queue or for a dead host does not read that, so this parent ends it a little later (G1). Neither
# dies of a scheduler's SIGUSR1 or SIGUSR2.
_MINDER = """
import os, signal, sys
for number in (signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, signal.SIG_IGN)
signal.signal(signal.SIGCHLD, signal.SIG_DFL)
mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
if not (pid := os.fork()):
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvp(sys.argv[3], sys.argv[3:])
    except OSError as error:
        sys.exit(f"cannot run {sys.argv[3]!r}: {error.strerror}")
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.close(0)
def follow(seconds):
    signal.sigtimedwait([signal.SIGCHLD], seconds)
    if (end := os.waitpid(pid, os.WNOHANG))[0]:
        code = os.waitstatus_to_exitcode(end[1])
        os._exit(128 - code if code < 0 else code)
while os.getppid() == int(sys.argv[1]):
    follow(0.5)
for number in (signal.SIGTERM, signal.SIGKILL):
    follow(float(sys.argv[2]))
    os.killpg(0, number)
"""


class Shell(Process):
    """`kill` ends its stdin, at which an agent takes down all that is on its host."""

    @abstractmethod
    async def send(self, data: bytes) -> None:
        """To its stdin. If it has ended this does nothing, and `wait` says how."""

    def on_registered(self) -> None:
        pass


class Subprocess(Shell):
    def __init__(self, command: Sequence[str], outlives_owner_by: float = _PATIENCE) -> None:
        self._killed_at: float | None = None
        self._waiting = anyio.CancelScope()
        wrapper = [sys.executable, "-IS", "-c", _MINDER, str(os.getpid()), str(outlives_owner_by)]
        try:
            with contextlib.ExitStack() as stack, contextlib.ExitStack() as handover:
                self.stdout = stdout = OutputPipe(stack, handover)
                self.stderr = stderr = OutputPipe(stack, handover)
                ours, theirs = socket.socketpair()
                self._stdin = SocketConnection.adopt(stack.enter_context(ours))
                self._popen = subprocess.Popen(
                    [*wrapper, *command],
                    stdin=handover.enter_context(theirs).fileno(),
                    stdout=stdout.write_end,
                    stderr=stderr.write_end,
                    start_new_session=True,  # so Ctrl-C reaches the owner alone
                )
                stack.callback(self._end)
                self.pid = self._popen.pid
                self._exit = stack.enter_context(contextlib.closing(watch_exit(self.pid)))
                self._stack = stack.pop_all()
        except OSError as error:
            raise MeshError(f"cannot run {command[0]!r}: {error.strerror}") from error

    async def send(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            await self._stdin.send_all(memoryview(data))

    async def wait(self, on_stop: Callable[[], object] = lambda: None) -> int:
        signals = [signal.SIGKILL, signal.SIGTERM]
        while self._popen.returncode is None:
            with anyio.CancelScope() as self._waiting:
                if self._killed_at is not None and signals:
                    self._waiting.deadline = self._killed_at + _PATIENCE * (3 - len(signals))
                await self._exit.wait()
                kill_session(self.pid)  # before it is reaped, while that number is still its own
                return self._popen.wait()
            os.killpg(self.pid, signals.pop())
        return self._popen.returncode

    def kill(self) -> None:
        if self._killed_at is None:
            self._killed_at = anyio.current_time()
            self._waiting.deadline = self._killed_at + _PATIENCE
            with contextlib.suppress(OSError):
                self._stdin.socket.shutdown(socket.SHUT_WR)

    def send_signal(self, number: int) -> None:
        if self._popen.returncode is None:
            os.killpg(self.pid, number)

    def close(self) -> None:
        self._stack.close()

    def _end(self) -> None:
        if self._popen.returncode is None:
            kill_session(self.pid)
            self._popen.wait()


class Relayed(Shell):
    """A process on another machine. Its launcher moves the bytes, in tasks of its own."""

    pid = 0

    def __init__(self) -> None:
        self.stdout: MemoryPipe = MemoryPipe()
        self.stderr: MemoryPipe = MemoryPipe()
        self.stdin = MemoryPipe()
        self.registered = anyio.Event()
        self.killed = anyio.Event()
        self._code: int | None = None
        self._exited = Notifier()

    def on_output(self, fd: int, data: bytes) -> None:
        (self.stdout if fd == 1 else self.stderr).write(data)

    def on_registered(self) -> None:
        self.registered.set()

    def on_exit(self, code: int) -> None:
        self._code = code if self._code is None else self._code
        self._exited.notify()

    def on_loss(self, why: str) -> None:
        self.stderr.write(f"{why}\n".encode(errors="replace"))
        self.on_exit(255)  # as ssh would

    async def send(self, data: bytes) -> None:
        self.stdin.write(data)

    async def wait(self, on_stop: Callable[[], object] = lambda: None) -> int:
        while self._code is None:
            await self._exited.wait()
        return self._code

    def kill(self) -> None:
        self.stdin.write(b"")
        self.killed.set()

    def close(self) -> None:
        self.kill()


@contextlib.asynccontextmanager
async def ending(shells: list[Shell]) -> AsyncIterator[list[Shell]]:
    """Whatever is in the list by then ends with the block (G1)."""
    try:
        yield shells
    finally:
        try:
            for shell in shells:
                shell.kill()
            with anyio.move_on_after(3 * _PATIENCE, shield=True):
                async with anyio.create_task_group() as group:
                    for shell in shells:
                        group.start_soon(shell.wait)
        finally:
            for shell in shells:
                shell.close()


async def follow_lines(
    shell: Shell, on_stdout: Callable[[str], object], on_stderr: Callable[[str], object]
) -> tuple[int, str]:
    """Its exit code, and the last of its stderr."""

    def each_line(take: Callable[[str], object]) -> Callable[[bytes], object]:
        return lambda lines: list(map(take, lines.decode(errors="replace").splitlines()))

    stderr = LineReader(shell.stderr, each_line(on_stderr))
    return await watch(shell, LineReader(shell.stdout, each_line(on_stdout)), stderr), stderr.tail


Relay: TypeAlias = Callable[[Relayed], Awaitable[None]]


@contextlib.asynccontextmanager
async def relaying() -> AsyncIterator[Callable[[Relay], Relayed]]:
    """A function that gives a relay its shell. None is cancelled until that has had time to end."""

    def add(relay: Relay) -> Relayed:
        shells.append(shell := Relayed())
        start(relay, shell)
        return shell

    async with shielded_tasks() as start, ending([]) as shells:
        yield add


@contextlib.asynccontextmanager
async def shielded_tasks() -> AsyncIterator[Callable[..., None]]:
    """Its tasks go on to the end of the block, even if that is being cancelled."""

    async def run(
        scope: anyio.CancelScope, task: Callable[..., Awaitable[None]], *args: object
    ) -> None:
        with scope:
            await task(*args)

    def start(task: Callable[..., Awaitable[None]], *args: object) -> None:
        scopes.append(anyio.CancelScope(shield=True))
        group.start_soon(run, scopes[-1], task, *args)

    scopes = list[anyio.CancelScope]()
    with first_error_only():
        async with anyio.create_task_group() as group:
            try:
                yield start
            finally:
                for scope in scopes:
                    scope.cancel()


@contextlib.contextmanager
def first_error_only() -> Iterator[None]:
    """Hosts tend to fail for one reason, and that is enough to hear of."""
    try:
        yield
    except ExceptionGroup as group:
        first = leaves(group)[0]
        raise first from first.__cause__
