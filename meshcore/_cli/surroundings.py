"""What `meshcore doctor` says of this machine's kernel and limits, and of each launcher's engine.

Each check gives what it found, or raises `Missing`. None starts a job, or changes anything.
"""

import os
import re
import shutil
import subprocess

import trio

from meshcore import MeshError, UsageError
from meshcore._base import cgroups
from meshcore._memory.probes import Missing
from meshcore._native.linux import pidfd_open
from meshcore._transport.keys import key_file, shared_key
from meshcore.launch._job import find_job, find_rank
from meshcore.launch._kubernetes.launcher import missing_client
from meshcore.launch._scontrol import describe_nodes
from meshcore.launch._slurm import current_job

_OLDEST_SLURM = (20, 11)  # which brought --overlap
_CLUSTER_PATIENCE = 15


async def kernel() -> str:
    try:
        os.close(pidfd_open(os.getpid()))
    except OSError as error:
        return f"no pidfd_open ({error.strerror}), so an exit may take 50 ms to be noticed"
    return "it has pidfd_open"


async def limits() -> str:
    text = f"{cgroups.cores()} cores and {cgroups.memory() / 2**30:.1f} GiB"
    if (left := cgroups.memory_left()) == float("inf"):
        return text
    return f"{text}, by a control group that has {left / 2**30:.1f} GiB left"


async def key() -> str:
    if os.environ.get("MESHCORE_KEY", "").strip():
        return "from MESHCORE_KEY"
    try:
        path = key_file()
    except MeshError as error:
        raise Missing(f"{error}, for join, Attach and lookup") from error
    if not os.path.exists(path):  # noqa: ASYNC240 - nothing else is running
        return f"{path} will be made when it is first needed"
    shared_key()
    return f"from {path}"


async def slurm() -> str:
    version = await _ask_version("srun", "--version")
    if lacking := [name for name in ("salloc", "scontrol") if not shutil.which(name)]:
        raise Missing(f"{version}, but with no {' or '.join(lacking)} on PATH")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_SLURM:
        raise Missing(f"{version} is older than 20.11")
    if not (job := current_job()):
        return f"{version}; this is outside any allocation"
    nodes = await describe_nodes(job)
    shares = [f"{node.name}: {node.gres or 'no GPU'}" for node in nodes[:8]]
    return "\n".join([f"{version}; job {job} has {len(nodes)} node(s), whose agents get", *shares])


async def ssh() -> str:
    return await _ask_version("ssh", "-V")


async def join() -> str:
    try:
        job = await find_job(*find_rank())
    except UsageError as error:
        raise Missing(str(error)) from error
    store = "torchrun's store" if job.has_store else "rank 0"
    return f"this would be rank {job.rank} of {job.size}, and look for {store} at {job.address}"


async def kubernetes() -> str:
    """A kubeconfig may well be for other things, so a cluster that refuses is no failure."""
    if missing := missing_client():
        raise Missing(missing)
    from meshcore.launch._kubernetes.api import open_api

    async with open_api(None) as api:
        try:
            with trio.move_on_after(_CLUSTER_PATIENCE):
                await api.log_in()
                await api.check_rights()
                return f"{api.server} gives every right that is needed, in {api.namespace!r}"
        except MeshError as error:
            raise Missing(str(error)) from error
        raise Missing(api.trouble or f"the cluster did not answer within {_CLUSTER_PATIENCE} s")


async def _ask_version(*command: str) -> str:
    if not shutil.which(command[0]):
        raise Missing(f"there is no {command[0]} on PATH")
    done = await trio.run_process(
        command, capture_stdout=True, stderr=subprocess.STDOUT, check=False
    )
    text = done.stdout.decode(errors="replace").strip()
    if done.returncode:
        raise Missing(f"{command[0]} does not work here: {text}")
    return text
