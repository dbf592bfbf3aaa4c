"""Four processes each add up their share of the numbers in an array, in batches of 256.

The first epoch warms up, and the second is timed. Ray Data's dataset is materialised beforehand,
in blocks of its own choosing, which its consumers cut into batches.
"""

import sys
import time
from functools import partial

import jobs
import numpy

BATCH, BATCHES = 256, 20_000
TOTAL = BATCH * BATCHES * (BATCH * BATCHES - 1) // 2


async def batches_a_second(run_epoch):
    await run_epoch()
    start = time.perf_counter()
    assert sum(await run_epoch()) == TOTAL
    return BATCHES / (time.perf_counter() - start)


async def with_meshcore():
    import meshcore
    from meshcore.sync import open_split

    class Consumer(meshcore.Actor):
        @meshcore.endpoint
        async def add_up(self, shard):
            async with shard.epoch() as batches:
                return sum([int(batch.sum()) async for batch in batches])

        @meshcore.endpoint
        async def add_up_unevenly(self, shard):
            """Rank 0 takes a millisecond over each batch."""
            total = 0
            async with shard.epoch() as batches:
                async for batch in batches:
                    total += int(batch.sum())
                    if shard.rank == 0:
                        time.sleep(0.001)
            return total

        @meshcore.endpoint
        async def turn_over(self, shard):
            """For each epoch, when this had its first batch and when it saw the end."""
            times = []
            for _ in range(500):
                async with shard.epoch() as batches:
                    firsts = [time.monotonic() async for _ in batches]
                    times.append((firsts[0], time.monotonic()))
            return times

    rows, results = numpy.arange(BATCH * BATCHES).reshape(BATCHES, BATCH), {}
    async with meshcore.open_procs(jobs.PROCS) as procs:
        mesh = await procs.spawn(Consumer)
        for job, equal, method in [
            ("split", True, "add_up"),
            ("split, unequal", False, "add_up"),
            ("split, unequal, one slow", False, "add_up_unevenly"),
        ]:
            async with open_split(lambda _: rows, jobs.PROCS, equal=equal) as shards:
                results[job] = await batches_a_second(partial(mesh.scatter, method, shards))
        # From when the last consumer has seen an epoch's end until the last has a new batch.
        async with open_split(lambda _: rows[:40], jobs.PROCS, equal=True) as shards:
            firsts, ends = numpy.max(list(await mesh.scatter("turn_over", shards)), axis=0).T
            results["epoch turn-over"] = numpy.median(firsts[1:] - ends[:-1]) * 1e3
    jobs.report(results)


async def with_ray():
    import asyncio

    import ray

    @ray.remote(num_cpus=0)
    class Consumer:
        def add_up(self, shard):
            return sum(int(batch["id"].sum()) for batch in shard.iter_batches(batch_size=BATCH))

    def run_epoch():
        return asyncio.gather(*(actors[at].add_up.remote(shards[at]) for at in range(jobs.PROCS)))

    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")
    actors = [Consumer.remote() for _ in range(jobs.PROCS)]
    shards = ray.data.range(BATCH * BATCHES).materialize().streaming_split(jobs.PROCS, equal=True)
    jobs.report({"split": await batches_a_second(run_epoch)})
    ray.shutdown()


if sys.argv[1] == "ray":
    import asyncio

    asyncio.run(with_ray())
else:
    import trio

    trio.run(with_meshcore)
