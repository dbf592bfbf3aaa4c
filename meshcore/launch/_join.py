"""`join`: a mesh of processes that something else started."""

import contextlib
from collections.abc import AsyncIterator

import anyio

from meshcore import Config, ConnectTimeout, ProcMesh, UsageError, blocking
from meshcore._actors.platform import current_platform
from meshcore._actors.portals.tokens import ENCLOSING
from meshcore._base.address import TcpAddress, parse_tcp_address
from meshcore._base.blocking import Block
from meshcore._base.config import as_whole, config_or
from meshcore._base.deadline import Deadline
from meshcore._base.shape import MAX_SIZE as MAX_RANKS
from meshcore._procs.joined import open_joiner
from meshcore._transport.keys import shared_key
from meshcore.launch._job import Job, find_job, find_rank
from meshcore.launch._remote import warn_of_ucx
from meshcore.launch._rendezvous import open_rendezvous


def join(
    *,
    rank: int | None = None,
    world_size: int | None = None,
    address: str | None = None,
    timeout: float | None = 60,
    config: Config | None = None,
) -> Block[ProcMesh, "blocking.ProcMesh"]:
    """Make a mesh of the processes of a job, each of which enters this. `procs.rank` is this one's.

    Any rank may spawn on it, and owns what it spawns. Leaving normally waits for all ranks. If one
    raises or dies, the others' blocks are cancelled, and raise `SupervisionError`. No process is
    ever killed. All must hold the same `MESHCORE_KEY`, or key file.

    Args:
        rank: This and `world_size` default to what torchrun, mpirun or srun has set.
        world_size: How many processes there are.
        address: A "host:port" of rank 0's, where it serves a store unless there is one. The default
            is MASTER_ADDR and MASTER_PORT, or else follows from the job.
        timeout: For all ranks to come and be connected (G5).
        config: Settings.

    Raises:
        BarrierTimeout: Its `missing` has the ranks that did not come.
        ConnectTimeout: Rank 0 did not.
    """
    if (rank is None) != (world_size is None):
        raise UsageError("join() takes both rank= and world_size=, or neither")
    if rank is None:
        rank, world_size = find_rank()
    size = as_whole("world_size", world_size, 1, MAX_RANKS)
    place = None if address is None else parse_tcp_address(address)
    rank, config = as_whole("rank", rank, 0, size - 1), config_or(config, Config())
    return Block(_join(rank, size, place, timeout, config), ENCLOSING)


@contextlib.asynccontextmanager
async def _join(
    rank: int, size: int, address: TcpAddress | None, timeout: float | None, config: Config
) -> AsyncIterator[ProcMesh]:
    deadline, platform = Deadline.after(timeout), current_platform(config)
    if not platform.is_real:
        raise UsageError("join() cannot be simulated")
    shared_key()  # a key file that cannot be used is better heard of now
    job = None
    with anyio.CancelScope(deadline=deadline.at):
        job = Job(rank, size, address) if address else await find_job(rank, size)
    if job is None:
        raise ConnectTimeout(f"Slurm did not say where rank 0 is within {timeout:g} s")
    async with open_joiner(rank, size, platform, config) as joiner:
        async with open_rendezvous(job, deadline, config) as rendezvous:
            me = joiner.listen(await rendezvous.find_own_address(config.interface))
            refs = await rendezvous.swap_nodes(me)
        if rank == 0 and any(ref.host != me.host for ref in refs):
            warn_of_ucx(config)
        async with joiner.join(refs, deadline) as procs:
            yield procs
