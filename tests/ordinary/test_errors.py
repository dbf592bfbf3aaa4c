import asyncio
import errno
import sys
import threading

import anyio
import pytest
import trio

import meshcore
from tests.support import Worker

pytestmark = pytest.mark.anyio


class Plain(meshcore.Actor):
    @meshcore.endpoint
    def run(self, fn):
        return fn()


class MissingShard(FileNotFoundError):
    __slots__ = ("shard",)

    def __init__(self, shard):
        super().__init__(errno.ENOENT, "no such shard", f"shard-{shard}.bin")
        self.shard = shard


class Lenient(OSError):
    def __init__(self, *paths):
        super().__init__(errno.EXDEV, "cannot move", paths[0], None, paths[1])


class Failures(ExceptionGroup):
    def __new__(cls, errors, code):
        self = super().__new__(cls, "several", errors)
        self.code = code
        return self

    def __init__(self, errors, code):
        super().__init__("several", errors)


class Empty(Exception):
    def __len__(self):
        return 0


async def raised_by(fn):
    async with meshcore.open_procs(1) as procs:
        plain = await procs.spawn(Plain)
        (error,) = await plain.try_call(Plain.run, fn)
        assert await plain.call_one(Plain.run, int) == 0
    return error


async def test_causes_and_contexts_arrive_as_exceptions_even_past_one_that_cannot():
    def fail():
        try:
            try:
                raise ValueError(threading.Lock()) from KeyError("first")
            except ValueError:
                raise MissingShard(3)  # noqa: B904
        except OSError as error:
            last = RuntimeError("last")
            error.__context__.__cause__.__context__ = last
            raise last from error

    error = await raised_by(fail)
    shard = error.__cause__
    assert shard is error.__context__ and error.__suppress_context__
    assert (type(shard), shard.__cause__, shard.__suppress_context__) == (MissingShard, None, False)
    assert shard.__context__.type_name == "ValueError"
    first = shard.__context__.__cause__
    assert (type(first), first.args, first.__context__) == (KeyError, ("first",), error)


async def test_a_group_keeps_its_members_and_an_oserror_its_fields():
    def make():
        inner = ExceptionGroup("inner", [KeyError(threading.Lock()), Lenient("a", "b")])
        return Failures([MissingShard(3), inner, ImportError("no", name="n", path="p")], 7)

    def fail():
        raise make()

    group = await raised_by(fail)
    assert (type(group), group.code, group.message) == (Failures, 7, "several")
    shard, inner, missing = group.exceptions
    assert (shard.errno, shard.filename, shard.shard) == (errno.ENOENT, "shard-3.bin", 3)
    assert (str(shard), str(inner.exceptions[1])) == (str(MissingShard(3)), str(Lenient("a", "b")))
    assert (missing.name, missing.path) == ("n", "p")
    caught = []
    try:
        raise group
    except* OSError as matched:
        caught.append(len(matched.exceptions))
    except* (meshcore.RemoteError, ImportError) as matched:
        caught.append(len(matched.exceptions))
    assert caught == [2, 2]


async def test_an_error_keeps_its_chain_through_two_actors():
    def fail(_):
        raise ValueError("outer") from KeyError("inner")

    async with meshcore.open_procs(2) as procs:
        first, second = await procs.spawn(Worker)
        with pytest.raises(meshcore.CallError) as caught:
            await first.call_one(Worker.run, lambda _: second.call(Worker.run, fail))
    assert caught.value.errors[0] is caught.value.__cause__
    assert isinstance(caught.value.errors[0].__cause__, KeyError)


class Picky(meshcore.Actor):
    def __init__(self, where):
        self.where = where
        self.check("__init__")

    def check(self, here):
        if here == self.where:
            raise Empty

    async def __aenter__(self):
        self.check("__aenter__")

    async def __aexit__(self, *_):
        self.check("__aexit__")

    @meshcore.endpoint
    def work(self, how):
        self.check(how)


@pytest.mark.parametrize("where", ["__init__", "__aenter__", "call", "cast", "__aexit__"])
async def test_a_falsy_exception_is_an_exception(where):
    with pytest.raises((meshcore.CallError, meshcore.SupervisionError)) as caught:
        async with meshcore.open_node() as node:
            picky = await node.spawn(Picky, where)
            await picky.call(Picky.work, "call")
            await picky.cast(Picky.work, "cast")
    assert isinstance(caught.value.__cause__, Empty)


def test_a_falsy_exception_comes_out_of_a_block_and_of_a_portal():
    def refuse(failure):
        raise Empty

    with pytest.raises(Empty), meshcore.Portal() as portal:
        procs = portal.enter(meshcore.open_procs(1, on_failure=refuse, on_undeliverable=repr))
        plain = portal.run(procs.spawn, Plain)
        portal.run(plain.cast, Plain.run, sys.exit)
        portal.run(anyio.sleep_forever)


def cancelled_inside():
    async def main():
        (task := asyncio.create_task(asyncio.sleep(10))).cancel()
        await task

    asyncio.run(main())


def cancelled_by_trio():
    async def main():
        with trio.CancelScope() as scope:
            scope.cancel()
            try:
                await trio.sleep(1)
            except trio.Cancelled as error:
                caught.append(error)

    caught = []
    trio.run(main)
    raise caught[0]


@pytest.mark.parametrize("fn", [cancelled_inside, cancelled_by_trio])
async def test_a_cancellation_from_a_handlers_own_loop_fails_that_call_alone(fn):
    async with meshcore.open_procs(1) as procs:
        plain, worker = await procs.spawn(Plain), await procs.spawn(Worker)
        for error in [
            *await plain.try_call(Plain.run, fn),
            *await worker.try_call(Worker.run, lambda _: anyio.to_thread.run_sync(fn)),
        ]:
            assert isinstance(error, RuntimeError) and "nobody cancelled it" in str(error)
        assert await plain.call_one(Plain.run, int) == await worker.call_one(Worker.echo, 0)


class DiskFull(OSError):
    errno = 28

    @property
    def filename(self):
        return "the disk"


async def test_an_exception_may_shadow_a_field_of_its_base():
    def fail():
        raise DiskFull(5, "full", "a")

    error = await raised_by(fail)
    assert (type(error), error.errno, str(error)) == (DiskFull, 28, str(DiskFull(5, "full", "a")))
