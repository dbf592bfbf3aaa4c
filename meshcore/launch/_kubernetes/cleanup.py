"""Deleting a Job whose owner has been killed, by a process that the owner left waiting (G1).

Pods that are running end by themselves, and so end the Job. This is for those that cannot start.
"""

import contextlib
import os
import sys
from collections.abc import AsyncIterator

import anyio

from meshcore._agent.interpreter import search_path
from meshcore.launch._kubernetes.api import open_api
from meshcore.launch._shells import Subprocess, ending

_PATIENCE = 60.0


@contextlib.asynccontextmanager
async def deleting_if_killed(namespace: str, job: str) -> AsyncIterator[None]:
    python = ["env", f"PYTHONPATH={os.pathsep.join(search_path())}", sys.executable, "-m", __name__]
    command = ["sh", "-c", 'read _ || exec "$@"', "sh", *python, namespace, job]
    async with ending([shell := Subprocess(command, outlives_owner_by=_PATIENCE)]):
        try:
            yield
        finally:
            with anyio.CancelScope(shield=True):
                await shell.send(b"\n")


async def _delete(namespace: str, job: str) -> None:
    async with open_api(namespace) as api:
        await api.log_in()
        await api.delete("jobs", job, propagationPolicy="Background")


if __name__ == "__main__":
    anyio.run(_delete, sys.argv[1], sys.argv[2])
