"""The launcher for hosts that the user's own ssh can reach."""

import contextlib
import os
import shlex
from collections.abc import Iterable, Sequence

from meshcore import Node
from meshcore.launch._command import run_commands
from meshcore.launch._hostfile import parse_hosts
from meshcore.launch._remote import PathLike, Remote, Shells, words


class SSH(Remote):
    """Starts each agent by `ssh`, which must get in without asking for anything.

    Args:
        hosts: A list of `[user@]host[:port]`, or the path of an MPI-style hostfile.
        args: More arguments for ssh, such as `["-F", "config"]`.
        python: The interpreter on the hosts, which has meshcore. The default is this one's path.
        code: Folders to copy to the hosts, and put on their `sys.path`.
        timeout: For the agents to start (G5).
    """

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

    def _start(self, node: Node) -> contextlib.AbstractAsyncContextManager[Shells]:
        python, *args = self._agent
        home = "~/" if python.startswith("~/") else ""  # all that the remote shell may expand
        remote = f"exec {home}{shlex.join([python.removeprefix(home), *args])}"
        ssh = ["ssh", *self._args, "-T", "-o", "BatchMode=yes"]
        return run_commands({str(each): [*ssh, *each.arguments, remote] for each in self._logins})
