"""Trainers, a pool and passing blocks on one `HostMesh`, whose hosts are warned, cut off and lost.

No GPU is held twice, no collective mixes two steps, and the run ends as an undisturbed one would.
It may end sooner only if it has lost more hosts than it has spares.
"""

import collections
import contextlib
import functools
import io
import os
import random
import signal
from unittest import mock

import trio

import meshcore
from meshcore import ActorDied, CallError, Restart, SupervisionError, current_actor, endpoint
from meshcore.launch import Local, torch_env
from meshcore.testing import Faults, current_simulation, simulate
from meshcore.testing._processes import process_var

STEPS = 8


class Ledger:
    """Simulated processes share it."""

    current = None

    def __init__(self, seed):
        chance = self.chance = random.Random(seed)
        self.hosts, self.spares = chance.randint(1, 3), chance.randint(0, 2)
        self.losses = 0
        self.placements = {}  # the latest, by block, replica and rank
        self.holders = []  # each is a process, its placement and its share of a GPU
        self.rounds = collections.defaultdict(lambda: ([], trio.Event()))
        self.checkpoint = 0, 0
        self.faults = []
        self.tally = collections.Counter(dict.fromkeys(["moves", "notices", "runs finished"], 0))

    def env_for(self, block):
        def env(placement):
            self.placements[block, placement.replica, placement.rank] = placement
            return torch_env()(placement) if block == "train" else {}

        return env


class Member(meshcore.Actor):
    def __init__(self, block, share):
        ledger, me = Ledger.current, current_actor()
        self.placement = mine = ledger.placements[block, me.replica, me.rank]
        self.collectives = 0
        if mine.host == process_var.get().boot.hostname:  # or this start has been overtaken
            ledger.holders.append((process_var.get(), mine, share))
        held = sum(
            share
            for process, it, share in ledger.holders
            if process.code is None and (it.host, it.gpus) == (mine.host, mine.gpus)
        )
        if held > 1 or len(mine.gpus) != 1:
            ledger.faults.append(f"{held} of {mine.gpus} is held on {mine.host}")

    @endpoint
    async def step(self, step, raiser):
        if current_actor().rank == raiser:
            raise ValueError("a bad batch")
        self.collectives += 1
        values, done = Ledger.current.rounds[self.placement.rendezvous, self.collectives]
        values.append(step)
        if len(values) == self.placement.size:
            done.set()
        await done.wait()
        await trio.sleep(1)
        return sum(values)

    @endpoint
    async def serve(self, value):
        await trio.sleep(0.3)
        return value


async def train(trainers):
    ledger = Ledger.current
    while (step := ledger.checkpoint[0]) < STEPS:
        raiser = ledger.chance.choice([0, len(trainers) - 1, *[None] * 12])
        with contextlib.suppress(CallError):
            sums = await trainers.call(Member.step, step, raiser)
            assert set(sums) == {step * len(trainers)}, f"step {step} gave {sums}"
            ledger.checkpoint = step + 1, ledger.checkpoint[1] + sums[0]
    assert ledger.checkpoint[1] == sum(range(STEPS)) * len(trainers)


async def serve(models):
    for value in range(1000):
        with contextlib.suppress(ActorDied):
            assert await models.call_one(Member.serve, value) == value
        await trio.sleep(0.5)


async def come_and_go(hosts, chance):
    ledger = Ledger.current
    for number in range(3):
        await trio.sleep(chance.choice([0, 1, 3]))
        name, share = f"passing {number}", chance.choice([0.5, 1])
        options = {"gpus": share, "env": ledger.env_for(name), "on_failure": lambda _: None}
        with (
            trio.move_on_after(chance.choice([0.01, 2, 9])),
            contextlib.suppress(meshcore.MeshError),
        ):
            async with meshcore.open_procs(1, launcher=chance.choice(hosts), **options) as procs:
                await (await procs.spawn(Member, name, share)).call(Member.serve, 0)


async def disturb(hosts, trainers, chance):
    ledger, simulation = Ledger.current, current_simulation()
    warn = functools.partial(simulation.notice, signal=signal.SIGUSR1)
    for _ in range(chance.randint(1, 3)):
        await trio.sleep(chance.choice([0, 0.01, 1, 4]))
        if chance.random() < 0.3:
            chance.choice([simulation.kill, simulation.terminate])(chance.choice(trainers))
        else:
            ledger.losses += 1  # even a warning may use up a spare, if a pool moves there
            faults = [simulation.kill_host, simulation.partition, simulation.notice, warn]
            chance.choice(faults)(chance.choice(hosts))


async def main():
    ledger, chance = Ledger.current, Ledger.current.chance
    config = meshcore.Config(host_timeout=3, notice=chance.choice([0, 2]), grace=1, fanout=1)
    policy = Restart(limit=100, scope="mesh", on_error=True, hung_after=chance.choice([None, 8]))
    launcher, size = Local(ledger.hosts + ledger.spares), ledger.hosts * chance.randint(1, 2)

    def on_notice(notice):
        ledger.tally["notices"] += 1

    def options(name, share):
        return {"launcher": hosts, "name": name, "gpus": share, "env": ledger.env_for(name)}

    async with (
        meshcore.open_hosts(launcher, spares=ledger.spares, config=config) as hosts,
        meshcore.open_procs(size, on_failure=policy, **options("train", 0.5)) as procs,
        meshcore.open_pool(ledger.hosts, on_notice=on_notice, **options("serve", 1)) as pool,
    ):
        trainers, names = await procs.spawn(Member, "train", 0.5), [it.name for it in hosts]
        models = await pool.spawn(Member, "serve", 1)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(serve, models)
            nursery.start_soon(come_and_go, hosts, random.Random(chance.random()))
            nursery.start_soon(disturb, hosts, trainers, random.Random(chance.random()))
            await train(trainers)
            nursery.cancel_scope.cancel()
        await trio.sleep(20)  # until every fault has had its effect
        assert ledger.losses > ledger.spares or len(models) == len(hosts), "the pool has shrunk"
        ledger.tally["moves"] += sum(it.name not in names for it in hosts)
    ledger.tally["runs finished"] += 1


def run_seed(seed):
    ledger = Ledger.current = Ledger(seed)
    faults = Faults(delay=ledger.chance.choice([0, 0.3]), reset=ledger.chance.choice([0, 0.003]))
    try:
        with (
            mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="0,1,2,3"),
            contextlib.redirect_stderr(io.StringIO()) as output,
        ):
            simulate(main, seed=seed, faults=faults, shrink=False)
    except* SupervisionError as errors:
        assert ledger.losses > ledger.spares, f"it had a spare, and yet: {errors.exceptions}"
        assert all("host" in str(it) or "mesh" in str(it) for it in errors.exceptions), errors
    assert "Traceback" not in output.getvalue(), f"G9: a process crashed:\n{output.getvalue()}"
    assert not ledger.faults, ledger.faults
    return dict(ledger.tally)
