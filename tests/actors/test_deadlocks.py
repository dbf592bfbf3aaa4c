"""G6."""

import asyncio

import anyio
import pytest
import trio

import meshcore
from meshcore import Config, DeadlockError
from meshcore._actors.model.messages import Mode, Request
from meshcore._actors.server.streams import StreamWindow
from meshcore._base.address import NodeRef
from meshcore.testing import Faults
from tests.support import Worker, rank

simulated = pytest.mark.simulate(seeds=10, faults=Faults(delay=0.5, reset=0.01))


def next_rank():
    mesh = meshcore.current_actor().mesh
    return mesh[(rank() + 1) % len(mesh)]


async def call_next(_):
    await anyio.sleep(0.5)  # until every rank has its handler running
    return await next_rank().call_one(Worker.echo, "answered")


async def flood_next(_):
    await anyio.sleep(0.5)
    for _ in range(3):
        await next_rank().cast(Worker.note, None)
    return "answered"


async def flush_next(_):
    await anyio.sleep(0.5)
    await next_rank().cast(Worker.note, None)
    await next_rank().flush()
    return "answered"


@simulated
@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize(
    ("handler", "words"),
    [
        (call_next, "to answer echo"),
        (flood_next, "for room to send note"),
        (flush_next, "to handle"),
    ],
)
async def test_a_cycle_raises_in_exactly_one_of_its_handlers(size, handler, words):
    async with meshcore.open_procs(size, config=Config(window=2)) as procs:
        workers = await procs.spawn(Worker)
        await workers.call(Worker.run, lambda _: next_rank().call(Worker.beside, lambda _: None))
        outcomes = await workers.try_call(Worker.run, handler)
    (error,) = [each for each in outcomes if each != "answered"]
    assert isinstance(error, DeadlockError)
    assert sorted(step.split()[0] for step in error.cycle) == [
        f"Worker[{at}]" for at in range(size)
    ]
    assert all(words in step for step in error.cycle)


@simulated
async def test_a_call_that_comes_back_to_its_caller_is_a_cycle():
    async def there(_):
        return await next_rank().call_one(Worker.run, call_next)

    async with meshcore.open_procs(2) as procs:
        with pytest.raises(DeadlockError, match=r"Worker\[0\] waits for Worker\[1\] to answer run"):
            await (await procs.spawn(Worker))[0].call_one(Worker.run, there)


class Plain(meshcore.Actor):
    @meshcore.endpoint
    def recurse(self):
        me = meshcore.current_actor()
        me.portal.run(me.mesh.call_one, Plain.recurse)


@simulated
async def test_a_plain_handler_that_waits_through_its_portal_counts():
    async with meshcore.open_procs(1) as procs:
        with pytest.raises(DeadlockError):
            await (await procs.spawn(Plain)).call_one(Plain.recurse)


async def with_a_deadline(worker):
    with trio.move_on_after(100 + 50 * rank()):
        await call_next(worker)


async def in_another_task(worker):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(call_next, worker)
        await trio.sleep(100)
        nursery.cancel_scope.cancel()


async def to_a_concurrent_endpoint(_):
    await next_rank().call_one(Worker.beside, lambda _: trio.sleep(100))


async def in_a_chain_that_is_only_slow(worker):
    await (call_next(worker) if rank() < 2 else trio.sleep(100))


@simulated
@pytest.mark.parametrize(
    "handler",
    [with_a_deadline, in_another_task, to_a_concurrent_endpoint, in_a_chain_that_is_only_slow],
)
async def test_there_are_no_false_alarms(handler):
    async with meshcore.open_procs(3) as procs:
        assert list(await (await procs.spawn(Worker)).call(Worker.run, handler)) == [None] * 3
    assert trio.current_time() >= 100


@pytest.mark.anyio
async def test_a_cycle_between_real_processes(anyio_backend):
    async def with_asyncios_timeout(worker):
        async with asyncio.timeout(1.5 + rank()):
            return await call_next(worker)

    async with meshcore.open_procs(2) as procs:
        workers = await procs.spawn(Worker)
        outcomes = await workers.try_call(Worker.run, call_next)
        assert {type(each) for each in outcomes} == {DeadlockError, str}
        if anyio_backend == "asyncio":
            outcomes = await workers.try_call(Worker.run, with_asyncios_timeout)
            assert [type(each) for each in outcomes] == [TimeoutError, str]


class Source(Worker):
    @meshcore.endpoint
    async def asking(self, reader):
        if reader is not None:
            yield await reader.call_one(Worker.echo, "answered")
        for _ in range(2):
            await trio.sleep(5)
            yield "item"

    @meshcore.endpoint(concurrent=True)
    async def asking_beside(self, reader):
        yield await reader.call_one(Worker.echo, "answered")

    @meshcore.endpoint
    async def asking_on_rank_0(self, reader):
        async for item in self.asking(None if rank() else reader):
            yield item

    @meshcore.endpoint
    async def count(self, count):
        for number in range(count):
            yield number


async def read_first(_, sources, method):
    async with sources.stream(method, meshcore.current_actor().mesh) as items:
        return (await anext(items))[1]


@simulated
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("method", ["asking", "asking_beside"])
async def test_a_generator_that_calls_its_reader(method, size):
    async with meshcore.open_procs(size) as procs:
        reader, sources = await procs[0].spawn(Worker), await procs.spawn(Source)
        (error,) = await reader.try_call(Worker.run, read_first, sources, method)
    assert isinstance(getattr(error, "errors", {0: error})[0], DeadlockError)


@simulated
async def test_a_reader_that_another_rank_will_feed_is_not_deadlocked():
    async with meshcore.open_procs(2) as procs:
        reader, sources = await procs[0].spawn(Worker), await procs.spawn(Source)
        assert await reader.call_one(Worker.run, read_first, sources, "asking_on_rank_0") == "item"


@simulated
async def test_a_reader_that_calls_the_serial_actor_that_it_is_reading():
    async with meshcore.open_procs(1) as procs:
        source = await procs.spawn(Source)
        async with source.stream_one(Source.count, 5):  # it runs ahead to its end
            assert await source.call_one(Worker.echo, 1) == 1
        async with source.stream_one(Source.count, 100) as numbers:
            await anext(numbers)
            with pytest.raises(DeadlockError, match="waits for the program to read count"):
                await source.call_one(Worker.echo, 1)


@simulated
async def test_an_on_restart_that_calls_an_actor_which_waits_for_the_restart():
    async def restore(failure):
        await trio.sleep(2)
        await driver.call_one(Worker.echo, None)

    async def drive(_, trainer):
        await trio.sleep(1)
        await trainer.call_one(Worker.echo, None)

    with pytest.raises(DeadlockError, match="on_restart waits for"):
        async with meshcore.open_procs(2, on_failure=meshcore.Restart(on_restart=restore)) as procs:
            driver, trainer = await procs[0].spawn(Worker), await procs[1].spawn(Worker)
            await trainer.cast(Worker.fail)
            await driver.call_one(Worker.run, drive, trainer)


def test_a_generator_that_has_just_been_given_room_is_in_no_deadlock():  # G6
    """A probe can find its wait after the ack that ends it, and before its task has had a turn."""
    request = Request(1, 2, "rows", Mode.STREAM, 0, (), 0, "the program", 0, priority=False)
    window = StreamWindow(request, NodeRef("reader", "host", "host", 1))
    for _ in range(16):
        window.sent(1)
    assert [edge.count for edge in window.edges()] == [16]
    window.taken(1)
    assert not list(window.edges())
