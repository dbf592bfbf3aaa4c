"""Time calls and the start beside those of a release, which is installed in the given folder.

The two take turns, and each figure is the median of the ratios within a round, since this machine's
speed drifts by more than the differences that matter.
"""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import time

LIMIT = 1.05


def measure():
    import trio

    import meshcore
    from meshcore.graph import Graph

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

    class Plain(meshcore.Actor):
        @meshcore.endpoint
        def echo(self, value):
            return value

    async def microseconds(call, *args):
        batches = []
        for _ in range(11):
            start = time.perf_counter()
            for _ in range(200):
                await call(*args)
            batches.append((time.perf_counter() - start) / 200 * 1e6)
        return statistics.median(batches)

    async def main():
        async with meshcore.open_procs(4) as procs:
            mesh = await procs.spawn(Echo)
            await mesh.call(Echo.echo, 1)
            replied, one = time.time(), mesh[0]
            plain = await procs[0].spawn(Plain)
            results = {
                "start, ms": replied,
                "one call, µs": await microseconds(one.call_one, Echo.echo, 1),
                "plain call, µs": await microseconds(plain.call_one, Plain.echo, 1),
                "call on 4, µs": await microseconds(mesh.call, Echo.echo, 1),
                "with a dataclass, µs": await microseconds(one.call_one, Echo.echo, Point(1)),
                "with a lambda, µs": await microseconds(one.call_one, Echo.run, lambda: LIMIT),
                "a cast, µs": await microseconds(one.cast, Echo.echo, 1),
            }
            graph = Graph()
            async with graph.compile(graph.task(plain, Plain.echo, graph.input())).open() as run:
                return results | {"graph of 1, µs": await microseconds(run, 1)}

    print(json.dumps(trio.run(main)))


def run_once(folder):
    env = {**os.environ, "PYTHONPATH": os.path.abspath(folder)} if folder else None
    began = time.time()
    command = [sys.executable, __file__, "--measure"]
    results = json.loads(subprocess.check_output(command, env=env, timeout=120))
    results["start, ms"] = (results["start, ms"] - began) * 1e3
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    if not os.path.isdir(os.path.join(options.folder, "meshcore")):
        parser.error(f"{options.folder} has no meshcore in it")
    rounds = []
    for number in range(options.rounds):
        order = [None, options.folder][:: 1 if number % 2 else -1]
        rounds.append({folder: run_once(folder) for folder in order})
    print(f"{'':22}{'now':>8}{'released':>10}   ratio, and its quartiles")
    for job in rounds[0][None]:
        now, then = ([each[who][job] for each in rounds] for who in (None, options.folder))
        low, ratio, high = statistics.quantiles(a / b for a, b in zip(now, then, strict=True))
        times = f"{statistics.median(now):8.0f}{statistics.median(then):10.0f}"
        verdict = "" if ratio <= LIMIT else "   SLOWER"
        print(f"{job:22}{times}   {ratio:.2f} ({low:.2f} to {high:.2f}){verdict}")


if __name__ == "__main__":
    measure() if sys.argv[1:] == ["--measure"] else main()
