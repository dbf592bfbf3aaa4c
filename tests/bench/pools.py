"""A pool with a worker for each core, given no chunk size.

"map, 10 ms items" is the share of the cores' time that goes into the items, which spin.
For the balance, one replica of four sleeps 100 ms over each request and the others 10 ms. The
figure is the pool's rate as a share of the sum of the rates that they have when called directly.
"""

import os
import statistics
import sys
import time

import jobs

CORES = len(os.sched_getaffinity(0))
SECONDS = 3


def add_one(number):
    return number + 1


def spin(_):
    end = time.thread_time() + 0.01
    while time.thread_time() < end:
        pass


def measure_map(run, tiny_items):
    """`run` takes the name of a function, and the items."""
    results = {}
    for job, name, count in [
        ("map", "add_one", tiny_items),
        ("map, 10 ms items", "spin", 300 * CORES),
    ]:
        run(name, range(count // 10))
        start = time.perf_counter()
        got = run(name, (number for number in range(count)))
        rate = count / (time.perf_counter() - start)
        assert got == ([None] * count if name == "spin" else list(range(1, count + 1)))
        results[job] = rate * 0.01 / CORES * 100 if name == "spin" else rate
    return results


def with_multiprocessing():
    import multiprocessing

    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        return measure_map(lambda name, items: list(pool.imap(globals()[name], items)), 50_000)


def with_ray():
    import ray
    from ray.util import ActorPool

    @ray.remote(num_cpus=0)
    class Worker:
        def add_one(self, number):
            return add_one(number)

        def spin(self, item):
            return spin(item)

    def run(name, items):
        return list(pool.map(lambda actor, item: getattr(actor, name).remote(item), items))

    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")
    pool = ActorPool([Worker.remote() for _ in range(CORES)])
    try:
        return measure_map(run, 5_000)
    finally:
        ray.shutdown()


def with_meshcore():
    import trio

    import meshcore

    class Worker(meshcore.Actor):
        @meshcore.endpoint
        def add_one(self, number):
            return add_one(number)

        @meshcore.endpoint
        def spin(self, item):
            return spin(item)

        @meshcore.endpoint
        async def echo(self, value):
            return value

        @meshcore.endpoint
        def nap(self, _):
            time.sleep(0.1 if meshcore.current_actor().replica == 0 else 0.01)

        @meshcore.endpoint
        async def rate(self, to, tasks, start):
            return await rate_of(to, tasks, start)

    async def rate_of(to, tasks, start):
        """Of the calls that end within `SECONDS` of `start`."""

        async def keep_calling():
            while time.monotonic() < start + SECONDS:
                await to.call_one(Worker.nap, None)
                ends.append(time.monotonic())

        ends = []
        async with trio.open_nursery() as nursery:
            for _ in range(tasks):
                nursery.start_soon(keep_calling)
        return sum(start <= end < start + SECONDS for end in ends) / SECONDS

    async def calls():
        async with meshcore.open_pool(CORES) as pool:
            workers = await pool.spawn(Worker)
            ways = {"pooled call": workers, "direct call": workers[0]}
            times = {job: [] for job in ways}
            for _ in range(5):
                for job, to in ways.items():
                    call = lambda to=to: to.call_one(Worker.echo, 1)  # noqa: E731
                    times[job].append(await jobs.microseconds_each(call))
        return {job: statistics.median(some) for job, some in times.items()}

    async def balance():
        async with meshcore.open_pool(4) as pool, meshcore.open_procs(8) as procs:
            workers, callers = await pool.spawn(Worker), await procs.spawn(Worker)

            def soon():
                return time.monotonic() + 0.3

            alone = sum(await callers[:4].scatter(Worker.rate, list(workers), 1, soon()))
            rates = {
                "balance, one caller": await rate_of(workers, 8, soon()),
                "balance, 8 callers": sum(await callers.call(Worker.rate, workers, 1, soon())),
            }
            async with workers.map(Worker.nap, range(count := 1000)) as results:
                start = time.perf_counter()
                assert len([each async for each in results]) == count
                rates["balance, map"] = count / (time.perf_counter() - start)
        return {job: rate / alone * 100 for job, rate in rates.items()}

    def run(name, items):
        with workers.map(name, items) as results:
            return list(results)

    with meshcore.open_pool(CORES) as pool:
        workers = pool.spawn(Worker)
        results = measure_map(run, 200_000)
    return results | trio.run(calls) | trio.run(balance)


jobs.report(globals()[f"with_{sys.argv[1]}"]())
