import pytest
import trio

import meshcore
from meshcore import ActorDied, Restart, SupervisionError
from meshcore.launch import Local
from meshcore.testing import Faults, current_simulation
from tests.support import Worker, rank

pytestmark = pytest.mark.simulate(seeds=15, faults=Faults(delay=0.3, longest_delay=0.01))


def place(_):
    return meshcore.current_actor().node.address


async def crash(mesh):
    await mesh.cast(Worker.fail)
    await mesh.flush()


async def kill(mesh):
    current_simulation().kill(mesh)
    await trio.sleep(1)


async def test_a_cast_handler_that_raises_fails_the_block_with_that_as_the_first_cause():
    with pytest.raises(
        SupervisionError, match=r"Worker\[1\] .* cast handler fail raised"
    ) as caught:
        async with meshcore.open_procs(2) as procs:
            workers = await procs.spawn(Worker)
            await workers.cast(Worker.fail, 1)
            await workers.cast(Worker.note, "this comes back, but is only an effect")
            await workers.call(Worker.pid)
    assert caught.value.__cause__ is caught.value.failure.exception
    assert "in fail" in caught.value.__cause__.__notes__[0]


async def test_an_error_of_the_bodys_own_is_not_absorbed():
    with pytest.RaisesGroup(SupervisionError, KeyError):
        async with meshcore.open_procs(1) as procs:
            try:
                await kill(procs)
            finally:
                raise KeyError


@pytest.mark.parametrize("how", [crash, kill])
async def test_a_function_is_told_once_and_the_block_goes_on_without_that_rank(how):
    failures = []

    async def on_failure(failure):
        await trio.sleep(5)
        failures.append((failure.rank, failure.actor))

    async with meshcore.open_procs(3, on_failure=on_failure) as procs:
        workers = await procs[1:].spawn(Worker)
        await procs.spawn(Worker)
        await how(workers[1])
        outcomes = await workers.try_call(Worker.echo, "alive")
        assert [outcomes[0], type(outcomes[1])] == ["alive", ActorDied]
        assert workers.choose() == workers.choose() == workers[0]
    assert failures == [(1, "Worker")]


async def test_a_function_that_raises_ends_the_block_with_that():
    with pytest.raises(ZeroDivisionError):
        async with meshcore.open_procs(1, on_failure=lambda failure: 1 / 0) as procs:
            await kill(procs)


@pytest.mark.parametrize("how", [crash, kill])
@pytest.mark.parametrize("scope", ["rank", "mesh"])
async def test_a_restart_makes_actors_again_behind_every_handle(how, scope):
    async with (
        meshcore.open_procs(2, on_failure=Restart(scope=scope)) as procs,
        meshcore.open_procs(1) as others,
    ):
        workers, onlooker = await procs.spawn(Worker, "again"), await others.spawn(Worker)
        await onlooker.call_one(Worker.run, lambda _: workers.call(Worker.note, "old"))
        before = await workers.call(Worker.run, place)
        await how(workers[1])
        await trio.sleep(1)
        logs = await onlooker.call_one(Worker.run, lambda _: workers.call(Worker.read_log))
        assert list(logs) == [["old"] if scope == "rank" else [], []]
        assert await workers[1].call_one(Worker.run, lambda it: it.args) == (("again",), {})
        moved = [a != b for a, b in zip(before, await workers.call(Worker.run, place), strict=True)]
        assert moved == [scope == "mesh", scope == "mesh" or how is kill]


async def test_what_was_in_flight_is_not_replayed_and_on_restart_goes_before_what_waits():
    returned = []

    async def on_restart(failure):
        await trio.sleep(5)
        # By way of another actor, whose call must not be held back either.
        await helper.call_one(Worker.run, lambda _: worker.call_one(Worker.note, failure.rank))

    async with meshcore.open_procs(2, on_undeliverable=returned.append) as procs:
        worker = await procs[0].options(on_failure=Restart(on_restart=on_restart)).spawn(Worker)
        helper = await procs[1].spawn(Worker)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: _expect_death(worker))
            await trio.sleep(1)
            await worker.cast(Worker.note, "committed")
            await kill(worker)
        await worker.cast(Worker.note, "waited")
        assert await worker.call_one(Worker.read_log) == [0, "waited"]
    assert [each.args for each in returned] == [("committed",)]


async def _expect_death(worker):
    with pytest.raises(ActorDied, match="got no answer"):
        await worker.call_one(Worker.wait)


async def test_ranks_that_die_together_restart_together_though_each_calls_the_other():
    async def on_restart(failure):
        await workers.call(Worker.note, failure.rank)

    async with meshcore.open_procs(2, on_failure=Restart(on_restart=on_restart)) as procs:
        workers = await procs.spawn(Worker)
        await kill(workers)
        assert [{*log} for log in await workers.call(Worker.read_log)] == [{0, 1}] * 2


async def test_the_limit_is_counted_for_each_rank_within_its_period():
    with pytest.raises(
        SupervisionError, match=r"past the limit of 2 restarts within 60 s: Worker\[0"
    ):
        async with meshcore.open_procs(2, on_failure=Restart(limit=2)) as procs:
            workers = await procs.spawn(Worker)
            for _ in range(2):
                await trio.sleep(60)
                for index in (0, 1, 0, 1):
                    await kill(workers[index])
            survived = True
            await kill(workers[0])
    assert survived


class Fragile(Worker):
    births = 0

    def __init__(self, good):
        super().__init__()
        Fragile.births += 1
        if Fragile.births not in good:
            raise OSError("not this time")


async def test_a_constructor_that_raises_during_a_restart_is_another_failure():
    Fragile.births = 0
    with pytest.raises(SupervisionError, match=r"past the limit.*could not be restarted: OSError"):
        async with meshcore.open_procs(1, on_failure=Restart(limit=4)) as procs:
            actor = await procs.spawn(Fragile, {1, 3})
            await kill(actor)
            assert await actor.call_one(Worker.echo, 1) == 1
            await kill(actor)
    assert Fragile.births == 5


async def test_a_lost_host_is_not_restarted():
    with pytest.raises(SupervisionError, match="lost with its host, simulated/1"):
        async with meshcore.open_procs(2, launcher=Local(2), on_failure=Restart()) as procs:
            current_simulation().kill_host((await procs.spawn(Worker))[1])
            await trio.sleep_forever()


async def test_each_mesh_in_a_dead_process_gets_its_own_policy():
    failures = []
    async with meshcore.open_procs(2) as procs:
        phoenix = await procs.options(on_failure=Restart(scope="mesh")).spawn(Worker)
        mortal = await procs.options(on_failure=failures.append, name="mortal").spawn(Worker)
        for mesh in (phoenix, mortal):
            await mesh.call(Worker.note, "old")
        await kill(procs[1])
        assert list(await phoenix.call(Worker.read_log)) == [[], []]
        assert await mortal[0].call_one(Worker.read_log) == ["old"]
        with pytest.raises(ActorDied, match="SIGKILL"):
            await mortal[1].call_one(Worker.pid)
    assert [(each.actor, each.rank) for each in failures] == [("mortal", 1)]


async def test_procs_restart_brings_back_all_but_what_was_closed():
    async with meshcore.open_procs(3, on_failure=lambda failure: None) as procs:
        workers = await procs.spawn(Worker)
        await workers.call(Worker.note, "old")
        await workers[2].aclose()
        await kill(workers[1])
        await procs.restart()
        assert list(await workers[:2].call(Worker.run, lambda it: (rank(), it.log))) == (
            [(0, []), (1, [])]
        )
        with pytest.raises(ActorDied, match="was stopped"):
            await workers[2].call_one(Worker.pid)


async def test_procs_restart_fails_what_is_in_flight_and_says_why():
    async with meshcore.open_procs(1) as procs, trio.open_nursery() as nursery:
        worker = await procs.spawn(Worker)
        nursery.start_soon(procs.restart)
        with pytest.raises(ActorDied, match="was stopped, to be restarted"):
            await worker.call_one(Worker.wait)


async def test_on_failure_can_restart_the_procs():
    async def on_failure(failure):
        await procs.restart()

    async with meshcore.open_procs(2, on_failure=on_failure) as procs:
        workers = await procs.spawn(Worker)
        await kill(workers[0])
        assert list(await workers.call(Worker.echo, 1)) == [1, 1]


async def test_a_nodes_own_actors_are_supervised_too():
    with pytest.raises(SupervisionError, match="bad rank"):
        async with meshcore.open_node() as node:
            phoenix = await node.options(on_failure=Restart()).spawn(Worker)
            await crash(phoenix)
            assert await phoenix.call_one(Worker.echo, 1) == 1
            await crash(await node.spawn(Worker))


class SlowToStart(Worker):
    async def __aenter__(self):
        await trio.sleep(10)

    async def __aexit__(self, *exc_info):
        pass


async def test_a_host_with_several_ranks_can_be_lost_during_a_restart():
    with pytest.raises(SupervisionError, match="lost with its host"):
        async with meshcore.open_procs(4, launcher=Local(2)) as procs:
            await procs.spawn(SlowToStart)
            with trio.move_on_after(5):
                await procs.restart()
            current_simulation().kill_host(procs[2])
            await trio.sleep_forever()


async def test_a_restart_that_overtakes_a_spawn_makes_each_actor_once():
    async with meshcore.open_procs(2) as procs, trio.open_nursery() as nursery:

        async def restart():
            await trio.sleep(1)
            await procs[0].restart()

        meshcore.testing.current_simulation().pause(procs[1], 5)
        nursery.start_soon(restart)
        workers = await procs.spawn(Worker)
        assert list(await workers.call(Worker.echo, 1)) == [1, 1]


async def test_the_limit_counts_each_actors_own_failures():
    async with meshcore.open_procs(1, on_failure=Restart(limit=1)) as procs:
        meshes = [await procs.spawn(Worker) for _ in range(3)]
        for mesh in meshes:
            await crash(mesh)
            await trio.sleep(1)
        assert [await mesh.call_one(Worker.echo, 1) for mesh in meshes] == [1, 1, 1]


class SlowToFail(Worker):
    async def __aenter__(self):
        if trio.current_time() > self.args[0][0]:
            await trio.sleep(100)
            raise OSError("no disk")

    async def __aexit__(self, *exc_info):
        pass


async def test_a_constructor_that_fails_slowly_uses_up_the_limit_and_is_the_cause():
    with pytest.raises(SupervisionError, match="past the limit") as caught:
        async with meshcore.open_procs(1, on_failure=Restart(within=10)) as procs:
            mesh = await procs.spawn(SlowToFail, trio.current_time() + 5)
            await trio.sleep(10)
            await crash(mesh)
            await trio.sleep(1000)
    assert isinstance(caught.value.__cause__, OSError)


async def test_restarts_back_off_and_the_wait_does_not_age_the_failures():
    waits = []
    with pytest.raises(SupervisionError, match="past the limit") as caught:
        async with meshcore.open_procs(1, on_failure=Restart(within=5, backoff=10)) as procs:
            mesh = await procs.spawn(Worker)
            for _ in range(4):
                began = trio.current_time()
                current_simulation().kill(mesh)
                await trio.sleep(1)
                await mesh.call_one(Worker.echo, None)
                waits.append(int(trio.current_time() - began))
    assert waits == [10, 20, 40] and "SIGKILL" in str(caught.value.__cause__)


async def test_old_failures_do_not_count_when_another_ranks_restart_takes_an_actor_along():
    policy = Restart(limit=2, within=10, scope="mesh")
    async with meshcore.open_procs(2, on_failure=policy) as procs:
        mesh = await procs.spawn(Worker)
        for victim, pause in [(0, 1), (0, 600), (1, 0)]:
            await crash(mesh[victim])
            await trio.sleep(pause)
        current_simulation().kill(mesh[0])
        await trio.sleep(5)
        assert await mesh.call(Worker.echo, 1) == [1, 1]


async def test_a_cancelled_spawn_stops_an_actor_whose_entry_could_not_be_cancelled():  # G1
    class Shielded(Worker):
        async def __aenter__(self):
            self.scope = trio.CancelScope(shield=True).__enter__()
            await trio.sleep(2)

        async def __aexit__(self, *exc_info):
            return self.scope.__exit__(*exc_info)

    async with meshcore.open_node() as node:
        with trio.move_on_after(1):
            await node.spawn(Shielded)
        await trio.sleep(2)
        assert node.statistics().actors == 0


async def test_closing_an_actor_while_its_predecessor_exits_leaves_no_successor():  # G1
    class SlowToLeave(Worker):
        async def __aenter__(self):
            pass

        async def __aexit__(self, *exc_info):
            await trio.sleep(3)

    async with meshcore.open_node() as node:
        mesh = await node.options(on_failure=Restart()).spawn(SlowToLeave)
        await crash(mesh)
        await trio.sleep(1)
        await mesh.aclose()
        await trio.sleep(5)
        assert node.statistics().actors == 0
