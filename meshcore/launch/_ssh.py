"""The launcher for hosts that the user's own ssh can reach."""

import contextlib
import os
import random
import re
import shlex
from collections.abc import AsyncIterator, Iterable, Sequence

import anyio

from meshcore import Config, Node
from meshcore._agent.output import LineReader, watch
from meshcore._base.deadline import Deadline
from meshcore.launch._hostfile import Login, parse_hosts
from meshcore.launch._remote import PathLike, Remote, Shells, words
from meshcore.launch._shells import Shell, Subprocess, ending, first_error_only
from meshcore.launch._survey import not_started, not_started_in_time

# ssh keeps the first value that it is given. A master that is running is still used, but one that
# was started here would outlive the block, with our pipes (G1).
_SSH = ["ssh", "-o", "ControlMaster=no", "-o", "ControlPersist=no"]
# By default sshd drops connections once 10 have yet to log in, and a jump host has all of ours.
_LOGINS_AT_ONCE = 8
_LONGEST_TURN = 2.0  # seconds; a login that is slower is most likely past the jump host
_DROPPED = re.compile(r"_exchange_identification|MaxStartups|Connection (closed|reset) by \S+ port")
# A jump host's refusal also ends in those words, and trying again could get the user locked out.
_REFUSED = re.compile(r"denied|verification failed|Could not resolve|open failed|Too many|refused")
_MOST_ATTEMPTS = 12


class SSH(Remote):
    """Starts each agent by `ssh`, which must get in without asking for anything.

    Args:
        hosts: A list of `[user@]host[:port]`, or the path of an MPI-style hostfile. A host may
            have ranges, as in `node[01-04]`.
        args: More arguments for ssh, such as `["-F", "config"]`.
        python: The interpreter on the hosts, which has meshcore. The default is this one's path.
        code: Folders to copy to the hosts, and put on their `sys.path`.
        timeout: For each login, and then again for the agents to start (G5).
    """

    _has_a_queue = True

    def __init__(
        self,
        hosts: Sequence[str] | str | os.PathLike[str],
        *,
        args: str | Sequence[str] = (),
        python: PathLike | None = None,
        code: Iterable[PathLike] = (),
        timeout: float | None = 60,
    ) -> None:
        self._logins, self._args = parse_hosts(hosts), words("args", args)
        super().__init__(len(self._logins), python, code, timeout)

    @contextlib.asynccontextmanager
    async def _start(self, node: Node, config: Config) -> AsyncIterator[Shells]:
        async def log_in(login: Login, done: anyio.Event) -> None:
            logged_in[login] = await self._log_in(login, shells)
            done.set()

        async def take_turns() -> None:
            for login in waiting:
                group.start_soon(log_in, login, done := anyio.Event())
                with anyio.move_on_after(_LONGEST_TURN):
                    await done.wait()

        waiting, logged_in = iter(self._logins), dict[Login, Shell]()
        async with ending([]) as shells:
            with first_error_only():
                async with anyio.create_task_group() as group:
                    for _ in range(_LOGINS_AT_ONCE):
                        group.start_soon(take_turns)
            yield Shells(list(map(str, self._logins)), [logged_in[it] for it in self._logins])

    async def _log_in(self, login: Login, shells: list[Shell]) -> Shell:
        """Others use the jump host too, so a connection that it drops is tried again."""
        deadline, attempts = Deadline.after(self._timeout), 0
        with anyio.CancelScope(deadline=deadline.at):
            while True:
                shells.append(shell := Subprocess(self._command(login)))
                stderr = LineReader(shell.stderr, lambda lines: None)
                if await shell.stdout.receive():
                    return shell
                code = await watch(shell, LineReader(shell.stdout, lambda lines: None), stderr)
                shells.remove(shell)
                shell.close()
                may_pass = _DROPPED.search(stderr.tail) and not _REFUSED.search(stderr.tail)
                if (attempts := attempts + 1) == _MOST_ATTEMPTS or not may_pass:
                    raise not_started(str(login), shell, code, stderr.tail)
                await anyio.sleep(random.uniform(0, min(0.2 * 2**attempts, 3)))
        if shell in shells:
            stderr.finish()
        raise not_started_in_time([str(login)], deadline, stderr.tail)

    def _command(self, login: Login) -> list[str]:
        """Its first output shows that it has logged in."""
        python, *args = self._agent
        home = "~/" if python.startswith("~/") else ""  # all that the remote shell may expand
        remote = f"echo; exec {home}{shlex.join([python.removeprefix(home), *args])}"
        return [*_SSH, *self._args, "-T", "-o", "BatchMode=yes", *login.arguments, remote]
