"""Which process this is, going by what torchrun, mpirun or srun has put in the environment."""

import contextlib
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import anyio
import msgspec

from meshcore import MeshError, UsageError
from meshcore._base.address import TcpAddress, parse_tcp_address
from meshcore._base.errors import InvalidValue
from meshcore._native.linux import read_stat
from meshcore.launch._hostlist import expand_hostlist
from meshcore.launch._scontrol import find_node_address

# The innermost first, since srun may start mpirun or torchrun.
_RANKS = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
}
_MPI_JOB_IDS = ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_JOBID", "I_MPI_HYDRA_UUID"]


class Job(msgspec.Struct, frozen=True):
    rank: int
    size: int
    address: TcpAddress
    id: str = ""  # which tells it from any other job that has the same address
    has_store: bool = False  # torchrun's


def find_rank(env: Mapping[str, str] = os.environ) -> tuple[int, int]:
    for rank, size in _RANKS.items():
        if rank in env and size in env:
            try:
                return int(env[rank]), int(env[size])
            except ValueError:
                raise InvalidValue(
                    f"{rank}={env[rank]} and {size}={env[size]} must be numbers"
                ) from None
    raise UsageError(
        "join() is for processes that torchrun, srun or mpirun started. Otherwise give it rank=, "
        "world_size= and address="
    )


async def find_job(rank: int, size: int, env: Mapping[str, str] = os.environ) -> Job:
    """The port follows from the job's id, unless one is set."""
    port = env.get("MASTER_PORT", "").strip()
    # Ranks that are numbered by hand, or by several torchruns, may be in any number of jobs.
    id = "" if port and not _is_numbered_by_starter(rank, size, env) else _find_id(env)
    port = port or str(20_000 + zlib.crc32(id.encode()) % 10_000)
    host = env.get("MASTER_ADDR", "").strip().strip("[]") or await _find_first_host(size, env)
    address = parse_tcp_address(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    return Job(rank, size, address, id, env.get("TORCHELASTIC_USE_AGENT_STORE") == "True")


def _is_numbered_by_starter(rank: int, size: int, env: Mapping[str, str]) -> bool:
    places = ((env.get(it), env.get(_RANKS[it])) for it in _RANKS if it != "RANK")
    return (str(rank), str(size)) in places and "TORCHELASTIC_RUN_ID" not in env


def _find_id(env: Mapping[str, str]) -> str:
    """The innermost starter's alone: inside sbatch, only some of mpirun's ranks have a step."""
    if "PMI_RANK" in env and (control_port := _find_hydra()):
        return control_port
    slurm = f"{env.get('SLURM_JOB_ID', '')}.{env.get('SLURM_STEP_ID', '')}"
    return next(filter(None, map(env.get, _MPI_JOB_IDS)), slurm)


def _find_hydra() -> str | None:
    """Where MPICH's mpiexec listens, as it tells its proxies. The environment has no id."""
    for command in _commands_of_ancestors():
        if command[0].endswith("pmi_proxy") and "--control-port" in command:
            return command[command.index("--control-port") + 1]
    return None


def _commands_of_ancestors() -> Iterator[list[str]]:
    pid = os.getppid()
    with contextlib.suppress(OSError):  # the first has no parent
        while True:
            yield os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
            pid = int(read_stat(pid)[1])


async def _find_first_host(size: int, env: Mapping[str, str]) -> str:
    local_size = env.get("OMPI_COMM_WORLD_LOCAL_SIZE") or env.get("MPI_LOCALNRANKS")
    if size == 1 or local_size == str(size):
        return "127.0.0.1"
    if local_size or not (nodes := env.get("SLURM_STEP_NODELIST")):
        raise UsageError("join() cannot tell where rank 0 is: set MASTER_ADDR, or give address=")
    first = next(expand_hostlist(nodes))
    try:
        return await find_node_address(first)
    except MeshError as error:  # a container has no scontrol
        with contextlib.suppress(OSError):
            await anyio.getaddrinfo(first, None)
            return first
        # A batch script, and so its srun, runs on its job's first node.
        is_first_of_job = next(expand_hostlist(env.get("SLURM_JOB_NODELIST", "")), None) == first
        if is_first_of_job and (srun := env.get("SLURM_LAUNCH_NODE_IPADDR")):
            return srun
        raise MeshError(
            f"join() cannot find rank 0's node, so set MASTER_ADDR: {first} does not resolve, and "
            f"{error}"
        ) from error
