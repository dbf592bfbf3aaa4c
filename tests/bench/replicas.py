"""Update one replica and then eight, each on a host of its own, over throttled links.

`make bench` runs it. By hand, as root: `python -m tests.bench.replicas`.
"""

import statistics
import time

import numpy as np

import meshcore
from meshcore.launch import Command
from meshcore.weights import open_weights
from tests.bench import transformer
from tests.launch.network import network, throttle

REPLICAS, TARGET = 8, 1.5
MEGABITS = 200  # so that the links are the limit, and not two cores that play nine hosts


class Rank(meshcore.Actor):
    def __init__(self, **options):
        self.rank = meshcore.current_actor().rank % 2
        self.state = transformer.regions(self.rank, lambda shape: np.ones(shape, "u2"), **options)

    @meshcore.endpoint
    async def publish(self, weights, version):
        for region in self.state.values():
            region.array.fill(version)
        await weights.publish(self.state, version=version, rank=self.rank)

    @meshcore.endpoint
    async def pull(self, weights):
        await weights.pull_into(self.state, timeout=300)

    @meshcore.endpoint
    async def check(self, version):
        assert all((region.array == version).all() for region in self.state.values())
        return sum(region.array.nbytes for region in self.state.values())

    @meshcore.endpoint
    async def bytes_received(self):
        return meshcore.current_actor().node.statistics().bytes_received


def compare(hosts, rounds, **model):
    launcher = Command("ip netns exec {host}", hosts)
    with (
        meshcore.open_procs(2 * len(hosts), launcher=launcher) as procs,
        open_weights(2) as weights,
    ):
        trainers = procs[:2].spawn(Rank, is_trainer=True, **model)
        generators = procs[2:].spawn(Rank, is_trainer=False, **model)
        times, shares = {1: [], REPLICAS: []}, []
        for version, count in enumerate([*times] * rounds, 2):
            some = generators[: 2 * count]
            before, start = some.call(Rank.bytes_received), time.perf_counter()
            trainers.call(Rank.publish, weights, version)
            some.call(Rank.pull, weights)
            times[count].append(time.perf_counter() - start)
            after, sizes = some.call(Rank.bytes_received), some.call(Rank.check, version)
            shares += [(b - a) / size for a, b, size in zip(before, after, sizes, strict=True)]
    print(f"{2 * sizes[0] / 2**20:.0f} MiB to replicas of two ranks, at {MEGABITS} Mbit/s")
    for count, some in times.items():
        print(f"  {count}: {statistics.median(some):.2f} s ({min(some):.2f} to {max(some):.2f})")
    ratio = statistics.median(times[REPLICAS]) / statistics.median(times[1])
    verdict = "met" if ratio <= TARGET else "MISSED"
    print(f"  {ratio:.2f}x the time; the target of {TARGET}x is {verdict}")
    print(f"  a rank's links brought it at most {max(shares):.1%} of its own shards' bytes")


if __name__ == "__main__":
    with network(1 + REPLICAS) as hosts:
        throttle(hosts, MEGABITS)
        compare(list(hosts), rounds=1)
        compare(list(hosts), rounds=3, layers=4, vocabulary=8192)
