"""Random pipelines of casts, left while they are still busy. A block that returns lost nothing."""

import collections
import random

import trio

import meshcore
from meshcore.launch import Local
from meshcore.testing import Faults, current_simulation, simulate

GRACE = 5


class Ledger:
    """Simulated processes share it."""

    current = None

    def __init__(self):
        self.sent = self.handled = self.entered = self.exited = 0


class Stage(meshcore.Actor):
    def __init__(self, onward, seed):
        self.onward, self.chance = onward, random.Random(seed + meshcore.current_actor().rank)

    @meshcore.endpoint
    async def take(self, copies, seconds):
        await trio.sleep(seconds)
        for _ in range(copies if self.onward else 0):
            await self.pass_on(self.chance.choice([1, 1, 2]), self.chance.choice([0, 0.1, 1]))
        Ledger.current.handled += 1

    @meshcore.endpoint
    async def beat(self, period):
        async def beat():
            while self.onward:
                await self.pass_on(0, 0)
                await trio.sleep(period)

        meshcore.current_actor().nursery.start_soon(beat)

    async def pass_on(self, copies, seconds):
        mesh = self.chance.choice(self.onward)
        await mesh[self.chance.randrange(len(mesh))].cast("take", copies, seconds)
        Ledger.current.sent += 1


class Saver(Stage):
    async def __aenter__(self):
        self.seconds = self.chance.choice([0, GRACE / 2])
        Ledger.current.entered += 1

    async def __aexit__(self, *exc_info):
        await trio.sleep(self.seconds)
        if self.onward and exc_info[0] is None:
            await self.pass_on(1, 0)
        Ledger.current.exited += 1

    @meshcore.endpoint
    async def jam(self):
        self.seconds = 1e6


async def main(chance, mischief):
    size, meshes, ledger = chance.randint(1, 3), [], Ledger.current
    launcher = Local(chance.randint(1, size))
    config = meshcore.Config(grace=GRACE, window=chance.choice([2, 256]))
    async with meshcore.open_procs(size, launcher=launcher, config=config) as procs:
        for _ in range(chance.randint(2, 4)):
            onward = [mesh for mesh in meshes if chance.random() < 0.7]
            where = procs[chance.randrange(size) :]
            meshes.append(await where.spawn(chance.choice([Stage, Saver]), onward, chance.random()))
        if chance.random() < 0.3:
            await meshes[-1].call(Stage.beat, chance.choice([0.05, 3]))
        if mischief == "stuck exit":
            await (await procs.spawn(Saver, [], 0)).call(Saver.jam)
        elif mischief == "stuck cast":
            await (await procs[0].spawn(Sender)).cast(
                Sender.send, await procs[-1].spawn(Stage, [], 0)
            )
        elif mischief == "pause":
            await procs.spawn(Saver, [], 0)
            current_simulation().pause(procs[0])
            return
        for _ in range(chance.randint(1, 8)):
            await meshes[-1][0].cast(Stage.take, 2, 0)
            ledger.sent += 1


class Sender(meshcore.Actor):
    @meshcore.endpoint
    async def send(self, to):
        await to.cast("take", 0, 1e6)
        Ledger.current.sent += 1


def run_seed(seed):
    chance, ledger = random.Random(seed), Ledger()
    Ledger.current = ledger
    mischief = chance.choice([None] * 6 + ["stuck exit", "stuck cast", "pause"])
    faults = Faults(delay=chance.random() / 2, reset=chance.choice([0, 0.01]))
    tally = collections.Counter({"blocks left whole": 0, "blocks cut short": 0})
    try:
        simulate(main, chance, mischief, seed=seed, faults=faults, shrink=False)
    except meshcore.SupervisionError as error:
        assert mischief, f"a block that was making progress raised: {error}"
        tally["blocks cut short"] += 1
    else:
        assert ledger.handled == ledger.sent, f"casts were lost in silence: {vars(ledger)}"
        assert ledger.exited == ledger.entered, f"an exit was lost in silence: {vars(ledger)}"
        tally["blocks left whole"] += 1
    return dict(tally)
