"""Leaving a block normally loses nothing, or says what it lost."""

import threading
import time

import anyio
import pytest
import trio

import meshcore
from meshcore import Config, SupervisionError
from meshcore.testing import Faults
from tests.support import Worker

simulated = pytest.mark.simulate(seeds=5, faults=Faults(delay=0.3, longest_delay=0.01))

events = []  # simulated processes share it


@pytest.fixture(autouse=True)
def no_events_yet():
    events.clear()


class Saver(Worker):
    async def __aenter__(self):
        pass

    async def __aexit__(self, *exc_info):
        name, seconds, *stores = self.args[0]
        await trio.sleep(seconds)
        for store in [*stores, *self.log]:
            await store.call(Worker.echo, name)
        events.append(name)


async def slowly(_, seconds):
    await trio.sleep(seconds)
    events.append("handled")


async def forward(_, to, seconds):
    await to.cast(Worker.run, slowly, seconds)


async def bounce(_, left):
    await trio.sleep(0.1)
    events.append(left)
    if left:
        await meshcore.current_actor().mesh.cast(Worker.run, bounce, left - 1)


def keep_sending(_, send, other, period):
    async def loop():
        while True:
            await getattr(other, send)(Worker.echo, None)
            await trio.sleep(period)

    meshcore.current_actor().nursery.start_soon(loop)


@simulated
async def test_casts_between_actors_are_handled_for_as_long_as_there_is_progress():
    async with meshcore.open_procs(2) as procs:
        sink, stage = await procs[0].spawn(Worker), await procs[1].spawn(Worker)
        for _ in range(40):
            await stage.cast(Worker.run, forward, sink, 4)
    assert events == ["handled"] * 40


@simulated
@pytest.mark.parametrize("since", [None, 1], ids=["just now", "a while ago"])
async def test_so_are_those_whose_sender_has_died(since):
    async with meshcore.open_procs(2, on_failure=lambda _: None) as procs:
        sink, stage = await procs[0].spawn(Worker), await procs[1].spawn(Worker)
        for _ in range(5):
            await stage.call_one(Worker.run, forward, sink, 4)
        await trio.sleep(1)
        meshcore.testing.current_simulation().kill(stage)
        if since:
            await trio.sleep(since)
    assert events == ["handled"] * 5


@simulated
async def test_a_cast_that_is_stuck_is_named():
    with pytest.raises(
        SupervisionError, match=r"none has been handled for twice 5 s.*run from A.* to B"
    ):
        async with meshcore.open_procs(1) as procs:
            a, b = [await procs.options(name=name).spawn(Worker) for name in "AB"]
            await a.cast(Worker.run, forward, b, 1e6)


@simulated
async def test_a_chain_of_casts_runs_to_its_end():
    async with meshcore.open_procs(1) as procs:
        await (await procs.spawn(Worker)).cast(Worker.run, bounce, 130)
    assert events == list(range(130, -1, -1))


@simulated
@pytest.mark.parametrize("send", ["cast", "call"])
async def test_tasks_that_send_for_ever_neither_hold_the_block_nor_lose_a_cast(send):
    async with meshcore.open_procs(2, config=Config(grace=1)) as procs:
        pair = await procs.spawn(Saver, "saved", 0.5)
        for rank in (0, 1):
            await pair[rank].call_one(Worker.run, keep_sending, send, pair[1 - rank], 0.01)
    assert events == ["saved"] * 2


@simulated
async def test_exits_run_side_by_side():
    async with meshcore.open_procs(2) as procs:
        for index in range(6):
            await procs[index % 2].spawn(Saver, index, 4)
        began = trio.current_time()
    assert sorted(events) == list(range(6)) and trio.current_time() - began < 5


@simulated
async def test_an_exit_can_use_the_actors_that_it_was_given_and_each_has_a_whole_grace():
    async with meshcore.open_procs(3) as procs:
        store = await procs[0].spawn(Saver, "store", 4)
        cache = await procs[1].spawn(Saver, "cache", 4, store)
        front = await procs[2].spawn(Saver, "front", 4)
        await front.call_one(Worker.note, cache)
    assert events == ["front", "cache", "store"]


@simulated
@pytest.mark.parametrize("policy", [None, events.append, meshcore.Restart()])
async def test_an_exit_that_is_cut_short_is_an_error_whatever_the_policy(policy):
    with pytest.raises(SupervisionError, match=r"Saver\[0\].* did not finish its exit within 5 s"):
        async with meshcore.open_procs(1, on_failure=policy) as procs:
            await procs.spawn(Saver, "late", 6)


@simulated
async def test_so_it_is_after_aclose_and_on_a_node():
    with pytest.raises(SupervisionError, match="did not finish its exit"):
        async with meshcore.open_node() as node:
            await (await node.spawn(Saver, "late", 6)).aclose()


@simulated
async def test_an_exit_whose_call_fails_is_an_error():
    with pytest.raises(SupervisionError, match="as it stopped, it raised CallError"):
        async with meshcore.open_procs(1) as procs:
            store = await procs.spawn(Worker)
            await procs.spawn(Saver, "unsaved", 0, store)
            await store.aclose()


@simulated
async def test_nested_blocks_whose_actors_call_each_other_end_cleanly():
    async with meshcore.open_procs(1) as outer, meshcore.open_procs(1) as inner:
        first, second = await outer.spawn(Saver, "outer", 0), await inner.spawn(Saver, "inner", 3)
        await first.call_one(Worker.run, keep_sending, "call", second, 0.05)
        await second.call_one(Worker.run, keep_sending, "call", first, 0.05)
        await first.call_one(Worker.run, keep_sending, "call", first, 0.05)
    assert events == ["inner", "outer"]


@simulated
async def test_but_a_task_that_has_lost_its_peer_fails_a_block_that_goes_on():
    with pytest.raises(SupervisionError, match="one of its tasks raised"):
        async with meshcore.open_procs(1) as outer:
            async with meshcore.open_procs(1) as inner:
                first, second = await outer.spawn(Worker), await inner.spawn(Worker)
                await first.call_one(Worker.run, keep_sending, "call", second, 0.05)
            await trio.sleep(5)


class Forwarder(Saver):
    """Its handler only leaves work for its task."""

    async def __aenter__(self):
        async def forward_all():
            async for _ in receive:
                await self.args[1]["to"].cast(Worker.run, slowly, 0.1)

        self.queue, receive = trio.open_memory_channel(100)
        meshcore.current_actor().nursery.start_soon(forward_all)

    @meshcore.endpoint
    async def echo(self, value):
        await trio.sleep(0.1)
        await self.queue.send(value)


class Flusher(Saver):
    async def __aexit__(self, *exc_info):
        await self.args[0][0]()


@simulated
async def test_an_exit_may_leave_work_for_an_older_actors_task():
    async with meshcore.open_procs(3) as procs:
        forwarder = await procs[1].spawn(Forwarder, "last", 0, to=await procs[0].spawn(Worker))
        await procs[2].spawn(Saver, "first", 0, forwarder)
    assert events == ["first", "handled", "last"]


@simulated
async def test_an_exits_casts_are_handled_for_as_long_as_there_is_progress():
    async def flush():
        for _ in range(30):
            await sink.cast(Worker.run, slowly, 1)

    async with meshcore.open_procs(2) as procs:
        sink = await procs[0].spawn(Saver, "sink", 4)
        await procs[1].spawn(Flusher, flush)
    assert events == ["handled"] * 30 + ["sink"]


@simulated
async def test_an_exit_can_use_the_port_of_an_older_actor():
    def open_port(actor):
        send, actor.receive = meshcore.open_port(1)
        return send

    async def report():
        await trio.sleep(1)
        await port.send(None)
        events.append("sent")

    async with meshcore.open_procs(2) as procs:
        port = await (await procs[0].spawn(Saver, "older", 0)).call_one(Worker.run, open_port)
        await procs[1].spawn(Flusher, report)
    assert events == ["sent", "older"]


@simulated
async def test_a_cast_that_an_exit_on_a_node_loses_is_an_error():
    with pytest.raises(SupervisionError, match=r"the cast of echo .* was not handled"):
        async with meshcore.open_node() as node:
            sink = await node.spawn(Worker)
            await node.spawn(Flusher, lambda: sink.cast(Worker.echo, None))
            await sink.aclose()


@simulated
async def test_a_pipeline_from_an_outer_block_to_an_inner_one_is_finished():
    async def pass_on(_, to):
        await to.call(Worker.run, slowly, 3)

    async with meshcore.open_procs(1) as outer, meshcore.open_procs(1) as inner:
        first, second = await outer.spawn(Worker), await inner.spawn(Worker)
        for _ in range(5):
            await first.cast(Worker.run, pass_on, second)
    assert events == ["handled"] * 5


@simulated
async def test_a_task_that_calls_an_inner_block_takes_no_other_task_down_with_it():
    async with meshcore.open_procs(2) as outer:
        forwarder = await outer[0].spawn(Forwarder, "end", 0, to=await outer[0].spawn(Worker))
        driver = await outer[1].spawn(Worker)

        async def drive(_):
            await trio.sleep(1)
            await forwarder.cast(Forwarder.echo, None)

        async with meshcore.open_procs(1) as inner:
            await forwarder.call(Worker.run, keep_sending, "call", await inner.spawn(Worker), 0.01)
            for _ in range(3):
                await driver.cast(Worker.run, drive)
    assert events == ["handled"] * 3 + ["end"]


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_worker_that_has_to_be_killed_is_an_error():
    def start_a_thread(_):
        threading.Thread(target=time.sleep, args=(60,), daemon=False).start()

    with pytest.raises(SupervisionError, match=r"worker\[0\].* was killed at the end of its block"):
        async with meshcore.open_procs(1, config=Config(grace=0.1)) as procs:
            await (await procs.spawn(Worker)).call_one(Worker.run, start_a_thread)


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_unless_it_is_stuck_in_a_call_that_was_given_up(caplog):
    async def block(_, started):
        await started.send(None)
        time.sleep(60)

    config = Config(grace=0.1)
    async with meshcore.open_procs(1, config=config) as procs, meshcore.open_port(1) as ends:
        worker = await procs.spawn(Worker)
        async with anyio.create_task_group() as group:
            group.start_soon(worker.call_one, Worker.run, block, ends[0])
            await ends[1].receive()
            await anyio.sleep(0.5)
            group.cancel_scope.cancel()
    assert "killing the workers" in caplog.text


@pytest.mark.simulate(seeds=1)
async def test_a_long_chain_of_exits_runs_from_the_newest_to_the_oldest():
    """Working out this order once took minutes."""
    async with meshcore.open_procs(2) as procs:
        older = []
        for index in range(200):
            older = [await procs[index % 2].spawn(Saver, index, 0, *older)]
    assert events == list(reversed(range(200)))


def compute(seconds):
    """The loop does nothing else meanwhile."""
    trio.lowlevel.current_clock().jump(seconds)
    events.append("computed")


class SlowToCancel(Worker):
    def __init__(self):
        meshcore.current_actor().nursery.start_soon(self.wait)

    async def wait(self):
        try:
            await trio.sleep_forever()
        finally:
            compute(0.01)


class SlowToExit(Worker):
    async def __aenter__(self):
        pass

    async def __aexit__(self, *exc_info):
        compute(0.01)
        await trio.lowlevel.checkpoint()


@pytest.mark.slow
@pytest.mark.simulate(seeds=1)
@pytest.mark.parametrize("cls, count", [(SlowToCancel, 800), (SlowToExit, 1500)])
async def test_a_crowd_of_actors_in_one_process_do_not_use_up_each_others_graces(
    cls, count, caplog
):
    async with meshcore.open_procs(1) as procs:
        for _ in range(count):
            await procs.spawn(cls)
    assert len(events) == count and not caplog.records


@pytest.mark.simulate(seeds=3)
async def test_the_tasks_of_a_crowd_are_cancelled_together_so_none_sees_another_end():
    def consume(_):
        async def receive_one():
            await receive.receive()

        send, receive = meshcore.open_port(1)
        meshcore.current_actor().nursery.start_soon(receive_one)
        return send

    def produce(_, send):
        async def hold():
            async with send:
                try:
                    await trio.sleep_forever()
                finally:
                    events.append("cancelled")

        meshcore.current_actor().nursery.start_soon(hold)

    async with meshcore.open_procs(1) as procs:
        producer, *_, consumer = [await procs.spawn(Worker) for _ in range(200)]
        await producer.call_one(Worker.run, produce, await consumer.call_one(Worker.run, consume))
        await trio.sleep(1)
    assert events == ["cancelled"]
