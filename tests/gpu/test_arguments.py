import gc
import os
import signal
import threading
import time

import anyio
import numpy as np
import pytest

import meshcore
from meshcore.launch import Local, torch_env
from meshcore.shuffle import open_shuffle
from tests.bulk.samples import MB, noise
from tests.gpu import arrays
from tests.gpu.support import ROUTES, Stage, download, late, live
from tests.graph import support as graphs
from tests.support import Worker, moved, until

pytestmark = [pytest.mark.anyio, pytest.mark.one_case]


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


def fetch(self, other):
    return self.look(other.blocking.call_one(Stage.run, lambda _: late(6)))


@pytest.mark.slow
async def test_it_arrives_on_the_current_device_of_the_actors_own_thread(two_gpus):
    async with meshcore.open_procs(2) as procs:
        first, second = await procs[0].spawn(Stage, 0), await procs[1].spawn(Stage, 1)
        assert await second.call_one(Stage.look, arrays.empty(MB).fill(3)) == (1, {3})
        assert await second.call_one(Stage.run, fetch, first) == (1, {6})
        assert await first.call_one(Stage.run, fetch, second) == (0, {6})


@pytest.mark.standin
@pytest.mark.parametrize("peers", [True, False])
async def test_processes_that_each_see_only_their_own_gpu_use_ipc_if_those_are_peers(
    peers, monkeypatch
):
    async def send(_, other):
        got = await other.call_one(Worker.echo, arrays.empty(MB).fill(8))
        return arrays.device_count(), download(None, got), moved()

    monkeypatch.setenv("STANDIN_CUDA_NO_PEERS", "1") if not peers else None
    async with meshcore.open_procs(2, env=torch_env(range(2))) as procs:
        mesh, path = await procs.spawn(Worker), "cuda_ipc" if peers else "link"
        assert await mesh[0].call_one(Worker.run, send, mesh[1]) == (1, {8}, {path: 2 * MB})


@pytest.mark.standin
async def test_a_sender_whose_gpu_is_full_goes_through_the_host():
    def make(_):
        array = arrays.empty(MB).fill(2)
        arrays.standin("leave_room", 0)
        return array

    async with meshcore.open_procs(1) as procs:
        assert download(None, await (await procs.spawn(Worker)).call_one(Worker.run, make)) == {2}
        assert moved(procs.node) == {"shm": MB}


@pytest.mark.slow
@pytest.mark.standin
@pytest.mark.parametrize("pool_bytes", [0, 1 << 30])
async def test_staging_memory_is_reused_or_freed_but_never_while_it_is_mapped(pool_bytes):  # G11
    async with meshcore.open_procs(2, config=meshcore.Config(pool_bytes=pool_bytes)) as procs:
        mesh, array = await procs.spawn(Worker), arrays.empty(MB)
        for number in range(60):
            assert list(await mesh.call(Worker.run, download, array.fill(number))) == [{number}] * 2
        await until(lambda: live() <= (16 if pool_bytes else 1))

        async def is_clean():
            return max(await mesh.call(Worker.run, live)) <= (14 if pool_bytes else 0)

        await until(is_clean)


async def test_a_cancelled_call_keeps_its_memory_until_the_gpu_is_done_with_it():  # G11
    async with meshcore.open_procs(1) as procs:
        one, array = await procs.spawn(Worker), arrays.empty(MB)
        await one.call_one(Worker.run, download, array)
        with arrays.using(0, arrays.Stream()), anyio.move_on_after(0.05) as scope:
            arrays.keep_busy(0.5)
            await one.call_one(Worker.note, array.fill(1))
        assert scope.cancelled_caught
        for number in range(2, 6):
            assert await one.call_one(Worker.run, download, late(number)) == {number}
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


@pytest.mark.standin
@pytest.mark.parametrize("visible", ["0", "1"])
async def test_blocking_code_may_follow_a_cast_whether_or_not_ipc_works(visible, tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": visible, "STANDIN_CUDA_NO_PEERS": "1"}
    async with meshcore.open_procs(1, env=env) as procs:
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
@pytest.mark.standin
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
