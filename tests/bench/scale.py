"""What a large mesh costs its owner, in the simulator, with eight ranks on each host.

python -m tests.bench.scale 1024 16384 131072       with stand-ins for the workers: see leaves.py
python -m tests.bench.scale --whole 1024            with whole workers
"""

import argparse
import contextlib
import gc
import math
import statistics
import sys
import time
import types

import trio

import meshcore
from meshcore._actors.node import core_of
from meshcore._agent import agent
from meshcore.launch import Local
from meshcore.testing import _world, current_simulation, simulate
from meshcore.testing._processes import process_var
from tests.bench import leaves

PER_HOST, ROUNDS = 8, 5


class Empty(meshcore.Actor):
    @meshcore.endpoint
    async def nothing(self):
        pass

    @meshcore.endpoint
    async def count(self):
        leaves.casts_handled[meshcore.current_actor().rank] += 1


class Meter(trio.abc.Instrument):
    """The owner's messages and bytes, and the CPU time of its tasks."""

    def __init__(self, node):
        self._node, self._owner = node, process_var.get()
        self._cpu, self._began = 0.0, time.thread_time()
        self.rows = {}
        trio.lowlevel.add_instrument(self)

    def before_task_step(self, task):
        is_owners = task.context.get(process_var) is self._owner
        self._began = time.thread_time() if is_owners else None

    def after_task_step(self, task):
        if self._began is not None:
            self._cpu += time.thread_time() - self._began

    def read(self):
        """The time that this takes is left out."""
        self._cpu += time.thread_time() - self._began
        now = self._node.statistics()
        self._began = time.thread_time()
        messages = now.messages_sent + now.messages_received
        return messages, now.bytes_sent + now.bytes_received, self._cpu * 1e3

    def note(self, name, before):
        self.rows.setdefault(name, []).append(
            [b - a for a, b in zip(before, self.read(), strict=True)]
        )

    @contextlib.contextmanager
    def measuring(self, name):
        before = self.read()
        yield
        self.note(name, before)

    def median(self, name):
        return [statistics.median(column) for column in zip(*self.rows[name], strict=True)]


def megabytes_of(node):
    """All that it refers to, short of the simulator, trio's tasks, and code."""
    code, total = type | types.ModuleType | types.FunctionType, 0
    seen, left = set(), [core_of(node)]
    while left:
        each = left.pop()
        is_foreign = type(each).__module__.startswith(("meshcore.testing", "trio", "_contextvars"))
        if not (id(each) in seen or is_foreign or isinstance(each, code)):
            seen.add(id(each))
            total += sys.getsizeof(each)
            left += gc.get_referents(each)
    return total / 1e6


async def measure(ranks, hosts):
    returned, options = [], {"launcher": Local(hosts), "on_failure": lambda failure: None}
    if ranks <= meshcore.Config().fanout:  # or they would be sent to directly
        options["config"] = meshcore.Config(fanout=hosts)
    async with meshcore.open_node() as node:
        before = (meter := Meter(node)).read()
        async with meshcore.open_procs(ranks, on_undeliverable=returned.append, **options) as procs:
            meter.note("start", before)
            with meter.measuring("spawn"):
                mesh = await procs.spawn(Empty)
            for _ in range(ROUNDS):
                with meter.measuring("call"):
                    results = await mesh.call(Empty.nothing)
                assert list(results) == [None] * ranks
                with meter.measuring("cast and flush"):
                    await mesh.cast(Empty.nothing)
                    await mesh.flush()
            memory = megabytes_of(node)
            leaves.casts_handled.clear()
            with meter.measuring("cast with a dead relay"):
                await mesh.cast(Empty.count)
                next(
                    it for it in current_simulation()._machine.living.values() if is_first(it)
                ).kill()
                await mesh.flush()
            lost = range(ranks // hosts)
            assert sorted(message.rank for message in returned) == list(lost)
            assert leaves.casts_handled == dict.fromkeys(range(lost.stop, ranks), 1)
            before = meter.read()
        meter.note("shutdown", before)
    return meter, memory


def is_first(process):
    return process.boot and not process.is_worker and process.boot.hostname.endswith("/0")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[1024, 16_384, 131_072])
    parser.add_argument("--whole", action="store_true")
    parser.add_argument("--per-host", type=int, default=PER_HOST)
    options = parser.parse_args()
    _world._COLLECT_EVERY = math.inf  # one heap has every process's objects
    small = simulate(measure, 4, 2, seed=0).result[0].median("call")[2]
    print(f"a call on 4 ranks, on 2 hosts: {small:.2f} ms")
    if not options.whole:
        agent.Workers = leaves.Leaves
    for ranks in options.sizes:
        began, hosts = time.perf_counter(), ranks // options.per_host
        meter, memory = simulate(measure, ranks, hosts, seed=0).result
        print(
            f"{ranks:,} ranks on {hosts:,} hosts, simulated in {time.perf_counter() - began:.0f} s"
        )
        for name in meter.rows:
            messages, size, cpu = meter.median(name)
            print(f"  {name:24}{messages:9,.0f} messages {size:12,.0f} bytes {cpu:10,.1f} ms")
        ratio = meter.median("call")[2] / small
        print(
            f"  a call is {ratio:.1f}x that on 4 ranks; the owner has {memory:,.0f} MB", flush=True
        )
        del meter
        gc.collect()


if __name__ == "__main__":
    main()
