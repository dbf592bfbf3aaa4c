"""Send one large argument to one host and then to eight, over throttled links.

Run it as root, from the top of the checkout: `python -m tests.bench.broadcast`.
"""

import argparse
import statistics
import time

import numpy as np

import meshcore
from meshcore.launch import Command
from tests.launch.network import network, throttle

HOSTS = 8


class Sink(meshcore.Actor):
    @meshcore.endpoint
    async def ends(self, array):
        return array.nbytes, int(array[0]), int(array[-1])


def compare(hosts, size, rounds):
    array, rows = np.arange(size // 8), {1: [], HOSTS: []}
    with meshcore.open_procs(HOSTS, launcher=Command("ip netns exec {host}", hosts)) as procs:
        sinks = procs.spawn(Sink)
        sinks.call(Sink.ends, array[:2])
        for count in [*rows] * rounds:
            before, began = procs.node.statistics().bytes_sent, time.perf_counter()
            assert list(sinks[:count].call(Sink.ends, array)) == [(size, 0, array[-1])] * count
            sent = procs.node.statistics().bytes_sent - before
            rows[count].append((time.perf_counter() - began, sent / size))
    medians = {count: statistics.median(took for took, _ in some) for count, some in rows.items()}
    for count, some in rows.items():
        copies = max(copies for _, copies in some)
        print(f"  to {count}: {medians[count]:.2f} s, and sent at most {copies:.3f} times")
    print(f"  {medians[HOSTS] / medians[1]:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, default=256)
    parser.add_argument("--megabits", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{options.mebibytes} MiB at {options.megabits} Mbit/s")
    with network(HOSTS) as hosts:
        throttle(hosts, options.megabits)
        compare(list(hosts), options.mebibytes << 20, options.rounds)
