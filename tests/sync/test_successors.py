import pytest
import trio

import meshcore
from meshcore.launch import Local
from meshcore.sync import open_barrier, open_split
from meshcore.testing import Faults, current_simulation
from tests.support import Worker


async def at_a_barrier(_, barrier, is_first):
    return await barrier.wait(0, timeout=None if is_first else 20)


async def in_an_epoch(_, shards, is_first):
    async with shards[0].epoch(timeout=20) as batches:
        await trio.sleep(99 if is_first else 0)
        return batches.epoch


@pytest.mark.simulate(seeds=5, faults=Faults(delay=0.3, longest_delay=0.002))
@pytest.mark.parametrize("stay", [at_a_barrier, in_an_epoch])
async def test_a_successor_may_come_before_the_news_of_its_predecessors_death(stay):  # G6
    async def second_party():
        await trio.sleep(8)
        with pytest.raises(meshcore.BarrierBroken, match="SIGKILL"):
            await meeting.wait(1)
        await meeting.wait(1)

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
        nursery.start_soon(one.try_call, Worker.run, stay, meeting, True)
        await trio.sleep(1)
        current_simulation().delay(apart[1], 3)
        current_simulation().kill(one)
        await trio.sleep(1)
        current_simulation().delay(apart[1], 0)  # but the news is still on its way
        if stay is at_a_barrier:
            nursery.start_soon(second_party)
        assert await one.call_one(Worker.run, stay, meeting, False) == 1
