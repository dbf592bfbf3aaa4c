"""A barrier whose parties are the ranks of one large mesh."""

import gc
import math

import pytest
import trio

import meshcore
from meshcore.launch import Local
from meshcore.sync import BarrierBroken, BarrierTimeout, _roll_call, open_barrier
from meshcore.testing import Faults, current_simulation, simulate
from tests.support import Worker, rank

simulated = pytest.mark.simulate(seeds=5, faults=Faults(delay=0.2, split_read=0.2))
SIZE = 8


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(_roll_call, "FEWEST_PARTIES", SIZE)


def hosts(size=SIZE, count=4, **options):
    options.setdefault("on_failure", lambda failure: None)
    config = meshcore.Config(fanout=2)
    return meshcore.open_procs(size, launcher=Local(count), config=config, **options)


async def meet(worker, barrier, epochs=1, timeout=60, late=None, patience=None):
    await trio.sleep((late or {}).get(rank(), 0))
    with trio.move_on_after((patience or {}).get(rank(), math.inf)):
        return [await barrier.wait(rank(), timeout) for _ in range(epochs)]


@pytest.mark.slow
def test_the_coordinators_messages_do_not_grow_with_the_parties():
    async def main(size):
        actions = []
        async with hosts(size, 6) as procs, open_barrier(size, actions.append) as barrier:
            mesh, before = await procs.spawn(Worker), procs.node.statistics()
            assert list(await mesh.call(Worker.run, meet, barrier, 5)) == [actions] * size
            after = procs.node.statistics()
            assert actions == list(range(5)) and after.links <= 7 + 8
            return after.messages_received - before.messages_received

    assert simulate(main, 132, seed=0).result < 1.2 * simulate(main, 66, seed=0).result < 5 * 66


@pytest.mark.simulate(seeds=5)
async def test_a_timeout_names_who_is_missing_and_then_they_meet_again(small):  # G5
    async with hosts() as procs, open_barrier(SIZE) as barrier:
        mesh = await procs.spawn(Worker)
        assert list(await mesh.call(Worker.run, meet, barrier, 2)) == [[0, 1]] * SIZE
        for error in await mesh.try_call(Worker.run, meet, barrier, 1, 20, {3: 30, 6: 30}):
            assert isinstance(error, BarrierTimeout) and error.missing == [3, 6]
            assert "6 of 8 ranks after 20 s" in str(error)
        assert list(await mesh.call(Worker.run, meet, barrier, 3)) == [[3, 4, 5]] * SIZE


@simulated
async def test_a_straggler_that_comes_in_time_breaks_nothing(small):
    async with hosts() as procs, open_barrier(SIZE) as barrier:
        mesh = await procs.spawn(Worker)
        for epoch, late in enumerate([5, 14.9, 15, 15.1, 18]):
            passed = await mesh.call(Worker.run, meet, barrier, 1, 20, {0: late})
            assert list(passed) == [[epoch]] * SIZE


@simulated
@pytest.mark.parametrize("has_arrived", [False, True])
async def test_a_death_breaks_the_epoch_though_nobody_has_a_deadline(small, has_arrived):  # G6
    async with hosts() as procs, open_barrier(SIZE) as barrier:
        mesh = await procs.spawn(Worker)
        await mesh.call(Worker.run, meet, barrier)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(kill_later, mesh[5])
            late = {2 if has_arrived else 5: 20}
            errors = list(await mesh.try_call(Worker.run, meet, barrier, 1, None, late))
    assert isinstance(errors.pop(5), meshcore.ActorDied)
    for error in errors:
        assert isinstance(error, BarrierBroken)
        assert "epoch 1 is broken: rank 5, Worker[5] on simulated/2" in str(error)
        assert "SIGKILL" in str(error)


async def kill_later(mesh):
    await trio.sleep(10)
    current_simulation().kill(mesh)


@simulated
async def test_a_cancelled_wait_breaks_the_epoch_once(small):
    async with hosts() as procs, open_barrier(SIZE) as barrier:
        mesh = await procs.spawn(Worker)
        errors = list(await mesh.try_call(Worker.run, meet, barrier, 1, None, {7: 9}, {4: 5}))
        assert errors.pop(4) is None
        assert all("rank 4, Worker[4]" in str(it) and "cancelled" in str(it) for it in errors)
        assert list(await mesh.call(Worker.run, meet, barrier, 2)) == [[1, 2]] * SIZE


@simulated
async def test_an_action_runs_once_for_each_epoch_however_slow_or_wrong(small):
    async def action(epoch):
        actions.append(epoch)
        await trio.sleep(17 * (epoch == 1))
        if epoch == 2:
            raise KeyError("told to")

    actions = []
    async with hosts() as procs, open_barrier(SIZE, action) as barrier:
        mesh = await procs.spawn(Worker)
        assert list(await mesh.call(Worker.run, meet, barrier, 2, 20)) == [[0, 1]] * SIZE
        for error in await mesh.try_call(Worker.run, meet, barrier):
            assert isinstance(error.__cause__, KeyError)
        assert list(await mesh.call(Worker.run, meet, barrier)) == [[3]] * SIZE
    assert actions == [0, 1, 2, 3]


@pytest.mark.simulate(seeds=3)
async def test_parties_from_two_meshes_are_not_kept_waiting(small):
    async with hosts() as procs, open_barrier(SIZE) as barrier, trio.open_nursery() as nursery:
        first, second = await procs.spawn(Worker), await procs.spawn(Worker)
        nursery.start_soon(first[:4].call, Worker.run, meet, barrier, 20)
        with trio.fail_after(2):
            assert list(await second[4:].call(Worker.run, meet, barrier, 20)) == [[*range(20)]] * 4


@pytest.mark.simulate(seeds=3)
async def test_a_stalled_relay_fails_no_epoch(small):  # G8
    async with hosts() as procs, open_barrier(SIZE) as barrier:
        mesh = await procs.spawn(Worker)
        await mesh.call(Worker.run, meet, barrier)
        reply = await mesh.start(Worker.run, meet, barrier, 1, 3, dict.fromkeys(range(SIZE), 1))
        await trio.sleep(0.5)
        current_simulation().pause(mesh[0], 10, agent=True)
        assert list(await reply.result()) == [[1]] * SIZE
        await trio.sleep(10)


@pytest.mark.simulate(seeds=3)
async def test_a_rank_that_has_arrived_and_then_freezes_is_not_missing(small):  # G8
    async with hosts() as procs, open_barrier(SIZE) as barrier:
        mesh = await procs.spawn(Worker)
        patient = await mesh[5].start_one(Worker.run, meet, barrier, 2, None)
        replies = [
            await one.start_one(Worker.run, meet, barrier, 1, 20, {3: 17})
            for index, one in enumerate(mesh)
            if index != 5
        ]
        await trio.sleep(2)
        current_simulation().pause(mesh[5], 28)
        assert [await reply.result() for reply in replies] == [[0]] * 7
        replies = [await part.start(Worker.run, meet, barrier) for part in (mesh[:5], mesh[6:])]
        assert await patient.result() == [0, 1]


@pytest.mark.simulate(seeds=1)
async def test_a_rank_keeps_nothing_of_barriers_long_past(small, monkeypatch):
    def kept(worker):
        gc.collect()
        cell = meshcore.current_actor()._cell
        return len(_roll_call._parties[cell]), len(cell.runtime.client.all_routes)

    monkeypatch.setattr(_roll_call, "_REMEMBERED", 2)
    async with hosts() as procs:
        mesh = await procs.spawn(Worker)
        for _ in range(6):
            async with open_barrier(SIZE) as barrier:
                await mesh.call(Worker.run, meet, barrier)
        assert await mesh[0].call_one(Worker.run, kept) <= (2, 2)
