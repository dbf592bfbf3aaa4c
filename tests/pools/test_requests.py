"""Calls, streams and keys on a pool: where they go, and where they wait."""

import collections
import gc
import pickle
import weakref

import numpy
import pytest
import trio

import meshcore
from meshcore import ActorDied, CallError, Config, DeadlockError, SupervisionError, UsageError
from meshcore.launch import Local
from meshcore.testing import current_simulation
from tests.pools.support import Model, crash_in_simulation, replica, simulated
from tests.support import Worker, run_program, until


@pytest.mark.anyio
async def test_each_way_of_calling_reaches_the_replicas():
    async def three():
        for number in range(3):
            yield number

    async with meshcore.open_pool(2) as pool:
        models = await pool.spawn(Model, 1, a=2)
        assert (len(pool), len(models), [len(each) for each in models]) == (2, 2, [1, 1])
        assert await models.call(Model.run, lambda self: self.args) == [((1,), {"a": 2})] * 2
        assert [await models.call_one(Model.where) for _ in range(4)] == [0, 1, 0, 1]
        assert await models[-1].call_one(Model.where) == 1
        assert await (await models.start_one(Model.plain, item=5)).result() == 5
        async with models.stream_one(Model.items, three) as items:
            assert [each async for each in items] == [0, 1, 2]
        with pytest.raises(ValueError, match="bad rank 0"):
            await models.call_one(Model.fail)
        with pytest.raises(CallError, match=r"fail failed on Model\[replica=0\] and 1 more"):
            await models.call(Model.fail)
        copy = pickle.loads(pickle.dumps(models))
        assert copy == models != models.options(retries=1) and await copy.call(Model.where) == [
            0,
            1,
        ]


def test_the_blocking_form_has_it_all():
    with meshcore.open_pool(1) as pool:
        models = pool.spawn(Model)
        pool.resize(2)
        pool.restart()
        assert isinstance(models.options(key=1), meshcore.blocking.ActorPool)
        assert models.call(Model.where) == [each.call_one(Model.where) for each in models] == [0, 1]
        assert models.start_one(Model.plain, 3).result() == 3
        with meshcore.blocking_deadline(0.05), pytest.raises(TimeoutError):
            models.call_one(Model.wait)


@pytest.mark.anyio
async def test_an_array_is_as_it_was_at_the_call_on_every_replica():  # G11
    def spoil(_, array):
        array += 1
        return int(array.sum())

    async with meshcore.open_pool(2) as pool:
        models, array = await pool.spawn(Model), numpy.zeros(1 << 20)
        replies = [await models.start_one(Model.run, spoil, array) for _ in range(4)]
        assert await models.call(Model.run, spoil, array) == [1 << 20] * 2
        array += 5
        assert [await reply.result() for reply in replies] == [1 << 20] * 4


@simulated
async def test_nothing_waits_behind_a_replica_that_is_stuck():
    async with meshcore.open_pool(2) as pool, meshcore.open_procs(3) as procs:
        models, callers = await pool.spawn(Model), await procs.spawn(Worker)
        stuck = await models.start_one(Model.wait)

        async def call_many(_):
            return {await models.call_one(Model.where, 0.1) for _ in range(5)}

        assert list(await callers.call(Worker.run, call_many)) == [{1}] * 3
        stuck.cancel()


@pytest.mark.parametrize(("callers", "tasks"), [(1, 8), (8, 1), (3, 4)])
@pytest.mark.simulate(seeds=3)
async def test_a_slow_replica_costs_only_its_own_share_and_starves_no_caller(callers, tasks):
    async def work(_):
        await trio.sleep(10 if replica() == 0 else 1)

    async def keep_calling(_, models):
        async def one_task():
            while True:
                await models.call_one(Model.run, work)
                done.append(None)

        done = []
        with trio.move_on_after(100.5):
            async with trio.open_nursery() as nursery:
                for _ in range(tasks):
                    nursery.start_soon(one_task)
        return len(done)

    async with meshcore.open_pool(4) as pool, meshcore.open_procs(callers) as procs:
        counts = await (await procs.spawn(Worker)).call(
            Worker.run, keep_calling, await pool.spawn(Model)
        )
    assert sum(counts) >= 0.97 * 310 and min(counts) >= max(counts) / 2


@simulated
async def test_a_caller_that_freezes_with_a_slot_reserved_holds_up_nobody():  # G8
    async with meshcore.open_pool(1) as pool, meshcore.open_procs(1) as procs:
        models, caller = await pool.spawn(Model), await procs.spawn(Worker)
        first = await models.start_one(Model.where, 5)
        frozen = await caller.start_one(Worker.run, lambda _: models.call_one(Model.where))
        await trio.sleep(2)
        current_simulation().pause(procs, 20)
        await first.result()
        with trio.fail_after(1):
            await models.call_one(Model.where)
        assert await frozen.result() == 0


@simulated
async def test_a_sender_waits_once_its_window_of_requests_do():  # G7
    async with meshcore.open_pool(1, config=Config(window=3)) as pool:
        models = await pool.spawn(Model)
        replies = [await models.start_one(Model.wait)]
        replies += [await models.start_one(Model.note, number) for number in range(3)]
        with trio.move_on_after(5) as scope:
            await models.start_one(Model.note, "too many")
        assert scope.cancelled_caught
        replies[2].cancel()
        await models.call(Model.release)
        assert await models.call_one(Model.read_log) == [0, 2]


@simulated
async def test_leaving_waits_for_started_calls_and_reports_those_that_fail():  # G4
    returned = []
    async with meshcore.open_pool(1, on_undeliverable=returned.append) as pool:
        models = await pool.spawn(Model)
        replies = [await models.start_one(Model.where, 20) for _ in range(3)]
        await models.start_one(Model.fail, 0)
    assert [await reply.result() for reply in replies] == [0] * 3
    assert [(each.method, each.args) for each in returned] == [("fail", (0,))]
    with pytest.raises(SupervisionError, match="nobody asked for its result"):
        async with meshcore.open_pool(1) as pool:
            await (await pool.spawn(Model)).start_one(Model.fail)


@pytest.mark.simulate(seeds=2)
async def test_a_key_keeps_its_replica_and_a_resize_moves_few():
    async def homes():
        return [await models.options(key=key).call_one(Model.where) for key in range(100)]

    async with meshcore.open_pool(3) as pool:
        models = await pool.spawn(Model)
        before = await homes()
        assert before == await homes() and min(collections.Counter(before).values()) > 20
        await pool.resize(4)
        moved = [new for old, new in zip(before, await homes(), strict=True) if old != new]
        assert set(moved) == {3} and len(moved) < 40
        await pool.resize(3)
        with pytest.raises(ActorDied):
            await models.options(key=0).call_one(Model.run, crash_in_simulation)
        await models.call(Model.where)
        assert await homes() == before


def test_equal_keys_are_equal_in_every_process(tmp_path):
    source = """
        import fractions, numpy, uuid
        from meshcore._pools.keys import encode_key
        assert len({*map(encode_key, [1, 1.0, True, fractions.Fraction(1), numpy.int8(1)])}) == 1
        print([encode_key(key) for key in ["é", b"x", (1, ("a", None)), uuid.UUID(int=5)]])
    """
    said = {run_program(tmp_path, source, env={"PYTHONHASHSEED": seed})[0] for seed in "12"}
    assert len(said) == 1


@simulated
async def test_a_replica_that_waits_for_its_own_slot_is_a_deadlock():  # G6
    async with meshcore.open_pool(1) as pool:
        models = await pool.spawn(Model)
        with pytest.raises(DeadlockError, match=r"waits for a free slot at Model\[replica=0\]"):
            await models.call_one(Model.run, lambda _: models.call_one(Model.where))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda pool, models: meshcore.open_pool(-1), "replicas must be at least 0, not -1"),
        (lambda pool, models: meshcore.open_pool("2"), "must be a whole number"),
        (lambda pool, models: meshcore.open_pool(2000), "room for 1024 such replicas"),
        (lambda pool, models: meshcore.open_pool(1, shape={"tp": 0}), "holds no process"),
        (lambda pool, models: meshcore.open_pool(1, shape=(2, 2)), "a shape is"),
        (lambda pool, models: meshcore.open_pool(1, shape={"replica": 2}), "of one replica"),
        (lambda pool, models: pool.resize(-1), "at least 0"),
        (lambda pool, models: pool.spawn(dict), "subclass of meshcore.Actor"),
        (lambda pool, models: models.options(retries=-1), "retries must be at least 0"),
        (lambda pool, models: models.options(key=[1]), "a key is a string"),
        (lambda pool, models: models[1], "no replica 1; this pool has 1"),
        (lambda pool, models: models.call_one("absent"), "not an endpoint of Model"),
        (lambda pool, models: models.map(Model.items, []), "is a generator"),
        (lambda pool, models: models.map(Model.plain, 5), "takes an iterable"),
    ],
)
@pytest.mark.simulate(seeds=1)
async def test_a_mistake_is_named_at_once(mistake, words):
    async with meshcore.open_pool(1) as pool:
        models = await pool.spawn(Model)
        with pytest.raises(UsageError, match=words):
            await mistake(pool, models)
        assert await models.call(Model.where) == [0]


@pytest.mark.anyio
async def test_a_result_goes_with_its_reply_and_needs_no_collection():
    async with meshcore.open_pool(1) as pool:
        reply = await (await pool.spawn(Model)).start_one(Model.plain, {1})
        gc.disable()
        try:
            result = weakref.ref(await reply.result())
            del reply
            assert result() is None
        finally:
            gc.enable()


TRIES = []  # simulated processes share this module


async def die_once(_, size):
    TRIES.append(None)
    await (crash_in_simulation() if len(TRIES) % 2 else trio.sleep(0.1))
    return numpy.zeros(size)


@simulated
@pytest.mark.parametrize("size", [0, 200_000])
async def test_the_answer_to_a_last_try_is_not_lost_to_the_next_request(size):
    async def retry(_, models):
        await models.options(retries=1).call_one(Model.run, die_once, size)

    async with (
        meshcore.open_pool(1, launcher=Local(2), on_failure=meshcore.Restart(limit=100)) as pool,
        meshcore.open_procs(1) as procs,
    ):
        models, caller = await pool.spawn(Model), await procs.spawn(Model)
        for _ in range(15):
            await trio.sleep(1)  # until every caller knows of the last death
            TRIES.clear()
            reply = await caller.start_one(Model.run, retry, models)
            await until(lambda: len(TRIES) == 2)
            with pytest.raises(ActorDied):
                await models.call_one(Model.on_the_loop, crash_in_simulation)
            await reply.result()
