"""`map`: each result once, each error in its place, and bounded memory."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import itertools
import os
import queue
import random
import signal
import threading

import anyio
import numpy
import pytest
import trio

import meshcore
from meshcore import ActorDied, Config, SerializationError, UsageError
from meshcore._memory.os_pipes import OsPipes
from tests.pools.support import Model, crash, crash_in_simulation, outcomes, replica, simulated
from tests.support import Unloadable, run_program

METHODS = pytest.mark.parametrize("method", [Model.plain, Model.on_the_loop])


async def slowly(items):
    for item in items:
        yield item


@pytest.mark.anyio
async def test_any_source_gives_each_result_once():
    async with meshcore.open_pool(2) as pool:
        models = await pool.spawn(Model)
        for make, ordered, count in itertools.product(
            [list, iter, slowly], [True, False], [0, 3000]
        ):
            async with models.map(Model.plain, make(range(count)), ordered=ordered) as results:
                got = [(each, results.index) async for each in results]
            assert (got if ordered else sorted(got)) == [(n, n) for n in range(count)]
        with pytest.raises(UsageError, match="inside the `with`"):
            await anext(results)


@pytest.mark.anyio
async def test_a_hundred_thousand_items_come_once_and_in_order_through_random_kills():
    chance, got = random.Random(0), []
    async with meshcore.open_pool(3, on_failure=meshcore.Restart(limit=100)) as pool:
        models = await pool.spawn(Model)
        async with models.options(retries=2).map(Model.plain, range(100_000)) as results:
            async for result in results:
                got.append(result)
                if result % 5000 == 2500:
                    with contextlib.suppress(ActorDied):  # it was the last victim
                        os.kill(
                            await chance.choice(list(models)).call_one(Model.pid), signal.SIGKILL
                        )
    assert got == list(range(100_000))


@pytest.mark.anyio
@pytest.mark.parametrize("retries", [0, 2])
@METHODS
async def test_an_item_that_kills_fails_alone_and_no_other_runs_twice(tmp_path, method, retries):
    class Logger(Model):
        @meshcore.endpoint
        def plain(self, number):
            with open(tmp_path / "log", "a") as log:
                log.write(f"{number}\n")
            return crash() if number % 300 == 299 else Point(number)

        @meshcore.endpoint
        async def on_the_loop(self, number):
            return self.plain(number)

    @dataclasses.dataclass
    class Point:
        number: int

    async with meshcore.open_pool(1) as pool:
        models = (await pool.spawn(Logger)).options(retries=retries)
        async with models.map(method.__name__, range(1500)) as results:
            got = await outcomes(results)
    runs = collections.Counter(map(int, (tmp_path / "log").read_text().split()))
    assert len(got) == 1500
    for number, outcome in enumerate(got):
        if number % 300 == 299:
            assert isinstance(outcome, ActorDied) and f"item {number} of the map" in str(outcome)
        else:
            assert outcome == Point(number)
        assert runs[number] == 1 + retries * (number % 300 == 299)


@pytest.mark.anyio
async def test_with_no_journal_a_batch_shares_the_blame_until_it_is_retried(monkeypatch):
    def no_pipe(*_):
        raise OSError("none")

    monkeypatch.setattr(OsPipes, "create", no_pipe)
    items = [*range(700), crash, *range(701, 1000)]
    async with meshcore.open_pool(1) as pool:
        models = await pool.spawn(Model)
        async with models.map(Model.plain, items) as results:
            assert "were there together" in str((await outcomes(results))[700])
        async with models.options(retries=1).map(Model.plain, items) as results:
            got = await outcomes(results)
    assert isinstance(got.pop(700), ActorDied) and got == [*range(700), *range(701, 1000)]


def stop():
    raise StopAsyncIteration


@pytest.mark.anyio
@pytest.mark.parametrize("ordered", [True, False])
async def test_an_error_names_its_item_and_comes_after_the_results_before_it(ordered):
    bad = {
        500: (lambda: 1 / 0, ZeroDivisionError, ""),
        501: (threading.Lock(), SerializationError, "the item cannot be pickled"),
        502: (Unloadable(), SerializationError, "the item cannot be unpickled"),
        600: (threading.Lock, SerializationError, "its result cannot be pickled"),
        601: (Unloadable, SerializationError, "its result cannot be unpickled"),
        700: (stop, RuntimeError, "StopAsyncIteration"),
    }

    def source():
        yield from (bad[n][0] if n in bad else n for n in range(1000))
        raise UsageError("the source")

    async with meshcore.open_pool(2) as pool:
        async with (await pool.spawn(Model)).map(Model.plain, source(), ordered=ordered) as results:
            *got, last = await outcomes(results)
    assert len(got) == 1000 and isinstance(last, UsageError) and "item 1000" in last.__notes__[0]
    errors = [(at, each) for at, each in enumerate(got) if isinstance(each, Exception)]
    for index, (_, kind, words) in bad.items():
        ((at, error),) = [
            (at, it)
            for at, it in errors
            if f"item {index} " in f"{it}{getattr(it, '__notes__', '')}"
        ]
        assert isinstance(error, kind) and words in str(error)
        assert set(range(index)) - set(bad) <= set(got[:at]) or (index == 601 and not ordered)


@pytest.mark.anyio
@pytest.mark.parametrize("size", [4, 100_000])
async def test_either_side_may_reuse_its_buffer(size):  # G11
    class Reuser(meshcore.Actor):
        buffer = None

        @meshcore.endpoint
        def double(self, array):
            self.buffer = numpy.multiply(array, 2, out=self.buffer)
            return self.buffer

    def source():
        array = numpy.zeros(size)
        for number in range(200):
            array[:] = number
            yield array

    async with meshcore.open_pool(2) as pool:
        async with (await pool.spawn(Reuser)).map(Reuser.double, source()) as results:
            got = [each async for each in results]
    assert [set(each) for each in got[::7]] == [{2 * n} for n in range(0, 200, 7)]


seen_before = contextvars.ContextVar("seen_before", default=False)


def set_a_variable():
    before = seen_before.get()
    seen_before.set(True)
    return before


@METHODS
@simulated
async def test_each_item_has_a_context_of_its_own(method):
    async with meshcore.open_pool(1) as pool:
        async with (await pool.spawn(Model)).map(method, [set_a_variable] * 20) as results:
            assert await outcomes(results) == [False] * 20


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.simulate(seeds=2)
async def test_a_slow_replica_costs_a_map_only_its_own_share(ordered):
    async def work():
        await trio.sleep(0.1 if replica() == 0 else 0.01)

    async with meshcore.open_pool(4) as pool:
        models, start = await pool.spawn(Model), trio.current_time()
        async with models.map(Model.on_the_loop, [work] * 1550, ordered=ordered) as results:
            assert len(await outcomes(results)) == 1550
        assert trio.current_time() - start < 5 / 0.9


@pytest.mark.parametrize(
    ("item", "most"),
    [(1, 6 * 256 * 2), (functools.partial(trio.sleep, 1), 34 * 2), (bytes(8 << 20), 20)],
    ids=["quick", "slow", "large"],
)
@pytest.mark.simulate(seeds=1)
async def test_an_endless_source_is_read_only_a_bounded_way_ahead(item, most):  # G7
    def source():
        nonlocal drawn
        while True:
            drawn += 1
            yield item

    drawn = 0
    async with meshcore.open_pool(2) as pool:
        async with (await pool.spawn(Model)).map(Model.on_the_loop, source()) as results:
            for rounds in range(1, 4):
                for _ in range(most):
                    await anext(results)
                await trio.sleep(1000)
                assert 0 < drawn - rounds * most <= most


@pytest.mark.slow
@pytest.mark.timeout(200)
def test_ten_times_the_run_takes_no_more_memory(tmp_path):  # G7
    source = """
        import itertools, os, resource, time, meshcore

        class Echo(meshcore.Actor):
            @meshcore.endpoint
            def echo(self, item): return item
            @meshcore.endpoint
            def peak(self): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

        with meshcore.open_pool(2) as pool:
            echoes, source = pool.spawn(Echo), (os.urandom(500) for _ in itertools.count())
            with echoes.map(Echo.echo, source) as results:
                for count in (100_000, 900_000):
                    for number in range(count):
                        next(results)
                        if number % 20_000 == 0:
                            time.sleep(0.1)
                    print(Echo().peak(), *echoes.call(Echo.peak))
    """
    early, late = (
        line.split() for line in run_program(tmp_path, source, timeout=180)[0].splitlines()
    )
    assert all(int(after) - int(before) < 8_000 for before, after in zip(early, late, strict=True))


def test_a_source_may_block_or_wait_for_the_results_or_be_another_map():
    with meshcore.open_pool(2, config=Config(window=1)) as pool:
        models, feedback = pool.spawn(Model), queue.SimpleQueue()
        feedback.put(0)
        with (
            models.map(Model.plain, iter(feedback.get, 20)) as first,
            models.map(Model.plain, first) as second,
            models.map(Model.plain, (models.call_one(Model.plain, n) for n in second)) as third,
        ):
            for number, result in enumerate(third):
                assert result == number
                feedback.put(result + 1)
        assert result == 19


@simulated
async def test_leaving_cancels_the_rest_and_a_cancelled_read_loses_nothing():
    async with meshcore.open_pool(1) as pool:
        models = await pool.spawn(Model)
        async with models.map(Model.where, [3, 1e6, 1e6]) as results:
            with anyio.move_on_after(1):
                await anext(results)
            assert (await anext(results), results.index) == (0, 0)
        with trio.fail_after(1):
            await pool.resize(0)
        async with models.map(Model.where, itertools.repeat(0)) as results:
            with pytest.raises(ActorDied, match=r"item 0 of the map: .* has no replica"):
                await anext(results)


@pytest.mark.parametrize("retries", [1, 2])
@simulated
async def test_those_that_ran_beside_an_item_that_kills_do_not_fail_with_it(retries):
    async def work(number, _):
        await trio.sleep(0.5 if number == 5 else 1)
        return await crash_in_simulation() if number == 5 else number

    async with meshcore.open_pool(1) as pool:
        models = (await pool.spawn(Model)).options(retries=retries)
        items = [functools.partial(work, number) for number in range(12)]
        async with models.map(Model.beside, items) as results:
            got = await outcomes(results)
    assert isinstance(got.pop(5), ActorDied) and got == [*range(5), *range(6, 12)]


@pytest.mark.anyio
async def test_an_item_for_several_ranks_is_sent_once():
    async with meshcore.open_pool(1, shape=2) as pool:
        async with (await pool.spawn(Model)).map(
            Model.plain, [os.urandom(10_000) for _ in range(100)]
        ) as results:
            assert len(await outcomes(results)) == 100
        assert pool.node.statistics().bytes_sent < 1_200_000


@simulated
async def test_an_item_that_failed_in_one_map_fails_alone_in_the_next():
    async def source():
        for item in (0, lambda: 1 / 0, 2):
            yield item
        raise KeyError

    async with meshcore.open_pool(1) as pool:
        models = await pool.spawn(Model)
        async with (
            models.map(Model.plain, source()) as first,
            models.map(Model.plain, first) as second,
        ):
            assert list(map(type, await outcomes(second))) == [
                int,
                ZeroDivisionError,
                int,
                KeyError,
            ]
            assert second.index == 3


def test_a_block_that_was_not_entered_says_so():
    with pytest.raises(AttributeError, match="no attribute 'spawn'; enter it by `with"):
        meshcore.open_pool(1).spawn(Model)
    with pytest.raises(TypeError, match="enter it by `with"):
        iter(meshcore.open_pool(1))
