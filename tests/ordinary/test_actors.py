import asyncio
import contextlib
import contextvars
import functools
import pickle
import threading

import numpy
import pytest

import meshcore
from meshcore.graph import Graph
from tests.support import Worker

pytestmark = pytest.mark.anyio

USER = contextvars.ContextVar("user", default="nobody")
PLACE = contextvars.ContextVar("place", default="nowhere")


def plainly(method):
    def wrapper(*args):
        return method(*args)

    return wrapper


def awaiting(method):
    async def wrapper(*args):
        return await method(*args)

    return wrapper


class Maths(meshcore.Actor):
    factor = 3

    @staticmethod
    @meshcore.endpoint
    async def static(x):
        return x + 1

    @meshcore.endpoint
    @staticmethod
    def static_within(x):
        return x + 2

    @meshcore.endpoint
    @classmethod
    def scale(cls, x):
        return x * cls.factor

    @meshcore.endpoint
    @awaiting
    async def wrapped(self, x):
        return x + 3

    @meshcore.endpoint
    @plainly
    async def hidden(self, x):
        return x + 4

    @meshcore.endpoint(concurrent=True)
    @plainly
    async def hidden_beside(self, x):
        return x + 5

    @awaiting
    @meshcore.endpoint
    async def wrapped_outside(self, x):
        return x + 6

    @meshcore.endpoint
    @functools.cache  # noqa: B019
    def cached(self, x):
        return x + 7

    @plainly
    def unmarked(self, x):
        return x


async def test_static_class_and_decorated_methods_are_endpoints():
    async def use(_, maths):
        names = "static static_within scale wrapped hidden hidden_beside wrapped_outside cached"
        return [await maths.call_one(getattr(Maths, name), 10) for name in names.split()]

    async with meshcore.open_procs(2) as procs:
        maths, other = await procs[0].spawn(Maths), await procs[1].spawn(Worker)
        expected = [11, 12, 30, 13, 14, 15, 16, 17]
        assert await use(None, maths) == await other.call_one(Worker.run, use, maths) == expected
        with pytest.raises(ValueError, match="is not an endpoint"):
            await maths.call_one(Maths.unmarked, 1)


STEPS = []


class Entered(meshcore.Actor):
    def __enter__(self):
        STEPS.append(("enter", threading.get_ident()))

    def __exit__(self, kind, error, traceback):
        STEPS.append((kind, threading.get_ident()))


class EnteredOnItsThread(Entered):
    @meshcore.endpoint
    def thread(self):
        return threading.get_ident()


@pytest.mark.parametrize("is_abrupt", [False, True])
@pytest.mark.parametrize("cls", [Entered, EnteredOnItsThread])
async def test_a_plain_context_manager_is_entered_where_it_was_made(cls, is_abrupt):
    STEPS.clear()
    with contextlib.suppress(ZeroDivisionError):
        async with meshcore.open_node() as node:
            actor = await node.spawn(cls)
            thread = threading.get_ident() if cls is Entered else await actor.call_one("thread")
            assert is_abrupt / (not is_abrupt) == 0
    assert [("enter", thread), (meshcore.ActorDied if is_abrupt else None, thread)] == STEPS


class Service(meshcore.Actor):
    def __init__(self):
        USER.set("constructor")

    async def __aenter__(self):
        self.token = PLACE.set("entered")

    async def __aexit__(self, *_):
        PLACE.reset(self.token)

    @meshcore.endpoint
    def plain(self, user):
        before = USER.get(), PLACE.get()
        USER.set(user)
        return before

    @meshcore.endpoint
    async def serial(self, user):
        return self.plain(user)

    @meshcore.endpoint(concurrent=True)
    async def beside(self, user):
        return self.plain(user)

    @meshcore.endpoint
    async def fails(self, user):
        raise ValueError(self.plain(user))

    @meshcore.endpoint
    def items(self, user):
        token = USER.set(user)
        yield USER.get()
        yield USER.get()
        USER.reset(token)
        USER.set("left behind")


async def test_each_handler_has_a_fresh_copy_of_its_actors_context():
    async with meshcore.open_procs(1) as procs:
        service = await procs.spawn(Service)
        for method in [Service.plain, Service.serial, Service.beside] * 2:
            await service.cast(method, "cast")
            assert await service.call_one(method, "ada") == ("constructor", "entered")
            await service.try_call(Service.fails, "failed")
            async with service.stream_one(Service.items, "bo") as items:
                assert [item async for item in items] == ["bo", "bo"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_constructor_that_has_no_loop_is_told_why(anyio_backend):
    class Eager(EnteredOnItsThread):
        def __init__(self):
            asyncio.get_running_loop()

    async with meshcore.open_node() as node:
        with pytest.raises(meshcore.CallError) as caught:
            await node.spawn(Eager)
    assert "Move what needs the loop into __aenter__" in caught.value.__cause__.__notes__[0]


async def test_handles_on_the_same_ranks_are_equal_and_hash_alike():
    async with meshcore.open_procs({"dp": 2, "tp": 1}) as procs, meshcore.open_procs(1) as other:
        workers = await procs.spawn(Worker)
        for mesh in (procs, workers):
            echoed = await workers[0].call_one(Worker.echo, mesh)
            assert len({mesh, echoed, pickle.loads(pickle.dumps(mesh))}) == 1
            assert len({mesh[0], mesh[0], echoed[0], mesh[1], mesh[-1]}) == 2
            assert mesh.slice(dp=1) == echoed.slice(dp=1) != mesh.slice(dp=0)
        assert len({procs[0], workers[0], other[0], (await procs.spawn(Worker))[0]}) == 4


def arrays():
    for size in (0, 4, 2_000, 200_000):
        for dtype in (">i4", "<i4", ">f8", ">c8", ">U2", ">M8[s]", [("a", ">i2"), ("b", "<f4")]):
            array = numpy.arange(size).astype(dtype)
            yield from (array, array[::2], array.reshape(size // 2, 2).T)
        yield numpy.ma.masked_less(numpy.arange(size, dtype=">i4"), 2)
    yield numpy.array(7, dtype=">i8")


async def test_an_array_keeps_its_dtype_at_every_size():
    def raise_it(_, array):
        raise ValueError(array)

    async with meshcore.open_procs(1) as procs:
        worker = await procs.spawn(Worker)
        for array in arrays():
            (error,) = await worker.try_call(Worker.run, raise_it, array)
            for back in (await worker.call_one(Worker.echo, array), error.args[0]):
                assert (type(back), back.dtype, back.shape) == (
                    type(array),
                    array.dtype,
                    array.shape,
                )
                assert back.tobytes() == array.tobytes()


async def test_each_task_of_a_graph_has_a_fresh_copy_too():
    async with meshcore.open_procs(1) as procs:
        service, graph = await procs.spawn(Service), Graph()
        methods = [Service.serial, Service.plain, Service.serial]
        plan = graph.compile(*(graph.task(service, each, "ada") for each in methods))
        async with plan.open() as run:
            for _ in range(3):
                assert await run() == (("constructor", "entered"),) * 3
                assert await service.call_one(Service.serial, "bo") == ("constructor", "entered")


async def test_an_alias_does_not_rename_the_endpoint():
    class Sub(Maths):
        original = Maths.wrapped

        @meshcore.endpoint
        def wrapped(self, x):
            return "overridden"

    async with meshcore.open_node() as node:
        sub = await node.spawn(Sub)
        assert await sub.call_one(Maths.wrapped, 1) == "overridden"
        assert await sub.call_one("original", 1) == 4
