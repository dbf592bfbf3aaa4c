"""Time the common operations beside those of a release, which is installed in the given folder.

A machine's speed can drift by a quarter within seconds, which is more than the differences that
matter. So in each round both programs stay open, and take turns of a few milliseconds. A round's
ratio is the median over its turns. Each round has new processes, whose placement is luck too.
"""

import argparse
import contextlib
import dataclasses
import os
import statistics
import subprocess
import sys
import time

LIMIT = 1.05
TURNS, STARTS = 12, 2
BACKENDS = ["trio", "asyncio"]


async def take_turns():
    """Time each job that is named on stdin. Before any, an empty line asks which there are."""
    import anyio

    import meshcore

    @dataclasses.dataclass
    class Point:
        x: int

    class Echo(meshcore.Actor):
        @meshcore.endpoint
        async def echo(self, value):
            return value

        @meshcore.endpoint
        async def run(self, fn):
            return fn()

        @meshcore.endpoint
        async def count(self, items):
            return len(items)

        @meshcore.endpoint
        async def borrow(self, loan):
            async with loan.borrow() as array:
                return len(array)

        @meshcore.endpoint
        async def consume(self, shard):
            async with shard.epoch() as batches:
                return len([batch async for batch in batches])

    class Plain(meshcore.Actor):
        @meshcore.endpoint
        def echo(self, value):
            return value

    async def repeat(count, operation, *args):
        for _ in range(count):
            await operation(*args)
        return count

    async def from_64_tasks():
        async with anyio.create_task_group() as group:
            for _ in range(64):
                group.start_soon(repeat, 6, one.call_one, Echo.echo, 1)
        return 64 * 6

    async def casts():
        count = await repeat(1000, one.cast, Echo.echo, 1)
        await one.flush()
        return count

    async def split():
        return sum(await mesh.scatter(Echo.consume, shards))

    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        procs = await enter(meshcore.open_procs(4))
        mesh = await procs.spawn(Echo)
        await mesh.call(Echo.echo, 1)
        print(time.time(), flush=True)
        if not sys.stdin.readline():
            return

        import numpy  # only now, or these would count towards the start

        from meshcore.graph import Graph
        from meshcore.store import open_store, open_store_server
        from meshcore.sync import open_split

        async def open_chain(actors):
            graph = Graph()
            value = graph.input()
            for actor in actors:
                value = graph.task(actor, Plain.echo, value)
            return await enter(graph.compile(value).open())

        one, plain, array = mesh[0], await procs[0].spawn(Plain), numpy.ones(64 << 20, "u1")
        short, long = [await open_chain(await procs[:size].spawn(Plain)) for size in (1, 3)]
        loan = await enter(meshcore.lend(meshcore.shared_empty(1 << 20, "u1")))
        shards = await enter(open_split(lambda _: numpy.ones((1000, 256)), 4, equal=True))
        store = await enter(open_store((await enter(open_store_server())).address))
        jobs = {
            "one call": lambda: repeat(200, one.call_one, Echo.echo, 1),
            "64 tasks": from_64_tasks,
            "plain call": lambda: repeat(100, plain.call_one, Plain.echo, 1),
            "call on 4": lambda: repeat(50, mesh.call, Echo.echo, 1),
            "with a dataclass": lambda: repeat(100, one.call_one, Echo.echo, Point(1)),
            "with a lambda": lambda: repeat(100, one.call_one, Echo.run, lambda: LIMIT),
            "a cast": casts,
            "64 MiB": lambda: repeat(3, one.call_one, Echo.count, array),
            "a borrow": lambda: repeat(20, one.call_one, Echo.borrow, loan),
            "store add": lambda: repeat(100, store.add, "key", 1),
            "a split's batch": split,
            "graph of 1": lambda: repeat(200, short, 1),
            "graph of 3": lambda: repeat(100, long, 1),
        }
        for job in jobs.values():
            await job()
        print(*jobs, sep="|", flush=True)
        for line in sys.stdin:  # the answer is the microseconds that one operation took
            start = time.perf_counter()
            count = await jobs[line.strip()]()
            print((time.perf_counter() - start) / count * 1e6, flush=True)


class Program:
    def __init__(self, folder, backend):
        env = {**os.environ, "PYTHONPATH": os.path.abspath(folder)} if folder else None
        command, began = [sys.executable, __file__, "--take-turns", backend], time.time()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, env=env, text=True, **pipes)
        self.start = (float(self.process.stdout.readline()) - began) * 1e6

    def ask(self, line):
        print(line, file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()


def time_start(folder, backend):
    program = Program(folder, backend)
    with program.process:
        return program.start


def in_turns(folders, turns, measure):
    times = {folder: [] for folder in folders}
    for turn in range(turns):
        for folder in folders[:: (-1) ** turn]:
            times[folder].append(measure(folder))
    return times


def run_round(folders, backend, only):
    """For each job, each folder's times."""
    times = {"start": in_turns(folders, STARTS, lambda folder: time_start(folder, backend))}
    with contextlib.ExitStack() as stack:
        programs, jobs = {}, []
        for folder in folders if only != ["start"] else ():
            programs[folder] = program = Program(folder, backend)
            stack.enter_context(program.process)
            jobs = [job for job in program.ask("").split("|") if not only or job in only]
        for job in jobs:
            times[job] = in_turns(folders, TURNS, lambda it, job=job: float(programs[it].ask(job)))
    return times


def report(rounds, release):
    print(f"{'µs':18}{'now':>10}{'released':>10}   ratio, and its quartiles")
    for job in rounds[0]:
        now, then = ([each[job][who] for each in rounds] for who in (None, release))
        ratios = [
            statistics.median(a / b for a, b in zip(*pair, strict=True))
            for pair in zip(now, then, strict=True)
        ]
        low, ratio, high = statistics.quantiles(ratios)
        times = "".join(
            f"{statistics.median(map(statistics.median, who)):10,.0f}" for who in (now, then)
        )
        verdict = "" if ratio <= LIMIT else "   SLOWER"
        print(f"{job:18}{times}   {ratio:.2f} ({low:.2f} to {high:.2f}){verdict}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--only", nargs="+", metavar="JOB")
    options = parser.parse_args()
    if not os.path.isdir(os.path.join(options.folder, "meshcore")):
        parser.error(f"{options.folder} has no meshcore in it")
    for backend in options.backends:
        print(f"\nOn {backend}")
        orders = ([None, options.folder][:: (-1) ** number] for number in range(options.rounds))
        report([run_round(order, backend, options.only) for order in orders], options.folder)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--take-turns"]:
        import anyio

        anyio.run(take_turns, backend=sys.argv[2])
    else:
        main()
