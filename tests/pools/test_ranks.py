"""Replicas of several processes, whose ranks meet in collectives."""

import itertools
import os
import signal

import pytest
import trio

import meshcore
from meshcore import ActorDied
from meshcore.launch import torch_env
from tests.pools.support import FAULTS, Model, crash_in_simulation, simulated
from tests.support import Worker, rank

events = []  # simulated processes share it


@pytest.fixture(autouse=True)
def no_events_yet():
    events.clear()


@simulated
async def test_all_ranks_run_the_same_requests_in_the_same_order_whoever_gives_up():
    async def note(self, what):
        await trio.sleep(0.01 * rank())
        self.log.append(what)
        return rank()

    async def call_many(_, models):
        for number in range(10):
            with trio.move_on_after(0.02 * number):
                assert await models.call_one(Model.run, note, (rank(), number)) == 0

    async with meshcore.open_pool(1, shape=3) as pool, meshcore.open_procs(3) as procs:
        models = await pool.spawn(Model)
        await (await procs.spawn(Worker)).call(Worker.run, call_many, models)
        assert await models.call(Model.run, note, "last") == [0]
        first, *others = await models[0].call(Model.read_log)
        assert len(first) > 5 and others == [first] * 2


@pytest.mark.simulate(seeds=30, faults=FAULTS)
async def test_a_death_is_a_death_whatever_it_makes_rank_0_raise():
    async def meet(_):
        events.append(rank())
        if len(events) <= 2:
            await (crash_in_simulation() if rank() else trio.sleep(0))
            raise ConnectionError("its peer has gone")
        return "met"

    async with meshcore.open_pool(1, shape=2) as pool:
        models = await pool.spawn(Model)
        assert await models.options(retries=1).call_one(Model.run, meet) == "met"


@simulated
async def test_an_error_on_any_rank_is_raised_and_frees_those_that_wait_for_it():  # G6
    async def leave_the_others_waiting(self):
        await (self.fail() if rank() else trio.sleep_forever())

    async with meshcore.open_pool(1, shape=2) as pool:
        models = await pool.spawn(Model)
        await models.call_one(Model.note, "kept")
        with pytest.raises(ValueError, match="bad rank 1"):
            await models.call_one(Model.fail, 1)
        assert await models.call_one(Model.read_log) == ["kept"]
        for _ in range(5):
            with pytest.raises(ValueError, match="bad rank 1"):
                await models.call_one(Model.run, leave_the_others_waiting)
        assert await models.call_one(Model.read_log) == []


@pytest.mark.parametrize("all_yield", [True, False])
@simulated
async def test_a_stream_whose_reader_has_left_stops_all_ranks_at_one_step(all_yield):
    async def steps():
        for step in itertools.count() if all_yield else range(50):
            events.append(rank())
            while events.count(1 - rank()) <= step:  # a collective
                await trio.sleep(0.01)
            if all_yield or rank() == 0:
                yield step

    async with meshcore.open_pool(1, shape=2) as pool:
        models = await pool.spawn(Model)
        async with models.stream_one(Model.items, steps) as stream:
            assert [await anext(stream) for _ in range(3)] == [0, 1, 2]
        with trio.fail_after(4):
            await models.call_one(Model.where)
        assert events.count(0) == events.count(1)


class Summer(meshcore.Actor):
    def __init__(self):
        import torch.distributed

        torch.distributed.init_process_group("gloo")

    @meshcore.endpoint
    def total(self, number):
        import torch.distributed

        if number < 0 and rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        torch.distributed.all_reduce(tensor := torch.tensor(number * (rank() + 1)))
        return int(tensor)

    @meshcore.endpoint
    def pid(self):
        return os.getpid()


@pytest.mark.heavy
@pytest.mark.timeout(240)
def test_each_replica_is_a_gloo_group_and_comes_back_as_one():
    def totals(_, summers):
        async def run():
            async with summers.map(Summer.total, range(rank(), 200, 2)) as results:
                return [each async for each in results]

        return run()

    with (
        meshcore.open_pool(2, shape={"tp": 2}, env=torch_env()) as pool,
        meshcore.open_procs(2) as procs,
    ):
        summers = pool.spawn(Summer)
        before = [set(each.call(Summer.pid)) for each in summers]
        with pytest.raises(ActorDied, match=r"replica=0, tp=1\] .* SIGKILL"):
            summers.call_one(Summer.total, -1)
        assert summers.call(Summer.total, 5) == [15, 15]
        after = [set(each.call(Summer.pid)) for each in summers]
        assert before[0].isdisjoint(after[0]) and before[1] == after[1]
        got = procs.spawn(Worker).call(Worker.run, totals, summers)
        assert list(got) == [[3 * n for n in range(first, 200, 2)] for first in (0, 1)]
