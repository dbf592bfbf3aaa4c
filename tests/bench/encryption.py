"""What encryption costs on a TCP link: `python tests/bench/encryption.py`.

One worker is behind an encrypted link on loopback and one behind a clear link. They take turns, so
that noise falls on both alike, and each figure is the median of the turns' ratios.
"""

import argparse
import contextlib
import statistics
import time

import numpy
import trio

import meshcore
from meshcore.launch import Local

SIZE = 64 << 20


class Sink(meshcore.Actor):
    @meshcore.endpoint
    async def last(self, items):
        return int(items[-1])


async def seconds(sink, items, calls):
    times = []
    for _ in range(calls):
        began = time.perf_counter()
        assert await sink.call_one(Sink.last, items) == 1
        times.append(time.perf_counter() - began)
    return statistics.median(times)


async def take_turns(sinks, items, calls, turns):
    """The encrypted time, the clear time, and their ratio."""
    times = {encrypt: [] for encrypt in sinks}
    for turn in range(turns + 1):  # the first is to warm up
        for encrypt in sorted(sinks, reverse=bool(turn % 2)):
            times[encrypt].append(await seconds(sinks[encrypt], items, calls))
    encrypted, clear = times[True][1:], times[False][1:]
    ratios = [ours / theirs for ours, theirs in zip(encrypted, clear, strict=True)]
    return map(statistics.median, (encrypted, clear, ratios))


def verdict(is_met):
    return "met" if is_met else "MISSED"


async def main(turns):
    async with contextlib.AsyncExitStack() as stack:
        sinks = {}
        for encrypt in (True, False):
            await stack.enter_async_context(
                meshcore.open_node(config=meshcore.Config(encrypt=encrypt))
            )
            procs = await stack.enter_async_context(meshcore.open_procs(2, launcher=Local(2)))
            sinks[encrypt] = await procs[1].spawn(Sink)

        encrypted, clear, ratio = await take_turns(sinks, [1], 300, turns)
        print(f"a small call: {encrypted * 1e6:.0f} µs encrypted, {clear * 1e6:.0f} µs in clear")
        print(f"  {ratio:.2f}x the time; the target of 1.3x is {verdict(ratio <= 1.3)}")
        encrypted, clear, ratio = await take_turns(sinks, numpy.ones(SIZE, "u1"), 3, turns)
        speeds = SIZE / encrypted / 1e9, SIZE / clear / 1e9
        print("64 MiB: {:.2f} GB/s encrypted, {:.2f} GB/s in clear".format(*speeds))
        print(f"  {1 / ratio:.0%} of the speed; the target of 50% is {verdict(ratio <= 2)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=20)
    trio.run(main, parser.parse_args().turns)
