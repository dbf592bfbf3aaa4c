"""Which process this is, going by what torchrun, mpirun or srun has put in the environment."""

import os
import re
import zlib
from collections.abc import Mapping

import msgspec

from meshcore import MeshError, UsageError
from meshcore._base.address import TcpAddress, parse_tcp_address
from meshcore._base.errors import InvalidValue
from meshcore.launch._slurm import scontrol

# The innermost first, since srun may start mpirun or torchrun.
_RANKS = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
}
_JOB_IDS = ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "SLURM_STEP_ID"]


class Job(msgspec.Struct, frozen=True):
    rank: int
    size: int
    address: TcpAddress
    has_store: bool  # torchrun's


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


async def find_address(size: int, env: Mapping[str, str] = os.environ) -> TcpAddress:
    """Where rank 0 is. The port follows from the job's id, unless one is set."""
    job = "/".join(env.get(name, "") for name in _JOB_IDS)
    port = env.get("MASTER_PORT", "").strip() or 20_000 + zlib.crc32(job.encode()) % 10_000
    local_size = env.get("OMPI_COMM_WORLD_LOCAL_SIZE") or env.get("MPI_LOCALNRANKS")
    host = env.get("MASTER_ADDR", "").strip().strip("[]")
    if host or size == 1 or local_size == str(size):
        host = host or "127.0.0.1"
    elif nodes := not local_size and env.get("SLURM_STEP_NODELIST"):
        first = (await scontrol("show", "hostnames", nodes)).split()[0]
        if not (found := re.search(r"\bNodeAddr=(\S+)", await scontrol("show", "node", first))):
            raise MeshError(f"Slurm has no address for {first}; set MASTER_ADDR")
        host = found[1]
    else:
        raise UsageError("join() cannot tell where rank 0 is: set MASTER_ADDR, or give address=")
    return parse_tcp_address(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
