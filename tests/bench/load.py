"""Whether time and memory grow in step with the work: each job at a tenth of its size, and whole.

Each run is in a new process. Memory is the growth of the peak, in the owner and its worker.
"""

import argparse
import json
import os
import pathlib
import re
import subprocess
import sys
import time

import anyio

import meshcore


def megabytes(field):
    return (
        int(re.search(rf"{field}:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1]) / 1e3
    )


class Member(meshcore.Actor):
    def __init__(self):
        self.count, self.all_here = 0, anyio.Event()

    @meshcore.endpoint(concurrent=True)
    async def meet(self, expected):
        self.count += 1
        if self.count == expected:
            self.all_here.set()
        await self.all_here.wait()

    @meshcore.endpoint
    async def take(self, payload):
        self.count += 1
        await anyio.sleep(0)
        time.sleep(50e-6)

    @meshcore.endpoint
    async def flood(self, slow, casts):
        for _ in range(casts):
            await slow.cast(Member.take, bytes(100))
        await slow.flush()

    @meshcore.endpoint
    async def read(self):
        return self.count, megabytes("VmHWM")


async def for_each(operation, items):
    async with anyio.create_task_group() as group:
        for item in items:
            group.start_soon(operation, item)


async def actors(procs, size):
    meshes = [await procs[0].spawn(Member) for _ in range(size)]
    await for_each(lambda mesh: mesh.call_one(Member.meet, 1), meshes)


async def calls_in_flight(procs, size):
    one = await procs[0].spawn(Member)
    await for_each(lambda _: one.call_one(Member.meet, size), range(size))


async def senders(procs, size):
    """Each sends twice what its window holds."""
    slow, casts = await procs[0].spawn(Member), 2 * meshcore.Config().window
    meshes = [await procs.node.spawn(Member) for _ in range(size)]
    await for_each(lambda mesh: mesh.call_one(Member.flood, slow, casts), meshes)
    assert (await slow.call_one(Member.read))[0] == size * casts


async def opens(procs, size):
    """All on one node, which has to forget each."""
    descriptors = []
    for _ in range(size):
        async with meshcore.open_procs(1) as more:
            await (await more.spawn(Member)).call(Member.meet, 1)
        descriptors.append(len(os.listdir("/proc/self/fd")))
    assert descriptors[-1] <= descriptors[0] + 2, descriptors


JOBS = {actors: 10_000, calls_in_flight: 10_000, senders: 200, opens: 1000}


async def measure(job, size):
    async with meshcore.open_procs(1) as procs:
        gauge = await procs.spawn(Member)
        before = megabytes("VmHWM") + (await gauge.call_one(Member.read))[1]
        began = time.perf_counter()
        await job(procs, size)
        ended = time.perf_counter()
        memory = megabytes("VmHWM") + (await gauge.call_one(Member.read))[1] - before
    print(json.dumps([ended - began, memory, time.perf_counter() - ended]))


def main():
    names = {job.__name__: job for job in JOBS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=list(names))
    parser.add_argument("--size", type=int, help="run the first job once, at this size")
    options = parser.parse_args()
    if options.size:
        return anyio.run(measure, names[options.only[0]], options.size, backend="trio")
    for name in options.only:
        for size in (JOBS[names[name]] // 10, JOBS[names[name]]):
            command = [sys.executable, __file__, "--only", name, "--size", str(size)]
            seconds, memory, leaving = json.loads(subprocess.check_output(command))
            print(
                f"{name:16}{size:>7,}: {seconds:.2f} s, {memory:.1f} MB, left in {leaving:.2f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
