import asyncio
import gc
import os
import signal
import threading
import weakref

import anyio
import numpy as np
import pytest
import trio

import meshcore
from meshcore import ActorDied, DeadlockError, SerializationError, UsageError
from meshcore.graph import Graph
from meshcore.launch import Local
from meshcore.testing import Faults, current_simulation
from tests.graph.support import SHAPES, Stage, build, chain, expected
from tests.support import Unloadable, until

simulated = pytest.mark.simulate(seeds=5, faults=Faults(delay=0.3, longest_delay=0.002))
both_kinds = pytest.mark.parametrize("kind", ["run", "plain"])


def divide(_, by):
    return 12 // by


async def outcome_of(run, value, outcomes):
    try:
        outcomes[value] = await run(value)
    except Exception as error:
        outcomes[value] = error


@pytest.mark.anyio
@both_kinds
async def test_a_task_that_raises_fails_only_its_run_and_skips_what_follows(kind):
    async with meshcore.open_procs(2) as procs:
        stages, graph, outcomes = await procs.spawn(Stage), Graph(), {}
        x = graph.input()
        share = graph.task(stages[0], kind, divide, x)
        graph.task(stages[0], Stage.note, x)
        graph.task(stages[1], Stage.note, "before")
        out = graph.task(stages[1], Stage.tag, "user", graph.edge(share, capacity=0))
        graph.task(stages[1], Stage.note, "after")
        async with graph.compile(out).open() as run:
            async with anyio.create_task_group() as group:
                for value in (1, 0, 2):
                    group.start_soon(outcome_of, run, value, outcomes)
            assert await run(3) == ("user", 4)
        first, second = await stages.call(Stage.read_log)
    error = outcomes.pop(0)
    assert outcomes == {1: ("user", 12), 2: ("user", 6)} and type(error) is ZeroDivisionError
    assert "Stage[0]" in error.__notes__[0] and "return 12 // by" in error.__notes__[0]
    assert "meshcore/graph" not in error.__notes__[0]
    assert sorted(first) == [1, 2, 3]
    assert [second.count(each) for each in ("before", "user", "after")] == [4, 3, 3]


@simulated
async def test_a_failure_that_feeds_no_output_fails_the_run_and_cancels_the_rest_of_it():  # G6
    async with meshcore.open_procs(2) as procs:
        stages, graph = await procs.spawn(Stage), Graph()
        graph.task(stages[0], Stage.fail)
        async with graph.compile(graph.task(stages[1], Stage.wait)).open() as run:
            with pytest.raises(ValueError, match="bad rank 0"):
                await run()
        assert await stages[1].call_one(Stage.read_log) == ["cancelled"]


@pytest.mark.anyio
@both_kinds
async def test_a_value_that_cannot_travel_fails_only_its_run(kind):
    def make(_, what):
        return {"lock": threading.Lock(), "unloadable": Unloadable()}.get(what, what)

    async with meshcore.open_procs(2) as procs:
        stages = await procs.spawn(Stage)
        async with chain(*((stage, kind, make) for stage in stages)).open() as run:
            for value, text in [
                (threading.Lock(), "input 0 of the graph cannot be pickled"),
                (Unloadable(), f"input0 -> {kind}#0 cannot be unpickled: RuntimeError: no load"),
                ("lock", f"the result of {kind}#0 cannot be pickled"),
                ("unloadable", f"{kind}#0 -> {kind}#1 cannot be unpickled"),
            ]:
                with pytest.raises(SerializationError, match=text):
                    await run(value)
                assert await run(1) == 1
        with pytest.raises(SerializationError, match=r"constants for Stage\[0\].*no loading"):
            async with chain((stages[0], "tag", Unloadable())).open():
                pass


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@both_kinds
async def test_a_stray_cancelled_error_fails_only_its_run(kind):  # G9
    def task(_, value):
        if value == "group":
            raise BaseExceptionGroup("both", [asyncio.CancelledError(), KeyError()])
        if not value:
            raise asyncio.CancelledError
        return value

    async with meshcore.open_procs(1) as procs:
        async with chain((await procs.spawn(Stage), kind, task)).open() as run:
            with pytest.raises(RuntimeError, match="nobody cancelled it"):
                await run(0)
            if kind == "run":
                with pytest.raises(ExceptionGroup, match="both"):
                    await run("group")
            assert await run(1) == 1


@pytest.mark.anyio
@both_kinds
async def test_a_killed_actor_fails_every_run_and_the_others_go_on(kind):  # G6
    def die_at_3(_, value):
        if value == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    async with meshcore.open_procs(3, on_failure=lambda _: None) as procs:
        stages, graph, outcomes = await procs.spawn(Stage), Graph(), {}
        x = graph.task(stages[0], Stage.echo, graph.input())
        graph.task(stages[2], Stage.echo, graph.task(stages[1], kind, die_at_3, x))
        async with graph.compile().open(max_in_flight=2) as run:
            async with anyio.create_task_group() as group:
                for value in (3, 3.0 + 0j, 3.0):
                    group.start_soon(outcome_of, run, value, outcomes.setdefault(repr(value), {}))
            with pytest.raises(ActorDied, match=r"cannot run: Stage\[1\] on .* killed by SIGKILL"):
                await run(0)
            assert list(await stages[::2].call(Stage.plain_tag, 1)) == [(1,), (1,)]
    assert all("killed by SIGKILL" in str(each[3]) for each in outcomes.values())


@simulated
async def test_with_no_policy_a_death_is_one_supervision_error():
    with pytest.raises(meshcore.SupervisionError, match="SIGKILL"):
        async with meshcore.open_procs(4) as procs:
            async with build(await procs.spawn(Stage), SHAPES["diamond"]).open() as run:
                current_simulation().kill(procs[2])
                await run(0)


@simulated
@pytest.mark.parametrize("how", ["stopped", "failed", "host lost"])
async def test_an_actor_that_ends_in_another_way_ends_the_graph(how):  # G6
    async with meshcore.open_procs(2, launcher=Local(2), on_failure=lambda _: None) as procs:
        stages = await procs.spawn(Stage)
        plan = chain((stages[0], "echo"), (stages[1], "echo"))
        async with plan.open() as run:
            assert await run(1) == 1
            if how == "host lost":
                current_simulation().partition(procs[1])
            else:
                await (stages[1].aclose() if how == "stopped" else stages[1].cast(Stage.fail))
            with pytest.raises(ActorDied, match=rf"Stage\[1\].*{how.split()[0]}"):
                await run(1)
        with pytest.raises(ActorDied, match=r"Stage\[1\]"):
            async with plan.open():
                pass


@simulated
async def test_after_a_restart_the_plan_can_be_opened_again():
    async with meshcore.open_procs(2, on_failure=meshcore.Restart()) as procs:
        plan = build(await procs.spawn(Stage), SHAPES["swap"])
        async with plan.open() as run:
            current_simulation().kill(procs[0])
            with pytest.raises(ActorDied):
                await run(1)
        async with plan.open() as run:
            assert await run(2) == expected(SHAPES["swap"], 2)


@pytest.mark.anyio
async def test_when_the_caller_dies_its_actors_let_go():  # G1
    async def open_and_die(_, plan):
        async with plan.open() as run:
            await run(1)
            os.kill(os.getpid(), signal.SIGKILL)

    def pipes(_):
        names = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
        return sum(os.readlink(name).startswith("pipe") for name in names if os.path.exists(name))

    async def has_let_go():
        return await stages[1].call_one(Stage.plain, pipes) == before

    async with meshcore.open_procs(2, on_failure=lambda _: None) as procs:
        stages = await procs.spawn(Stage)
        before = await stages[1].call_one(Stage.plain, pipes)
        with pytest.raises(ActorDied):
            await stages[0].call_one(Stage.run, open_and_die, chain((stages[1], "plain_tag")))
        await until(has_let_go)


@pytest.mark.anyio
@both_kinds
async def test_cancelling_a_run_cancels_its_wait_and_disturbs_no_other(kind):
    def stall(_, started):
        async def forever():
            await started.send(None)
            await anyio.sleep_forever()

        if not isinstance(started, int):
            return forever() if kind == "run" else meshcore.current_actor().portal.run(forever)
        return started

    async with meshcore.open_procs(2) as procs, meshcore.open_port(0) as (send, receive):
        stages, outcomes = await procs.spawn(Stage), {}
        plan = chain((stages[0], kind, stall), (stages[1], "tag"))
        async with plan.open(max_in_flight=2) as run, anyio.create_task_group() as others:
            async with anyio.create_task_group() as doomed:
                doomed.start_soon(run, send)
                await receive.receive()
                for value in (1, 2, 3):
                    others.start_soon(outcome_of, run, value, outcomes)
                await anyio.wait_all_tasks_blocked()
                doomed.start_soon(run, 4)  # which never gets a place
                await anyio.wait_all_tasks_blocked()
                doomed.cancel_scope.cancel()
        assert outcomes == {1: (1,), 2: (2,), 3: (3,)}
        assert sorted(await stages[1].call_one(Stage.read_log)) == [1, 2, 3]


@pytest.mark.anyio
async def test_a_cancelled_run_of_tasks_that_never_wait_is_all_or_nothing():
    async with meshcore.open_procs(2) as procs:
        stages, graph = await procs.spawn(Stage), Graph()
        x = graph.input()
        graph.task(stages[1], Stage.tag, x, graph.task(stages[0], Stage.plain_tag, x))
        async with graph.compile().open(max_in_flight=3) as run:
            for number in range(400):
                with anyio.move_on_after(number * 1e-6):
                    await run(number)
        first, second = await stages.call(Stage.read_log)
    assert first == second == sorted(set(first)) and first


@simulated
async def test_a_task_whose_nursery_raises_as_it_is_cancelled_leaves_the_graph_usable():
    async def grumble():
        try:
            await trio.sleep_forever()
        finally:
            raise KeyError

    async def task(_, value):
        if not value:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(grumble)
                await trio.sleep_forever()
        return value

    async with meshcore.open_procs(1) as procs:
        async with chain((await procs.spawn(Stage), "run", task)).open() as run:
            with trio.move_on_after(1):
                await run(0)
            assert await run(1) == 1


@simulated
async def test_a_task_that_calls_its_own_actor_is_a_deadlock_error():  # G6
    async def call_myself(_, me):
        return await me.call_one(Stage.echo, 1)

    async with meshcore.open_procs(2) as procs:
        stages = await procs.spawn(Stage)
        async with chain((stages[0], "run", call_myself), (stages[1], "echo")).open() as run:
            with pytest.raises(DeadlockError, match=r"Stage\[0\] waits for Stage\[0\]"):
                await run(stages[0])
            assert await run(stages[1]) == 1


@simulated
@pytest.mark.parametrize(("seconds", "outcome"), [(2, "None"), (100, "before the run had")])
async def test_leaving_gives_runs_the_grace_and_then_run_raises(seconds, outcome):  # G6
    async with meshcore.open_procs(1) as procs, trio.open_nursery() as outside:
        stage, outcomes = await procs.spawn(Stage), {}
        async with chain((stage, "run", lambda _, seconds: trio.sleep(seconds))).open() as run:
            outside.start_soon(outcome_of, run, seconds, outcomes)
            await trio.sleep(1)
        await trio.sleep(0.1)
        assert outcome in str(outcomes[seconds])
        with pytest.raises(UsageError, match="block"):
            await run(0)
        with trio.fail_after(1):
            assert await stage.call_one(Stage.echo, 1) == 1


@pytest.mark.one_case
@pytest.mark.anyio
@both_kinds
async def test_an_error_in_the_block_comes_out_as_itself_and_frees_the_actors(kind):  # G1
    async with meshcore.open_procs(1) as procs:
        stage = await procs.spawn(Stage)
        for _ in range(20):
            with pytest.raises(KeyError):
                async with chain((stage, kind, divide)).open() as run:
                    raise KeyError(await run(1))
            assert await stage.call_one(kind, divide, 2) == 6


@pytest.mark.anyio
async def test_no_task_starts_once_the_block_has_ended():  # G1
    def stall(stage, started):
        stage.log.append("began")
        portal = meshcore.current_actor().portal
        portal.run(started.send, None)
        portal.run(anyio.sleep_forever)

    async with meshcore.open_procs(1) as procs, meshcore.open_port(9) as (send, receive):
        stage, outcomes = await procs.spawn(Stage), {}
        async with anyio.create_task_group() as outside:
            with pytest.raises(KeyError):
                async with chain((stage, "plain", stall)).open() as run:
                    for _ in range(5):
                        outside.start_soon(outcome_of, run, send, outcomes)
                    await receive.receive()
                    raise KeyError
        assert await stage.call_one(Stage.plain, lambda stage: stage.log) == ["began"]


@pytest.mark.anyio
@both_kinds
@pytest.mark.parametrize("is_cut_off", [False, True])
async def test_constants_and_values_go_with_the_block_and_not_with_a_collection(kind, is_cut_off):
    def remember(stage, constant, _):
        gc.disable()
        stage.args = weakref.ref(constant), weakref.ref(result := np.ones(3))
        return result

    async def have_gone():
        return await stages[0].call_one(
            Stage.run, lambda s: not any(r() is not None for r in s.args)
        )

    async with meshcore.open_procs(2) as procs, meshcore.open_port(0) as (send, receive):
        stages, graph = await procs.spawn(Stage), Graph()
        kept = graph.task(stages[0], kind, remember, np.ones(3), graph.input())
        gate = graph.task(stages[0], Stage.wait, send)
        graph.task(stages[0], Stage.echo, [kept, gate])
        async with anyio.create_task_group() as group, graph.compile().open() as run:
            group.start_soon(run, None)
            await receive.receive()
            if is_cut_off:
                group.cancel_scope.cancel()
            await stages[0].call_one(Stage.release)
        await until(have_gone)


@simulated
async def test_an_error_in_a_cancelled_run_is_logged(caplog):
    async with meshcore.open_procs(2) as procs:
        stages, graph = await procs.spawn(Stage), Graph()
        graph.task(stages[0], Stage.wait)
        graph.task(stages[1], Stage.plain, divide, graph.input())
        async with graph.compile().open() as run:
            current_simulation().pause(procs[1], 5)
            with trio.move_on_after(1):
                await run(0)
            await trio.sleep(10)
    assert "after it had been cancelled" in caplog.text and "at plain#1" in caplog.text
