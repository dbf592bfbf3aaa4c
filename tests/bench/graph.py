"""Pass a value through a chain of actors that each return it, one run at a time.

Ray's compiled graphs take only plain methods, and are driven from blocking code, which is their
quickest way. Its buffers are made large enough for the values beforehand.
"""

import sys
import time

import jobs
import numpy

CHAINS = {  # how many stages, and the value
    "graph of 1": (1, 1),
    "graph of 3": (3, 1),
    "graph of 3, 32 KiB": (3, numpy.ones(32 << 10, "u1")),
    "graph of 3, 512 KiB": (3, numpy.ones(512 << 10, "u1")),
    "graph of 3, 4 MiB": (3, numpy.ones(4 << 20, "u1")),
}


async def with_meshcore(method):
    import os

    import trio

    import meshcore
    from meshcore.graph import Graph, Read, Write, check

    class Stage(meshcore.Actor):
        @meshcore.endpoint
        def plain(self, value):
            return value

        @meshcore.endpoint
        async def on_the_loop(self, value):
            return value

        @meshcore.endpoint
        async def pid(self):
            return os.getpid()

    schedule = {at: [Read(at), Write(at + 1)] for at in range(50_000)}
    schedule |= {"last": [Read(50_000)], "first": [Write(0)]}
    began = time.perf_counter()
    check(schedule)
    results = {"check 100,000 operations": (time.perf_counter() - began) * 1e3}
    del schedule
    for job, (length, value) in CHAINS.items():
        async with meshcore.open_procs(length) as procs:
            stages, graph = await procs.spawn(Stage), Graph()
            pids, last = await stages.call(Stage.pid), graph.input()
            for stage in stages:
                last = graph.task(stage, method, last)
            async with graph.compile(last).open() as run:
                assert numpy.array_equal(await run(value), value)
                results[job] = await jobs.microseconds_each(lambda value=value: run(value))
                if job == "graph of 3":
                    before = sum(map(jobs.cpu_seconds, pids))
                    await trio.sleep(1)
                    results["graph cpu"] = (sum(map(jobs.cpu_seconds, pids)) - before) * 100
    jobs.report(results)


async def with_ray():
    import ray
    from ray.dag import InputNode

    @ray.remote(num_cpus=0)
    class Stage:
        def plain(self, value):
            return value

    async def run():
        return compiled.execute(value).get()

    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")
    results = {}
    for job, (length, value) in CHAINS.items():
        with InputNode() as last:
            for _ in range(length):
                last = Stage.remote().plain.bind(last)
        compiled = last.experimental_compile(_buffer_size_bytes=8 << 20)
        assert numpy.array_equal(await run(), value)
        results[job] = await jobs.microseconds_each(run)
        for actor in compiled.actor_to_executable_tasks:  # or its teardown may wait for minutes
            ray.kill(actor)
        compiled.teardown()
    jobs.report(results)
    ray.shutdown()


if sys.argv[1] == "ray":
    import asyncio

    asyncio.run(with_ray())
else:
    import trio

    trio.run(with_meshcore, sys.argv[1])
