import contextlib
import math
import pickle
import time

import numpy as np
import pytest
import trio

import meshcore
from meshcore.launch import Local
from meshcore.testing import current_simulation
from tests.support import Worker, until

simulated = pytest.mark.simulate(seeds=3)


@simulated
async def test_calls_count_at_once_and_handlers_soon_after_from_any_depth():
    config = meshcore.Config(fanout=2)
    async with meshcore.open_procs(7, launcher=Local(7), config=config) as procs:
        mesh = await procs.spawn(Worker)
        await mesh.call(Worker.echo, 1)
        await mesh.try_call(Worker.fail, 3)
        await mesh[6].call_one(Worker.run, lambda _: mesh[0].call_one(Worker.echo, 1))
        calls = procs.statistics().calls
        assert {name: (it.count, it.errors) for name, it in calls.items()} == {
            "Worker/echo": (1, 0),
            "Worker/fail": (1, 1),
            "Worker/run": (1, 0),
        }
        await trio.sleep(2)
        found = procs.statistics()
    assert found.calls["Worker/echo"].count == 2
    assert (found.handlers["Worker/echo"].count, found.handlers["Worker/fail"].errors) == (8, 1)
    assert pickle.loads(pickle.dumps(found)) == found == procs.statistics()


@simulated
async def test_each_block_has_its_own_and_the_last_handlers_are_in_them_when_it_has_ended():
    async with meshcore.open_procs(2) as first, meshcore.open_procs(3, name="b") as second:
        for procs in (first, second):
            await (await procs.spawn(Worker)).cast(Worker.note, 1)
    assert {name: it.count for name, it in first.statistics().handlers.items()} == {
        "Worker/note": 2
    }
    assert {name: it.count for name, it in second.statistics().handlers.items()} == {
        "b/Worker/note": 3
    }


@simulated
@pytest.mark.parametrize("hosts", [1, 3])
async def test_queue_depth_restarts_and_returned_casts(hosts):
    options = {"on_failure": meshcore.Restart(), "on_undeliverable": lambda message: None}
    config = meshcore.Config(fanout=1, window=2)
    async with meshcore.open_procs(3, launcher=Local(hosts), config=config, **options) as procs:
        mesh = await procs.spawn(Worker)
        await mesh.cast(Worker.run, lambda _: trio.sleep(10))
        async with trio.open_nursery() as nursery:
            for number in range(3):
                nursery.start_soon(mesh.cast, Worker.note, number)
            await trio.sleep(1)
            assert procs.statistics().queue_depth == 9
            current_simulation().kill(mesh[1])
        await mesh.flush()
        found = procs.statistics()
    assert (found.queue_depth, found.restarts, found.returned_casts) == (0, 1, 3)


@simulated
async def test_a_pool_counts_a_request_once_however_often_it_is_tried():
    async with meshcore.open_pool(2) as pool, trio.open_nursery() as nursery:
        workers = (await pool.spawn(Worker)).options(retries=1)
        replica = await workers.call_one(Worker.beside, lambda _: meshcore.current_actor().mesh)
        for _ in range(5):
            nursery.start_soon(workers.call_one, Worker.run, lambda _: trio.sleep(2))
        await trio.sleep(1)
        assert pool.statistics().queue_depth == 3
        current_simulation().kill(replica)
    found = pool.statistics()
    assert (found.calls["Worker/run"].count, found.calls["Worker/run"].errors) == (5, 0)
    assert (found.handlers["Worker/run"].count, found.restarts) == (5, 1)
    assert found.handlers["Worker/run"].seconds == pytest.approx(10)


@pytest.mark.anyio
async def test_real_workers_give_their_times_and_their_bytes():
    async with meshcore.open_procs(1) as procs:
        worker = await procs.spawn(Worker)
        await worker.call_one(Worker.run, lambda _, array: time.sleep(0.02), np.ones(1 << 20))
        await until(lambda: procs.statistics().handlers)
        found = procs.statistics()
    for times in (found.calls["Worker/run"], found.handlers["Worker/run"]):
        assert (times.within[0.01], times.within[math.inf]) == (0, 1)
        assert times.seconds >= 0.02
    assert found.bytes_by_path == {"shm": 8 << 20, "cuda_ipc": 0, "ucx": 0, "link": 0}


@simulated
async def test_a_map_counts_each_item_and_each_error():
    class Divider(meshcore.Actor):
        @meshcore.endpoint
        async def divide(self, number):
            return 1 / (number % 50)

    async with meshcore.open_pool(2) as pool:
        dividers = await pool.spawn(Divider)
        async with dividers.map(Divider.divide, range(200)) as results:
            for _ in range(200):
                with contextlib.suppress(ZeroDivisionError):
                    await anext(results)
    for table in (pool.statistics().calls, pool.statistics().handlers):
        assert (table["Divider/divide"].count, table["Divider/divide"].errors) == (200, 4)


@simulated
async def test_a_map_does_not_count_an_item_that_is_too_large_to_send():
    limit, sent, refused = 1 << 16, 0, []
    async with meshcore.open_pool(1, config=meshcore.Config(max_message_size=limit)) as pool:
        workers, sizes = await pool.spawn(Worker), [*range(limit - 100, limit, 4), 1]
        async with workers.map(Worker.echo, map(bytes, sizes)) as results:
            for _ in sizes:
                try:
                    sent += bool(await anext(results))
                except meshcore.SerializationError as error:
                    refused.append(str(error))
    assert any("Worker.echo" in error for error in refused)  # it fitted, but not in a request
    calls = pool.statistics().calls["Worker/echo"]
    assert (calls.count, calls.errors) == (sent, 0)
