"""Kills at any point, and memory, on real processes."""

import gc
import os
import pathlib
import random
import re
import signal

import anyio
import numpy as np
import pytest

import meshcore
from meshcore.launch import Local
from meshcore.weights import Region, WeightsError, open_weights
from tests.cli.support import job, why
from tests.support import Worker, rank, until
from tests.weights.support import MB, grid, publish_rows, pull, statistics

SIZE = 16  # MiB
SHARD = SIZE * MB // 2


def mapped(pid, size):
    """How many shared segments of that size a process has mapped."""
    maps = pathlib.Path(f"/proc/{pid}/maps").read_text()
    found = re.findall(r"^(\w+)-(\w+) .*/memfd:meshcore-", maps, re.MULTILINE)
    return sum(int(stop, 16) - int(start, 16) == size for start, stop in found)


async def keep_publishing(_, weights, first):
    for version in range(first, first + 1000):
        await publish_rows(_, weights, version, SIZE, timeout=None)
        await anyio.sleep(0.03)


async def keep_pulling(worker, weights, outcomes):
    while True:
        try:
            version, seen = await pull(worker, weights, SIZE, timeout=20)
            await outcomes.send((rank(), version if seen == {version} else f"{version}: {seen}"))
        except WeightsError as error:
            await outcomes.send((rank(), error))


@pytest.mark.anyio
@pytest.mark.one_case
@pytest.mark.parametrize("victim", ["publisher", "puller", "relaying host"])
async def test_a_pull_gives_one_whole_version_or_an_error_whoever_is_killed(victim):
    async def start(mesh, *args):
        replies.append(await mesh.start(Worker.run, *args))

    async def until_each_has(ranks, least):
        while ranks:
            at, outcome = await receive.receive()
            assert not isinstance(outcome, str | TimeoutError), outcome
            assert isinstance(outcome, int) or victim == "publisher", outcome
            ranks -= {at} if isinstance(outcome, int) and outcome >= least else set()

    replies, chance = [], random.Random(victim)
    async with (
        meshcore.open_hosts(Local(4)) as hosts,
        open_weights(2, keep=1) as weights,
        meshcore.open_procs(2, launcher=hosts[0], on_failure=lambda _: None) as first,
        meshcore.open_procs(2, launcher=hosts[0]) as second,
        meshcore.open_procs(4, launcher=hosts, on_failure=lambda _: None) as procs,
        meshcore.open_port(100) as (send, receive),
    ):
        trainers, pullers = await first.spawn(Worker), await procs.spawn(Worker)
        pids = await (trainers if victim == "publisher" else pullers).call(Worker.pid)
        templates = await pullers.call(Worker.run, lambda _: os.getppid())
        await start(trainers, keep_publishing, weights, 0)
        for puller in pullers:
            await start(puller, keep_pulling, weights, send)
        alive = {0, 1, 2, 3}
        await until_each_has(set(alive), 1)
        assert mapped(await trainers[0].call_one(Worker.beside, lambda _: os.getpid()), SHARD)
        for at in {"publisher": [1], "puller": [0, 2], "relaying host": [1, 3]}[victim]:
            await anyio.sleep(chance.random() / 10)
            os.kill(templates[at] if victim == "relaying host" else pids[at], signal.SIGKILL)
            if victim == "publisher":
                replies[0].cancel()
                await start(await second.spawn(Worker), keep_publishing, weights, least := 5000)
            else:
                alive.remove(at)
                least = (await weights.latest() or 0) + 3
            await until_each_has(set(alive), least)
        if victim == "publisher":
            await until(lambda: not mapped(pids[0], SHARD))
            near = await pullers[0].call_one(Worker.beside, lambda _: os.getpid())
            await until(lambda: mapped(near, SHARD) <= 4)  # those of the two new ranks
        for reply in replies:
            reply.cancel()


def kilobytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1])


@pytest.mark.anyio
@pytest.mark.slow
@pytest.mark.timeout(200)
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_a_far_puller_that_casts_and_relays_takes_under_64_mib_beyond_its_arrays():
    async def publish(_):
        await weights.publish({"w": grid(512, 3)}, version=1)

    async def fill(worker):
        worker.log.append(mine := np.full((512 * 256, 1024), -1, "f8"))
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
        worker.before = kilobytes("VmRSS")
        await weights.pull_into({"w": mine}, timeout=100)
        return mine.min(), mine.max()

    async with meshcore.open_procs(6, launcher=Local(3)) as procs, open_weights() as weights:
        mesh = await procs.spawn(Worker)
        await mesh[0].call(Worker.run, publish)
        assert list(await mesh[2:5].call(Worker.run, fill)) == [(3, 3)] * 3
        growth = await mesh[2:5].call(Worker.run, lambda it: kilobytes("VmHWM") - it.before)
        assert max(growth) < 64 << 10, list(growth)


@pytest.mark.anyio
@pytest.mark.slow
@pytest.mark.timeout(350)
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_nothing_grows_over_a_thousand_versions():
    def usage(_=None):
        gc.collect()
        return [len(gc.get_objects()), len(os.listdir("/proc/self/fd")), kilobytes("VmRSS")]

    async def publish(_, version):  # with no deadline, since trio keeps up to 1,000 old ones
        arrays = {"w": Region(np.full((128, 1024), version, "f4"), (128 * rank(), 0), (256, 1024))}
        await weights.publish(arrays, version=version, rank=rank(), timeout=None)

    async with meshcore.open_procs(6, launcher=Local(2)) as procs, open_weights(2) as weights:
        everyone = await procs.spawn(Worker)
        trainers, pullers, usages = everyone[:2], everyone[2:5], []
        for version in range(1100):
            await trainers.call(Worker.run, publish, version)
            results = await pullers.call(Worker.run, pull, weights, 1, timeout=None)
            assert list(results) == [(version, {version})] * 3
            if version in (99, 1099):
                usages.append(np.array([usage(), *await everyone.call(Worker.run, usage)]))
        growth = usages[1] - usages[0]
        assert (growth < [900, 10, 8 << 10]).all(), growth
        held = [it.bytes_held for it in await trainers.call(Worker.run, statistics, weights)]
        assert held == [3 * MB // 2] * 2


STUCK = """
from meshcore.weights import open_weights

class Trainer(Actor):
    @endpoint
    async def step(self, weights, version):
        if (version, current_actor().rank) == (2, 1):
            await anyio.sleep_forever()  # jams
        await weights.publish({"n": version}, version=version, rank=current_actor().rank)

async def main():
    async with meshcore.open_procs(2) as procs, open_weights(2) as weights:
        trainers = await procs.spawn(Trainer)
        await trainers.call(Trainer.step, weights, 1)
        await trainers.cast(Trainer.step, weights, 2)
        print("ready")
        await weights.pull_into({"n": 0}, version=2, timeout=None)
"""


@pytest.mark.slow
def test_why_follows_a_pull_to_the_rank_that_has_not_published(tmp_path):
    with job(tmp_path, STUCK, "trio"):
        out = why("waits for version 2 of the weights: version 2 lacks rank 1", "# jams")
    assert "Trainer[1]" in out and "the weights waits" not in out


STOPPED = """
import os, signal
from meshcore.weights import open_weights

class Trainer(Actor):
    @endpoint
    async def step(self, weights):
        await weights.publish({"n": 1}, version=7)
        return os.getpid()

async def main():
    async with meshcore.open_procs(1) as procs, open_weights() as weights:
        os.kill(await (await procs.spawn(Trainer)).call_one(Trainer.step, weights), signal.SIGSTOP)
        print("ready")
        await weights.pull_into({"n": 0}, timeout=None)
"""


@pytest.mark.slow
def test_why_names_the_publisher_that_a_transfer_waits_for(tmp_path):
    with job(tmp_path, STOPPED, "trio"):
        out = why("waits for version 7 of the weights from rank 0 on")
    assert "its process has been stopped by a signal" in out
