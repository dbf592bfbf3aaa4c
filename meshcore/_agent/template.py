"""The template: the first process on a host, from which the agent and the workers are forked.

It has imported meshcore and has no loop, thread or CUDA, so a fork of it is a ready worker. It
is also what makes G1 hold whatever is killed. It is a subreaper, so everything that a worker
starts stays its descendant; and when the owner or the agent ends, or on SIGTERM, it kills
descendants until there are none. If it is killed itself, the kernel kills its children.

The agent asks for a worker by sending four descriptors: a file with the `Order`, stdout, stderr,
and a socket of that worker's own. On that socket the template sends the pid (or minus an errno),
`SUSPENDED` for each stop, and the exit code. Shutting the socket down kills the worker.
"""

import contextlib
import ctypes
import os
import resource
import select
import signal
import socket
import struct
from collections.abc import Callable, Iterator

import msgspec

from meshcore._native.linux import pidfd_open

STATUS = struct.Struct("i")
SUSPENDED = 1 << 16

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_prctl = ctypes.CDLL(None).prctl


class AsAgent(msgspec.Struct, frozen=True):
    orders: socket.socket


class AsWorker(msgspec.Struct, frozen=True):
    order_fd: int


def name_process(name: str) -> None:
    _prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def serve(owner: int, on_exit: Callable[[], object], linger: float) -> AsAgent | AsWorker:
    """Like `os.fork`, this returns in each child. In the template it never does.

    The descriptor `owner` becomes readable when the owner has gone. The agent then has `linger`
    seconds to tell other hosts.
    """
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    name_process("meshcore-templ")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if not (agent_pid := _fork()):
        ours.close()
        os.close(owner)
        return AsAgent(theirs)
    theirs.close()

    template = _Template(ours, owner, agent_pid)
    me = os.getpid()
    try:
        role = template.run(linger)
    finally:
        if os.getpid() == me:
            kill_descendants()
            on_exit()
    if role is None:
        os._exit(template.exit_code)
    return role


def _fork() -> int:
    parent = os.getpid()
    if pid := os.fork():
        return pid
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)
    return 0


class _Template:
    def __init__(self, orders: socket.socket, owner: int, agent_pid: int) -> None:
        self.exit_code = 0
        self._orders = orders
        self._owner = owner
        self._agent_pid = agent_pid
        self._sockets: dict[int, int] = {}  # by pid
        self._poll = select.poll()
        self._signals, self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def run(self, linger: float) -> AsWorker | None:
        signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        handlers = {
            each: signal.signal(each, lambda *_: None)
            for each in (signal.SIGCHLD, *_ENDING_SIGNALS)
        }
        for fd in (self._orders.fileno(), self._owner, self._signals):
            self._poll.register(fd, select.POLLIN)
        while self._reap():
            for fd, _ in self._poll.poll():
                if fd == self._owner:
                    select.select([pidfd_open(self._agent_pid)], [], [], linger)
                    return None
                if fd == self._signals:
                    if set(os.read(fd, 4096)) - {signal.SIGCHLD}:
                        return None
                elif fd != self._orders.fileno():
                    self._kill(fd)
                elif worker := self._take_order():
                    signal.set_wakeup_fd(-1)
                    for each, handler in handlers.items():
                        signal.signal(each, signal.SIG_DFL if each == signal.SIGCHLD else handler)
                    return worker
        return None

    def _take_order(self) -> AsWorker | None:
        _, fds, _, _ = socket.recv_fds(self._orders, 1, 4)
        if len(fds) != 4:  # the agent has gone, and is about to be reaped
            self._poll.unregister(self._orders)
            os.kill(self._agent_pid, signal.SIGKILL if fds else 0)
            return None
        order, stdout, stderr, status = fds
        try:
            pid = _fork()
        except OSError as error:
            pid = -(error.errno or 1)
        if pid == 0:
            os.setpgid(0, 0)
            os.dup2(stdout, 1)
            os.dup2(stderr, 2)
            self._orders.close()
            mine = (self._owner, self._signals, self._wakeup, *self._sockets.values())
            for fd in (stdout, stderr, status, *mine):
                os.close(fd)
            return AsWorker(order)
        _send(status, pid)
        for fd in fds if pid < 0 else fds[:3]:
            os.close(fd)
        if pid > 0:
            self._sockets[pid] = status
            self._poll.register(status, select.POLLIN)
        return None

    def _kill(self, status: int) -> None:
        self._poll.unregister(status)
        os.kill(next(pid for pid, fd in self._sockets.items() if fd == status), signal.SIGKILL)

    def _reap(self) -> bool:
        """Report the workers that have ended. False if the agent has."""
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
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
                _send(fd, os.waitstatus_to_exitcode(status))
                with contextlib.suppress(KeyError):
                    self._poll.unregister(fd)
                os.close(fd)


def _send(fd: int, status: int) -> None:
    with contextlib.suppress(OSError):
        os.write(fd, STATUS.pack(status))


def kill_descendants() -> None:
    """Each child that dies leaves its own children to us, so go on until there are none."""
    while doomed := [pid for pid in _pids_where(_PARENT, os.getpid()) if _try_kill(pid)]:
        for pid in doomed:
            os.waitpid(pid, 0)


def kill_session(session: int) -> None:
    """For when the template itself was killed, and could not clean up."""
    for pid in _pids_where(_SESSION, session):
        _try_kill(pid)


def _try_kill(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except OSError:  # it is gone, or has become another user's
        return False
    return True


_PARENT, _SESSION = 1, 3  # fields of /proc/PID/stat, counted from the one after the name


def _pids_where(field: int, value: int) -> Iterator[int]:
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[field]) == value:
                yield int(name)
