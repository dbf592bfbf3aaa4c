"""Calls, casts, streams, loans, spawns and restarts, while workers are killed at random.

The hosts form a chain of relays, which the calls and casts to the whole mesh pass through. Every
message is accounted for after each round of two seconds. It exits with 1 if one is not, or if the
memory, descriptors or threads of a process that lasts have grown.
"""

import argparse
import collections
import contextlib
import itertools
import json
import logging
import os
import pathlib
import random
import signal
import statistics
import tempfile

import anyio
import numpy as np

import meshcore
from meshcore.launch import Local

RANKS, ROUND = 4, 2.0
ALLOWED = {"MB": 5, "descriptors": 4, "threads": 0}  # growth, from the second tenth to the last


class Member(meshcore.Actor):
    def __init__(self, ledger):
        self.ledger = os.open(ledger, os.O_WRONLY | os.O_APPEND)
        self.rank = meshcore.current_actor().rank

    @meshcore.endpoint
    async def handle(self, number, payload=None):
        os.write(self.ledger, b"%d %d\n" % (number, self.rank))
        return number, payload

    @meshcore.endpoint
    def count(self, stop):
        yield from range(stop)

    @meshcore.endpoint
    async def add_up(self, loan):
        async with loan.borrow() as array:
            return int(array.sum())

    @meshcore.endpoint(concurrent=True)
    async def pid(self):
        return os.getpid()


class Soak:
    def __init__(self, ledger, seed):
        self.ledger = ledger
        self.random = random.Random(seed)
        self.numbers = itertools.count()
        self.runs = {}  # by message of this round and rank: how often it may have been handled
        self.tally = collections.Counter()
        self.shared = meshcore.shared_empty(1 << 20, "u1")

    def on_undeliverable(self, message):
        key = message.args[0], message.rank
        assert self.runs[key] == {1}, f"it came back twice: {message}"
        self.runs[key] = {0, 1} if message.maybe_ran else {0}
        self.tally["casts that came back"] += 1

    def expect(self, ranks):
        number = next(self.numbers)
        self.runs |= {(number, rank): {1} for rank in ranks}
        return number

    async def call(self, mesh, ranks):
        number, size = self.expect(ranks), self.random.choice([0] * 30 + [1 << 20])
        outcomes = await mesh.try_call(Member.handle, number, np.full(size, 7, "u1"))
        for rank, outcome in zip(ranks, outcomes, strict=True):
            if isinstance(outcome, meshcore.ActorDied):
                self.runs[number, rank] = {0} if "did not run" in str(outcome) else {0, 1}
                self.tally["calls that met a death"] += 1
            else:
                assert outcome[0] == number and outcome[1].sum() == 7 * size

    async def cast(self, mesh, ranks):
        await mesh.cast(Member.handle, self.expect(ranks))

    async def stream(self, one, ranks):
        expected = itertools.count()
        async with one.stream_one(Member.count, 50) as items:
            async for item in items:
                assert item == next(expected)
        assert next(expected) == 50

    async def loan(self, one, ranks):
        self.shared[:] = value = self.random.randrange(256)
        async with meshcore.lend(self.shared) as loan:
            assert await one.call_one(Member.add_up, loan) == value << 20

    async def keep_doing(self, operation, mesh, until):
        while anyio.current_time() < until:
            name, rank = f"{operation.__name__}s", self.random.randrange(RANKS)
            part = slice(rank, rank + 1)
            if name in ("calls", "casts") and self.random.random() < 0.3:
                name, part = f"{name} to all", slice(None)
            self.tally[name] += 1
            try:
                await operation(mesh[part], range(RANKS)[part])
            except meshcore.ActorDied:
                self.tally[f"{name} that met a death"] += 1

    async def keep_spawning(self, procs, until):
        while anyio.current_time() < until:
            await (await procs[0].spawn(meshcore.Actor)).aclose()
            self.tally["spawns"] += 1
            await anyio.sleep(0.05)

    async def do_harm(self, procs, mesh):
        await anyio.sleep(self.random.uniform(0, ROUND / 2))
        rank = self.random.randrange(1, RANKS)  # rank 0 lasts, so that its growth can be seen
        if self.random.random() < 0.2:
            self.tally["restarts"] += 1
            return await procs[rank].restart()
        with contextlib.suppress(meshcore.ActorDied):
            os.kill(await mesh[rank].call_one(Member.pid), signal.SIGKILL)
            self.tally["kills"] += 1

    async def round(self, procs, mesh):
        until = anyio.current_time() + ROUND
        with anyio.fail_after(60):
            async with anyio.create_task_group() as group:
                for operation in (self.call, self.call, self.cast, self.stream, self.loan):
                    group.start_soon(self.keep_doing, operation, mesh, until)
                group.start_soon(self.keep_spawning, procs, until)
                group.start_soon(self.do_harm, procs, mesh)
            await mesh.flush()
        lines = self.ledger.read_bytes().splitlines()
        handled = collections.Counter(tuple(map(int, line.split())) for line in lines)
        wrong = {
            n: handled[n] for n in {*handled, *self.runs} if handled[n] not in self.runs.get(n, ())
        }
        assert not wrong, f"handled the wrong number of times: {wrong}"
        os.truncate(self.ledger, 0)
        self.runs.clear()


def usage(pid):
    """Anonymous memory only, since the pool of shared segments rises and falls."""
    folder = pathlib.Path(f"/proc/{pid}")
    status = dict(line.split(":") for line in (folder / "status").read_text().splitlines()[1:])
    return {
        "MB": int(status["RssAnon"].split()[0]) / 1e3,
        "descriptors": len(os.listdir(folder / "fd")),
        "threads": int(status["Threads"]),
    }


def children(pid):
    tasks = pathlib.Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for task in tasks for child in task.read_text().split()]


def lasting_processes(worker):
    templates = children(os.getpid())
    pids = {"owner": os.getpid(), "worker 0": worker}
    for number, template in enumerate(templates):
        pids |= {f"template {number}": template, f"agent {number}": children(template)[0]}
    return pids


def report(samples):
    has_grown = False
    for name in samples[0]:
        series = [sample[name] for sample in samples]
        tenth, cells = max(1, len(series) // 10), []
        for unit, allowed in ALLOWED.items():
            early, late = (
                statistics.median(sample[unit] for sample in some)
                for some in (series[tenth : 2 * tenth], series[-tenth:])
            )
            has_grown |= late - early > allowed
            cells.append(f"{early:.4g} to {late:.4g} {unit}{' GREW' * (late - early > allowed)}")
        print(f"{name:12}", ", ".join(cells))
    return has_grown


async def main(options, ledger, samples):
    """`samples` is a file, or the owner would be measuring the growth of its own measurements."""
    soak = Soak(ledger, options.seed)
    async with meshcore.open_procs(
        RANKS,
        launcher=Local(RANKS),
        config=meshcore.Config(fanout=1),
        on_failure=meshcore.Restart(limit=100, within=1),
        on_undeliverable=soak.on_undeliverable,
    ) as procs:
        mesh = await procs.spawn(Member, ledger)
        pids = lasting_processes(await mesh[0].call_one(Member.pid))
        end, rounds = anyio.current_time() + options.minutes * 60, itertools.count()
        while next(rounds) < 2 or anyio.current_time() < end:
            await soak.round(procs, mesh)
            print(json.dumps({name: usage(pid) for name, pid in pids.items()}), file=samples)
    print(", ".join(f"{count:,} {what}" for what, count in sorted(soak.tally.items())))
    print("every message is accounted for")
    samples.seek(0)
    return report([json.loads(line) for line in samples])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", choices=["trio", "asyncio"], default="trio")
    options = parser.parse_args()
    logging.getLogger("meshcore").setLevel(logging.ERROR)  # each restart is a warning
    with tempfile.NamedTemporaryFile() as ledger, tempfile.TemporaryFile("w+") as samples:
        files = pathlib.Path(ledger.name), samples
        raise SystemExit(anyio.run(main, options, *files, backend=options.backend))
