import contextlib

import pytest
import trio

import meshcore
from meshcore import Config
from meshcore.testing import current_simulation
from tests.support import Worker, rank

pytestmark = pytest.mark.simulate(seeds=10)

EVENTS = []  # simulated processes share this module


@pytest.fixture(autouse=True)
def events():
    EVENTS.clear()
    return EVENTS


def record(event):  # a function that travels by value would get a copy of EVENTS
    EVENTS.append(event)


def record_log(actor):
    EVENTS.extend(actor.log)


class Scoped(Worker):
    def __init__(self, name, on_enter=None, on_exit=None):
        super().__init__()
        self.name, self.on_enter, self.on_exit = name, on_enter, on_exit

    async def __aenter__(self):
        if self.on_enter:
            await self.run(self.on_enter)
        EVENTS.append(f"enter {self.name}")

    async def __aexit__(self, kind, error, traceback):
        await trio.sleep(0.5)
        if self.on_exit:
            await self.run(self.on_exit)
        EVENTS.append(f"exit {self.name}" + (" abruptly" if error else ""))


class Owner(Worker):
    async def __aenter__(self):
        self.stack = contextlib.AsyncExitStack()
        procs = await self.stack.enter_async_context(meshcore.open_procs(1))
        self.inner = await procs.spawn(*self.args[0])

    async def __aexit__(self, *exc_info):
        return await self.stack.__aexit__(*exc_info)


async def test_actors_are_exited_newest_first_and_can_use_older_ones_as_they_go():
    async with meshcore.open_procs(2) as procs:
        older = await procs[0].spawn(Scoped, "older", None, record_log)
        await procs[1].spawn(Scoped, "newer", None, lambda _: older.cast(Worker.note, "last words"))
    assert EVENTS == ["enter older", "enter newer", "exit newer", "last words", "exit older"]


async def test_an_error_cancels_handlers_lets_exits_run_and_comes_out_as_itself():
    cause = KeyError()
    with pytest.raises(ValueError, match="mine") as caught:
        async with meshcore.open_procs(1) as procs:
            actor = await procs.spawn(Scoped, "a", None, record_log)
            await actor.cast(Worker.wait)
            await trio.sleep(1)
            raise ValueError("mine") from cause
    assert caught.value.__cause__ is cause
    assert EVENTS == ["enter a", "cancelled", "exit a abruptly"]


async def test_a_constructor_that_raises_stops_the_rest_and_frees_the_name():
    async def enter(_):
        await trio.sleep(rank())
        if rank() == 1:
            raise OSError("no GPU")

    async with meshcore.open_procs(3) as procs:
        with pytest.raises(
            meshcore.CallError, match=r"x\[1\] could not be made: OSError"
        ) as caught:
            await procs.options(name="x").spawn(Scoped, "a", enter)
        assert list(caught.value.errors) == [1]
        assert EVENTS == ["enter a", "exit a abruptly"]
        with trio.move_on_after(0.5):
            await procs.options(name="x").spawn(Scoped, "b", enter)
        await trio.sleep(10)
        assert EVENTS[2:] == ["enter b", "exit b abruptly"]
        await procs.options(name="x").spawn(Worker)
        with pytest.raises(ValueError, match="already has a mesh named 'x'"):
            await procs.options(name="x").spawn(Worker)


async def test_an_actor_can_write_to_its_siblings_as_soon_as_it_is_made():
    async def greet(_):
        await meshcore.current_actor().mesh.cast(Worker.note, rank())

    async with meshcore.open_procs(3) as procs:
        current_simulation().delay(procs[2], 1)
        actors = await procs.spawn(Scoped, "a", greet)
        await trio.sleep(20)
        assert [sorted(log) for log in await actors.call(Worker.read_log)] == [[0, 1, 2]] * 3


async def test_aclose_handles_what_was_sent_and_then_refuses():
    async with meshcore.open_procs(2) as procs:
        actors = await procs.spawn(Scoped, "a", None, record_log)
        await actors[0].cast(Worker.run, lambda _: trio.sleep(60))
        await actors[0].cast(Worker.note, "handled")
        await actors[0].aclose()
        assert EVENTS[2:] == ["handled", "exit a"]
        with pytest.raises(meshcore.ActorDied, match=r"did not run: Scoped\[0\] .* was stopped"):
            await actors[0].call_one(Worker.pid)
        await actors[1].call_one(Worker.run, lambda _: meshcore.current_actor().mesh.aclose())
        await actors.aclose()
        assert EVENTS[4:] == ["exit a"]


async def test_leaving_waits_for_casts_that_actors_send_one_another():
    async def bounce(_, hops):
        await trio.sleep(0.1)
        record(hops)
        if hops:
            await meshcore.current_actor().mesh[hops % 3].cast(Worker.run, bounce, hops - 1)

    async with meshcore.open_procs(3) as procs:
        workers = await procs.spawn(Worker)
        await workers[0].cast(Worker.run, bounce, 20)
    assert list(range(20, -1, -1)) == EVENTS


async def test_casts_that_never_end_get_ten_graces_and_are_then_an_error():
    async def bounce(_):
        await trio.sleep(0.3)
        await meshcore.current_actor().mesh[1 - rank()].cast(Worker.run, bounce)

    with pytest.raises(meshcore.SupervisionError, match=r"still causing more.* run from Worker"):
        async with meshcore.open_procs(2, config=Config(grace=2)) as procs:
            await (await procs.spawn(Worker))[0].cast(Worker.run, bounce)
    assert 20 <= trio.current_time() < 21


async def test_a_task_in_the_nursery_runs_until_the_actor_stops_and_fails_it_by_raising():
    async def tick(limit):
        for _ in range(limit):
            await trio.sleep(1)
        raise OSError("worn out")

    def start(_, limit):
        meshcore.current_actor().nursery.start_soon(tick, limit)

    async with meshcore.open_procs(1) as procs:
        await (await procs.spawn(Worker)).call_one(Worker.run, start, 100)
    assert trio.current_time() == 0
    with pytest.raises(
        meshcore.SupervisionError, match="one of its tasks raised OSError"
    ) as caught:
        async with meshcore.open_procs(1) as procs:
            await (await procs.spawn(Worker)).call_one(Worker.run, start, 2)
            await trio.sleep_forever()
    assert isinstance(caught.value.__cause__, OSError)


async def test_an_error_on_exit_reaches_the_owner():  # G9
    with pytest.raises(meshcore.SupervisionError, match="as it stopped, it raised ZeroDivision"):
        async with meshcore.open_procs(1) as procs:
            await procs.spawn(Scoped, "a", None, lambda _: 1 / 0)


async def test_a_failure_escalates_through_nested_owners():
    with pytest.raises(meshcore.SupervisionError) as caught:
        async with meshcore.open_procs(1) as procs:
            top = await procs.spawn(Owner, Owner, Worker)
            middle = await top.call_one(Worker.run, lambda it: it.inner)
            current_simulation().kill(await middle.call_one(Worker.run, lambda it: it.inner))
            await trio.sleep_forever()
    assert str(caught.value).count("Owner[0]") == 2
    assert str(caught.value).endswith("was killed by SIGKILL")
    assert caught.value.failure.exception.failure.actor == "Owner"


async def test_a_nested_block_gets_less_grace_than_its_parent(caplog):
    with trio.CancelScope() as scope:
        async with meshcore.open_procs(1, config=Config(grace=10)) as procs:
            await procs.spawn(Owner, Scoped, "stuck", None, lambda _: trio.sleep_forever())
            scope.cancel()
    assert trio.current_time() == 4


@pytest.mark.parametrize("in_an_actor", [False, True])
async def test_casts_that_a_cancelled_block_leaves_behind_fail_nothing_outside_it(in_an_actor):
    async def give_up(_=None):
        with trio.move_on_after(1):
            async with meshcore.open_procs(1) as procs:
                worker = await procs.spawn(Worker)
                await worker.cast(Worker.wait)
                current_simulation().pause(worker)  # so it has to be killed
        await trio.sleep(1)
        return "went on"

    async with meshcore.open_procs(1) as procs:
        owner = await procs.spawn(Worker)
        assert (
            await (owner.call_one(Worker.run, give_up) if in_an_actor else give_up()) == "went on"
        )
