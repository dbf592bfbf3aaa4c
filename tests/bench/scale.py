"""A cast and a call on 4,096 simulated ranks over 256 hosts: the sender's bytes, and the depth."""

import meshcore
from meshcore.launch import Local
from meshcore.testing import simulate

RANKS, HOSTS = 4096, 256


class Counter(meshcore.Actor):
    total = 0

    @meshcore.endpoint
    async def add(self, data):
        self.total += len(data)
        return self.total


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


async def main():
    returned = []
    async with meshcore.open_procs(
        RANKS, launcher=Local(HOSTS), on_undeliverable=returned.append
    ) as procs:
        counters = await procs.spawn(Counter)
        before = procs.node.statistics()
        await counters.cast(Counter.add, bytes(1000))
        await counters.flush()
        between = procs.node.statistics()
        assert list(await counters.call(Counter.add, bytes(1000))) == [2000] * RANKS
        after = procs.node.statistics()
        for name, a, b in [("cast", before, between), ("call", between, after)]:
            print(f"bytes sent for a {name} of 1,000 bytes: {b.bytes_sent - a.bytes_sent:,}")
            print(f"bytes received for it: {b.bytes_received - a.bytes_received:,}")
        await counters.cast(Counter.add, Unloadable())  # each return tells the way that it went
    assert len(returned) == RANKS
    print(f"relays to the deepest rank: {max(len(message.via) for message in returned)}")


simulate(main, seed=0)
