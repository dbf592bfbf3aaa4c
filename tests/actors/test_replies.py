"""Calls that do not wait: `start`, `start_one` and `Reply`."""

import pickle
import traceback

import anyio
import numpy
import pytest
import trio

import meshcore
from meshcore import ActorDied, CallError, Config, DeadlockError, SupervisionError, UsageError
from meshcore.testing import Faults, current_simulation
from tests.support import Worker, rank, until

simulated = pytest.mark.simulate(seeds=5, faults=Faults(delay=0.3, longest_delay=0.01))

events = []  # simulated processes share it


@pytest.fixture(autouse=True)
def no_events_yet():
    events.clear()


async def slowly(_, seconds, error=None):
    await trio.sleep(seconds)
    if error:
        raise error
    events.append("handled")
    return seconds


async def keep_a_reply(self, other, *args):
    self.reply = await other.start_one(Worker.beside, slowly, *args)


@pytest.mark.anyio
async def test_calls_start_in_the_order_given_and_are_collected_in_any():  # G3
    async with meshcore.open_procs({"dp": 2}) as procs:
        mesh = await procs.spawn(Worker)
        held = await mesh.start(Worker.beside, lambda self: self.gate.wait())
        notes = [await mesh.start(Worker.note, number) for number in range(5)]
        log = await mesh[1].start_one(Worker.read_log)
        assert await log.result() == [0, 1, 2, 3, 4]
        assert (log.done(), held.done()) == (True, False)
        assert repr(held) == "<Reply of Worker.beside, pending>"
        await mesh.cast(Worker.release)
        for reply in [*reversed(notes), held, held]:
            assert await reply.result() == await mesh.call(Worker.echo, None)
    assert await log.result() == [0, 1, 2, 3, 4]


@pytest.mark.anyio
async def test_the_arguments_are_as_they_were_at_the_start_and_come_back_so():
    returned, array = [], numpy.zeros(1 << 20)

    def spoil(_, array):
        array += 1
        raise ValueError(array.sum())

    async with meshcore.open_procs(1, on_undeliverable=returned.append) as procs:
        mesh = await procs.spawn(Worker)
        await mesh.start(Worker.run, spoil, array=array)
        array += 5
    (message,) = returned
    assert message.exception.args == (1 << 20,) and not message.kwargs["array"].any()


@simulated
async def test_the_result_raises_what_the_call_would_each_time():
    async with meshcore.open_procs(2) as procs:
        mesh = await procs.spawn(Worker)
        all_, one = await mesh.start(Worker.fail, 1), await mesh[0].start_one(Worker.fail)
        depths = []
        for _ in range(3):
            with pytest.raises(CallError, match="bad rank 1") as caught:
                await all_.result()
            assert list(caught.value.errors) == [1]
            with pytest.raises(ValueError, match="bad rank 0") as caught:
                await one.result()
            depths.append(len(traceback.extract_tb(caught.tb)))
        assert len(set(depths)) == 1


@simulated
async def test_the_first_failure_cancels_the_other_ranks_with_nobody_waiting():
    async def one_fails(self):
        if rank():
            await trio.sleep(1)
            raise KeyError
        await self.wait()

    async with meshcore.open_procs(2) as procs:
        mesh = await procs.spawn(Worker)
        reply = await mesh.start(Worker.run, one_fails)
        assert await mesh[0].call_one(Worker.read_log) == ["cancelled"]
        assert reply.done()
        with pytest.raises(CallError, match="KeyError"):
            await reply.result()


@simulated
async def test_cancelling_a_wait_leaves_the_call_and_cancelling_the_reply_ends_it():
    async def waiter(reply):
        with pytest.raises(UsageError, match="was cancelled"):
            await reply.result()

    async with meshcore.open_procs(1) as procs:
        mesh = await procs.spawn(Worker)
        slow = await mesh.start_one(Worker.run, slowly, 5)
        with trio.move_on_after(1):
            await slow.result()
        assert await slow.result() == 5
        slow.cancel()
        assert await slow.result() == 5

        running, queued = await mesh.start(Worker.wait), await mesh.start(Worker.note, "ran")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(waiter, running)
            await trio.sleep(1)
            queued.cancel()
            running.cancel()
        assert running.done() and await mesh.call_one(Worker.read_log) == ["cancelled"]


@simulated
async def test_a_start_that_is_cancelled_while_it_waits_for_room_has_sent_nothing():  # G7
    async with meshcore.open_procs(1, config=Config(window=1)) as procs:
        mesh = await procs.spawn(Worker)
        await mesh.start(Worker.run, slowly, 10)
        await mesh.start(Worker.note, "queued")
        with trio.move_on_after(1) as scope:
            await mesh.start(Worker.note, "withdrawn")
        assert scope.cancelled_caught and await mesh.call_one(Worker.read_log) == ["queued"]


@simulated
@pytest.mark.parametrize("closes", [False, True])
async def test_the_block_and_aclose_wait_for_a_call_and_flush_does_not(closes):
    async with meshcore.open_procs(1) as procs:
        mesh = await procs.spawn(Worker)
        reply = await mesh.start_one(Worker.beside, slowly, 60)
        await mesh.flush()
        assert not reply.done()
        if closes:
            await mesh.aclose()
    assert await reply.result() == 60


@simulated
@pytest.mark.parametrize("how", ["dropped before", "dropped after", "kept", "kept, and late"])
async def test_a_failure_that_nobody_asks_for_fails_the_block(how, caplog):  # G9
    with pytest.raises(SupervisionError, match="nobody asked for its result: KeyError") as caught:
        async with meshcore.open_procs(1) as procs:
            mesh = await procs.spawn(Worker)
            replies = [await mesh.start(Worker.run, slowly, 1, KeyError("k"))]
            if how in ("dropped after", "kept"):
                with trio.move_on_after(0.5):  # which is not to have seen it
                    await replies[0].result()
                await trio.sleep(5)
                events.append("still running")
            if how.startswith("dropped"):
                replies.clear()
                await trio.sleep_forever()
    assert caught.value.__cause__.args == ("k",)
    assert not caplog.records
    assert bool(events) == (how in ("dropped after", "kept"))


@simulated
async def test_a_failure_that_was_seen_or_cancelled_is_not_reported():
    async with meshcore.open_procs(1) as procs:
        mesh = await procs.spawn(Worker)
        seen, unwanted = await mesh.start(Worker.fail), await mesh.start(Worker.fail)
        with pytest.raises(CallError):
            await seen.result()
        await until(unwanted.done)
        unwanted.cancel()
        del seen, unwanted
        await trio.sleep(1)
        assert procs.failure is None


@simulated
async def test_a_task_outside_the_block_that_waits_for_a_failure_is_the_one_to_get_it():
    async def waiter(reply):
        with pytest.raises(KeyError):
            await reply.result()
        events.append("raised")

    async with trio.open_nursery() as nursery:
        async with meshcore.open_procs(1) as procs:
            mesh = await procs.spawn(Worker)
            nursery.start_soon(waiter, await mesh.start_one(Worker.run, slowly, 1, KeyError()))
    assert events == ["raised"]


@simulated
async def test_a_call_to_a_dead_rank_comes_back_with_its_arguments():  # G4
    returned = []
    options = {"on_failure": lambda _: None, "on_undeliverable": returned.append}
    async with meshcore.open_procs(2, **options) as procs:
        mesh = await procs.spawn(Worker)
        await mesh[1].start(Worker.run, slowly, 60)
        await trio.sleep(1)
        current_simulation().kill(procs[1])
        await until(lambda: returned)
        await mesh.start(Worker.note, value=7)
    assert [(it.rank, it.method, it.maybe_ran) for it in returned] == [
        (1, "run", True),
        (1, "note", False),
    ]
    assert returned[1].kwargs == {"value": 7} and isinstance(returned[1].exception, ActorDied)


@simulated
async def test_the_calls_of_a_block_that_raised_are_logged_and_fail_no_outer_block(caplog):
    async with meshcore.open_node() as node:
        with pytest.raises(ZeroDivisionError):
            async with meshcore.open_procs(1) as procs:
                mesh = await procs.spawn(Worker)
                replies = [await mesh.start(Worker.fail), await mesh.start_one(Worker.wait)]
                await until(replies[0].done)
                raise ZeroDivisionError
        with pytest.raises(ActorDied):
            await replies[1].result()
        replies.clear()
        await trio.sleep(1)
        assert node.statistics().casts_dropped == 2
    assert "nobody asked for its result: ValueError: bad rank 0" in caplog.text


class Exiting(Worker):
    async def __aenter__(self):
        pass

    async def __aexit__(self, *exc_info):
        if self.args[0]:
            with pytest.raises(KeyError):
                await self.reply.result()
            events.append("collected")


class Forgiving(Worker):
    def handle_undeliverable_message(self, message):
        events.append(message.exception.args)


@simulated
@pytest.mark.parametrize("cls", [Worker, Exiting])
async def test_a_failure_that_an_actor_never_asks_for_fails_the_block(cls):
    with pytest.raises(SupervisionError, match="nobody asked for its result") as caught:
        async with meshcore.open_procs(2) as procs:
            other, actor = await procs[1].spawn(Worker), await procs[0].spawn(cls)
            await actor.call(Worker.run, keep_a_reply, other, 2, KeyError("k"))
    assert caught.value.__cause__.args == ("k",)


@simulated
async def test_an_actors_calls_are_seen_out_and_it_may_deal_with_their_failures():
    async with meshcore.open_procs(2) as procs:
        other = await procs[1].spawn(Worker)
        for cls, args, error in [
            (Worker, (), None),
            (Forgiving, (), KeyError("k")),
            (Exiting, (True,), KeyError()),
        ]:
            actor = await procs[0].spawn(cls, *args)
            await actor.call(Worker.run, keep_a_reply, other, 2, error)
    assert set(events) == {"handled", ("k",), "collected"}


@simulated
async def test_waiting_for_a_result_can_be_part_of_a_deadlock():  # G6
    async def ask_itself(self):
        reply = await meshcore.current_actor().mesh.start_one(Worker.echo, 1)
        await reply.result()

    async with meshcore.open_procs(1) as procs:
        mesh = await procs.spawn(Worker)
        with pytest.raises(DeadlockError, match="to answer echo"):
            await mesh.call_one(Worker.run, ask_itself)


@simulated
async def test_misuses_are_refused():
    async with meshcore.open_procs(2) as procs:
        mesh = await procs.spawn(Worker)
        with pytest.raises(UsageError, match="start_one is for a mesh of one"):
            await mesh.start_one(Worker.echo, 1)
        reply = await mesh.start(Worker.echo, 1)
        with pytest.raises(TypeError, match="a reply cannot leave its process"):
            pickle.dumps(reply)
        with anyio.CancelScope() as scope:
            scope.cancel()
            await mesh.start(Worker.note, "sent")
        assert await mesh.call(Worker.read_log) == [[], []]
