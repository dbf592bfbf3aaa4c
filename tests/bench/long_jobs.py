"""How soon a block is ready on hosts that are up, with torch too, and how soon a loss is made good.

A block is ready when each of its processes has given a first reply.
"""

import asyncio
import contextlib
import json
import pathlib
import statistics
import sys
import tempfile
import time

import jobs

MANY = 16


async def milliseconds(ready, times):
    """The median. `ready` calls what it is given at that moment, and then cleans up."""
    found = []
    for _ in range(times):
        start = time.perf_counter()
        await ready(lambda start=start: found.append((time.perf_counter() - start) * 1e3))
    return statistics.median(found)


async def with_monarch():
    from monarch.actor import Actor, endpoint, this_host

    class Echo(Actor):
        @endpoint
        async def echo(self):
            pass

    async def ready(done):
        procs = host.spawn_procs(per_host={"rank": jobs.PROCS})
        await procs.spawn("echo", Echo).echo.call()
        done()
        await procs.stop()

    host = this_host()
    await milliseconds(ready, 1)
    return {"block on live hosts": await milliseconds(ready, 7)}


async def with_meshcore():
    import meshcore

    class Echo(meshcore.Actor):
        @meshcore.endpoint
        async def echo(self, module):
            __import__(module)

    def block(module, size=jobs.PROCS, **options):
        async def ready(done):
            async with meshcore.open_procs(size, **options) as procs:
                await (await procs.spawn(Echo)).call(Echo.echo, module)
                done()

        return ready

    results = {}
    async with meshcore.open_hosts() as hosts:
        await milliseconds(block("os", launcher=hosts), 1)
        results["block on live hosts"] = await milliseconds(block("os", launcher=hosts), 7)
        results["torch on live hosts"] = await milliseconds(block("torch", launcher=hosts), 1)
    async with meshcore.open_hosts(preload=["torch"]) as hosts:
        ready = block("torch", launcher=hosts)
        results["torch on live hosts, preloaded"] = await milliseconds(ready, 3)
    for size in (jobs.PROCS, MANY):
        results[f"torch in {size}"] = await milliseconds(block("torch", size), 1)
        ready = block("torch", size, preload=["torch"])
        results[f"torch in {size}, preloaded"] = await milliseconds(ready, 1)
    return results | await recovery(meshcore)


async def recovery(meshcore):
    """The job of docs/examples/train.py: four ranks on two hosts, and a spare."""
    example = pathlib.Path(__file__).parents[2] / "docs/examples/train.py"
    sys.path.append(str(example.parent))
    import train

    options = {"env": meshcore.launch.torch_env(), "on_failure": meshcore.Restart(on_error=True)}
    launcher, start = meshcore.launch.Local(3), time.perf_counter()
    async with meshcore.open_hosts(launcher, spares=1, preload=train.PRELOAD) as hosts:
        hosts_are_up = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            async with meshcore.open_procs(4, launcher=hosts, **options) as procs:
                trainers = await procs.spawn(train.Trainer, pathlib.Path(folder, "checkpoint"))
                await trainers.call("step")
                first_step = time.perf_counter()
                await trainers[0].call("save")
                noticed = await lose_a_host(trainers)
                assert (await trainers.call("step"))[0][0] == 2
                return {
                    "first step": (first_step - start) * 1e3,
                    "first step on live hosts": (first_step - hosts_are_up) * 1e3,
                    "next step after a loss": (time.perf_counter() - noticed) * 1e3,
                }


async def lose_a_host(trainers):
    """In the middle of a step. The time is that of the kill, which is before it can be noticed."""
    others = await trainers[1:].start("step")
    killed = time.perf_counter()
    await trainers[0].try_call("kill_host")
    with contextlib.suppress(Exception):
        await others.result()
    return killed


if sys.argv[1] == "monarch":
    results = asyncio.run(with_monarch())
else:
    import trio

    results = trio.run(with_meshcore)
print("RESULTS", json.dumps(results))
