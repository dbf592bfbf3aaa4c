"""One rank drops out before a collective. test_with_torch.py has the same on gloo."""

import time

import anyio
import pytest

import meshcore
from meshcore import Restart
from meshcore.launch import torch_env
from meshcore.testing import Faults, current_simulation
from tests.support import Worker, rank

SLOW = Faults(delay=0.3, longest_delay=0.05)


class Group:
    """As in a real one, the nth all-reduce of each rank meet, and cannot be cancelled."""

    def __init__(self):
        Group.current, self.rounds, self.counts = self, {}, {}


async def all_reduce(worker, value, raiser=None):
    if rank() == raiser:
        raise ValueError("bad batch")
    group, size = Group.current, len(meshcore.current_actor().mesh)
    group.counts[rank()] = count = group.counts.get(rank(), 0) + 1
    values, done = group.rounds.setdefault(count, ([], anyio.Event()))
    values.append(value)
    if len(values) == size:
        done.set()
    with anyio.move_on_after(100, shield=True):
        await done.wait()
    return sum(values)


async def sum_or_error(mesh, value):
    try:
        return list(await mesh.call("run", all_reduce, value))
    except meshcore.CallError as error:
        return error.__cause__


@pytest.mark.simulate(seeds=20, faults=SLOW)
@pytest.mark.parametrize("how", ["raises", "raises behind another call", "is cancelled first"])
async def test_a_rank_that_dropped_out_never_completes_the_others_collective(how):
    Group()
    config = meshcore.Config(grace=2)
    async with meshcore.open_procs(3, env=torch_env(), config=config) as procs:
        mesh = await procs.spawn(Worker)
        assert await sum_or_error(mesh, 1) == [3] * 3
        if how == "is cancelled first":
            await mesh[1].cast("run", lambda _: anyio.sleep(2))
            with anyio.move_on_after(1):
                await mesh.call("run", all_reduce, 10)
        else:
            reply = await mesh.start("run", all_reduce, 10, 1)
            if how == "raises":
                with pytest.raises(meshcore.CallError, match="bad batch"):
                    await reply.result()
        outcome = await sum_or_error(mesh, 100)
        if how == "raises behind another call":
            reply.cancel()
        if outcome != [300] * 3:  # which it is if no rank had begun the one before
            assert isinstance(outcome, meshcore.DeadlockError), outcome
            assert "an earlier call to run" in str(outcome) and "on_error=True" in str(outcome)
        assert all(len(set(values)) == 1 for values, _ in Group.current.rounds.values())
        await procs.restart()
        Group()
        assert await sum_or_error(mesh, 5) == [15] * 3


@pytest.mark.simulate(seeds=10, faults=SLOW)
async def test_errors_that_leave_no_rank_waiting_hold_nothing_up():
    async def fail_or_dawdle(worker):
        with anyio.CancelScope(shield=True):
            await (worker.fail() if rank() == 0 else anyio.sleep(3))

    Group()
    async with meshcore.open_procs(3, env=torch_env()) as procs:
        mesh = await procs.spawn(Worker)
        for args in [("fail",), ("fail", 2), ("run", fail_or_dawdle)]:
            with pytest.raises(meshcore.CallError, match="bad rank"):
                await mesh.call(*args)
            assert await sum_or_error(mesh, 1) == [3] * 3


@pytest.mark.simulate(seeds=3)
async def test_a_cast_to_a_held_rank_comes_back_and_it_serves_again_once_the_others_finish():  # G4
    Group()
    returned = []
    async with meshcore.open_procs(2, env=torch_env(), on_undeliverable=returned.append) as procs:
        mesh = await procs.spawn(Worker)
        reply = await mesh.start("run", all_reduce, 1, 1)
        await mesh[1].cast("note", "held")
        await mesh[1].flush()
        assert await mesh[1].call_one("beside", lambda _: "concurrent") == "concurrent"
        reply.cancel()
        await anyio.sleep(100)
        assert await mesh[1].call_one("read_log") == []
    assert "is held back" in returned[0].reason and not returned[0].maybe_ran


@pytest.mark.simulate(seeds=20, faults=SLOW)
@pytest.mark.parametrize("caller", ["the owner", "an actor"])
async def test_with_on_error_they_restart_together(caller):
    async def drive(_, mesh):
        # An actor is not told first, so another rank's restart may overtake the error.
        with pytest.raises(
            meshcore.CallError, match="bad batch" + "|ActorDied" * (caller != "the owner")
        ):
            await mesh.call("run", all_reduce, 10, 1)
        while isinstance(outcome := await sum_or_error(mesh, 1), meshcore.ActorDied):
            assert caller == "an actor"  # which hears of the restart later than of the error
        return outcome

    def restarted(failure):
        failures.append(failure)
        Group()

    Group()
    failures, policy = [], Restart(on_error=True, on_restart=restarted)
    async with (
        meshcore.open_procs(3, env=torch_env(), on_failure=policy) as procs,
        meshcore.open_procs(1) as others,
    ):
        mesh, other = await procs.spawn(Worker), await others.spawn(Worker)
        driving = drive(None, mesh) if caller == "the owner" else other.call_one("run", drive, mesh)
        assert await driving == [3] * 3
    assert failures[0].rank == 1 and isinstance(failures[0].exception, ValueError)
    assert "its handler run raised ValueError: bad batch" in failures[0].reason


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_restart_that_overtakes_the_error_quotes_it():
    class Late(Exception):
        def __reduce__(self):
            time.sleep(vars(self).get("delay", 0))
            self.delay = 60  # the owner is sent it first, and then the caller
            return Exception, self.args

    async def fail(_):
        if rank() == 1:
            raise Late("bad batch")
        await anyio.sleep_forever()

    options = {"on_failure": Restart(on_error=True), "config": meshcore.Config(grace=0.5)}
    async with meshcore.open_procs(2, env=torch_env(), **options) as procs:
        mesh = await procs.spawn(Worker)
        with pytest.raises(meshcore.CallError, match="raised Late: bad batch") as caught:
            await mesh.call("run", fail)
        assert isinstance(caught.value.__cause__, meshcore.ActorDied)
        assert list(await mesh.call("echo", 1)) == [1, 1]


@pytest.mark.simulate(seeds=3)
async def test_without_a_process_group_on_error_restarts_one_actor_within_the_limit():
    with pytest.raises(meshcore.SupervisionError, match="past the limit of 2"):
        async with meshcore.open_procs(2, on_failure=Restart(limit=2, on_error=True)) as procs:
            mesh = await procs.spawn(Worker)
            await mesh.call("note", "old")
            for _ in range(2):
                with pytest.raises(ValueError, match="bad rank 1"):
                    await mesh[1].call_one("fail")
                assert list(await mesh.call("read_log")) == [["old"], []]
            await mesh[1].try_call("fail")
            await anyio.sleep_forever()


@pytest.mark.simulate(seeds=3)
async def test_under_on_error_an_exception_as_the_block_ends_is_only_its_callers(caplog):
    with pytest.raises(KeyError):
        async with meshcore.open_procs(1, on_failure=Restart(on_error=True)) as procs:
            worker = await procs.spawn(Worker)
            current_simulation().delay(worker, 0.1)
            await worker.start_one("fail")
            await anyio.sleep(0.15)
            raise KeyError
    assert "as its block was ending" in caplog.text and "bad rank 0" in caplog.text


@pytest.mark.simulate(seeds=3)
async def test_under_on_error_bad_requests_cannot_use_up_a_pool():
    async with meshcore.open_pool(1, on_failure=Restart(limit=1, on_error=True)) as pool:
        models = await pool.spawn(Worker)
        for _ in range(4):
            await models.call_one("note", "old")
            with pytest.raises(ValueError, match="bad rank"):
                await models.call_one("fail")
            assert await models.call_one("read_log") == []


@pytest.mark.simulate(seeds=3)
async def test_a_callers_death_lifts_its_holds():  # G6
    Group()
    async with (
        meshcore.open_procs(2, env=torch_env()) as procs,
        meshcore.open_procs(1, on_failure=lambda _: None) as others,
    ):
        mesh, caller = await procs.spawn(Worker), await others.spawn(Worker)
        reply = await caller.start_one("run", lambda _: mesh.try_call("run", fail_or_wait))
        await anyio.sleep(1)
        current_simulation().kill(caller)
        reply.cancel()
        await anyio.sleep(1)
        assert await sum_or_error(mesh, 1) == [2, 2]


async def fail_or_wait(worker):
    await (worker.fail() if rank() else worker.wait())


@pytest.mark.simulate(seeds=5)
@pytest.mark.parametrize("first", ["run", "beside"])
@pytest.mark.parametrize("second", ["run", "beside"])
async def test_the_hold_is_on_every_actor_and_endpoint_in_that_process(first, second):
    Group()
    async with meshcore.open_procs(2, env=torch_env()) as procs:
        trainers, evaluators = await procs.spawn(Worker), await procs.spawn(Worker)
        reply = await trainers.start(first, all_reduce, 1000, 1)
        await anyio.sleep(1)
        with pytest.raises(meshcore.CallError, match="DeadlockError"):
            await evaluators.call(second, all_reduce, 1)
        reply.cancel()
        await procs.restart()


@pytest.mark.simulate(seeds=5)
@pytest.mark.parametrize("others", ["wait for it", "finish"])
async def test_an_actor_that_fails_during_a_call_holds_its_process_until_the_others_end(others):
    async def fail_in_a_task(worker):
        if rank() == 1:
            meshcore.current_actor().nursery.start_soon(worker.fail)
            await anyio.sleep_forever()
        await (all_reduce(worker, 1000) if others == "wait for it" else anyio.sleep(1))

    Group()
    async with meshcore.open_procs(2, env=torch_env(), on_failure=lambda _: None) as procs:
        trainers, evaluators = await procs.spawn(Worker), await procs.spawn(Worker)
        with anyio.move_on_after(2):
            await trainers.try_call("run", fail_in_a_task)
        if others == "wait for it":
            assert isinstance(await sum_or_error(evaluators, 1), meshcore.DeadlockError)
            await anyio.sleep(300)  # by which their collectives have timed out
            Group()
        assert await sum_or_error(evaluators, 1) == [2, 2]
