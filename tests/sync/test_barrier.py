import os
import signal
import sys
import threading

import anyio
import numpy as np
import pytest
import trio

import meshcore
from meshcore.launch import Local
from meshcore.sync import BarrierBroken, BarrierTimeout, open_barrier
from meshcore.testing import Faults, current_simulation
from tests.support import Worker, rank

simulated = pytest.mark.simulate(
    seeds=10, faults=Faults(delay=0.3, longest_delay=0.002, reset=0.002)
)


async def arrive(_, barrier, timeout=60, delay=0):
    await anyio.sleep(delay * rank())
    return await barrier.wait(rank(), timeout=timeout)


@simulated
@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_the_action_runs_once_an_epoch_after_all_arrive_and_before_any_leaves(kind):
    events = []

    async def slowly(epoch):
        await trio.sleep(1)
        events.append(f"action {epoch}")

    async def party(rank):
        for _ in range(3):
            await trio.sleep(rank)
            events.append("in")
            events.append(f"out {await barrier.wait(rank)}")

    action = slowly if kind == "async" else lambda epoch: events.append(f"action {epoch}")
    async with (
        meshcore.open_node(),
        open_barrier(2, action) as barrier,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(party, 0)
        nursery.start_soon(party, 1)
    for epoch in range(3):
        at = events.index(f"action {epoch}")
        assert events[:at].count("in") == 2 * epoch + 2 and events[at:].count(f"out {epoch}") == 2
    assert len(events) == 15


@pytest.mark.one_case
@pytest.mark.anyio
@pytest.mark.parametrize("where", ["owner", "proc"])
async def test_an_action_that_raises_is_every_partys_cause_and_the_next_epoch_works(where):  # G6
    class Disk(Exception):
        def __init__(self, free, *, path):
            super().__init__(f"{path} has {free} left")
            self.lock = threading.Lock()

    def save(epoch):
        if epoch == 1:
            raise Disk(0, path="/data")
        if epoch == 2:
            raise KeyError(os.getpid())

    async def cause(_, barrier):
        with pytest.raises(
            BarrierBroken, match=r"epoch 1 .*action raised Disk: /data has 0"
        ) as caught:
            await barrier.wait(rank())
        return "".join(caught.value.__cause__.__notes__)

    async with meshcore.open_procs(3) as procs:
        mesh, proc = await procs.spawn(Worker), procs[1] if where == "proc" else None
        pid = await mesh[1].call_one(Worker.pid) if proc else os.getpid()
        async with open_barrier(3, action=save, proc=proc) as barrier:
            assert list(await mesh.call(Worker.run, arrive, barrier)) == [0] * 3
            assert all("in save" in trace for trace in await mesh.call(Worker.run, cause, barrier))
            for error in await mesh.try_call(Worker.run, arrive, barrier):
                assert (type(error.__cause__), error.__cause__.args) == (KeyError, (pid,))
            assert list(await mesh.call(Worker.run, arrive, barrier)) == [3] * 3


@simulated
async def test_a_timeout_names_who_is_missing_and_every_rank_hears_of_it_once():  # G5
    async with meshcore.open_procs(4, launcher=Local(2)) as procs, open_barrier(4) as barrier:
        mesh, began = await procs.spawn(Worker), trio.current_time()
        errors = [*await mesh[::2].try_call(Worker.run, arrive, barrier, 10, 1)]
        assert trio.current_time() - began == pytest.approx(10, abs=0.2)
        errors += await mesh[1::2].try_call(Worker.run, arrive, barrier)
        for error in errors:
            assert str(error) == "epoch 0 has 2 of 4 ranks after 10 s; missing: 1, 3"
            assert isinstance(error, BarrierTimeout) and error.missing == [1, 3]
        assert list(await mesh.call(Worker.run, arrive, barrier)) == [1] * 4


@simulated
async def test_a_duplicate_or_unknown_rank_is_an_error_that_breaks_nothing():
    async with meshcore.open_node(), open_barrier(2) as barrier, trio.open_nursery() as nursery:
        nursery.start_soon(barrier.wait, 0)
        await trio.sleep(1)
        with pytest.raises(meshcore.UsageError, match="rank 0 is already waiting at epoch 0"):
            await barrier.wait(0)
        for bad in (2, -1, "1", True):
            with pytest.raises(meshcore.UsageError, match="rank must be"):
                await barrier.wait(bad)
        assert await barrier.wait(1) == 0


@simulated
@pytest.mark.parametrize("when", ["waiting", "between epochs", "before anyone waits"])
@pytest.mark.parametrize("how", ["killed", "fails"])
async def test_a_partys_end_breaks_one_epoch_at_once_and_its_successor_joins(when, how):  # G6
    async def end():
        if how == "killed":
            current_simulation().kill(mesh[2])
        else:
            await mesh[2].cast(Worker.beside, lambda _: 1 / 0)

    async def end_soon():
        await trio.sleep(1)
        await end()

    async with (
        meshcore.open_procs(3, on_failure=meshcore.Restart(), on_undeliverable=id) as procs,
        open_barrier(3) as barrier,
        trio.open_nursery() as nursery,
    ):
        mesh = await procs.spawn(Worker)
        await mesh.call(Worker.run, arrive, barrier)
        nursery.start_soon(end_soon)
        if when == "waiting":
            nursery.start_soon(mesh[2].try_call, Worker.run, arrive, barrier)
        await trio.sleep(2 if when == "before anyone waits" else 0)
        for one in mesh[:2]:
            (error,) = await one.try_call(Worker.run, arrive, barrier, None)
            assert type(error) is BarrierBroken
            assert "epoch 1 is broken: rank 2, Worker[2] on" in str(error)
            assert ("SIGKILL" if how == "killed" else "ZeroDivisionError") in str(error)
        assert trio.current_time() < 3
        await trio.sleep(1)
        assert len(set(await mesh.call(Worker.run, arrive, barrier))) == 1


@simulated
async def test_a_mesh_that_is_restarted_whole_meets_with_no_error():
    async with meshcore.open_procs(3) as procs, open_barrier(3) as barrier:
        mesh = await procs.spawn(Worker)
        await mesh.call(Worker.run, arrive, barrier)
        await procs.restart()
        assert list(await mesh.call(Worker.run, arrive, barrier)) == [1] * 3


@simulated
async def test_a_cancelled_wait_breaks_the_epoch_for_the_others():
    async with meshcore.open_node(), open_barrier(3) as barrier:
        with trio.move_on_after(1) as scope:  # the caller's own scope wins
            await barrier.wait(0, timeout=1)
        for late in (1, 2):
            with pytest.raises(
                BarrierBroken, match=r"rank 0, the program .* was cancelled|missing"
            ):
                await barrier.wait(late)
        assert scope.cancelled_caught


@simulated
async def test_a_slow_action_does_not_outlast_the_deadline():  # G5
    async with (
        meshcore.open_node(),
        open_barrier(1, lambda epoch: trio.sleep(99 - 99 * epoch)) as barrier,
    ):
        with pytest.raises(BarrierTimeout, match="its action had not finished after 5 s"):
            await barrier.wait(0, timeout=5)
        assert (await barrier.wait(0), trio.current_time()) == (1, 5)


@simulated
@pytest.mark.parametrize("fate", ["paused", "killed", "restarted", "closed"])
async def test_a_coordinator_that_cannot_answer_is_named(fate):  # G5, G6
    async def wait(barrier):
        expected = "outcome is unknown" if fate == "paused" else "its coordinator is gone"
        with pytest.raises(BarrierBroken, match=expected):
            await barrier.wait(0, timeout=5)
        assert trio.current_time() - began <= 5.05

    async with meshcore.open_procs(1, on_failure=id) as procs, trio.open_nursery() as nursery:
        async with open_barrier(2, proc=procs) as barrier:
            began = trio.current_time()
            nursery.start_soon(wait, barrier)
            await trio.sleep(1)
            if fate == "paused":
                current_simulation().pause(procs, 10)
            elif fate == "killed":
                current_simulation().kill(procs)
            elif fate == "restarted":
                await procs.restart()
                await wait(barrier)
            await trio.sleep(0 if fate == "closed" else 20)


@pytest.mark.anyio
async def test_a_real_death_is_one_supervision_error():  # G6
    async def die_or_wait(_, barrier):
        await barrier.wait(rank())
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        await barrier.wait(rank(), timeout=None)

    with pytest.raises(meshcore.SupervisionError, match=r"Worker\[1\].*SIGKILL"):
        async with meshcore.open_procs(3) as procs, open_barrier(3) as barrier:
            await (await procs.spawn(Worker)).call(Worker.run, die_or_wait, barrier)


@pytest.mark.anyio
async def test_bad_arguments_are_named():
    for args, options, text in [
        ((0,), {}, "parties must"),
        ((1, 3), {}, "action must"),
        ((1,), {"proc": 0}, "proc must"),
    ]:
        with pytest.raises(meshcore.UsageError, match=text):
            open_barrier(*args, **options)
    with pytest.raises(meshcore.UsageError, match=r"open_barrier\(\) needs a node"):
        async with open_barrier(1):
            pass


@simulated
async def test_ranks_that_are_retried_together_soon_meet():
    async with meshcore.open_procs(3) as procs, open_barrier(3) as barrier:
        mesh, outcomes = await procs.spawn(Worker), []
        await mesh[1:].try_call(Worker.run, arrive, barrier, 1)
        for _ in range(2):
            outcomes = list(await mesh.try_call(Worker.run, arrive, barrier, 1))
        assert outcomes == [2] * 3


@pytest.mark.anyio
async def test_a_wait_may_follow_straight_on_a_cancelled_one():
    async with meshcore.open_node(), open_barrier(2) as barrier:
        for _ in range(30):
            with anyio.move_on_after(0.002):
                await barrier.wait(np.int64(0))
            with pytest.raises(BarrierTimeout):
                await barrier.wait(0, timeout=0.002)


@simulated
async def test_one_death_is_one_error_however_many_ranks_it_held_and_exit_is_an_error():
    async def hold_two(_, barrier):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(barrier.wait, 0)
            nursery.start_soon(barrier.wait, 1)

    async with meshcore.open_procs(1, on_failure=id, on_undeliverable=id) as procs:
        async with open_barrier(4) as barrier:
            await (await procs.spawn(Worker)).cast(Worker.run, hold_two, barrier)
            await trio.sleep(1)
            current_simulation().kill(procs)
            with pytest.raises(BarrierBroken, match="SIGKILL"):
                await barrier.wait(2)
            with pytest.raises(BarrierTimeout, match="epoch 1 has 1 of 4"):
                await barrier.wait(2)
        async with open_barrier(1, action=sys.exit) as barrier:
            with pytest.raises(BarrierBroken, match="action raised SystemExit"):
                await barrier.wait(0)
