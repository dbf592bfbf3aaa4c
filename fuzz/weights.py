"""Trainers that publish and generators that pull, while either is killed, paused or cut off.

A pull gives one whole version or says that it has not, and ends within its deadline. A trainer
holds at most `keep` + 1 snapshots. Once the faults stop, everyone catches up.
"""

import collections
import contextlib
import io
import random
from unittest import mock

import numpy as np
import trio

import meshcore
from meshcore import CallError, Restart, current_actor, endpoint
from meshcore.launch import Local
from meshcore.testing import Faults, current_simulation, simulate
from meshcore.weights import Region, WeightsError, _plans, _relay, open_weights

SHAPE, TIMEOUT, HOSTS, SPARES = (32, 64), 8, 4, 2
SHARD_BYTES = 2 * 16 * 64 * 4


class Ledger:
    current = None  # simulated processes share it

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.keep = self.chance.randint(1, 3)
        self.faults = []
        self.tally = collections.Counter()
        self.attempts = 0  # a step that is done again gives other values

    def check(self, condition, text):
        if not condition:
            self.faults.append(text)


def shards(axis, at, fill):
    shape, offset = list(SHAPE), [0, 0]
    if axis is not None:
        shape[axis] //= 2
        offset[axis] = shape[axis] * at
    return {key: Region(np.full(shape, fill, "f4"), offset, SHAPE) for key in "ab"}


class Trainer(meshcore.Actor):
    def __init__(self, weights):
        self.weights, self.step = weights, 0

    @endpoint
    async def train(self, attempt):
        ledger, rank = Ledger.current, current_actor().rank
        self.step += 1
        await trio.sleep(ledger.chance.random() / 10)
        arrays = shards(0, rank, 1000 * attempt + self.step)
        await self.weights.publish(arrays, version=self.step, rank=rank, timeout=None)
        held = self.weights.statistics().bytes_held
        ledger.check(held <= (ledger.keep + 1) * SHARD_BYTES, f"a trainer holds {held} bytes")
        return self.step


class Generator(meshcore.Actor):
    def __init__(self, weights):
        chance, rank = Ledger.current.chance, current_actor().rank
        self.weights, self.mine = weights, shards(chance.choice([None, 1, 1]), rank % 2, -1)

    def items(self):
        return {float(each) for it in self.mine.values() for each in np.unique(it.array)}

    @endpoint
    async def pull(self):
        ledger, began, before = Ledger.current, trio.current_time(), self.items()
        try:
            version = await self.weights.pull_into(self.mine, timeout=TIMEOUT)
        except WeightsError as error:
            ledger.check(error.mixed or self.items() == before, f"written in silence: {error}")
            ledger.tally["mixed pulls" if error.mixed else "failed pulls"] += 1
            return None
        finally:
            took = trio.current_time() - began
            ledger.check(took <= TIMEOUT + 0.05, f"G5: a pull took {took} s")
        value, *others = self.items()
        ledger.check(not others and value % 1000 == version, f"a mix, as {version}: {self.items()}")
        ledger.tally["pulls"] += 1
        if ledger.chance.random() < 0.3:  # they are the user's again
            self.mine["a"].array[ledger.chance.randrange(16)] = -2
        return version


async def train(trainers):
    Ledger.current.attempts += 1
    with contextlib.suppress(CallError):
        return (await trainers.call(Trainer.train, Ledger.current.attempts))[0]


async def keep_calling(fn, *args):
    while True:
        await fn(*args)
        await trio.sleep(Ledger.current.chance.random())


async def cause_faults(trainers, generators):
    chance, simulation, spares = Ledger.current.chance, current_simulation(), SPARES
    for _ in range(chance.randint(1, 5)):
        await trio.sleep(chance.random() * 2)
        victim = chance.choice([*trainers, *generators])
        fault = chance.choice(["kill", "kill", "pause", "partition", "reset", "kill_host"])
        if fault != "kill_host" or (spares := spares - 1) >= 0:
            seconds = [chance.random() * 12] if fault in ("pause", "partition") else []
            getattr(simulation, fault)(victim, *seconds)
    await trio.sleep(chance.choice([1, 1, 10]))


async def main():
    ledger, limits = Ledger.current, {"limit": 100}
    async with (
        meshcore.open_hosts(Local(HOSTS + SPARES), spares=SPARES) as hosts,
        open_weights(2, ledger.keep) as weights,
        meshcore.open_procs(
            2,
            launcher=hosts[: ledger.chance.randint(1, 2)],
            on_failure=Restart(scope="mesh", **limits),
        ) as training,
        meshcore.open_procs(6, launcher=hosts[1:], on_failure=Restart(**limits)) as generating,
    ):
        trainers = await training.spawn(Trainer, weights)
        generators = await generating.spawn(Generator, weights)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_calling, train, trainers)
            for generator in generators:
                nursery.start_soon(keep_calling, generator.try_call, Generator.pull)
            await cause_faults(trainers, generators)
            nursery.cancel_scope.cancel()
        await trio.sleep(15)  # for the pauses to end
        await training.restart()
        with trio.fail_after(60):  # a lease that was left would stop these
            for _ in range(ledger.keep + 2):
                step = await train(trainers)
                versions = list(await generators.call(Generator.pull))
                ledger.check(versions == [step] * 6, f"they have {versions}, and not {step}")


def run_seed(seed):
    ledger = Ledger.current = Ledger(seed)
    faults = Faults(delay=0.5, reset=ledger.chance.choice([0, 0.002]))
    with (
        mock.patch.object(_plans, "_LARGEST", 1024),  # so that a pull has many steps
        mock.patch.object(_relay, "_BLOCK", 512),
        contextlib.redirect_stderr(io.StringIO()) as output,
    ):
        simulate(main, seed=seed, faults=faults, shrink=False)
    assert "Traceback" not in output.getvalue(), f"G9: a process crashed:\n{output.getvalue()}"
    assert not ledger.faults, ledger.faults
    return ledger.tally
