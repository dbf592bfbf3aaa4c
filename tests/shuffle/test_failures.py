import asyncio
import os
import signal

import anyio
import pytest
import trio

import meshcore
from meshcore.launch import Local
from meshcore.shuffle import ShuffleBroken, ShuffleTimeout, open_shuffle
from meshcore.shuffle._waits import Waits
from meshcore.testing import Faults, current_simulation
from tests.bulk.conftest import path as path
from tests.bulk.samples import MB, noise
from tests.shuffle.support import drain, exchange, on_ranks
from tests.support import Worker, rank

simulated = pytest.mark.simulate(seeds=5, faults=Faults(delay=0.3, longest_delay=0.002))

CAUSES = {
    "raises": "raised KeyError: 'k'",
    "leaves": "left before finish()",
    "is cancelled": "was cancelled",
    "dies": "was killed by SIGKILL",
    "fails": "failed: one of its tasks raised ValueError: bad rank 1",
}


@simulated
@pytest.mark.parametrize("how", CAUSES)
async def test_each_other_rank_gets_one_error_within_a_second_whatever_it_is_doing(how):  # G6
    async def go(worker, scope):
        me = meshcore.current_actor()
        await trio.sleep_until(5 + began)
        if how == "raises":
            raise KeyError("k")
        if how == "dies":
            current_simulation().kill(me.mesh[1])
        elif how == "fails":
            me.nursery.start_soon(worker.fail)
            await trio.sleep_forever()
        elif how == "is cancelled":
            scope.cancel()
        await trio.sleep(0 if how == "leaves" else 100)

    async def keep_inserting(shuffle):
        while True:
            await shuffle.insert(1, bytes(20_000))
            await trio.sleep(0.1)

    async def take_part(worker):
        try:
            with trio.CancelScope() as scope:
                async with open_shuffle("s") as shuffle, trio.open_nursery() as nursery:
                    if rank() == 1:
                        await go(worker, scope)
                    for _ in range(3 * (rank() != 1)):
                        jobs = {0: keep_inserting, 2: drain, 3: lambda _: trio.sleep_forever()}
                        nursery.start_soon(jobs[rank()], shuffle)
        except ShuffleBroken as error:
            return error, trio.current_time() - began

    began = trio.current_time()
    outcomes = await on_ranks(4, take_part, launcher=Local(2))
    for error, when in [outcomes[0], *outcomes[2:]]:
        assert error.rank == 1 and when < 6
        assert str(error).startswith("shuffle 's' is broken: rank 1, Worker[1] on ")
        assert str(error).endswith(CAUSES[how])
        assert how != "raises" or "raise KeyError" in error.__cause__.__notes__[0]


@pytest.mark.anyio
async def test_a_rank_killed_in_the_middle_of_the_data_is_named_on_every_path(path):  # G6, G9
    async def take_part(_):
        async with open_shuffle("s", 3, memory_limit=50 * MB) as shuffle:
            for number in range(10**6):
                await shuffle.insert(number % 3, noise(MB))
                if (rank(), number) == (2, 20):
                    os.kill(os.getpid(), signal.SIGKILL)

    async with path.open(3, on_failure=lambda _: None) as procs:
        ranks = await procs.spawn(Worker)
        for error in (await ranks.try_call(Worker.run, take_part))[:2]:
            assert isinstance(error, ShuffleBroken) and error.rank == 2, error
            assert "SIGKILL" in str(error)
        assert list(await ranks[:2].call(Worker.echo, 1)) == [1, 1]


@simulated
async def test_with_no_policy_a_death_is_one_supervision_error():
    async def take_part(_):
        async with open_shuffle("s") as shuffle:
            if rank() == 0:
                current_simulation().kill(meshcore.current_actor().mesh[1])
            await shuffle.finish()

    with pytest.raises(meshcore.SupervisionError, match="SIGKILL"):
        async with meshcore.open_procs(3) as procs:
            await (await procs.spawn(Worker)).call(Worker.run, take_part)


@simulated
async def test_the_error_can_be_caught_in_the_block_and_the_name_used_again():
    async def take_part(_):
        async with open_shuffle("s") as shuffle:
            if rank():
                with pytest.raises(ShuffleBroken, match="left before"):
                    await shuffle.finish()
            else:
                await trio.sleep(1)
        return await exchange(_, [(rank(), b"x")], 3)

    assert await on_ranks(3, take_part) == [{at: [b"x"]} for at in range(3)]


@simulated
async def test_after_finish_no_other_ranks_fate_matters():
    async def take_part(_):
        async with open_shuffle("s", 3) as shuffle:
            await shuffle.insert(2, bytes(300_000))
            await shuffle.finish()
            if rank() == 0:
                raise KeyError
            await trio.sleep(1)
            current_simulation().kill(meshcore.current_actor().mesh[1])
            await trio.sleep(1)
            return await drain(shuffle)

    assert (await on_ranks(3, take_part))[2] == {2: [bytes(300_000)] * 3}


@simulated
@pytest.mark.parametrize("absent", [{0}, {1, 3}])
async def test_a_timeout_names_who_did_not_come_and_the_next_try_works(absent):  # G5
    async def take_part(_):
        began = trio.current_time()
        if rank() not in absent:
            with pytest.raises(ShuffleTimeout) as caught:
                await exchange(_, [], timeout=3 + rank())
            return caught.value, trio.current_time() - began

    async with meshcore.open_procs(4) as procs:
        ranks = await procs.spawn(Worker)
        limit = 3 + min({0, 1, 2, 3} - absent)
        for error, waited in filter(None, await ranks.call(Worker.run, take_part)):
            assert isinstance(error, TimeoutError) and error.missing == sorted(absent)
            assert f"has {4 - len(absent)} of 4 ranks after {limit} s; missing" in str(error)
            assert waited == pytest.approx(limit, abs=0.05)
        results = await ranks.call(Worker.run, exchange, [(3, b"x")])
        assert results[3] == {3: [b"x"] * 4}


@simulated
async def test_a_rank_that_is_already_dead_is_no_wait_and_a_restarted_one_can_join():  # G6
    async with meshcore.open_procs(2, on_failure=lambda _: None) as procs:
        ranks = await procs.spawn(Worker)
        current_simulation().kill(ranks[1])
        with pytest.raises(ShuffleBroken, match=r"rank 1.*SIGKILL"):
            await ranks[0].call_one(Worker.run, exchange, [], timeout=None)
    async with meshcore.open_procs(2, on_failure=meshcore.Restart()) as procs:
        ranks = await procs.spawn(Worker)
        for _ in range(2):
            assert (await ranks.call(Worker.run, exchange, [(0, b"")], 1))[0] == {0: [b""] * 2}
            current_simulation().kill(ranks[0])
            await trio.sleep(5)


@simulated
async def test_ranks_that_disagree_on_the_partitions_are_told():
    for error in await on_ranks(3, lambda _: exchange(_, [], 4 + (rank() == 2))):
        assert error.rank == 2 and "has partitions=5, and rank 0 has 4" in str(error)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_asyncios_own_timeout_wins_and_the_others_are_told():  # G1, G5
    async def take_part(_):
        async with asyncio.timeout(None) as timeout, open_shuffle("s") as shuffle:
            if rank():
                timeout.reschedule(0)
                await anyio.sleep_forever()
            await shuffle.finish()

    first, second = await on_ranks(2, take_part)
    assert "was cancelled" in str(first) and type(second) is TimeoutError


@pytest.mark.simulate(seeds=10)
async def test_whatever_goes_wrong_while_entering_is_told_to_all():  # G5, G6
    (error,) = await on_ranks(1, lambda _: exchange(_, [], timeout=0))
    assert isinstance(error, ShuffleTimeout)
    first, _ = await on_ranks(2, lambda _: exchange(_, [], spill_dir="/\0" if rank() else None))
    assert first.rank == 1 and "null byte" in str(first)


@pytest.mark.simulate(seeds=20)
async def test_an_actor_that_fails_is_not_said_to_have_been_cancelled():  # G6
    async def take_part(worker):
        async with open_shuffle("s") as shuffle:
            if rank():
                meshcore.current_actor().nursery.start_soon(worker.fail)
                await trio.sleep_forever()
            await shuffle.finish()

    assert "bad rank 1" in str((await on_ranks(2, take_part))[0])


@simulated
async def test_a_fault_that_came_during_a_shielded_wait_is_raised_once():
    async def take_part(_):
        raised = []
        with pytest.raises(ShuffleBroken):
            async with open_shuffle("s") as shuffle:
                with trio.CancelScope(shield=True):
                    await trio.sleep(5 * (1 - rank()))
                try:
                    await shuffle.insert(0, 1 / (1 - rank()) and b"")
                except ShuffleBroken:
                    raised.append("inside")
        return raised

    assert (await on_ranks(2, take_part))[0] == []


@pytest.mark.slow
@pytest.mark.simulate(seeds=1)
async def test_a_batch_that_is_stored_wakes_one_of_many_waiting_tasks(monkeypatch):
    async def take_part(_):
        async with open_shuffle("s", 1, memory_limit=0) as shuffle:
            async with trio.open_nursery() as nursery:
                for _ in range(300):
                    nursery.start_soon(shuffle.insert, 0, bytes(70_000))
            return len((await drain(shuffle))[0])

    checks, real = [], Waits.check
    monkeypatch.setattr(Waits, "check", lambda waits: checks.append(real(waits)))
    assert await on_ranks(1, take_part) == [300] and len(checks) < 300 * 10
