import contextlib

import pytest
import trio

import meshcore
from meshcore.launch import Local
from meshcore.sync import open_barrier, open_split
from meshcore.testing import Faults, current_simulation
from tests.support import Worker

simulated = pytest.mark.simulate(seeds=5, faults=Faults(delay=0.3, longest_delay=0.002))


async def at_a_barrier(_, barrier, timeout):
    return await barrier.wait(0, timeout=timeout)


async def in_an_epoch(_, shards, timeout):
    async with shards[0].epoch(timeout=timeout) as batches:
        await trio.sleep(99 if timeout is None else 0)
        return batches.epoch


@contextlib.asynccontextmanager
async def open_successor(stay):
    """Rank 0 was killed while it stayed, and the coordinator will hear of that in two seconds."""
    async with (
        meshcore.open_procs(2, launcher=Local(hosts=2)) as apart,
        meshcore.open_procs(1, on_failure=meshcore.Restart()) as procs,
        (
            open_barrier(2, proc=apart[1])
            if stay is at_a_barrier
            else open_split(lambda epoch: range(9), 1, proc=apart[1])
        ) as meeting,
        trio.open_nursery() as nursery,
    ):
        one = await procs[0].spawn(Worker)
        nursery.start_soon(one.try_call, Worker.run, stay, meeting, None)
        await trio.sleep(1)
        current_simulation().delay(apart[1], 3)
        current_simulation().kill(one)
        await trio.sleep(1)
        current_simulation().delay(apart[1], 0)
        yield one, meeting


@simulated
@pytest.mark.parametrize("stay", [at_a_barrier, in_an_epoch])
async def test_a_successor_may_come_before_the_news_of_its_predecessors_death(stay):  # G6
    async def second_party():
        await trio.sleep(8)
        with pytest.raises(meshcore.BarrierBroken, match="SIGKILL"):
            await meeting.wait(1)
        await meeting.wait(1)

    async with open_successor(stay) as (one, meeting), trio.open_nursery() as nursery:
        if stay is at_a_barrier:
            nursery.start_soon(second_party)
        assert await one.call_one(Worker.run, stay, meeting, 20) == 1


@simulated
@pytest.mark.parametrize(
    "stay, timeout, text",
    [
        (at_a_barrier, 0.5, "how rank 0's predecessor ended after 0.5 s"),
        (in_an_epoch, 0.5, "how rank 0's predecessor ended after 0.5 s"),
        (at_a_barrier, 5, "has 1 of 2 ranks after 5 s"),
    ],
)
async def test_a_successor_has_one_deadline_for_the_news_and_the_epoch(stay, timeout, text):  # G5
    async with open_successor(stay) as (one, meeting):
        start = trio.current_time()
        with pytest.raises(meshcore.BarrierTimeout, match=text):
            await one.call_one(Worker.run, stay, meeting, timeout)
        assert trio.current_time() - start == pytest.approx(timeout, abs=0.05)
