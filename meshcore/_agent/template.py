"""The template: the first process on a host, from which the agent and the workers are forked.

It has imported meshcore and has no loop, thread or CUDA, so a fork of it is a ready worker. It
is also what makes G1 hold whatever is killed. It is a subreaper, so everything that a worker
starts stays its descendant. It reports a worker's end once what that had started is gone; and
when the owner or the agent ends, or on SIGHUP, it kills descendants until there are none. If it
is stopped then, the kernel sends it SIGCONT. If it is killed itself, the kernel kills the workers,
and the agent and the owner each kill what those had started.

The agent asks for a worker by sending five descriptors: a file with the `ProcessSpec`, stdout,
stderr, a status socket, and a *channel* from the worker to the agent. On the status socket the
template sends the pid (or minus an errno), `SUSPENDED` for each stop, and the exit code. Shutting
that socket down kills the worker.

The template passes a scheduler's notices on to the agent. It imports nothing of the user's, so that
it can always act. For `preload=`, a fork of it does that, and then serves in the same way on its
channel.
"""

import contextlib
import functools
import os
import select
import signal
import socket
import struct
import time
from collections.abc import Callable

import msgspec

from meshcore._agent import descendants, signals
from meshcore._base.system import fcntl, resource
from meshcore._native.exits import ExitWatch, watch_exit
from meshcore._native.linux import PR_SET_CHILD_SUBREAPER, PR_SET_NAME, PR_SET_PDEATHSIG, prctl

STATUS = struct.Struct("i")
SUSPENDED = 1 << 16
PRELOADED = b"\0"  # on the channel, where anything else says why not

_ENDING_SIGNALS = [it for it in signal.Signals if it.name in ("SIGHUP", "SIGINT")]
_KILL_AFTER = 0.5  # a nested block's template and launchers use it to end their other hosts
_REPORT_AFTER = 10.0  # a process that is stuck in the kernel must not hide a death (G6)


class AsAgent(msgspec.Struct, frozen=True):
    specs: socket.socket


class AsWorker(msgspec.Struct, frozen=True):
    """Notices are blocked in it, as they are in the agent."""

    spec_fd: int
    channel: int


def name_process(name: str) -> None:
    prctl(PR_SET_NAME, name.encode())


def serve(
    owner: ExitWatch, family: int, on_exit: Callable[[], object], linger: float
) -> AsAgent | AsWorker:
    """Like `os.fork`, this returns in each child. In the template it never does.

    When the owner has gone, the agent has `linger` seconds to tell other hosts.
    """
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    prctl(PR_SET_PDEATHSIG, signal.SIGCONT)
    name_process("meshcore-templ")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    signals.block()
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if not (agent_pid := _fork()):
        ours.close()
        owner.close()
        signal.signal(signal.SIGHUP, functools.partial(_end_family, family))
        prctl(PR_SET_PDEATHSIG, signal.SIGHUP)
        return AsAgent(theirs)
    theirs.close()
    _wake_on(ours)
    return _run(_Template(ours, family, owner, agent_pid), on_exit, linger)


def serve_preloaded(channel: socket.socket, family: int) -> AsWorker:
    """In a fork of the template, which kills it when its time comes."""
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    name_process("meshcore-templ")
    return _run(_Template(channel, family, None, None), lambda: None, 0)


def _run(template: "_Template", on_exit: Callable[[], object], linger: float) -> AsWorker:
    me = os.getpid()
    try:
        role = template.run(linger)
    finally:
        if os.getpid() == me:
            descendants.kill_descendants()
            on_exit()
    if role is None:
        os._exit(template.exit_code)
    return role


def _wake_on(specs: socket.socket) -> None:
    """Have the kernel send us SIGCONT when the agent speaks, or ends."""
    with contextlib.suppress(OSError):  # not every sandbox can
        fcntl.fcntl(specs, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(specs, fcntl.F_SETSIG, signal.SIGCONT)
        fcntl.fcntl(specs, fcntl.F_SETFL, os.O_ASYNC)


def _end_family(family: int, number: int, frame: object) -> None:
    """In the agent, whose owner may be dead too, or on another machine."""
    descendants.kill_family(family)
    os._exit(128 + number)


def _fork() -> int:
    parent = os.getpid()
    if pid := os.fork():
        return pid
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    return 0


class _Template:
    def __init__(
        self, specs: socket.socket, family: int, owner: ExitWatch | None, agent_pid: int | None
    ) -> None:
        self.exit_code = 0
        self._specs = specs
        self._owner = owner
        self._agent_pid = agent_pid
        self._family = family
        self._sockets: dict[int, int] = {}  # by pid
        self._unreported: dict[int, int] = {}  # exit codes, by socket
        self._warned: set[int] = set()  # leftovers that have had their SIGTERM
        self._warned_at = 0.0  # the first of them
        self._poll = select.poll()
        self._signals, self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def run(self, linger: float) -> AsWorker | None:
        signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        handlers = {
            each: signal.signal(each, lambda *_: None)
            for each in (signal.SIGCHLD, *_ENDING_SIGNALS, *signals.NOTICES)
        }
        signals.unblock()
        for fd in (self._specs.fileno(), self._owner, self._signals):
            if fd is not None:
                self._poll.register(fd, select.POLLIN)
        while self._reap():
            for fd, _ in self._poll.poll(self._sweep()):
                if self._owner and self._agent_pid and fd == self._owner.fileno():
                    if self._owner.has_exited():
                        watch_exit(self._agent_pid).block(linger)
                        return None
                elif fd == self._signals:
                    numbers = set(os.read(fd, 4096))
                    if ending := numbers.intersection(_ENDING_SIGNALS):
                        self.exit_code = 128 + ending.pop()
                        return None
                    for number in numbers.intersection(signals.NOTICES):
                        self._signal_agent(number)
                elif fd != self._specs.fileno():
                    self._kill(fd)
                elif worker := self._take_spec():
                    signal.set_wakeup_fd(-1)
                    for each, handler in handlers.items():
                        signal.signal(each, signal.SIG_DFL if each == signal.SIGCHLD else handler)
                    return worker
        return None

    def _signal_agent(self, number: int) -> None:
        if self._agent_pid is not None:
            os.kill(self._agent_pid, number)

    def _take_spec(self) -> AsWorker | None:
        _, fds, _, _ = socket.recv_fds(self._specs, 1, 5)
        if len(fds) != 5:  # the agent has gone, and is about to be reaped
            self._poll.unregister(self._specs)
            self._signal_agent(signal.SIGKILL if fds else 0)
            return None
        spec, stdout, stderr, status, channel = fds
        signals.block()
        try:
            pid = _fork()
        except OSError as error:
            pid = -(error.errno or 1)
        if pid == 0:
            os.setpgid(0, 0)
            descendants.mark_this_process(self._family)
            os.dup2(stdout, 1)
            os.dup2(stderr, 2)
            self._specs.close()
            if self._owner is not None:
                self._owner.close()
            mine = (self._signals, self._wakeup, *self._sockets.values())
            for fd in (stdout, stderr, status, *mine, *self._unreported):
                os.close(fd)
            return AsWorker(spec, channel)
        signals.unblock()
        _send(status, pid)
        for fd in fds if pid < 0 else (spec, stdout, stderr, channel):
            os.close(fd)
        if pid > 0:
            self._sockets[pid] = status
            self._poll.register(status, select.POLLIN)
        return None

    def _kill(self, status: int) -> None:
        self._poll.unregister(status)
        os.kill(next(pid for pid, fd in self._sockets.items() if fd == status), signal.SIGKILL)

    def _reap(self) -> bool:
        """Note the workers that have ended. False if the agent has."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
            except ChildProcessError:  # it has no agent, and no worker just now
                return True
            if pid == 0:
                return True
            if os.WIFSTOPPED(status):
                if pid in self._sockets:
                    _send(self._sockets[pid], SUSPENDED)
            elif pid == self._agent_pid:
                code = os.waitstatus_to_exitcode(status)
                self.exit_code = code if code >= 0 else 128 - code
                return False
            elif fd := self._sockets.pop(pid, None):
                with contextlib.suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)  # what it started must not outlive it
                self._unreported[fd] = os.waitstatus_to_exitcode(status)
                with contextlib.suppress(KeyError):
                    self._poll.unregister(fd)

    def _sweep(self) -> int | None:
        """End what dead workers have left, then report them. Gives when to look again, in ms."""
        if not (self._unreported or self._warned):
            return None
        live = {descendants.mark_for(self._family, pid) for pid in self._sockets}
        left = descendants.leftovers(live, spared={self._agent_pid or 0, *self._sockets})
        if not self._warned:
            self._warned_at = time.monotonic()
        waited = time.monotonic() - self._warned_at
        for pid in left:
            if waited >= _KILL_AFTER:
                descendants.try_kill(pid)
            elif pid not in self._warned and not descendants.try_kill(-pid, signal.SIGTERM):
                descendants.try_kill(pid, signal.SIGTERM)  # it leads no process group
        self._warned = set(left)
        if left and waited < _REPORT_AFTER:
            return 100  # a child's death wakes us sooner
        for fd, code in self._unreported.items():
            _send(fd, code)
            os.close(fd)
        self._unreported.clear()
        return None


def _send(fd: int, status: int) -> None:
    with contextlib.suppress(OSError):
        os.write(fd, STATUS.pack(status))
