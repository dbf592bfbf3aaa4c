"""What the tests of hosts share."""

import contextlib
import os
import pathlib

import meshcore
from tests.support import Worker, until


def env_of_host(placement):
    return {"HOST": placement.host}


async def variable(mesh, name):
    return list(await mesh.call("run", lambda _: os.environ.get(name)))


async def hosts_of(mesh):
    """The last part of each one's name, which for `Local` is its number."""
    names = await mesh.call("run", lambda _: meshcore.current_actor().node._core.remoting.ref)
    return [int(each.hostname.rpartition("/")[2]) for each in names]


def family_of(pid):
    """A process and its descendants, parents first."""
    members = [pid]
    for stat in pathlib.Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == pid:
                members += family_of(int(stat.parent.name))
    return members


async def host_processes(one):
    """The template, the agent and the workers of the host that a mesh of one is on."""
    return family_of(await one.call_one("run", lambda _: os.getppid()))


async def settled(condition):
    """As `until`, for a condition that calls actors which are about to be restarted."""

    async def holds():
        with contextlib.suppress(meshcore.CallError, meshcore.ActorDied):
            return await condition()

    await until(holds)


class Saver(Worker):
    """It writes down how it was stopped."""

    def __init__(self, folder):
        super().__init__()
        self.file = folder / f"rank-{meshcore.current_actor().rank}"

    async def __aenter__(self):
        return self

    async def __aexit__(self, kind, *_):
        self.file.write_text("in good order" if kind is None else "abruptly")
