import dataclasses
import enum
import sys
import threading
import types

import numpy
import pytest

import meshcore
from tests.support import Unloadable, Worker, run_program

pytestmark = pytest.mark.anyio


async def test_arguments_are_values_taken_at_the_send_and_writable():
    async with meshcore.open_node() as node:
        worker, data = await node.spawn(Worker), [1]
        await worker.cast(Worker.note, data)
        data.append(2)
        assert await worker.call_one(Worker.read_log) == [[1]]
        assert await worker.call_one(Worker.run, lambda _, a, b: a is b, data, b=data)
        frozen = numpy.frombuffer(bytes(8000))
        assert await worker.call_one(Worker.run, lambda _, array: array.flags.writeable, frozen)


async def test_a_bad_value_fails_its_own_call_and_says_which_and_why():
    lock = threading.Lock()
    async with meshcore.open_procs(1) as procs:
        worker = await procs.spawn(Worker)
        for args, kwargs, text in [
            (
                (len, {"a": [1, lock]}),
                {},
                r"argument 2 of Worker.run .*\(the lock at \['a'\]\[1\]\)",
            ),
            (
                (len,),
                {"guard": lock},
                "argument 'guard' of Worker.run cannot be pickled: TypeError",
            ),
            (
                (len, 1, Unloadable()),
                {},
                "argument 3 of Worker.run cannot be unpickled: .*no loading",
            ),
            ((lambda _: [threading.Lock()],), {}, r"result of Worker.run .*\(the lock at \[0\]\)"),
            ((len,), {"k" * (5 << 20): 1}, "the keywords of run must be"),
            ((lambda _: Unloadable(),), {}, r"result of run, from Worker\[0\] .*no loading this"),
        ]:
            with pytest.raises(meshcore.SerializationError, match=text):
                await worker.call_one(Worker.run, *args, **kwargs)
            assert await worker.call_one(Worker.echo, "alive") == "alive"
        with pytest.raises(
            meshcore.SerializationError, match="argument 2 of Worker cannot be pick"
        ):
            await procs.spawn(Worker, 1, lock)
        with pytest.raises(meshcore.CallError, match="argument 'x' of Worker cannot be unpickled"):
            await procs.spawn(Worker, x=Unloadable())


async def test_a_message_past_the_limit_is_refused_and_one_within_it_arrives():
    async with meshcore.open_procs(1, config=meshcore.Config(max_message_size=3 << 20)) as procs:
        worker, data = await procs.spawn(Worker), numpy.random.default_rng(0).bytes(2 << 20)
        assert await worker.call_one(Worker.echo, data) == data
        with pytest.raises(meshcore.SerializationError, match=r"argument 1 .*max_message_size"):
            await worker.call_one(Worker.echo, data * 2)
        with pytest.raises(meshcore.SerializationError, match=r"result .*max_message_size"):
            await worker.call_one(Worker.run, lambda _: bytes(4 << 20))


@pytest.mark.heavy
@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.timeout(240)
async def test_a_message_can_be_over_four_gibibytes(anyio_backend):
    async with meshcore.open_procs(1) as procs:
        worker, size = await procs.spawn(Worker), (4 << 30) + 1
        assert await worker.call_one(Worker.run, lambda _, data: len(data), bytes(size)) == size


async def test_exceptions_keep_their_type_and_say_where_they_were_raised():
    class Wordy(Exception):
        def __init__(self, what):
            super().__init__(f"no {what}")

    class TwoArgs(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")
            self.b = b

    class Frozen(Exception):
        def __setattr__(self, name, value):
            if not name.startswith("__"):
                raise TypeError("frozen")

    def throw(_, make):
        raise make() from KeyError("the cause")

    async with meshcore.open_procs({"dp": 1}) as procs:
        worker = await procs.spawn(Worker)
        pid = await worker.call_one(Worker.pid)
        for make, kind, text in [
            (lambda: Frozen("solid"), Frozen, "^solid$"),
            (lambda: Wordy("luck"), Wordy, "^no luck$"),
            (lambda: OSError(2, "gone", "\udcff"), FileNotFoundError, "gone"),
            (lambda: TwoArgs(1, 2), TwoArgs, "^1 and 2$"),
            (
                lambda: TwoArgs(1, Unloadable()),
                meshcore.RemoteError,
                "TwoArgs: .*cannot be unpickled",
            ),
            (lambda: ValueError(threading.Lock()), meshcore.RemoteError, "cannot be pickled"),
        ]:
            with pytest.raises(kind, match=f"(?m){text}") as caught:
                await worker.call_one(Worker.run, throw, make)
            (note,) = caught.value.__notes__
            assert note.startswith("Raised in Worker[dp=0] on ")
            for fact in (f"(pid {pid})", "in throw", "raise make() from", "KeyError: 'the cause'"):
                assert fact in note


async def test_a_class_travels_once_and_is_never_overwritten_at_its_origin():
    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass
    class Point:
        colour: Colour
        padding = "x" * 50_000
        seen = []  # noqa: RUF012

    def tamper(_, point):
        type(point).seen = "changed there"
        return point

    seen, method = Point.seen, Point.__eq__
    async with meshcore.open_procs(2) as procs:
        workers = await procs.spawn(Worker)
        back = await workers.call(Worker.run, tamper, Point(Colour.RED))
        assert list(back) == [Point(Colour.RED)] * 2
        assert Point.seen is seen
        assert Point.__eq__ is method

        before = procs.node.statistics()
        await workers.call(Worker.echo, Point(Colour.RED))
        after = procs.node.statistics()
        assert (
            after.bytes_sent + after.bytes_received - before.bytes_sent - before.bytes_received
            < 2000
        )

        async def pass_on(_, other):
            class Fresh:
                pass

            return isinstance(await other.call_one(Worker.echo, Fresh()), Fresh)

        assert await workers[0].call_one(Worker.run, pass_on, workers[1])


def test_a_script_needs_no_main_guard_and_its_workers_have_its_path_and_folder(tmp_path):
    (tmp_path / "sibling.py").write_text("NAME = 'sibling'")
    out, _ = run_program(
        tmp_path,
        """
        import functools, os, sys, sniffio, trio, meshcore
        print("main ran")
        os.chdir(sys.argv[1])
        SCALE = 1

        @functools.cache
        def fib(n):
            return n if n < 2 else fib(n - 1) + fib(n - 2)

        class Probe(meshcore.Actor):
            @functools.cached_property
            def scale(self):
                return SCALE * fib(50) // fib(50)

            @meshcore.endpoint
            async def look(self):
                import sibling
                loop = sniffio.current_async_library()
                return self.scale, sibling.NAME, os.getcwd() == HERE, loop

        HERE = os.getcwd()

        async def main():
            global SCALE
            async with meshcore.open_node():
                for SCALE in (1, 2):
                    async with meshcore.open_procs(1) as procs:
                        print(*await (await procs.spawn(Probe)).call_one(Probe.look))

        trio.run(main)
        """,
        tmp_path,
    )
    assert out.splitlines() == ["main ran", "1 sibling True trio", "2 sibling True trio"]


async def test_a_module_that_the_receiver_lacks_is_named_with_what_to_do(monkeypatch):
    module = types.ModuleType("only_here")
    exec("import meshcore\nclass A(meshcore.Actor): pass", vars(module))
    monkeypatch.setitem(sys.modules, "only_here", module)
    async with meshcore.open_procs(1) as procs:
        with pytest.raises(meshcore.CallError, match=r"No module named 'only_here'.*code="):
            await procs.spawn(module.A)
