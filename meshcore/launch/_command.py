"""The launcher for any command that runs another somewhere else."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence

from meshcore import Config, Node
from meshcore._base.errors import InvalidValue
from meshcore.launch._remote import PathLike, Remote, Shells, words
from meshcore.launch._shells import Subprocess, ending


class Command(Remote):
    """Starts each agent by a wrapper, such as `kubectl exec -i {host} --`.

    Args:
        wrapper: A command that runs the arguments added to it, and passes on stdin. Each "{host}"
            in it becomes a host's name. A string is split as a shell would, and none is run.
        hosts: Their names.
        python: The interpreter on the hosts, which has meshcore. The default is this one's path.
        code: Folders to copy to the hosts, and put on their `sys.path`.
        timeout: For the agents to start (G5).
    """

    def __init__(
        self,
        wrapper: str | Sequence[str],
        hosts: Sequence[str],
        *,
        python: PathLike | None = None,
        code: Iterable[PathLike] = (),
        timeout: float | None = 60,
    ) -> None:
        self._wrapper, self._names = words("wrapper", wrapper), words("hosts", hosts)
        if len(set(self._names)) < len(self._names):
            raise InvalidValue("hosts has the same name twice")
        if len(self._names) > 1 and not any("{host}" in each for each in self._wrapper):
            raise InvalidValue('wrapper has no "{host}" in it, so every host would be the same one')
        super().__init__(len(self._names), python, code, timeout)

    def _start(self, node: Node, config: Config) -> contextlib.AbstractAsyncContextManager[Shells]:
        return run_commands(
            {
                name: [*(each.replace("{host}", name) for each in self._wrapper), *self._agent]
                for name in self._names
            }
        )


@contextlib.asynccontextmanager
async def run_commands(commands: Mapping[str, Sequence[str]]) -> AsyncIterator[Shells]:
    async with ending([]) as shells:
        for command in commands.values():
            shells.append(Subprocess(command))
        yield Shells(list(commands), shells)
