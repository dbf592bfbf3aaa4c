"""Real FSDP2 and tensor parallelism, on gloo."""

import itertools
import sys
import types

import numpy as np
import pytest

import meshcore
from meshcore.launch import Local, torch_env
from meshcore.weights import Region, _relay, open_weights
from meshcore.weights._dtensors import boxes_of
from tests.support import Worker, rank

pytestmark = [pytest.mark.heavy, pytest.mark.anyio, pytest.mark.timeout(300)]


@pytest.fixture
def anyio_backend():
    return "trio"


def make_model(seed):
    """Its sizes do not divide evenly, and some are less than the number of ranks."""
    import torch

    torch.manual_seed(seed)
    model = torch.nn.Module()
    model.embed, model.head = torch.nn.Embedding(11, 6), torch.nn.Linear(6, 11, bias=False)
    model.head.weight = model.embed.weight
    model.up, model.down = torch.nn.Linear(6, 14), torch.nn.Linear(14, 6)
    model.norm, model.value = torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 1)
    model.norm(torch.randn(3 + seed, 6))
    model.norm.num_batches_tracked += seed
    return model


def sharded(model, layout):
    from torch.distributed import fsdp, init_device_mesh
    from torch.distributed.tensor import parallel

    if "tp" in layout:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh["tp"], plan, src_data_rank=None)
        if layout == "fsdp over tp":
            fsdp.fully_shard(model, mesh=mesh["dp"])
    elif layout != "whole":
        shape, names = ((4,), None) if layout == "fsdp" else ((2, 2), ("copy", "dp"))
        fsdp.fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=names))
    return model


class Rank(meshcore.Actor):
    def __init__(self):
        import torch

        torch.distributed.init_process_group("gloo")

    @meshcore.endpoint
    def publish(self, weights, layout, version, dtype):
        import torch

        state = sharded(make_model(version), layout).state_dict()
        weights.blocking.publish(state, version=version, rank=rank(), dtype=dtype)
        torch.distributed.barrier()
        weights.blocking.publish(state, version=version, rank=rank(), dtype=dtype)  # a repeat

    @meshcore.endpoint
    def check(self, weights, layout, published, dtype):
        import torch

        model = sharded(make_model(99).to(dtype), layout)
        version = weights.blocking.pull_into(model.state_dict())
        wanted = make_model(version).to(published).to(dtype).state_dict()
        for key, value in model.state_dict().items():
            whole = value.full_tensor() if hasattr(value, "full_tensor") else value
            assert whole.dtype == wanted[key].dtype and torch.equal(whole, wanted[key]), key
        return version


async def test_each_of_torchs_layouts_fills_each_other_in_another_dtype(monkeypatch):
    import torch

    layouts = ["fsdp", "fsdp over tp", "hsdp", "tp", "whole"]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dtypes = itertools.cycle([torch.bfloat16, torch.float32, torch.float16, torch.float64])
    async with (
        meshcore.open_hosts(Local(3), preload=["torch.distributed.fsdp"]) as hosts,
        meshcore.open_procs(4, launcher=hosts[:2], env=torch_env()) as training,
        meshcore.open_procs(4, launcher=hosts[1:], env=torch_env()) as generating,
        open_weights(4) as weights,
    ):
        trainers, generators = await training.spawn(Rank), await generating.spawn(Rank)
        for version, source in enumerate(layouts):
            cast = [None, torch.bfloat16][version % 2]
            await trainers.call(Rank.publish, weights, source, version, cast)
            for layout in layouts:
                asked = weights, layout, cast or torch.float32, next(dtypes)
                assert list(await generators.call(Rank.check, *asked)) == [version] * 4


def test_a_dtensors_boxes_are_the_items_that_torch_gives_that_rank():
    import torch
    from torch.distributed.tensor.placement_types import Replicate, Shard, _StridedShard

    kinds = [Replicate(), Shard(0), Shard(1), _StridedShard(0, split_factor=2)]
    kinds.append(_StridedShard(1, split_factor=3))
    shapes, coordinates = [(1, 2), (7, 5), (12, 13)], list(np.ndindex(2, 3))
    for shape, at, *placements in itertools.product(shapes, coordinates, kinds, kinds):
        local = whole = torch.arange(shape[0] * shape[1]).view(shape)
        for placement, count, index in zip(placements, (2, 3), at, strict=True):
            if not placement.is_replicate():
                local = placement._split_tensor(local, count, with_padding=False)[0][index]
        mesh = types.SimpleNamespace(shape=(2, 3), get_coordinate=lambda at=at: at)
        dtensor = types.SimpleNamespace(device_mesh=mesh, shape=shape, placements=placements)
        found = torch.full_like(local, -1)
        for box, place in boxes_of(dtensor, tuple(local.shape)):
            found[*map(slice, place.start, place.stop)] = whole[*map(slice, box.start, box.stop)]
        assert torch.equal(found, local), (shape, at, placements)


async def test_fused_parameters_other_libraries_and_autograd():
    import torch

    async def without_torch(_):
        await weights.pull_into(mine := {"q": np.zeros((4, 3), "f8")})
        return mine["q"], "torch" in sys.modules

    q, k = torch.randn(4, 3).bfloat16(), torch.randn(2, 3).to(torch.float8_e4m3fn)
    async with meshcore.open_procs(1) as procs, open_weights() as weights:
        await weights.publish(
            {"q": q.T.contiguous().T, "k": k, "n": np.arange(3.0), "none": np.ones((0, 2))},
            version=1,
        )
        fused = torch.nn.Parameter(torch.zeros(3, 3))  # the second half of each
        loss = fused.square().sum()
        with torch.inference_mode():
            frozen = torch.zeros(3, dtype=torch.float16)
        parts = {"q": Region(fused[:2], (2, 0), (4, 3)), "k": Region(fused[2:], (1, 0), (2, 3))}
        await weights.pull_into({**parts, "n": frozen, "none": torch.from_numpy(np.ones((0, 2)))})
        assert torch.equal(fused, torch.cat([q[2:].float(), k[1:].float()]))
        assert frozen.tolist() == [0, 1, 2]
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        widened, has_torch = await (await procs.spawn(Worker)).call_one(Worker.run, without_torch)
        assert np.array_equal(widened, q.double()) and not has_torch
        for odd, words in [(q.to("meta"), "to_empty"), (q.to_sparse(), "sparse_coo")]:
            with pytest.raises(meshcore.UsageError, match=f"'q' cannot be weights: .*{words}"):
                await weights.pull_into({"q": odd})


async def test_a_relay_serves_a_model_until_its_memory_is_freed():
    async def pull(worker):
        import torch

        worker.model = torch.nn.Linear(4096, 2560, bias=False)  # which malloc unmaps
        await weights.pull_into(worker.model.state_dict())
        return [each.item() for each in worker.model.weight.aminmax()]

    def offload(worker):
        worker.model.weight.untyped_storage().resize_(0)

    async def served():
        return list(await mesh.call(Worker.run, lambda _: weights.statistics().bytes_served >> 20))

    async with (
        meshcore.open_procs(4, launcher=Local(4), preload=["torch"]) as procs,
        open_weights() as weights,
    ):
        mesh, arrays = await procs.spawn(Worker), {"weight": np.ones((2560, 4096), "f4")}
        await mesh.call(Worker.run, lambda _: setattr(_relay, "PATIENCE", 60))
        await mesh[0].call(Worker.run, lambda _: weights.publish(arrays, version=0))
        for puller in mesh[1:3]:
            assert await puller.call_one(Worker.run, pull) == [1, 1]
        assert await served() == [40, 40, 0, 0]
        await mesh[1:3].call(Worker.run, offload)
        assert await mesh[3].call_one(Worker.run, pull) == [1, 1]
        assert await served() == [80, 40, 0, 0]
