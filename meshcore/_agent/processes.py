"""The real process starters: of agents, by exec, and of workers, by the template."""

import contextlib
import functools
import marshal
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from pathlib import Path

import anyio
import msgspec

from meshcore._agent.descendants import family_of, kill_family, kill_session
from meshcore._agent.interpreter import interpreter_flags, search_path
from meshcore._agent.introspection import gil
from meshcore._agent.introspection.status_table import find_status_table
from meshcore._agent.messages import decode_boot
from meshcore._agent.output import LineReader, describe_exit, watch
from meshcore._agent.template import PRELOADED, STATUS, SUSPENDED
from meshcore._base import cgroups
from meshcore._base.errors import UsageError
from meshcore._base.loop import native, start_protected
from meshcore._native.exits import watch_exit
from meshcore._native.linux import memfd_create
from meshcore.abc import Process, ProcessStarter, Readable

# What a new interpreter runs. The owner's path may be the only one that has meshcore on it, and
# collecting garbage during the imports would only slow them down.
BOOTSTRAP = (
    "import gc, marshal, sys; gc.disable(); spec = marshal.load(sys.stdin.buffer); "
    "sys.path[:] = spec['path']; from meshcore._procs.main import main; main(spec)"
)


class ProcessSpec(msgspec.Struct, frozen=True):
    """What a new process is to be. It goes by an anonymous file, since `boot` holds the key."""

    boot: bytes
    env: dict[str, str]
    path: list[str]
    backend: str
    parent: int
    channel: int | None = None  # for a worker that goes on by exec

    def __repr__(self) -> str:
        return "<ProcessSpec>"

    @classmethod
    def here(cls, boot: bytes, env: Mapping[str, str]) -> "ProcessSpec":
        return cls(boot, dict(env), search_path(), native().name, os.getpid())

    @contextlib.contextmanager
    def as_file(self) -> Iterator[int]:
        with open(memfd_create("meshcore-spec"), "w+b") as file:
            marshal.dump(msgspec.structs.asdict(self), file)
            file.seek(0)
            yield file.fileno()


class OutputPipe(Readable):
    def __init__(self, stack: contextlib.ExitStack, handover: contextlib.ExitStack) -> None:
        self._fd, self.write_end = os.pipe()
        stack.callback(os.close, self._fd)
        handover.callback(os.close, self.write_end)
        os.set_blocking(self._fd, False)

    def receive_nowait(self) -> bytes | None:
        try:
            return os.read(self._fd, 1 << 16)
        except BlockingIOError:
            return None

    async def wait_readable(self) -> None:
        await anyio.wait_readable(self._fd)


class _Template(Process):
    """A template and its agent, as the owner sees them."""

    def __init__(self, spec: ProcessSpec) -> None:
        self._family = family_of(decode_boot(spec.boot).id)
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as handover:
            self.stdout = stdout = OutputPipe(stack, handover)
            self.stderr = stderr = OutputPipe(stack, handover)
            self._popen = subprocess.Popen(
                [sys.executable, *interpreter_flags(), "-c", BOOTSTRAP],
                stdin=handover.enter_context(spec.as_file()),
                stdout=stdout.write_end,
                stderr=stderr.write_end,
                start_new_session=True,  # so Ctrl-C reaches the owner alone: one traceback
            )
            stack.callback(self._end)
            self.pid = self._popen.pid
            self._exit = stack.enter_context(contextlib.closing(watch_exit(self.pid)))
            self._stack = stack.pop_all()

    async def wait(self, on_stop: Callable[[], object] = lambda: None) -> int:
        await self._exit.wait()
        return self._popen.wait()

    def kill(self) -> None:
        self._popen.send_signal(signal.SIGHUP)
        self._popen.send_signal(signal.SIGCONT)

    def close(self) -> None:
        self._stack.close()

    def _end(self) -> None:
        self.kill()
        try:
            self._popen.wait(2)  # it blocks only if the loop is being torn down under us
        except subprocess.TimeoutExpired:
            self._popen.kill()
        if self._popen.wait() < 0:
            kill_family(self._family)
            kill_session(self.pid)


class AgentStarter(ProcessStarter):
    async def start(self, boot: bytes, env: Mapping[str, str]) -> Process:
        await anyio.lowlevel.checkpoint()
        return _Template(ProcessSpec.here(boot, env))


class _OomKills:
    """The kernel only counts them, for the whole group, so each explains the next SIGKILL."""

    _explained = 0

    def explain_one(self, since: int) -> bool:
        nth = max(self._explained, since) + 1
        if has_happened := nth <= cgroups.count_oom_kills():
            self._explained = nth
        return has_happened


_oom_kills = _OomKills()


class _Worker(Process):
    _status_table: Path | None = None

    def __init__(self, specs: socket.socket, spec: ProcessSpec) -> None:
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as handover:
            self.stdout = stdout = OutputPipe(stack, handover)
            self.stderr = stderr = OutputPipe(stack, handover)
            self._status, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            stack.enter_context(self._status)
            handover.enter_context(theirs)
            self.channel, channel = socket.socketpair(type=socket.SOCK_SEQPACKET)
            stack.enter_context(self.channel)
            handover.enter_context(channel)
            file = handover.enter_context(spec.as_file())
            fds = [file, stdout.write_end, stderr.write_end, theirs.fileno(), channel.fileno()]
            socket.send_fds(specs, [b"w"], fds)
            self._stack = stack.pop_all()

    async def next_status(self) -> int:
        await anyio.wait_readable(self._status)
        if not (data := self._status.recv(STATUS.size)):
            await anyio.sleep_forever()  # the template is dead, and its signal is the first cause
        return int(STATUS.unpack(data)[0])

    async def wait(self, on_stop: Callable[[], object] = lambda: None) -> int:
        at_start = cgroups.count_oom_kills()
        while (status := await self.next_status()) == SUSPENDED:
            on_stop()
        if status == -signal.SIGKILL and _oom_kills.explain_one(since=at_start):
            self.verdict = "was killed by SIGKILL, after memory had run out (OOMKilled)"
        return status

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._status.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._stack.close()

    async def receive(self) -> bytes:
        """From its channel. At the end of that it waits, since `wait` will say more."""
        await anyio.wait_readable(self.channel)
        with contextlib.suppress(ConnectionError):
            if data := self.channel.recv(1 << 16):
                return data
        await anyio.sleep_forever()
        raise AssertionError

    async def wait_for_sigterm(self) -> None:
        await self.receive()

    def is_stopped(self) -> bool:
        with contextlib.suppress(OSError):
            return gil.is_stopped(self.pid)
        return False

    def read_status_table(self, node_id: str) -> bytes:
        with contextlib.suppress(OSError):
            self._status_table = self._status_table or find_status_table(self.pid, node_id)
            return self._status_table.read_bytes() if self._status_table else b""
        return b""


class WorkerStarter(ProcessStarter):
    def __init__(self, specs: socket.socket) -> None:
        self._specs = specs
        self._one_at_a_time = anyio.Lock()  # so that sending a spec never blocks

    async def start(self, boot: bytes, env: Mapping[str, str]) -> _Worker:
        async with self._one_at_a_time:
            worker = _Worker(self._specs, ProcessSpec.here(boot, env))
            try:
                worker.pid = await worker.next_status()
                if worker.pid < 0:
                    raise OSError(-worker.pid, os.strerror(-worker.pid))
            except BaseException:
                worker.close()
                raise
        return worker

    @contextlib.asynccontextmanager
    async def preloading(
        self, boot: bytes, env: Mapping[str, str], on_end: Callable[[str], object]
    ) -> AsyncIterator[ProcessStarter]:
        async def keep() -> None:
            stdout = LineReader(process.stdout, functools.partial(os.write, 1))
            stderr = LineReader(process.stderr, functools.partial(os.write, 2))
            how = describe_exit(process, await watch(process, stdout, stderr), stderr.tail)
            if answer == PRELOADED:
                on_end(how)
            else:
                deaths.append(f"cannot preload: the process that was importing {how}")
                group.cancel_scope.cancel()

        answer, deaths = b"", list[str]()
        with contextlib.closing(await self.start(boot, env)) as process:
            async with anyio.create_task_group() as group:
                start_protected(group, keep)
                if (answer := await process.receive()) == PRELOADED:
                    yield WorkerStarter(process.channel)
                group.cancel_scope.cancel()
        if answer != PRELOADED:
            raise UsageError(answer.decode(errors="replace") or deaths[0])
