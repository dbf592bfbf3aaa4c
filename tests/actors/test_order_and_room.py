"""G3 and G7, over many schedules."""

import pytest
import trio

import meshcore
import meshcore.testing
from meshcore import Config
from tests.support import Worker

pytestmark = pytest.mark.simulate(seeds=10)


class Mixed(Worker):
    @meshcore.endpoint(concurrent=True)
    async def overlapping(self, value):
        self.log.append(value)
        await trio.sleep(1)

    @meshcore.endpoint(concurrent=2)
    async def two_at_a_time(self, value):
        self.log.append(value)
        await trio.sleep(1)

    @meshcore.endpoint
    def plain(self, value):
        self.log.append(value)


async def count_sent(mesh, *values, method=Worker.note):
    """How many casts go through before the sender has to wait."""
    sent = 0
    with trio.move_on_after(60):
        for value in values:
            await mesh.cast(method, value)
            sent += 1
    return sent


async def test_one_senders_messages_start_in_order_whatever_their_endpoints():
    async with meshcore.open_procs(1) as procs:
        actor = await procs.spawn(Mixed)
        methods = [
            "note",
            "overlapping",
            "overlapping",
            "plain",
            "overlapping",
            "two_at_a_time",
        ] * 5
        for number, method in enumerate(methods):
            await actor.cast(method, number)
        assert await actor.call_one(Worker.read_log) == list(range(len(methods)))


@pytest.mark.parametrize(("method", "seconds"), [("overlapping", 1), ("two_at_a_time", 3)])
async def test_concurrent_endpoints_overlap_up_to_their_limit(method, seconds):
    async with meshcore.open_procs(1) as procs:
        actor = await procs.spawn(Mixed)
        await actor.cast(Worker.wait)
        async with trio.open_nursery() as nursery:
            for number in range(6):
                nursery.start_soon(actor.call_one, method, number)
        assert trio.current_time() == seconds
        await actor.cast(Worker.release)


async def test_serial_handlers_do_not_overlap():
    async with meshcore.open_procs(1) as procs:
        worker = await procs.spawn(Worker)
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(worker.call_one, Worker.run, lambda _: trio.sleep(1))
        assert trio.current_time() == 4


async def test_room_comes_back_when_a_handler_starts_and_a_cancelled_send_sent_nothing():
    async with meshcore.open_procs(2, config=Config(window=3)) as procs:
        workers = await procs.spawn(Worker)
        await workers[0].cast(Worker.run, lambda _: trio.sleep(100))
        assert await count_sent(workers, *range(9)) == 3
        assert await count_sent(workers[1], *"abcdefg") == 7  # a slow actor holds up no other
        assert list(await workers.call(Worker.read_log)) == [[0, 1, 2], [0, 1, 2, *"abcdefg"]]


async def test_the_window_counts_bytes_and_an_empty_one_admits_any_size():
    async with meshcore.open_procs(1, config=Config(window_bytes=1000)) as procs:
        worker = await procs.spawn(Worker)
        await worker.cast(Worker.run, lambda _: trio.sleep(100))
        assert await count_sent(worker, bytes(10**6), b"") == 1
        await worker.flush()
        await worker.cast(Worker.run, lambda _: trio.sleep(100))
        assert await count_sent(worker, *[bytes(400)] * 5) == 2


async def test_a_full_window_holds_up_no_other_sender_actor_reply_or_cancellation():
    async with meshcore.open_procs(2, config=Config(window=1)) as procs:
        slow, other = await procs[0].spawn(Worker), await procs.spawn(Worker)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(slow.call_one, Worker.wait)
            await trio.sleep(1)
            assert await count_sent(slow, 1, 2) == 1
            assert await other[0].call_one(Worker.echo, 1) == 1
            assert (
                await other[1].call_one("run", lambda _: slow.call_one("beside", lambda _: 2)) == 2
            )
            nursery.cancel_scope.cancel()
        assert await slow.call_one(Worker.read_log) == ["cancelled", 1]


async def test_flush_waits_for_earlier_casts_to_its_own_ranks_only():
    async with meshcore.open_procs(2) as procs:
        workers = await procs.spawn(Worker)
        await workers[0].cast(Worker.run, lambda _: trio.sleep(5))
        await workers[1].cast(Worker.run, lambda _: trio.sleep(50))
        assert trio.current_time() == 0
        await workers[0].flush()
        assert trio.current_time() == 5
    assert trio.current_time() == 50


async def test_a_cast_returns_only_once_the_network_has_taken_it():
    async with meshcore.open_procs(1) as procs:
        worker = await procs.spawn(Worker)
        meshcore.testing.current_simulation().pause(worker, 9)
        await worker.cast(Worker.note, b"small")
        assert trio.current_time() == 0
        await worker.cast(Worker.note, bytes(200_000))
        assert trio.current_time() == 9
