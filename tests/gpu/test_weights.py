import os
import signal

import numpy as np
import pytest

import meshcore
from meshcore.launch import Local
from meshcore.weights import Region, WeightsError, _relay, open_weights
from meshcore.weights._member import find_member
from tests.gpu import arrays
from tests.gpu.support import ROUTES, live
from tests.support import Worker, rank, until
from tests.weights.support import MB, half, received

pytestmark = [pytest.mark.anyio, pytest.mark.one_case]

WHOLE = np.random.default_rng(0).random((600, 500), "f4")


def on_gpu(region):
    return Region(arrays.from_numpy(region.array), region.offset, region.shape)


async def publish_rows(_, weights, version, **options):
    values = {"w": on_gpu(half(WHOLE + version, 0, rank())), "step": arrays.from_numpy(np.array(7))}
    await weights.publish(values | {"on host": WHOLE[:2]}, version=version, rank=rank(), **options)


async def pull_columns(_, weights, dtype="f4", where=on_gpu):
    mine = {"w": where(half(WHOLE.astype(dtype), 1, rank() % 2, fill=0))}
    mine |= {"step": arrays.from_numpy(np.array(0)), "on host": arrays.empty((2, 500), dtype)}
    version = await weights.pull_into(mine)
    assert mine["step"].numpy() == 7
    assert np.allclose(mine["on host"].numpy(), WHOLE[:2], atol=1e-3)
    array = mine["w"].array
    return version, array.numpy() if where is on_gpu else array


@pytest.mark.parametrize("route", ROUTES)
async def test_rows_on_gpus_become_columns_in_any_floating_type(route):
    async with meshcore.open_procs(4, **ROUTES[route]) as procs, open_weights(2) as weights:
        trainers, pullers = await procs[:2].spawn(Worker), await procs[2:].spawn(Worker)
        for version, (published, pulled, where) in enumerate(
            [
                ("f4", "f4", on_gpu),
                ("f4", "f2", on_gpu),
                ("f2", "f8", on_gpu),
                ("f4", "f4", half_on_host),
            ]
        ):
            await trainers.call(
                Worker.run, publish_rows, weights, version, dtype=np.dtype(published)
            )
            await trainers.call(
                Worker.run, publish_rows, weights, version, dtype=np.dtype(published)
            )
            results = await pullers.call(Worker.run, pull_columns, weights, pulled, where)
            assert [it[0] for it in results] == [version] * 2
            wanted = (WHOLE + version).astype(published).astype(pulled)
            assert np.array_equal(np.hstack([it[1] for it in results]), wanted)
            if not version:
                paths = await pullers[0].call_one(Worker.run, received, weights)
                assert paths["link" if route == "link" else "cuda_ipc"] >= WHOLE.nbytes // 2


def half_on_host(region):
    return region


async def test_a_snapshot_follows_queued_work_and_a_pull_is_ready_on_any_stream():
    async def pull(_):
        with arrays.using(0, arrays.Stream()):
            arrays.keep_busy(0.05)
            await weights.pull_into({"w": (mine := arrays.empty(MB).fill(1))})
        return set(mine.numpy().tolist())

    async with meshcore.open_procs(1) as procs, open_weights() as weights:
        with arrays.using(0, arrays.Stream()):
            arrays.keep_busy(0.05)
            await weights.publish({"w": (array := arrays.empty(MB).fill(7))}, version=0)
            array.fill(8).numpy()
        assert await (await procs.spawn(Worker)).call_one(Worker.run, pull) == {7}
        assert await pull(None) == {7}


async def test_a_gpu_relays_during_its_pull_and_is_never_read_afterwards():
    async def pull(worker):
        _relay.PATIENCE, worker.mine = 60, arrays.empty(whole.shape, "f4")
        await weights.pull_into({"w": worker.mine})
        return np.array_equal(worker.mine.numpy(), whole)

    async def served():
        return list(await mesh.call(Worker.run, lambda _: weights.statistics().bytes_served))

    def has_planned(_):
        member = find_member(weights._coordinator)
        return member and any(each._landings for each in member._relays.values())

    whole = np.tile(WHOLE, (10, 1))
    async with meshcore.open_procs(4, launcher=Local(4)) as procs, open_weights() as weights:
        mesh = await procs.spawn(Worker)
        await mesh[0].call(Worker.run, lambda _: weights.publish({"w": whole}, version=0))
        os.kill(pid := await mesh[0].call_one(Worker.pid), signal.SIGSTOP)
        try:
            reply = await mesh[1:3].start(Worker.run, pull)
            for puller in mesh[1:3]:
                await until(lambda puller=puller: puller.call_one(Worker.beside, has_planned))
        finally:
            os.kill(pid, signal.SIGCONT)
        assert all(await reply.result())
        assert (before := await served())[0] < 2 * whole.nbytes
        assert await mesh[3].call_one(Worker.run, pull)
        assert await served() == [before[0] + whole.nbytes, *before[1:]]


@pytest.mark.standin
async def test_snapshots_and_their_mappings_go_with_the_block_or_their_publisher():  # G1, G11
    async def settled(mesh, counts):
        return list(await mesh.call(Worker.run, live)) == counts

    async with meshcore.open_procs(3, on_failure=lambda failure: None) as procs:
        mesh = await procs.spawn(Worker)
        before = list(await mesh.call(Worker.run, live))
        for kills in (False, True):
            async with open_weights(2) as weights:
                for version in range(5):
                    await mesh[:2].call(Worker.run, publish_rows, weights, version)
                    await mesh[2].call(Worker.run, pull_columns, weights)
                assert await mesh[0].call_one(Worker.run, live) >= before[0] + 3
                if kills:
                    os.kill(await mesh[1].call_one(Worker.pid), signal.SIGKILL)
                    await until(lambda: settled(mesh[::2], before[::2]))
            await until(lambda: settled(mesh[::2], before[::2]))


@pytest.mark.standin
async def test_a_gpu_with_no_room_for_a_snapshot_says_so_and_the_last_version_stays():
    async def publish(worker, version):
        await weights.publish({"w": worker.array}, version=version)

    def fill_the_gpu(worker):
        worker.array = arrays.empty(MB)
        arrays.standin("leave_room", 3 * MB // 2)

    async with meshcore.open_procs(1) as procs, open_weights() as weights:
        one = await procs.spawn(Worker)
        await one.call(Worker.run, fill_the_gpu)
        await one.call_one(Worker.run, publish, 0)
        with pytest.raises(WeightsError, match="no room on GPU 0 for a snapshot of 1048576 bytes"):
            await one.call_one(Worker.run, publish, 1)
        assert await weights.latest() == 0


@pytest.mark.real_gpu
@pytest.mark.parametrize("route", ROUTES)
async def test_torchs_tensors_are_cast_and_resharded_on_the_gpu(route):
    def whole():
        import torch

        return torch.from_numpy(WHOLE).cuda()

    async def publish(_):
        import torch

        rows = Region(whole()[300 * rank() :][:300], (300 * rank(), 0), WHOLE.shape)
        values = {"w": rows, "t": whole().T, "small": whole().to(torch.float8_e4m3fn)}
        await weights.publish(values, version=0, rank=rank(), dtype=torch.bfloat16)

    async def pull(_):
        import torch

        fused, t, small = whole().zero_(), whole().T.half().zero_(), whole().zero_()
        columns = [Region(fused[:, at : at + 250], (0, at), WHOLE.shape) for at in (0, 250)]
        await weights.pull_into({"w": columns, "t": t, "small": small})
        rounded = whole().bfloat16()
        assert torch.equal(fused, rounded.float()) and torch.equal(t, rounded.T.half())
        assert torch.equal(small, whole().to(torch.float8_e4m3fn).float())

    async with meshcore.open_procs(4, **ROUTES[route]) as procs, open_weights(2) as weights:
        await (await procs[:2].spawn(Worker)).call(Worker.run, publish)
        await (await procs[2:].spawn(Worker)).call(Worker.run, pull)
