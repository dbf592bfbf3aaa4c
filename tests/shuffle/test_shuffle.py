import math
import random
import zlib

import anyio
import numpy as np
import pyarrow as pa
import pytest
import trio

import meshcore
from meshcore import UsageError
from meshcore.shuffle import open_shuffle
from meshcore.testing import Faults, Stuck, current_simulation, simulate
from tests.bulk.conftest import path as path
from tests.bulk.samples import MB, noise
from tests.shuffle.support import drain, exchange, on_ranks
from tests.support import Worker, hold_the_gil, moved, rank

simulated = pytest.mark.simulate(seeds=5, faults=Faults(delay=0.3, longest_delay=0.002))


def chunks_from(sender):
    chance = random.Random(sender)
    sizes = [0, 1, 100, 4095, 4096, 70_000] * 30 + [2 * MB, 5 * MB + 1]
    return [(chance.randrange(7), chance.randbytes(size)) for size in chance.sample(sizes, 182)]


@pytest.mark.one_case
@pytest.mark.anyio
@pytest.mark.parametrize("limit", [math.inf, 4 * MB])
async def test_each_chunk_reaches_its_owner_once_and_in_order_by_every_path(path, limit):  # G2
    async def take_part(_):
        async with open_shuffle("s", 8, memory_limit=limit) as shuffle:
            for partition, chunk in chunks_from(rank()):
                await shuffle.insert(partition, chunk)
            got = {at: [*map(zlib.crc32, chunks)] for at, chunks in (await drain(shuffle)).items()}
            assert [each async for each in shuffle.extract()] == []
        return got, shuffle.statistics(), moved()

    async with path.open(3) as procs:
        results = await (await procs.spawn(Worker)).call(Worker.run, take_part)
    everything = [pair for sender in range(3) for pair in chunks_from(sender)]
    for at, (got, statistics, paths) in enumerate(results):
        assert got == {
            partition: [zlib.crc32(chunk) for to, chunk in everything if to == partition]
            for partition in range(at, 8, 3)
        }
        received = sum(len(chunk) for to, chunk in everything if to % 3 == at)
        assert statistics.bytes_sent == sum(len(chunk) for _, chunk in chunks_from(at))
        assert statistics.bytes_received == received
        assert received - limit <= statistics.bytes_spilled <= received * (received > limit * 0.99)
        assert path.key in paths and (path.apart or len(paths) == 1)


@pytest.mark.one_case
@pytest.mark.anyio
@pytest.mark.parametrize("limit", [0, 2**30])
async def test_a_chunk_is_taken_at_once_and_comes_back_as_its_own_kind(limit):
    def samples():
        grid, table = np.arange(60.0).reshape(3, 4, 5), pa.table({"a": range(10**5)})
        return [
            *(b"x", bytearray(b"odd"), bytearray(5000), grid, grid.T, grid[:, ::2], grid[:0]),
            *(np.array(7, ">i2"), np.zeros(3, "i1,f8"), np.array(["é"]), noise(3 * MB)),
            *(np.array([1], "M8[s]"), table.slice(5, 3), table.to_batches()[0].slice(0, 2)),
            *(table[:0], table["a"][:9], pa.array(["a", None]), pa.array([], pa.int8())),
            pa.array(["a long string" * 9] * 1000, pa.string_view())[7:9],
        ]

    async def take_part(_):
        async with open_shuffle("s", 1, memory_limit=limit) as shuffle:
            for at in range(len(samples())):
                chunk = samples()[at]
                await shuffle.insert(np.int8(0), chunk)
                if isinstance(chunk, bytearray | np.ndarray):
                    np.asarray(chunk)[...] = "1" if np.asarray(chunk).dtype.kind == "U" else 1
            got = (await drain(shuffle))[0]
        for chunk, wanted in zip(got, samples(), strict=True):
            assert type(chunk) is type(wanted)
            if isinstance(chunk, np.ndarray):
                np.testing.assert_array_equal(chunk, wanted, strict=True)
                assert chunk.flags.writeable and chunk.flags.aligned
            else:
                assert chunk == wanted
        return shuffle.statistics().bytes_sent

    async with meshcore.open_procs(1) as procs:
        sent = await (await procs.spawn(Worker)).call_one(Worker.run, take_part)
    assert 3 * MB < sent < 3 * MB + 20_000  # a slice of a table leaves its parent behind


@pytest.mark.slow
@pytest.mark.anyio
async def test_small_chunks_are_batched():
    async def take_part(_):
        node = meshcore.current_actor().node
        got = await exchange(_, [(at % 2, b"%8d" % at) for at in range(50_000)], 2)
        return len(got[rank()]), node.statistics().bytes_sent, sum(moved().values())

    for count, on_the_link, in_blocks in await on_ranks(2, take_part):
        assert count == 50_000 and on_the_link < 100_000 and in_blocks < 100_000 * 22


@simulated
async def test_shuffles_run_side_by_side_and_a_name_is_used_again_at_once():
    async def series(name, results):
        for number in range(4):
            chunk = f"{name}{number}".encode()
            results.append(await exchange(None, [(at, chunk) for at in range(3)], 3, name))

    async def take_part(_):
        results = {"a": [], "b": []}
        async with trio.open_nursery() as nursery:
            for name in sorted(results, reverse=rank() == 1):
                nursery.start_soon(series, name, results[name])
                await trio.sleep(rank())
        return results

    for at, results in enumerate(await on_ranks(3, take_part)):
        assert results == {
            name: [{at: [f"{name}{number}".encode()] * 3} for number in range(4)] for name in "ab"
        }


@simulated
async def test_a_sender_waits_for_a_stopped_rank_and_a_cancelled_insert_is_not_inserted():  # G7
    async def take_part(_):
        inserted, long = [], bytes(900_000)
        async with open_shuffle("s", 2, memory_limit=MB) as shuffle:
            if rank() == 0:
                current_simulation().pause(meshcore.current_actor().mesh[1], 50)
                for chunk in (long, b"y" * 5000):
                    with trio.move_on_after(10):
                        while True:
                            await shuffle.insert(1, chunk)
                            inserted.append(chunk)
                await shuffle.insert(0, long)  # another rank has room
                assert shuffle.statistics().seconds_waiting == pytest.approx(20, abs=0.5)
                with trio.move_on_after(1):
                    await shuffle.finish()
            return inserted, await drain(shuffle)

    (inserted, first), (_, second) = await on_ranks(2, take_part)
    assert first == {0: [bytes(900_000)]} and second == {1: inserted} and 0 < len(inserted) < 20


@pytest.mark.anyio
async def test_tasks_share_a_shuffle_and_a_cancelled_read_loses_nothing():
    async def take_part(_):
        async def feed(number):
            for size in (10, 50_000, 10):
                await shuffle.insert(number % 2, bytes([number]) * size)

        async with open_shuffle("s", 2, memory_limit=0) as shuffle:
            async with anyio.create_task_group() as group:
                for number in range(40):
                    group.start_soon(feed, number)
            await shuffle.finish()
            _, chunks = await anext(shuffle.extract())
            got, patience = [], 0
            while None not in got[-1:]:
                with anyio.move_on_after(patience := patience + 1e-4):
                    got.append(await anext(chunks, None))
                    patience = 0
        return sorted(got[:-1])

    for at, got in enumerate(await on_ranks(2, take_part)):
        assert got == sorted(bytes([n]) * s for n in range(at, 40, 2) for s in (10, 50_000, 10) * 2)


@pytest.mark.anyio
async def test_plain_code_shuffles_through_the_portal():
    class Plain(meshcore.Actor):
        @meshcore.endpoint
        def swap(self, fails):
            portal = meshcore.current_actor().portal
            with portal.wrap(open_shuffle("s", 2)) as shuffle:
                portal.run(shuffle.insert, 1 - rank(), bytes([rank()]))
                assert rank() != fails, "told to"
                portal.run(shuffle.finish)
                return [[*portal.iterate(got)] for _, got in portal.iterate(shuffle.extract())]

    async with meshcore.open_procs(2) as procs:
        mesh = await procs.spawn(Plain)
        _, other = await mesh.try_call(Plain.swap, 0)
        assert "rank 0, Plain[0]" in str(other) and "told to" in str(other)
        assert list(await mesh.call(Plain.swap, None)) == [[[b"\1"]], [[b"\0"]]]


@pytest.mark.simulate(seeds=1)
async def test_misuse_is_named_and_disturbs_nothing():
    async def refused(text, attempt):
        with pytest.raises(UsageError, match=text):
            await attempt

    async def take_part(_):
        async with open_shuffle("s", 2) as shuffle:
            await refused("named 's' already", exchange(_, []))
            await refused("from 0 to 1, not 2", shuffle.insert(2, b""))
            await refused("whole number", shuffle.insert(True, b""))
            for chunk in ("text", [1], np.array([None])):
                await refused("pickle anything else", shuffle.insert(0, chunk))
            await refused("after finish", anext(shuffle.extract()))
            await shuffle.insert(0, memoryview(b"abc")[::2])
            got = await drain(shuffle)
            await refused("after finish", shuffle.insert(0, b""))
        await refused("has ended", anext(shuffle.extract()))
        return got

    assert await on_ranks(2, take_part) == [{0: [b"ac", b"ac"]}, {1: []}]
    await refused("in an endpoint", exchange(None, []))
    for options in [
        {"name": 1},
        {"partitions": 0},
        {"partitions": 10**9},
        {"memory_limit": "1G"},
        {"memory_limit": math.nan},
        {"spill_dir": 3},
        {"timeout": -1},
    ]:
        with pytest.raises(UsageError, match=next(iter(options))):
            open_shuffle(**{"name": "s", **options})


def test_a_stuck_shuffle_says_whom_it_waits_for():
    async def take_part(_):
        async with open_shuffle("s") as shuffle:
            await (trio.sleep_forever() if rank() == 1 else shuffle.finish())

    with pytest.raises(Stuck, match=r"Worker\[0\] waits in shuffle 's' for finish\(\) at rank 1"):
        simulate(on_ranks, 2, take_part, seed=0)


@pytest.mark.slow
@pytest.mark.anyio
async def test_every_ucx_endpoint_is_made_on_entering():  # G5
    async def take_part(_):
        async with open_shuffle("s", 3) as shuffle:
            ucx_worker = meshcore.current_actor().node._core.bulk_transport.resources.ucx_worker
            ucx_worker.native.connect = None  # so a later one would raise
            for partition in range(3):
                await shuffle.insert(partition, noise(3 * MB))
            return len((await drain(shuffle))[rank()])

    assert await on_ranks(3, take_part, config=meshcore.Config(bulk="ucx")) == [3, 3, 3]


@pytest.mark.heavy
@pytest.mark.anyio
@pytest.mark.timeout(400)
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_200_shuffles_over_ucx_with_a_rank_holding_the_gil_during_some_set_ups():  # G8
    async def take_part(_, stalls_after):
        async def stall():
            for _ in range(stalls_after):
                await anyio.lowlevel.checkpoint()
            hold_the_gil(10)

        async with anyio.create_task_group() as group:
            if stalls_after is not None and rank() == stalls_after % 4:
                group.start_soon(stall)
            got = await exchange(_, [(at, noise(300_000) + rank()) for at in range(4)])
        return [int((chunk - noise(300_000)).max()) for chunk in got[rank()]], set(moved())

    for series in range(20):  # the first of each makes new endpoints
        async with meshcore.open_procs(4, config=meshcore.Config(bulk="ucx")) as procs:
            ranks = await procs.spawn(Worker)
            for number in range(10):
                stalls_after = series**2 // 4 + series // 4 if series % 4 == number == 0 else None
                results = await ranks.call(Worker.run, take_part, stalls_after)
                assert list(results) == [([0, 1, 2, 3], {"ucx"})] * 4


@pytest.mark.heavy
@pytest.mark.anyio
@pytest.mark.timeout(120)
async def test_tensors_are_chunks():
    async def take_part(_):
        import torch

        grid = torch.arange(12.0).view(3, 4)
        wanted = [
            grid,
            grid.T,
            grid.bfloat16(),
            grid[:0],
            grid[1, 2],
            grid.clone().requires_grad_(),
        ]
        got = (await exchange(_, [(0, each) for each in wanted], 1))[0]
        torch.testing.assert_close(got, wanted)
        return [each.requires_grad for each in got]

    assert await on_ranks(1, take_part) == [[False] * 5 + [True]]
