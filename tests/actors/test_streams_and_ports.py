import contextlib
import itertools
import os
import signal
import threading

import anyio
import pytest
import trio

import meshcore
import meshcore.testing
from meshcore._delivery.bulk.inbound import InboundBuffers
from tests.support import Unloadable, Worker, rank


class Source(Worker):
    @meshcore.endpoint
    async def numbers(self, count=None, then=None):
        try:
            for number in itertools.islice(itertools.count(), count):
                self.made = number + 1
                yield number
            if then is not None:
                yield then()
        finally:
            self.log.append("closed")

    @meshcore.endpoint
    def plain_numbers(self, count=None, then=None):
        try:
            yield from itertools.islice(itertools.count(), count)
            if then is not None:
                yield then()
        finally:
            self.log.append("closed")


@pytest.mark.one_case
@pytest.mark.anyio
@pytest.mark.parametrize("method", ["numbers", "plain_numbers"])
async def test_streams(method):
    async with meshcore.open_procs(3) as procs:
        sources = (await procs.spawn(Source))[1:]
        async with sources.stream(method, 50) as items:
            seen = [pair async for pair in items]
        for index in range(2):
            assert [item for at, item in seen if at == index] == list(range(50))

        async with sources.stream(method) as items:
            assert (await anext(items))[1] == 0
        assert await sources[0].call_one(Worker.read_log) in (["closed"] * 2, ["closed"])

        for then, error in [
            (lambda: 1 / 0, ZeroDivisionError),
            (threading.Lock, meshcore.SerializationError),
            (Unloadable, meshcore.SerializationError),
        ]:
            seen = []
            with pytest.raises(error):
                async with sources[0].stream_one(method, 3, then) as items:
                    async for item in items:
                        seen.append(item)
            assert seen == [0, 1, 2]

        with pytest.raises(meshcore.CallError, match=r"Source\[2\]: ZeroDivisionError") as caught:
            async with sources.stream(method, 1, lambda: 1 / (rank() - 2)) as items:
                [_ async for _ in items]
        assert list(caught.value.errors) == [1]
        with pytest.raises(meshcore.UsageError, match="async with"):
            await anext(sources.stream(method))
        with pytest.raises(TypeError, match="use stream"):
            await sources.call(method)


@pytest.mark.simulate(seeds=5)
@pytest.mark.parametrize("method", ["numbers", "plain_numbers"])
async def test_leaving_a_stream_closes_its_generator(method):
    async with meshcore.open_procs(1) as procs:
        source = await procs.spawn(Source)
        async with source.stream_one(method) as items:
            await anext(items)
        assert await source.call_one(Worker.read_log) == ["closed"]


@pytest.mark.simulate(seeds=5)
async def test_a_generator_runs_only_so_far_ahead_of_its_consumer():  # G7
    async with meshcore.open_procs(1) as procs:
        source = await procs.spawn(Source)
        async with source.stream_one(Source.numbers) as items:
            for taken in range(0, 30, 10):
                await trio.sleep(1)
                assert await source.call_one(Worker.beside, lambda it: it.made) == taken + 16
                for _ in range(10):
                    await anext(items)


@pytest.mark.anyio
async def test_a_generator_may_yield_inside_a_stream_and_be_resumed_by_another_task():
    async def relay(source):
        async with source.stream_one(Source.numbers) as items:
            async for item in items:
                yield item

    async with meshcore.open_node() as node:
        source = await node.spawn(Source)
        async with contextlib.aclosing(relay(source)) as items:
            async with anyio.create_task_group() as group:
                group.start_soon(lambda: _take(items))
            assert await anext(items) == 1
        assert await source.call_one(Worker.read_log) == ["closed"]


async def _take(items):
    assert await anext(items) == 0


async def produce(_, send, count):
    async with send:
        for number in range(count):
            await send.send((rank(), number))


@pytest.mark.anyio
async def test_a_port_ends_when_every_copy_of_its_send_end_has_gone():
    async def pass_on(_, send, other):
        await other.cast(Worker.run, produce, send, 2)  # and drop this copy without closing it

    async with meshcore.open_procs(2) as procs:
        workers = await procs.spawn(Worker)
        send, receive = meshcore.open_port(1)
        assert isinstance(send, anyio.abc.ObjectSendStream)
        assert isinstance(receive, anyio.abc.ObjectReceiveStream)
        async with send:
            await workers.cast(Worker.run, produce, send, 20)
            await workers[0].cast(Worker.run, pass_on, send, workers[1])
        async with receive:
            items = [item async for item in receive]
        assert [number for at, number in items if at == 0] == list(range(20))
        assert [number for at, number in items if at == 1] == [*range(20), 0, 1]


@pytest.mark.anyio
async def test_a_port_says_what_became_of_its_other_end():  # G6
    async with meshcore.open_procs(1, on_failure=lambda failure: None) as procs:
        worker = await procs.spawn(Worker)
        send, receive = meshcore.open_port(0)
        with pytest.raises(meshcore.SerializationError, match="no loading this"):
            await send.send(Unloadable())
        with pytest.raises(meshcore.SerializationError, match="only the send end"):
            await worker.call_one(Worker.echo, receive)
        await receive.aclose()
        with pytest.raises(anyio.BrokenResourceError, match="was closed"):
            await worker.call_one(Worker.run, produce, send, 1)
        with pytest.raises(anyio.ClosedResourceError):
            await receive.receive()

        send, receive = meshcore.open_port(0)
        del receive
        with pytest.raises(anyio.BrokenResourceError, match="was closed"):
            await send.send(1)
        with pytest.raises(meshcore.SerializationError, match="past 4096 ports"):
            await worker.call_one(Worker.echo, [send.clone() for _ in range(5000)])

        send, receive = meshcore.open_port(0)
        await worker.call_one(Worker.note, send)
        await send.aclose()
        with pytest.raises(anyio.ClosedResourceError):
            await send.send(1)
        os.kill(await worker.call_one(Worker.pid), signal.SIGKILL)
        with pytest.raises(meshcore.ActorDied, match=r"never closed its end.*SIGKILL"):
            await receive.receive()


@pytest.mark.simulate(seeds=20, faults=meshcore.testing.Faults(delay=0.5, reset=0.02))
async def test_a_port_holds_its_capacity_and_is_not_kept_open_by_messages_that_never_ran():  # G7
    async with meshcore.open_procs(2) as procs:
        send, receive = meshcore.open_port(2)
        workers = await procs.spawn(Worker)

        async def fill(worker, send):
            for number in range(5):
                await send.send(number)
                worker.log.append(number)

        async with send:
            await workers[0].cast(Worker.run, fill, send)
            with trio.move_on_after(20):
                await workers[0].call_one(Worker.note, send)  # cancelled in the mailbox
            with pytest.raises(meshcore.SerializationError):
                await workers[1].call_one(Worker.echo, [Unloadable(), send])
            keeper = await procs.spawn(Worker, send)
        assert await workers[0].call_one(Worker.beside, lambda it: it.log) == [0, 1]
        await keeper.call(Worker.run, lambda it: it.args[0][0].aclose())
        assert [item async for item in receive] == [0, 1, 2, 3, 4]


def keep_in_a_cycle(worker, send):
    worker.log.append([worker, send])


async def raise_with(_, send):
    try:
        raise KeyError
    except KeyError as error:
        kept = error  # a cycle through this frame
        raise kept from None


@pytest.mark.one_case
@pytest.mark.anyio
@pytest.mark.parametrize("how", ["raise", "cancel", "fail", "aclose"])
async def test_a_send_end_goes_with_the_handler_or_actor_that_held_it(how):  # G6
    async with meshcore.open_procs(1, on_failure=lambda failure: None) as procs:
        worker = await procs.spawn(Worker)
        send, receive = meshcore.open_port(1)
        async with send:
            if how == "raise":
                await worker.try_call(Worker.run, raise_with, send)
            elif how == "cancel":
                async with anyio.create_task_group() as group:
                    group.start_soon(worker.call, Worker.wait, send)
                    await receive.receive()
                    group.cancel_scope.cancel()
            else:
                await worker.call(Worker.run, keep_in_a_cycle, send)
                await (worker.cast(Worker.fail) if how == "fail" else worker.aclose())
        with pytest.raises(anyio.EndOfStream):
            await receive.receive()


@pytest.mark.simulate(seeds=2)
@pytest.mark.parametrize("error", [meshcore.SerializationError, meshcore.TransferError])
async def test_the_error_of_a_result_does_not_keep_its_ports_open(error, monkeypatch):  # G6
    def fail(_):
        raise meshcore.TransferError("it broke")

    monkeypatch.setattr(InboundBuffers, "take", fail)
    make = Unloadable if error is meshcore.SerializationError else lambda: bytes(1 << 20)
    async with meshcore.open_procs(1) as procs:
        worker = await procs.spawn(Worker)
        send, receive = meshcore.open_port(1)
        async with send:
            (kept,) = await worker.try_call(Worker.run, lambda _, port: (port, make()), send)
        assert isinstance(kept, error)
        with trio.fail_after(1):
            assert [item async for item in receive] == []


@pytest.mark.anyio
async def test_an_endless_quick_stream_starves_neither_of_its_loops():
    class Ticking(Source):
        @meshcore.endpoint(concurrent=True)
        async def tick(self):
            await anyio.sleep(0.001)

    async def read():
        async with source.stream_one(Source.numbers) as items:
            async for number in items:
                assert number == next(expected)

    async with meshcore.open_procs(1) as procs, anyio.create_task_group() as group:
        source, expected = await procs.spawn(Ticking), itertools.count()
        async with source.stream_one(Source.numbers, 3000) as items:
            assert [number async for number in items] == list(range(3000))
        group.start_soon(read)
        for _ in range(50):
            await source.call_one(Ticking.tick)
        group.cancel_scope.cancel()
    assert next(expected) > 16


@pytest.mark.simulate(seeds=12)
@pytest.mark.parametrize("read", [1, 7, 8, 45])
async def test_a_generator_gets_its_whole_window_wherever_its_reader_stops(read):  # G7
    class Watched(Source):
        @meshcore.endpoint(concurrent=True)
        async def how_many(self):
            return self.made

    async with meshcore.open_procs(1) as procs:
        source = await procs.spawn(Watched)
        async with source.stream_one(Source.numbers) as items:
            for _ in range(read):
                await anext(items)
            await trio.sleep(1)
            assert await source.call_one(Watched.how_many) == read + 16
            with trio.CancelScope() as scope:
                scope.cancel()
                await anext(items)
            assert scope.cancelled_caught and await anext(items) == read
