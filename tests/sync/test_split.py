import itertools
import threading

import anyio
import numpy as np
import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

import meshcore
from meshcore.sync import BarrierBroken, BarrierTimeout, open_split
from meshcore.sync._assignment import Assignment
from meshcore.testing import Faults, current_simulation
from tests.support import Worker, moved, rank

simulated = pytest.mark.simulate(
    seeds=6, faults=Faults(delay=0.3, longest_delay=0.002, reset=0.002)
)
either_way = pytest.mark.parametrize("equal", [True, False])


def numbered(count):
    return lambda epoch: ((epoch, number) for number in range(count))


async def consume(_, shards, pause=0, stop_at=None, fail_at=None):
    """One epoch's items. `pause` and the rest are for rank 0."""
    items = []
    async with shards[rank()].epoch() as batches:
        async for item in batches:
            assert item[0] == batches.epoch
            items.append(item)
            if rank() == 0 and len(items) == fail_at:
                raise ZeroDivisionError("bad batch")
            if rank() == 0 and len(items) == stop_at:
                break
            await anyio.sleep(pause if rank() == 0 else 0.01)
    return items, batches.dropped


def all_of(results):
    return sorted(item for items, _ in results for item in items)


async def async_source(epoch):
    for item in numbered(32)(epoch):
        await anyio.sleep(0.001)
        yield item


async def awaited_source(epoch):
    return list(numbered(32)(epoch))


@simulated
@either_way
@pytest.mark.parametrize(
    ("source", "prefetch"), [(numbered(32), 1), (async_source, 3), (awaited_source, None)]
)
async def test_each_item_goes_to_one_consumer_in_its_own_epoch(equal, source, prefetch):
    options = {"equal": equal, "prefetch": prefetch, "start_epoch": 5}
    async with meshcore.open_procs(3) as procs, open_split(source, 3, **options) as shards:
        mesh = await procs.spawn(Worker)
        for epoch in (5, 6):
            results = await mesh.call(Worker.run, consume, shards, 1)
            assert all_of(results) == list(numbered(30 if equal else 32)(epoch))
            counts = [(len(items), dropped) for items, dropped in results]
            assert counts == [(10, 2)] * 3 if equal else counts[0][0] <= 2


@simulated
@either_way
@pytest.mark.parametrize("prefetch", [1, 4])
async def test_the_source_runs_no_further_ahead_than_prefetch_and_is_closed(equal, prefetch):  # G7
    drawn, used, closed = [], [], []

    def endless(epoch):
        try:
            for number in itertools.count():
                drawn.append(number)
                assert len(drawn) - len(used) <= 2 * prefetch + 2
                yield number
        finally:
            closed.append(epoch)

    async def take(shard, pause):
        async with shard.epoch() as batches:
            for _ in range(20):
                used.append(await anext(batches))
                await trio.sleep(pause)

    async with (
        meshcore.open_node(),
        open_split(endless, 2, equal=equal, prefetch=prefetch) as shards,
    ):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(take, shards[0], 1)
            nursery.start_soon(take, shards[1], 1 if equal else 0)
        await trio.sleep(1)
        assert closed == [0] and len(set(used)) == 40


@simulated
@either_way
async def test_a_consumer_that_breaks_out_early_blocks_nobody(equal):
    async with meshcore.open_procs(3) as procs, open_split(numbered(90), 3, equal=equal) as shards:
        mesh = await procs.spawn(Worker)
        results = await mesh.call(Worker.run, consume, shards, stop_at=2)
        assert len(set(all_of(results))) == (62 if equal else 90)
        assert all_of(await mesh.call(Worker.run, consume, shards)) == list(numbered(90)(1))


@simulated
@either_way
@pytest.mark.parametrize("where", ["made", "iterated", "first item", "midway", "async"])
async def test_an_error_from_the_source_reaches_every_consumer_once(equal, where):  # G6
    def items(epoch):
        yield from numbered(0 if where == "first item" else 9)(epoch)
        raise OSError("disk gone")

    async def async_items(epoch):
        for item in items(epoch):
            yield item

    def source(epoch):
        if epoch == 1:
            return numbered(9)(epoch)
        if where == "made":
            raise OSError("disk gone")
        return 7 if where == "iterated" else (async_items if where == "async" else items)(epoch)

    async with meshcore.open_procs(3) as procs, open_split(source, 3, equal=equal) as shards:
        mesh = await procs.spawn(Worker)
        for error in await mesh.try_call(Worker.run, consume, shards):
            cause = TypeError if where == "iterated" else OSError
            assert type(error) is BarrierBroken and type(error.__cause__) is cause
            assert f"raised {cause.__name__}" in str(error) and "epoch 0" in str(error)
        assert all_of(await mesh.call(Worker.run, consume, shards)) == list(numbered(9)(1))


@simulated
@either_way
@pytest.mark.parametrize("count", [6, 600], ids=["at the next start", "in this epoch"])
@pytest.mark.parametrize("how", ["raises", "is killed", "is cancelled", "fails"])
async def test_a_consumer_that_fails_gives_each_other_one_error(equal, count, how):  # G6
    async def first(_, shards):
        with trio.move_on_after(1 if how == "is cancelled" else 99):
            async with shards[0].epoch():
                await trio.sleep(1 if how == "raises" else 99)
                raise ZeroDivisionError("bad batch")

    async def until_an_error(_, shards):
        for _ in range(2):
            await consume(None, shards)

    async def kill():
        await trio.sleep(1)
        if how == "fails":
            await mesh[0].cast(Worker.beside, lambda _: {}["oops"])
        elif how == "is killed":
            current_simulation().kill(mesh[0])

    async with (
        meshcore.open_procs(3, on_failure=meshcore.Restart()) as procs,
        open_split(numbered(count), 3, equal=equal) as shards,
    ):
        mesh = await procs.spawn(Worker)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(mesh[0].try_call, Worker.run, first, shards)
            nursery.start_soon(kill)
            errors = await mesh[1:].try_call(Worker.run, until_an_error, shards)
        causes = {"raises": "bad batch", "is killed": "SIGKILL", "fails": "KeyError: 'oops'"}
        cause = causes.get(how, "cancelled")
        for error in errors:
            assert "epoch 0 is broken: rank 0, Worker[0]" in str(error) and cause in str(error)
        assert trio.current_time() < 3
        assert all_of(await mesh.call(Worker.run, consume, shards)) == list(numbered(count)(1))


@simulated
@either_way
async def test_cancelling_a_wait_for_an_item_loses_none(equal):
    async def slow(epoch):
        for number in range(30):
            await trio.sleep(0.01)
            yield number

    async with (
        meshcore.open_procs(1) as procs,
        open_split(slow, 1, equal=equal, proc=procs) as (shard,),
    ):
        async with shard.epoch() as batches:
            items = []
            while len(items) < 30:
                with trio.move_on_after(0.003):
                    items.append(await anext(batches))
        assert items == list(range(30))


@simulated
async def test_a_missing_consumer_is_named_and_uses_up_no_epoch():  # G5
    async with meshcore.open_procs(2) as procs, open_split(numbered(4), 2) as shards:
        mesh = await procs.spawn(Worker)
        for one in mesh:
            with pytest.raises(
                BarrierTimeout, match="epoch 0 has 1 of 2 ranks after 60 s; missing: 1"
            ):
                await one.call_one(Worker.run, consume, shards)
        assert all_of(await mesh.call(Worker.run, consume, shards)) == list(numbered(4)(0))


@simulated
async def test_misuse_is_named_and_disturbs_no_epoch():
    async with meshcore.open_node(), open_split(lambda _: [1, threading.Lock()], 1) as (shard,):
        async with shard.epoch() as batches:
            with pytest.raises(meshcore.UsageError, match="rank 0 is still inside epoch 0"):
                async with shard.epoch():
                    pass
            assert await anext(batches) == 1
            with pytest.raises(meshcore.SerializationError, match="lock"):
                await anext(batches)
        for outside in (batches, shard.epoch()):
            with pytest.raises(meshcore.UsageError, match="inside `async with"):
                await anext(outside)
    with pytest.raises(TypeError, match="lambda epoch: items"):
        open_split([1], 1)
    with pytest.raises(ValueError, match="prefetch must be"):
        open_split(range, 1, prefetch=0)


class Trainer(meshcore.Actor):
    @meshcore.endpoint
    def train(self, shard):
        portal = meshcore.current_actor().portal
        with portal.wrap(shard.epoch()) as batches:
            return [int(batch[0]) for batch in portal.iterate(batches)]


@pytest.mark.anyio
async def test_a_blocking_source_feeds_blocking_trainers_while_the_loop_turns():
    may_go_on = threading.Semaphore(0)

    def source(epoch):
        for number in range(7):
            assert may_go_on.acquire(timeout=20)  # which only the loop can bring about
            yield np.full(100_000, 10 * epoch + number)

    async def turn():
        while True:
            await anyio.sleep(0.01)
            may_go_on.release()

    async with (
        meshcore.open_procs(2) as procs,
        open_split(source, 2, equal=True) as shards,
        anyio.create_task_group() as group,
    ):
        trainers = await procs.spawn(Trainer)
        group.start_soon(turn)
        assert list(await trainers.scatter(Trainer.train, shards)) == [[0, 2, 4], [1, 3, 5]]
        assert list(await trainers.scatter(Trainer.train, shards)) == [[10, 12, 14], [11, 13, 15]]
        assert moved(procs.node) == {"shm": 12 * 800_000}
        group.cancel_scope.cancel()


@pytest.mark.simulate(seeds=3)
async def test_by_default_it_draws_far_ahead_of_a_fast_consumer_and_not_of_a_slow_one():  # G7
    drawn, ahead = [], []

    def source(epoch):
        return (drawn.append(number) for number in itertools.count())

    async with meshcore.open_node(), open_split(source, 1, equal=True) as (shard,):
        async with shard.epoch() as batches:
            for pause in (0, 1, 0):
                for _ in range(1000):
                    await anext(batches)
                    await trio.sleep(pause)
                await trio.testing.wait_all_tasks_blocked()
                ahead.append(len(drawn) - 1000 * (len(ahead) + 1))
    assert ahead[1] <= 4 and 100 < ahead[0] <= 256 and 100 < ahead[2] <= 256


@simulated
async def test_an_item_that_a_consumer_leaves_without_goes_to_another():  # G2
    closed = []

    async def late(epoch):
        try:
            await trio.sleep(2)
            for number in itertools.count():
                yield number
        finally:
            await trio.sleep(1)
            closed.append(epoch)

    async def give_up(shard):
        async with shard.epoch() as batches:
            with trio.move_on_after(1):
                await anext(batches)
            await trio.sleep(2)

    async with meshcore.open_node():
        async with open_split(late, 2) as shards, trio.open_nursery() as nursery:
            nursery.start_soon(give_up, shards[0])
            async with shards[1].epoch() as batches:
                await trio.sleep(5)
                assert [await anext(batches) for _ in range(3)] == [0, 1, 2]
        assert closed == [0]


@pytest.mark.simulate(seeds=2)
@either_way
@pytest.mark.parametrize("size", [2, 40_000])
@pytest.mark.parametrize("is_async", [False, True])
async def test_an_item_is_the_value_that_it_had_when_it_was_yielded(equal, size, is_async):
    def refilling(epoch):
        item = {"numbers": np.empty(size, "i8")}
        for number in range(12):
            item["numbers"][:] = item["number"] = number
            yield item

    async def refilling_async(epoch):
        for item in refilling(epoch):
            yield item

    async def read(_, shards):
        async with shards[rank()].epoch() as batches:
            return [(item["number"], *np.unique(item["numbers"])) async for item in batches]

    source = refilling_async if is_async else refilling
    async with meshcore.open_procs(2) as procs, open_split(source, 2, equal=equal) as shards:
        seen = await (await procs.spawn(Worker)).call(Worker.run, read, shards)
    assert sorted(pair for pairs in seen for pair in pairs) == [(n, n) for n in range(12)]


@pytest.mark.simulate(seeds=2)
async def test_items_that_travel_together_each_keep_their_own_port():
    async def answer(_, shards):
        async with shards[0].epoch() as batches:
            async for number, port in batches:
                await port.send(number)

    async with meshcore.open_procs(1) as procs:
        ports = [meshcore.open_port(1) for _ in range(4)]
        items = [(number, send) for number, (send, _) in enumerate(ports)]
        async with open_split(lambda epoch: items, 1, equal=True) as shards:
            await (await procs.spawn(Worker)).call(Worker.run, answer, shards)
        assert [await receive.receive() for _, receive in ports] == [0, 1, 2, 3]


@simulated
@pytest.mark.parametrize(("pause", "is_batched"), [(0, True), (0.01, False)])
async def test_only_a_quick_consumer_takes_several_items_at_a_time(monkeypatch, pause, is_batched):
    def take(deal, rank, most, real=Assignment.take):
        counts.append(len(items := real(deal, rank, most)))
        return items

    counts = []
    monkeypatch.setattr(Assignment, "take", take)
    async with meshcore.open_node(), open_split(lambda _: range(600), 1) as (shard,):
        async with shard.epoch() as batches:
            assert [await trio.sleep(pause) or item async for item in batches] == list(range(600))
    assert max(counts) > 16 if is_batched else max(counts) == 1


@simulated
@pytest.mark.parametrize("how", ["stalls", "leaves", "gives up a wait"])
async def test_what_a_quick_consumer_has_not_used_goes_to_the_others(how):  # G2
    async def first(shard):
        async with shard.epoch() as batches:
            seen.extend([await anext(batches) for _ in range(200)])
            if how == "gives up a wait":
                while batches._items:
                    seen.append(await anext(batches))
                batches._ask()
            assert batches._items or batches._pull, "this test needs it to have spares"
            stopped.set()
            if how != "leaves":
                await ended.wait()
                assert [item async for item in batches] == []

    seen, stopped, ended = [], trio.Event(), trio.Event()
    async with meshcore.open_node(), open_split(lambda _: range(1000), 2, prefetch=150) as shards:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(first, shards[0])
            async with shards[1].epoch() as batches:
                await stopped.wait()
                seen.extend([item async for item in batches])
            ended.set()
    assert sorted(seen) == list(range(1000))


@given(st.integers(2, 6), st.integers(0, 400), st.integers(1, 64), st.randoms())
def test_consumers_that_go_in_step_never_wait_for_each_others_spares(size, count, window, chance):
    """One that blocks its loop until the others have taken their step could not give them back."""
    deal = Assignment(dict.fromkeys(range(size)), window, equal=False)
    source, held, used = iter(range(count)), [0] * size, [0] * size
    going = list(range(size))
    while going:
        chance.shuffle(going)
        for who in list(going):
            if not held[who]:
                deal.take_back(who, used[who])
                while not (items := deal.take(who, chance.randint(1, window))):
                    if deal.is_over:
                        break
                    drawn = list(itertools.islice(source, room := deal.room()))
                    assert room > 0
                    deal.is_over = len(drawn) < room
                    for item in drawn:
                        deal.put(item)
                held[who] = len(items)
            if held[who]:
                held[who], used[who] = held[who] - 1, used[who] + 1
            else:
                assert not deal.has_more_for(who)
                going.remove(who)
    assert sum(used) == count


@simulated
async def test_an_item_that_cannot_be_sent_takes_no_others_with_it():
    seen, items = [], [*range(300), threading.Lock(), *range(300)]
    async with meshcore.open_node(), open_split(lambda _: items, 1) as (shard,):
        with pytest.raises(meshcore.SerializationError, match="lock"):
            async with shard.epoch() as batches:
                while True:
                    seen.append(await anext(batches))
    assert seen == items[:300]
