"""Resizing, restarting and losing a pool's replicas."""

import os
import time

import anyio
import pytest
import trio

import meshcore
from meshcore import ActorDied, CallError, Restart, SupervisionError, UsageError
from meshcore._actors.running.callers import current_caller
from meshcore.launch import Command, Local, torch_env
from meshcore.testing import current_simulation
from tests.pools.support import FAULTS, Model, crash, crash_in_simulation, replica, simulated
from tests.support import Worker, marked_processes, until

events = []  # simulated processes share it


@pytest.fixture(autouse=True)
def no_events_yet():
    events.clear()


@pytest.mark.anyio
async def test_resizing_and_restarting_under_load_fail_no_request():
    async def keep_calling(self, models):
        count = 0
        while not self.gate.is_set():
            assert await models.call_one(Model.plain, count) == count
            assert set(await models.call(Model.plain, count)) == {count}
            count += 1
        return count

    async with meshcore.open_pool(2) as pool, meshcore.open_procs(2) as procs:
        models, callers = await pool.spawn(Model), await procs.spawn(Worker)
        load, pids = await callers.start(Worker.run, keep_calling, models), set()
        for size in (3, 1, 2):
            await pool.resize(size)
            await pool.restart()
            pids.update(await models.call(Model.pid))
        await callers.call(Worker.release)
        assert min(await load.result()) > 0 and len(pids) == 6
        assert [name for _, name in marked_processes()].count("meshcore-worker") == 4


@simulated
async def test_a_replica_finishes_its_work_first_however_long_that_takes():
    async with meshcore.open_pool(2) as pool:
        models = await pool.spawn(Model)
        for change in (pool.restart, lambda: pool.resize(0)):
            replies = [await models.start_one(Model.where, 100) for _ in range(2)]
            direct = await models[1].start_one(Model.beside, lambda _: trio.sleep(200))
            await trio.sleep(1)
            await change()
            assert {await reply.result() for reply in replies} == {0, 1}
            await direct.result()


@simulated
async def test_with_no_replica_a_request_fails_at_once_unless_one_is_coming():  # G6
    async with meshcore.open_pool(0) as pool, meshcore.open_procs(1) as procs:
        models, caller = await pool.spawn(Model), await procs.spawn(Worker)
        for call in (models.call_one, models.call, models.options(key=1).call_one):
            with pytest.raises(ActorDied, match="has no replica, and none is coming"):
                await call(Model.where)
        with pytest.raises(ActorDied, match="has no replica"):
            await caller.call_one(Worker.run, lambda _: models.call_one(Model.where))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pool.resize, 1)
            await trio.testing.wait_all_tasks_blocked()
            assert await models.options(key=1).call_one(Model.where) == 0
        running, waiting = [await models.start_one(Model.where, 10) for _ in range(2)]
        await trio.sleep(1)
        await pool.resize(0)
        assert await running.result() == 0
        with pytest.raises(ActorDied, match=r"did not run: .* has no replica"):
            await waiting.result()


@simulated
async def test_a_handle_in_another_process_follows_the_pool_to_its_end():
    def keep(self, models):
        self.models = models

    async with meshcore.open_procs(1) as procs:
        holder = await procs.spawn(Worker)
        async with meshcore.open_pool(1) as pool:
            await holder.call_one(Worker.run, keep, await pool.spawn(Model))
            await pool.resize(3)
            await trio.sleep(1)
            assert await holder.call_one(Worker.run, lambda self: len(self.models)) == 3
        with pytest.raises(ActorDied, match="has ended with its block"):
            await holder.call_one(Worker.run, lambda self: self.models.call_one(Model.where))
        with pytest.raises(UsageError, match="has ended"):
            await pool.resize(1)


@simulated
async def test_on_restart_runs_before_any_replica_that_is_new_or_restarted_takes_work():
    async def catch_up(failure):
        await trio.sleep(10)
        await models[failure.replica].call(Model.note, failure.reason)

    async with meshcore.open_pool(0, on_failure=Restart(on_restart=catch_up)) as pool:
        models = await pool.spawn(Model, later := [])
        later.append("not seen")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pool.resize, 2)
            await trio.sleep(1)
            assert (await models.call_one(Model.read_log))[0].endswith("is new")
        current_simulation().kill(models[1])
        await trio.sleep(1)
        first, second = await models.call(Model.read_log)
        assert first == ["replica 0 is new"] and "Model[replica=1]" in second[0]
        await pool.restart()
        logs = await models.call(Model.read_log)
        assert logs == [[f"replica {number} was restarted on request"] for number in (0, 1)]
        assert await models.call_one(Model.run, lambda self: self.args) == (([],), {})


@pytest.mark.parametrize("how", ["resize", "exit"])
@simulated
async def test_a_replica_can_be_removed_in_the_middle_of_on_restart(how):
    async def catch_up(failure):
        await trio.sleep(2)
        await models[failure.replica].call(Model.note, 1)

    async with meshcore.open_pool(2, on_failure=Restart(on_restart=catch_up)) as pool:
        models = await pool.spawn(Model)
        current_simulation().kill(models[1])
        await trio.sleep(1)
        if how == "resize":
            await pool.resize(1)
            assert await models.call(Model.where, 5) == [0]
    assert pool.failure is None


@simulated
async def test_on_restart_cannot_resize_its_own_pool():  # G6
    policy = Restart(on_restart=lambda _: pool.resize(1))
    async with meshcore.open_pool(1, on_failure=policy) as pool:
        await pool.spawn(Model)
        with pytest.raises(UsageError, match="on_restart cannot resize"):
            await pool.resize(2)


class Fussy(Model):
    def __init__(self):
        super().__init__()
        if replica() == 1:
            raise MemoryError("no room")

    async def __aenter__(self):
        events.append("entered")

    async def __aexit__(self, *exc_info):
        events.append("exited")


@pytest.mark.parametrize("policy", [Restart(), None, lambda failure: None])
@simulated
async def test_a_replica_that_cannot_start_fails_only_its_resize(policy):
    async with meshcore.open_pool(1, on_failure=policy) as pool:
        models = await pool.spawn(Fussy)
        with pytest.raises(SupervisionError, match=r"Fussy\[replica=1\].*no room"):
            await pool.resize(2)
        assert await models.call(Model.where) == [0]
    assert events == ["entered", "exited"]


@pytest.mark.simulate(seeds=30, faults=FAULTS)
async def test_a_spawn_is_on_every_replica_or_none():
    async with meshcore.open_pool(3) as pool:
        with pytest.raises(CallError, match="no room"):
            await pool.spawn(Fussy)
        assert events.count("entered") == events.count("exited")
        await pool.resize(0)
        await pool.resize(2)


@simulated
async def test_requests_that_kill_are_retried_as_asked_and_never_use_up_the_pool():
    async def kill(_):
        events.append(replica())
        await crash_in_simulation()

    async with meshcore.open_pool(2) as pool:
        models = await pool.spawn(Model)
        for retries in (0, 1, 12):
            events.clear()
            with pytest.raises(ActorDied, match="was killed"):
                await models.options(retries=retries).call_one(Model.run, kill)
            assert len(events) == retries + 1
        with pytest.raises(ZeroDivisionError):
            await models.options(retries=3).call_one(
                Model.run, lambda self: 1 / len(self.log.append(1) or [])
            )
        assert sorted(await models.call(Model.read_log)) == [[], [1]]


@simulated
async def test_a_stream_is_retried_only_until_its_first_item():
    async def items():
        events.append("began")
        if len(events) > 1:
            yield 1
            await trio.sleep(1)
        await crash_in_simulation()

    async with meshcore.open_pool(2) as pool:
        models = (await pool.spawn(Model)).options(retries=5)
        async with models.stream_one(Model.items, items) as stream:
            assert await anext(stream) == 1
            with pytest.raises(ActorDied):
                await anext(stream)
    assert len(events) == 2


@pytest.mark.parametrize(("policy", "words"), [(Restart(), "past the limit"), (None, "was killed")])
@simulated
async def test_deaths_that_no_request_is_told_of_count(policy, words):
    with pytest.raises(SupervisionError, match=words) as caught:
        async with meshcore.open_pool(2, shape=2, on_failure=policy) as pool:
            models = await pool.spawn(Model)
            for _ in range(4):
                current_simulation().kill(models[1][1])
                await trio.sleep(2)
    assert (caught.value.failure.replica, caught.value.failure.rank) == (1, 1)
    assert pool.failure == caught.value.failure


@simulated
async def test_under_a_function_a_replica_is_dropped_and_can_be_replaced():
    async with meshcore.open_pool(3, shape=2, on_failure=events.append) as pool:
        models = await pool.spawn(Model)
        current_simulation().kill(models[1])
        await until(lambda: events)
        assert await models.call(Model.where) == [0, 2] and len(models) == 2
        await pool.resize(3)
        assert await models.call(Model.where) == [0, 1, 2]
    assert [failure.replica for failure in events] == [1]


@simulated
async def test_a_pool_goes_on_without_a_lost_host_while_it_has_another():
    with pytest.raises(SupervisionError, match=r"Model\[replica=\d\]"):
        async with meshcore.open_pool(2, launcher=Local(2)) as pool:
            models = (await pool.spawn(Model)).options(retries=1)
            reply = await models.start_one(Model.where, 5)
            current_simulation().kill_host(models[0])
            assert await reply.result() == 1
            await pool.resize(2)
            events.append(await models.call(Model.where))
            current_simulation().kill_host(models[0])
            await trio.sleep_forever()
    assert events == [[0, 1]]


@pytest.mark.anyio
async def test_each_replica_has_its_own_rendezvous_and_each_process_its_own_gpu():
    def variables(_):
        return [os.environ[name] for name in ("RANK", "MASTER_PORT", "CUDA_VISIBLE_DEVICES")]

    async with meshcore.open_pool(2, shape=2, env=torch_env(gpus="4,5,6,7")) as pool:
        models = await pool.spawn(Model)
        await pool.resize(1)
        await pool.resize(2)
        found = [row for each in models for row in await each.call(Model.run, variables)]
        with pytest.raises(UsageError, match="has 5 processes, and torch_env was given 4"):
            await pool.resize(3)
    ranks, ports, gpus = zip(*found, strict=True)
    assert ("".join(ranks), "".join(gpus)) == ("0101", "4567")
    assert ports[0] == ports[1] != ports[2] == ports[3]


@pytest.mark.anyio
async def test_a_cancelled_pool_leaves_nothing_behind():  # G1
    with anyio.CancelScope() as scope:
        async with meshcore.open_pool(2) as pool, anyio.create_task_group() as group:
            models = await pool.spawn(Model)
            async with models.map(Model.wait, iter(lambda: None, 0)) as results:
                group.start_soon(pool.resize, 4)
                await anyio.lowlevel.checkpoint()
                scope.cancel()
                await anext(results)
    assert marked_processes() == []


@simulated
async def test_a_handler_may_call_its_own_pool_while_that_restarts():  # G6
    async def call_back(_):
        await trio.sleep(5)
        return await newer.call(Model.where), await older.call_one(Model.where)

    async with meshcore.open_pool(1) as pool:
        older, newer = await pool.spawn(Model), await pool.spawn(Model)
        reply = await older.start_one(Model.beside, call_back)
        await trio.sleep(1)
        await pool.restart()
        assert await reply.result() == ([0], 0)


@pytest.mark.parametrize("is_shrinking", [True, False])
@simulated
async def test_on_failure_may_resize_while_the_pool_shrinks_or_is_left(is_shrinking):
    async def replace(failure):
        await pool.resize(3)
        events.append(len(pool))

    async def die_soon(_):
        await trio.sleep(2)
        await crash_in_simulation()

    async with meshcore.open_pool(2, on_failure=replace) as pool:
        reply = await (await pool.spawn(Model))[1].start_one(Model.run, die_soon)
        if is_shrinking:
            await pool.resize(1)
        with pytest.raises(ActorDied):
            await reply.result()
    assert events == [3]


class User(Model):
    async def __aenter__(self):
        self.older = self.args[0][0]
        events.append(await self.older.call_one(Model.plain, "entered"))

    async def __aexit__(self, *exc_info):
        await trio.sleep(replica())
        events.append(await self.older.call_one(Model.plain, "exited"))


class Used(Model):
    async def __aenter__(self):
        pass

    async def __aexit__(self, *exc_info):
        events.append("last")


@simulated
async def test_a_newer_class_can_use_an_older_from_its_start_to_its_end():  # G2
    async def start_some(self):
        for _ in range(3):
            await self.older.start_one(Model.run, slowly)

    async def slowly(_):
        await trio.sleep(1)
        events.append("handled")

    async with meshcore.open_pool(0) as pool:
        users = await pool.spawn(User, await pool.spawn(Used))
        await pool.resize(2)
        await users.call_one(Model.run, start_some)
    assert events == ["entered"] * 2 + ["handled"] * 3 + ["exited"] * 2 + ["last"] * 2


@simulated
async def test_a_request_does_not_end_a_pool_that_is_at_its_limit():
    async with meshcore.open_pool(1, on_failure=Restart(limit=1)) as pool:
        models = await pool.spawn(Model)
        current_simulation().kill(models[0])
        await trio.sleep(1)
        with pytest.raises(ActorDied, match="tried 3 times"):
            await models.options(retries=2).call_one(Model.run, crash_in_simulation)
        assert await models.call_one(Model.where, 5) == 0


@simulated
async def test_on_restart_can_catch_up_from_a_peer():
    async def catch_up(failure):
        (version,) = await models.call_one(Model.read_log)
        await models[failure.replica].call(Model.note, version)

    async with meshcore.open_pool(2, on_failure=Restart(on_restart=catch_up)) as pool:
        models = await pool.spawn(Model)
        await models.call(Model.note, 5)
        await pool.restart()
        await pool.resize(4)
        assert await models.call(Model.read_log) == [[5]] * 4


@simulated
async def test_calls_that_ran_beside_one_that_kills_do_not_fail_with_it():
    async def work(_, number):
        await trio.sleep(0.5 if number == 2 else 1)
        return await crash_in_simulation() if number == 2 else number

    async with meshcore.open_pool(1) as pool:
        models = (await pool.spawn(Model)).options(retries=1)
        replies = [await models.start_one(Model.beside, work, number) for number in range(5)]
        with pytest.raises(ActorDied):
            await replies.pop(2).result()
        assert [await reply.result() for reply in replies] == [0, 1, 3, 4]


@simulated
async def test_on_failure_is_not_asked_to_replace_what_cannot_start():  # G6
    with pytest.raises(SupervisionError, match="no room"):
        async with meshcore.open_pool(1, on_failure=lambda _: pool.resize(2)) as pool:
            current_simulation().kill((await pool.spawn(Fussy))[0])
            await trio.sleep_forever()


@pytest.mark.slow
@pytest.mark.anyio
async def test_replicas_are_spread_over_a_launchers_hosts():
    def host(_):
        return os.getppid()

    async with meshcore.open_pool(
        1, shape=2, launcher=Command("env NAME={host}", ["a", "b"])
    ) as pool:
        models = await pool.spawn(Model)
        await pool.resize(2)
        hosts = [set(await each.call(Model.run, host)) for each in models]
        assert hosts[0] == hosts[1] and len(hosts[0]) == 2
        async with models.map(Model.plain, [bytes(1 << 20)] * 6) as results:
            assert [len(each) async for each in results] == [1 << 20] * 6


@pytest.mark.anyio
async def test_a_pool_can_be_left_while_a_replica_is_slow_to_come_back(tmp_path):
    class SlowToLoad(Model):
        def __init__(self):
            if (tmp_path / "loaded").exists():
                (tmp_path / "loading").touch()
                time.sleep(1000)
            (tmp_path / "loaded").touch()

    async with meshcore.open_pool(1, config=meshcore.Config(grace=0.2)) as pool:
        with pytest.raises(ActorDied):
            await (await pool.spawn(SlowToLoad)).call_one(Model.plain, crash)
        await until((tmp_path / "loading").exists)
    assert pool.failure is None


@pytest.mark.simulate(seeds=3)
async def test_a_reserved_slot_waits_for_its_requests_large_data():
    def note(model, name, *_):
        events.append(name)

    async def ask_later(_, models):
        await trio.sleep(0.5)
        await models.call_one(Model.run, note, "small")

    config = meshcore.Config(bulk="link")
    async with meshcore.open_pool(1, config=config) as pool, meshcore.open_procs(2) as procs:
        models, callers = await pool.spawn(Model), await procs.spawn(Model)
        current_simulation().delay(models[0], 0.001)
        await models.start_one(Model.run, lambda _: trio.sleep(1))
        await callers[1].start_one(Model.run, ask_later, models)
        large = (Model.run, note, "large", bytearray(300_000))
        await callers[0].call_one(Model.run, lambda _: models.call_one(*large))
    assert events == ["large", "small"]


@pytest.mark.simulate(seeds=5)
async def test_a_pool_that_is_cancelled_at_any_step_of_a_restart_ends():  # G1, G6
    for steps in range(40):
        with trio.CancelScope() as scope:
            async with meshcore.open_pool(1, env=torch_env(), on_failure=Restart()) as pool:
                current_simulation().kill((await pool.spawn(Model))[0])
                for _ in range(steps):
                    await trio.lowlevel.checkpoint()
                scope.cancel()
                await trio.sleep_forever()
        assert scope.cancelled_caught


@pytest.mark.simulate(seeds=3)
@pytest.mark.parametrize("end", ["it exits", "it is killed"])
async def test_a_request_whose_answer_a_drained_replica_took_along_is_not_run_again(end):  # G2
    async def lose_the_answer():
        events.append("ran")
        peer = current_caller().peer
        peer._link, peer.connect = None, lambda: None

    async def call(_, models):
        with pytest.raises(ActorDied, match="got no answer"):
            await models.call_one(Model.on_the_loop, lose_the_answer)

    async def kill_once_drained():
        await trio.sleep(1)
        current_simulation().kill(old)

    async with meshcore.open_pool(1) as pool, meshcore.open_procs(1) as procs:
        models, caller = await pool.spawn(Model), await procs.spawn(Worker)
        old, reply = models[0], await caller.start_one(Worker.run, call, models)
        await until(lambda: events)
        async with trio.open_nursery() as nursery:
            if end == "it is killed":
                nursery.start_soon(kill_once_drained)
            await pool.restart()
        await reply.result()
    assert events == ["ran"]
