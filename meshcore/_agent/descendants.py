"""Finding and killing what workers have started, however it has detached itself (G1).

An orphan no longer shows whose it was, so each worker has a *mark*, which all that it starts
inherits. It is the soft `RLIMIT_LOCKS`, which Linux has not enforced since 2.4. Unlike a session,
a descriptor or a variable, that survives `setsid`, `closefrom` and `env -i`, and it takes no
privilege and no extra process. Its bits are 01, 40 for the template's *family*, and a worker's pid.
"""

import contextlib
import os
import signal
from collections import defaultdict
from collections.abc import Container, Iterator

from meshcore._base.system import resource
from meshcore._native.linux import read_stat

AGENT_NAME = "meshcore-agent"

_RLIMIT_LOCKS, _SIGKILL = 10, 9
_FAMILY_BITS, _PID_BITS = 40, 22


def family_of(agent_id: str) -> int:
    return 1 << _FAMILY_BITS | int(agent_id, 16) % (1 << _FAMILY_BITS)


def mark_for(family: int, worker: int) -> int:
    return family << _PID_BITS | worker


def mark_this_process(family: int) -> None:
    with contextlib.suppress(OSError, ValueError):  # a sandbox, or a hard limit, may forbid it
        _, hard = resource.getrlimit(_RLIMIT_LOCKS)
        resource.setrlimit(_RLIMIT_LOCKS, (mark_for(family, os.getpid()), hard))


def leftovers(live: Container[int], spared: Container[int]) -> list[int]:
    """Our children that have a mark, and none of the `live` ones.

    The mark is another family's if it came from a nested block whose template is dead.
    """
    marks = ((pid, _mark_of(pid)) for pid in _children(spared))
    return [pid for pid, mark in marks if mark and mark not in live and try_kill(pid, 0)]


def kill_descendants() -> None:
    """Each child that dies leaves its own children to a subreaper, so go on until it has none."""
    while doomed := [pid for pid in _children() if try_kill(pid)]:
        for pid in doomed:
            os.waitpid(pid, 0)


def kill_family(family: int) -> None:
    """For when a template was killed, and could not clean up."""
    killed: set[int] = set()
    while True:
        children, doomed = defaultdict(list), set()
        for pid, parent, _ in _relations():
            children[parent].append(pid)
            if _mark_of(pid) >> _PID_BITS == family:
                doomed.add(pid)
        for pid in (pending := list(doomed)):
            pending += (more := [each for each in children[pid] if each not in doomed])
            doomed.update(more)
        if doomed <= killed:  # so none of them has forked meanwhile
            return
        for pid in doomed - killed:
            # A nested block's template may be dead too, and then only its agent knows that family.
            for number in (signal.SIGHUP, signal.SIGCONT) if _is_agent(pid) else (signal.SIGKILL,):
                try_kill(pid, number)
        killed |= doomed


def kill_session(session: int) -> None:
    for pid, _, its_session in _relations():
        if its_session == session:
            try_kill(pid)


def try_kill(pid: int, number: int = _SIGKILL) -> bool:
    try:
        os.kill(pid, number)
    except OSError:  # it is gone, or has become another user's
        return False
    return True


def _is_agent(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", "rb") as name:
        return name.read() == f"{AGENT_NAME}\n".encode()
    return False


def _mark_of(pid: int) -> int:
    """0 for none."""
    with contextlib.suppress(OSError, StopIteration), open(f"/proc/{pid}/limits") as limits:
        soft = next(line for line in limits if line.startswith("Max file locks")).split()[3]
        if soft.isdigit() and int(soft) >> (_FAMILY_BITS + _PID_BITS) == 1:
            return int(soft)
    return 0


def _pids() -> Iterator[int]:
    return map(int, filter(str.isdigit, os.listdir("/proc")))


def _children(but: Container[int] = ()) -> Iterator[int]:
    for pid in (each for each in _pids() if each not in but):
        try:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            continue
        yield pid


def _relations() -> Iterator[tuple[int, int, int]]:
    """Each process, its parent and its session."""
    for pid in _pids():
        with contextlib.suppress(OSError, IndexError):
            fields = read_stat(pid)
            yield pid, int(fields[1]), int(fields[3])
