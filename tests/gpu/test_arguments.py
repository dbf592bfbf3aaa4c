import gc
import os
import signal
import threading
import time

import anyio
import numpy as np
import pytest

import meshcore
from meshcore.launch import Local
from meshcore.shuffle import open_shuffle
from tests.bulk.samples import MB, noise
from tests.gpu import arrays
from tests.gpu.conftest import standin_only
from tests.graph import support as graphs
from tests.support import Worker, moved, until

pytestmark = [pytest.mark.anyio, pytest.mark.one_case]

ROUTES = {
    "cuda_ipc": {},
    "link": {"launcher": Local(2)},
    "ucx": {"config": meshcore.Config(bulk="ucx", encrypt=False)},
}


def download(_, array):
    return set(np.unique(array.numpy()))


def live(_=None):
    return arrays.driver().standin_live()


@pytest.mark.parametrize("route", ROUTES)
async def test_gpu_arrays_come_back_equal_and_on_the_gpu(route):
    host = np.arange(24_000, dtype="f4").reshape(20, 30, 40)
    views = [
        lambda a: a,
        lambda a: a.transpose((2, 0, 1)),
        lambda a: a[3:9, ::2],
        lambda a: a[:0],
        lambda a: a[1, 2, 3, ...],
    ]
    grid, big = arrays.from_numpy(host), arrays.from_numpy(noise(9 * MB), managed=True)
    value = {"views": [view(grid) for view in views], "big": big, "host": noise(MB)}

    def check(got):
        assert (
            np.array_equal(got["big"].numpy(), noise(9 * MB)) and got["big"].address != big.address
        )
        assert np.array_equal(got["host"], noise(MB))
        for array, view in zip(got["views"], views, strict=True):
            assert type(array) is arrays.Array and np.array_equal(array.numpy(), view(host))

    async with meshcore.open_procs(2, **ROUTES[route]) as procs:
        mesh = await procs.spawn(Worker, value)
        for got in await mesh.call(Worker.echo, value):
            check(got)
        check(await mesh[1].call_one(Worker.run, lambda self: self.args[0][0]))
        check(await (await procs.node.spawn(Worker)).call_one(Worker.echo, value))
        async with meshcore.open_port(1) as (send, receive):
            await mesh[0].call_one(Worker.run, lambda self: send.send(self.args[0][0]))
            check(await receive.receive())
        assert moved(procs.node)[route] > 8 * 9 * MB
        assert (procs.node.statistics().bytes_sent > 9 * MB) == (route == "link")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("delay", [0, 0.2])
async def test_it_is_taken_after_the_senders_current_stream_and_before_its_next_work(route, delay):
    async with meshcore.open_procs(2, **ROUTES[route]) as procs:
        one, array = (await procs.spawn(Worker))[0], arrays.empty(MB)
        with arrays.using(0, arrays.Stream()):
            for number in range(1, 4):
                arrays.keep_busy(delay) if delay else None
                await one.cast(Worker.note, array.fill(number))
                array.fill(99).numpy()
        seen = await one.call_one(Worker.run, lambda self: [download(self, a) for a in self.log])
        assert seen == [{1}, {2}, {3}]


class Stage(meshcore.Actor):
    """Its device and stream are current on its own thread only."""

    def __init__(self, device):
        arrays.set_device(device)
        self.stream = arrays.using(device, arrays.Stream())
        self.stream.__enter__()

    @meshcore.endpoint
    def make(self, number):
        array = arrays.empty(MB)
        arrays.keep_busy(0.05)
        return array.fill(number)

    @meshcore.endpoint
    def look(self, array):
        return array.device, download(self, array)

    @meshcore.endpoint
    def fetch(self, other):
        return self.look(meshcore.current_actor().portal.run(other.call_one, Stage.make, 6))


@pytest.mark.slow
async def test_a_result_is_taken_after_the_stream_of_the_actors_own_thread():
    async with meshcore.open_procs(1) as procs:
        assert download(None, await (await procs.spawn(Stage, 0)).call_one(Stage.make, 5)) == {5}


@pytest.mark.slow
async def test_it_arrives_on_the_current_device_of_the_actors_own_thread(two_gpus):
    async with meshcore.open_procs(2) as procs:
        first, second = await procs[0].spawn(Stage, 0), await procs[1].spawn(Stage, 1)
        assert await second.call_one(Stage.look, arrays.empty(MB).fill(3)) == (1, {3})
        assert await second.call_one(Stage.fetch, first) == (1, {6})
        assert await first.call_one(Stage.fetch, second) == (0, {6})


@pytest.mark.slow
@standin_only
async def test_devices_are_matched_by_uuid_and_one_out_of_sight_goes_through_the_host():
    def env(placement):
        return {"CUDA_VISIBLE_DEVICES": ["1,0", "0", ""][placement.rank]}

    async with meshcore.open_procs(3, env=env) as procs:
        mesh = await procs.spawn(Worker)
        with arrays.using(1):
            array = arrays.empty(MB).fill(8)
        for rank, path in enumerate(["cuda_ipc", "link"]):
            assert await mesh[rank].call_one(Worker.run, download, array) == {8}
            assert await mesh[rank].call_one(Worker.run, lambda _: moved()) == {path: MB}
        with pytest.raises(meshcore.TransferError, match=r"could not be put on a GPU.*no GPU"):
            await mesh[2].call_one(Worker.run, download, array)
        assert await mesh[2].call_one(Worker.echo, 1) == 1


@standin_only
async def test_a_sender_whose_gpu_is_full_goes_through_the_host():
    def make(_):
        array = arrays.empty(MB).fill(2)
        arrays.driver().standin_limit(0)
        return array

    async with meshcore.open_procs(1) as procs:
        assert download(None, await (await procs.spawn(Worker)).call_one(Worker.run, make)) == {2}
        assert moved(procs.node) == {"shm": MB}


@pytest.mark.slow
@standin_only
@pytest.mark.parametrize("pool_bytes", [0, 1 << 30])
async def test_staging_memory_is_reused_or_freed_but_never_while_it_is_mapped(pool_bytes):  # G11
    async with meshcore.open_procs(2, config=meshcore.Config(pool_bytes=pool_bytes)) as procs:
        mesh, array = await procs.spawn(Worker), arrays.empty(MB)
        for number in range(60):
            assert list(await mesh.call(Worker.run, download, array.fill(number))) == [{number}] * 2
        await until(lambda: live() <= (8 if pool_bytes else 1))

        async def is_clean():
            return max(await mesh.call(Worker.run, live)) <= (7 if pool_bytes else 0)

        await until(is_clean)


async def test_a_cancelled_send_keeps_its_memory_until_the_gpu_is_done_with_it():  # G11
    async with meshcore.open_procs(1) as procs:
        one, array = await procs.spawn(Worker), arrays.empty(MB)
        await one.call_one(Worker.run, download, array)
        with arrays.using(0, arrays.Stream()), anyio.move_on_after(0.05) as scope:
            arrays.keep_busy(0.5)
            await one.cast(Worker.note, array.fill(1))
        assert scope.cancelled_caught
        assert await one.call_one(Worker.run, download, arrays.empty(MB).fill(2)) == {2}
        assert await one.call_one(Worker.read_log) == []


async def test_what_arrived_outlives_its_sender_and_a_cast_comes_back_on_the_gpu():  # G4, G11
    back = []
    async with meshcore.open_procs(1, on_failure=id, on_undeliverable=back.append) as procs:
        one = await procs.spawn(Worker)
        kept = await one.call_one(Worker.echo, arrays.empty(MB).fill(1))
        os.kill(await one.call_one(Worker.pid), signal.SIGKILL)
        await one.cast(Worker.note, arrays.empty(MB).fill(2))
        await one.flush()
    assert [download(None, array) for array in (kept, back.pop().args[0])] == [{1}, {2}]


@standin_only
@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize("receiver", ["tcp,cuda_copy", "tcp"])
async def test_the_real_ucx_is_given_gpu_pointers_if_it_has_cuda(standin, receiver):
    def env(placement):
        transports = ["tcp,cuda_copy", receiver][placement.rank]
        return {"LD_LIBRARY_PATH": str(standin.parent), "UCX_TLS": transports}

    async def exchange(_, other):
        got = await other.call_one(Worker.echo, arrays.from_numpy(noise(9 * MB)))
        assert np.array_equal(got.numpy(), noise(9 * MB)) and moved() == {"ucx": 18 * MB}

    async def used_the_host(_):
        await anyio.wait_all_tasks_blocked()
        pool = meshcore.current_actor().node._core.bulk_transport.resources.pool
        return any(block.device is None for block in pool._idle)

    async with meshcore.open_procs(2, env=env, **ROUTES["ucx"]) as procs:
        mesh = await procs.spawn(Worker)
        await mesh[0].call_one(Worker.run, exchange, mesh[1])
        assert list(await mesh.call(Worker.run, used_the_host)) == [receiver == "tcp"] * 2


@standin_only
@pytest.mark.parametrize("visible", ["0", "1"])
async def test_blocking_code_may_follow_a_cast_whether_or_not_ipc_works(visible, tmp_path):
    async with meshcore.open_procs(1, env={"CUDA_VISIBLE_DEVICES": visible}) as procs:
        one = await procs.spawn(Worker)
        for number in range(3):
            proof = tmp_path / f"{number}"
            await one.cast(Worker.run, lambda _, a, proof: proof.touch(), arrays.empty(MB), proof)
            give_up = time.monotonic() + 10
            while not proof.exists():
                assert time.monotonic() < give_up
                time.sleep(0.01)


class Loader(Stage):
    @meshcore.endpoint
    def send_from_another_thread(self, to):
        def send():
            with arrays.using(0, arrays.Stream()):
                arrays.keep_busy(0.05)
                portal.run(to.call_one, Worker.note, arrays.empty(MB).fill(4))

        portal = meshcore.current_actor().portal
        self.thread = threading.Timer(0.1, send)
        self.thread.start()


@pytest.mark.slow
async def test_another_thread_sends_on_its_own_stream_and_moves_nothing_else(two_gpus):
    async with meshcore.open_procs(1) as procs:
        loader, sink = await procs.spawn(Loader, 1), await procs.node.spawn(Worker)
        await loader.call_one(Loader.send_from_another_thread, sink)
        await until(lambda: sink.call_one(Worker.read_log))
        assert await sink.call_one(Worker.run, lambda self: download(self, self.log[0])) == {4}
        assert await loader.call_one(Loader.look, arrays.empty(MB).fill(3)) == (1, {3})


@pytest.mark.parametrize("route", ROUTES)
async def test_gpu_arrays_pass_along_a_graph(route):
    async with meshcore.open_procs(2, **ROUTES[route]) as procs:
        stages = await procs.spawn(graphs.Stage)
        async with graphs.chain(
            *((each, "plain", lambda _, array: array) for each in stages)
        ).open() as run:
            results = [await run(arrays.from_numpy(noise(size))) for size in (10, MB)]
        assert all(np.array_equal(each.numpy(), noise(each.nbytes)) for each in results)
        assert moved(procs.node) == {route: 2 * (10 + MB)}


@pytest.mark.parametrize("route", ROUTES)
async def test_gpu_chunks_are_shuffled_and_spill_through_the_host(route):
    sizes = [0, 100, 100_000, *[MB] * 6]

    async def shuffle(_):
        async with open_shuffle("s", 2, memory_limit=3 * MB) as shuffle:
            for at, size in enumerate(sizes):
                await shuffle.insert(
                    1, arrays.from_numpy(noise(size) + at + meshcore.current_actor().rank)
                )
            await shuffle.finish()
            got = [chunk async for _, chunks in shuffle.extract() async for chunk in chunks]
            return [chunk.numpy() for chunk in got], shuffle.statistics(), moved()

    async with meshcore.open_procs(2, **ROUTES[route]) as procs:
        _, (got, statistics, paths) = await (await procs.spawn(Worker)).call(Worker.run, shuffle)
    wanted = [noise(size) + at + sender for sender in (0, 1) for at, size in enumerate(sizes)]
    assert all(np.array_equal(*pair) for pair in zip(got, wanted, strict=True))
    assert statistics.bytes_spilled >= 9 * MB and paths[route] >= 6 * MB


@pytest.mark.slow
async def test_the_pools_gpu_memory_is_freed_by_the_end_of_the_block_on_a_busy_device():  # G1
    before, array = live(), arrays.empty(MB)
    async with meshcore.open_node():
        async with meshcore.open_procs(2, launcher=Local(2)) as procs:
            await (await procs.spawn(Worker)).call(Worker.note, array)
        gc.collect()
        await anyio.wait_all_tasks_blocked()
        arrays.keep_busy(0.3)  # freeing waits for this
    assert "meshcore memory" not in [thread.name for thread in threading.enumerate()]
    assert live() == before + 1


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
async def test_work_that_another_task_queues_during_a_send_is_not_in_it(step):
    async def overwrite():
        array.fill(2).numpy()

    async with meshcore.open_procs(1) as procs, anyio.create_task_group() as group:
        worker, array = await procs.spawn(Worker), arrays.empty((4, 1000))
        arrays.keep_busy(0.05)
        array.fill(1)
        group.start_soon(overwrite)
        assert await worker.call_one(Worker.run, download, array[::step]) == {1}
