"""1 GiB of weights, from two ranks that FSDP2 has sharded to two that tensor parallelism has.

An update runs from when the trainers are told until both generators have it all. Each is checked.
"""

import asyncio
import contextlib
import functools
import inspect
import os
import shutil
import statistics
import sys
import tempfile
import time

import jobs
import torch
import torch.distributed as dist
import transformer
from torch.distributed import checkpoint
from torch.distributed.tensor import DTensor, Replicate, Shard

WARM_UP, UPDATES = 4, 5
# So that glibc keeps the peers' temporary tensors, and they do not fault each page afresh.
KEEP_PAGES = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "8589934592",
    "MALLOC_ARENA_MAX": "1",
}


class Model:
    """Ranks 0 and 1 of four are the trainers."""

    def __init__(self, rank, rendezvous):
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=4)
        self.rank, self.is_trainer, self.state = rank, rank < 2, {}
        meshes = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("side", "shard"))
        self.group, self.broadcast = meshes["shard"].get_group(), dist.new_group([0, 2, 3])
        for key, _, axis, _, shape in transformer.shards(rank % 2, is_trainer=self.is_trainer):
            local, placement = torch.zeros(shape, dtype=torch.bfloat16), Replicate()
            placement = placement if axis is None else Shard(axis)
            self.state[key] = DTensor.from_local(local, meshes["shard"], [placement])

    def train(self, version):
        for value in self.state.values():
            value.to_local().fill_(2 * version + self.rank)

    def check(self, version):
        for key, whole, _, offset, shape in transformer.shards(self.rank % 2, is_trainer=False):
            rows = torch.arange(offset[0], offset[0] + shape[0])
            wanted = (2 * version + (rows >= whole[0] // 2)).bfloat16()
            assert (self.state[key].to_local().view(shape[0], -1) == wanted[:, None]).all(), key

    @functools.cached_property
    def buffer(self):
        return torch.empty(max(it.numel() for it in self.state.values()), dtype=torch.bfloat16)

    def gather_and_broadcast(self):
        for key, shape, axis in transformer.parameters():
            value = self.state[key]
            whole = (
                value.full_tensor() if self.is_trainer else self.buffer[: value.numel()].view(shape)
            )
            if self.rank != 1:
                dist.broadcast(whole, 0, self.broadcast)
            if not self.is_trainer:
                value.to_local().copy_(
                    whole if axis is None else whole.chunk(2, axis)[self.rank % 2]
                )

    def save(self, folder):
        writer = checkpoint.FileSystemWriter(folder, sync_files=False, overwrite=True)
        checkpoint.save(self.state, storage_writer=writer, process_group=self.group)

    def load(self, folder):
        checkpoint.load(self.state, checkpoint_id=folder, process_group=self.group)

    def publish(self, weights, version):
        weights.blocking.publish(self.state, version=version, rank=self.rank)

    def pull(self, weights):
        """It gives what it has received, as a percentage of its own shards."""
        before = sum(weights.statistics().bytes_by_path.values())
        weights.blocking.pull_into(self.state)
        own = sum(value.to_local().nbytes for value in self.state.values())
        return 100 * (sum(weights.statistics().bytes_by_path.values()) - before) / own


async def measure(on_trainers, on_generators, update):
    times = []
    for version in range(1, WARM_UP + UPDATES + 1):
        await on_trainers("train", version)
        start = time.perf_counter()
        await update(version)
        times.append((time.perf_counter() - start) * 1e3)
        await on_generators("check", version)
    return {"weights": statistics.median(times[WARM_UP:]), "weights, the first": times[0]}


async def in_meshcores_actors(way, folder):
    import meshcore
    from meshcore.weights import open_weights

    class Rank(meshcore.Actor):
        def __init__(self):
            self.model = Model(meshcore.current_actor().rank, f"{folder}/rendezvous")

        @meshcore.endpoint
        def run(self, method, *args):
            return getattr(self.model, method)(*args)

    async def by_meshcore(version):
        await trainers("publish", weights, version)
        extras["weights received"] = max(await generators("pull", weights))

    async def by_checkpoint(version):
        await trainers("save", f"{folder}/checkpoint")
        await generators("load", f"{folder}/checkpoint")

    async def by_gloo(version):
        await mesh.call("run", "gather_and_broadcast")

    extras, update = {}, {"meshcore": by_meshcore, "gloo": by_gloo, "dcp": by_checkpoint}[way]
    async with meshcore.open_procs(4, preload=["torch"]) as procs, open_weights(2) as weights:
        mesh = await procs.spawn(Rank)
        trainers, generators = (functools.partial(it.call, "run") for it in (mesh[:2], mesh[2:]))
        return await measure(trainers, generators, update) | extras


def mend_torchstore():
    """The Monarch that it pins needs CUDA's driver. Later ones refuse a mix of sync and async."""
    import torchstore

    def as_async(method):
        @functools.wraps(method)
        async def wrapper(*args, **kwargs):
            return method(*args, **kwargs)

        return wrapper

    for each in vars(torchstore.controller.Controller).values():
        if hasattr(each, "_method") and not inspect.iscoroutinefunction(each._method):
            each._method = as_async(each._method)


async def with_torchstore(folder):
    import torchstore
    from monarch.actor import Actor, current_rank, endpoint, this_host
    from weights import Model, mend_torchstore  # by name, since Monarch cannot pickle this script's

    class Rank(Actor):
        def __init__(self, first):
            mend_torchstore()
            os.environ["LOCAL_RANK"] = os.environ["RANK"] = str(current_rank().rank)
            self.model = Model(first + current_rank().rank, f"{folder}/rendezvous")

        @endpoint
        async def run(self, method, *args):
            return getattr(self.model, method)(*args)

        @endpoint
        async def put(self):
            await torchstore.put_state_dict(self.model.state, "model")

        @endpoint
        async def get(self):
            await torchstore.get_state_dict("model", self.model.state)

    async def update(version):
        await trainers.put.call()
        await generators.get.call()

    mend_torchstore()
    procs = [this_host().spawn_procs(per_host={"gpus": 2}) for _ in range(2)]
    await torchstore.initialize(2, torchstore.LocalRankStrategy(), mesh=procs[0])
    trainers, generators = (procs[at].spawn(f"side{at}", Rank, 2 * at) for at in range(2))
    return await measure(trainers.run.call, generators.run.call, update)


if __name__ == "__main__":
    os.environ.update(KEEP_PAGES, GLOO_SOCKET_IFNAME="lo", TORCHSTORE_RDMA_ENABLED="0")
    way, folder = sys.argv[1], tempfile.mkdtemp(dir="/dev/shm")
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder)
        job = with_torchstore(folder) if way == "torchstore" else in_meshcores_actors(way, folder)
        jobs.report(asyncio.run(job))
