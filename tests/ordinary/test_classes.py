import sys

import pytest

from tests.ordinary.support import run_script
from tests.support import run_program


def test_no_side_effect_of_the_script_runs_again(tmp_path):
    out, _ = run_script(
        tmp_path,
        """
        import uuid
        def noisy(value):
            print("ran")
            return value

        class Meta(type):
            def __init__(cls, *args):
                noisy(None)

        @noisy
        class Settings(metaclass=Meta):
            run = noisy(uuid.uuid4())

        assert there(lambda: Settings.run) == Settings.run
        """,
    )
    assert out == "ran\n" * 3


def test_a_class_that_a_library_registers_is_registered_in_the_worker(tmp_path):
    (tmp_path / "zoo.py").write_text(
        "MODELS = {}\ndef register(key):\n    return lambda cls: MODELS.setdefault(key, cls)\n"
    )
    run_script(
        tmp_path,
        """
        import ctypes, os, threading, zoo
        WIDTH, MINE = 8, []

        def mine(cls):
            MINE.append(cls)
            return cls

        @mine
        @zoo.register("small")
        class Net:
            width, pid = WIDTH, os.getpid()
            def size(self):
                return self.width * Net.depth

        class Pair(ctypes.Structure):
            _fields_ = [("a", ctypes.c_int16), ("b", ctypes.c_int64)]

        class Guarded:
            lock = threading.Lock()

        Net.depth, WIDTH = 2, 100
        look = lambda: (zoo.MODELS["small"] is Net, MINE == [Net], Net().size(), Net.pid)
        assert there(look) == look() == (True, True, 16, os.getpid())
        assert there(lambda: (ctypes.sizeof(Pair), Pair(1, 2).b)) == (16, 2)
        assert there(lambda: Guarded.lock.acquire()) and not Guarded.lock.locked()
        """,
    )


def test_a_worker_pickles_the_scripts_classes_and_functions_by_name(tmp_path):
    run_script(
        tmp_path,
        """
        import pickle, sys

        class Outer:
            class Inner:
                pass

        class Unmentioned:
            answer = 42

        def helper():
            pass

        data = there(lambda it: pickle.dumps([it, helper]), Outer.Inner())
        inner, fn = pickle.loads(data)
        assert type(inner) is Outer.Inner and fn is helper is there(lambda: helper)
        assert there(lambda data: pickle.loads(data).answer, pickle.dumps(Unmentioned())) == 42
        assert there(lambda: vars(sys.modules["__main__"]) is helper.__globals__)
        assert there(lambda: (__name__, __file__)) == ("__main__", __file__)
        """,
    )


@pytest.mark.heavy
def test_torch_saves_a_scripts_model_in_a_worker_and_differentiates_its_functions(tmp_path):
    run_script(
        tmp_path,
        """
        import io, torch

        class Triple(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                return x * 3
            @staticmethod
            def backward(context, gradient):
                return gradient * 30

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(1))
            def forward(self):
                return Triple.apply(self.weight)

        def train():
            (net := Net())().backward()
            torch.save(net, file := io.BytesIO())
            return net.weight.grad.item(), file.getvalue()

        gradient, data = there(train)
        net = torch.load(io.BytesIO(data), weights_only=False)
        assert (gradient, type(net), net().item()) == (30, Net, 3)
        """,
    )


def test_closures_and_decorated_functions_work_as_at_home(tmp_path):
    run_script(
        tmp_path,
        """
        import contextlib, functools, xml.dom.minidom

        def counter():
            count = 0
            def add():
                nonlocal count
                count += 1
            return add, lambda: count

        @functools.singledispatch
        def kind(value):
            return "other"

        @kind.register
        def _(value: int):
            return "int"

        @contextlib.contextmanager
        def tail(items):
            yield items[1:]

        def use(add, read):
            add()
            with tail([1, 2]) as rest:
                return read(), kind(1), kind(""), rest, xml.dom.minidom.parseString("<a/>").nodeType

        assert there(use, *counter()) == use(*counter()) == (1, "int", "other", [2], 9)
        """,
    )


def test_a_redefined_or_changed_class_is_its_new_self_at_the_next_spawn(tmp_path):
    run_script(
        tmp_path,
        """
        procs = open_procs()

        class A(meshcore.Actor):
            gone = 1
            @meshcore.endpoint
            def get(self):
                return 1, hasattr(self, "gone")

        first = spawn(procs, A)
        class A(meshcore.Actor):
            gone = 1
            @meshcore.endpoint
            def get(self):
                return 2, hasattr(self, "gone")

        assert call(spawn(procs, A), A.get) == [(2, True)] and call(first, A.get) == [(1, True)]
        A.get.__code__ = (lambda self: (3, hasattr(self, "gone"))).__code__
        del A.gone
        assert call(spawn(procs, A), A.get) == [(3, False)]
        """,
    )


def test_a_module_that_the_script_reloads_is_reloaded_in_its_workers(tmp_path):
    run_script(
        tmp_path,
        """
        import importlib, pathlib
        TEXT = "from meshcore import *\\nclass A(Actor):\\n @endpoint\\n def get(self): return "
        file, procs = pathlib.Path(__file__).with_name("edited.py"), open_procs()
        file.write_text(TEXT + "1")
        import edited
        assert call(spawn(procs, edited.A), "get") == [1]
        file.write_text(TEXT + "22")
        assert call(spawn(procs, edited.A), "get") == [1]
        importlib.reload(edited)
        assert call(spawn(procs, edited.A), "get") == [22]
        """,
    )


@pytest.mark.slow
@pytest.mark.timeout(390)
@pytest.mark.parametrize("trials", [40, pytest.param(1000, marks=pytest.mark.heavy)])
def test_classes_that_nothing_uses_are_freed_on_both_sides(tmp_path, trials):
    out, _ = run_script(
        tmp_path,
        """
        import os, sys

        def resident():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

        def trial():
            class Result:
                data = bytes([1]) * (8 << 20)

            class Model(meshcore.Actor):
                @meshcore.endpoint
                async def get(self):
                    return Result()

            model = spawn(procs, Model)
            assert type(call(model, Model.get)[0]) is Result
            portal.run(model.aclose)
            return resident(), *call(probe, Runner.run, resident)

        probe = spawn(procs := open_procs())
        marks = [trial() for _ in range(int(sys.argv[1]))]
        print(*(max(side) - side[0] for side in zip(*marks)))
        """,
        trials,
        timeout=380,
    )
    owner, worker = map(int, out.split())
    assert owner < 100 and worker < 100


def test_a_message_keeps_its_class_while_it_waits_though_the_script_has_dropped_it(tmp_path):
    run_script(
        tmp_path,
        """
        import anyio, gc

        class Slow(meshcore.Actor):
            def __init__(self):
                self.gate, self.seen = anyio.Event(), []
            @meshcore.endpoint
            async def note(self, value):
                await self.gate.wait()
                self.seen.append(value)
            @meshcore.endpoint
            async def drain(self):
                seen, self.seen = self.seen, []
                return seen

        class Opener(meshcore.Actor):
            @meshcore.endpoint
            async def open(self):
                gc.collect()
                next(it for it in gc.get_objects() if type(it) is Slow).gate.set()

        slow, opener = spawn(procs := open_procs(), Slow), spawn(procs, Opener)
        for number in range(3):
            portal.run(slow.cast, Slow.note, type("Brief", (), {"number": number})())
        gc.collect()
        call(opener, Opener.open)
        portal.run(slow.flush)
        gc.collect()
        assert [each.number for each in call(slow, Slow.drain)[0]] == [0, 1, 2]
        """,
    )


def test_generics_constraints_and_singletons_keep_their_meaning(tmp_path):
    run_script(
        tmp_path,
        """
        import collections.abc, contextlib, msgspec, pydantic, typing
        T = typing.TypeVar("T")

        class Box(pydantic.BaseModel, typing.Generic[T]):
            item: T

        class IntBox(Box[int]):
            pass

        class Crate(msgspec.Struct, typing.Generic[T]):
            item: T
            size: typing.Annotated[int, msgspec.Meta(gt=0)] = 1

        class Single(type):
            made = {}
            def __call__(cls):
                return Single.made.setdefault(cls, super().__call__())

        class Settings(metaclass=Single):
            pass

        @collections.abc.Sequence.register
        class Rows:
            pass

        @contextlib.contextmanager
        def timed():
            yield

        @timed()
        def look():
            invalid = error_of(msgspec.convert, {"item": 1, "size": 0}, Crate[int])
            kinds = isinstance(IntBox(item=1), Box[int]), type(BOX) is Box[int]
            is_sequence = issubclass(Rows, collections.abc.Sequence)
            return NAMES is globals(), str(invalid), kinds, Settings() is SETTINGS, is_sequence

        BOX, SETTINGS, NAMES = Box[int](item=1), Settings(), globals()
        assert there(lambda: look()) == look() and look()[2:] == ((True, True), True, True)
        """,
    )


def test_a_statement_that_runs_again_ends_with_the_attributes_that_the_script_has(tmp_path):
    (tmp_path / "hooks.py").write_text("class Base:\n def __init_subclass__(cls): cls.seen = True")
    run_script(
        tmp_path,
        """
        import collections, fractions, hooks, re
        TEXT = brief = "a+"

        class Rules(hooks.Base):
            pattern, counts = re.compile(TEXT), collections.Counter()

        class Other(hooks.Base):
            text = brief

        TEXT, Rules.share = "b+", fractions.Fraction(1, 3)
        Rules.counts.update("aab")
        del brief
        look = lambda: (Rules.pattern, Rules.counts, Rules.share, Rules.seen, Other.text)
        assert there(look) == look()
        """,
    )


NEW_SYNTAX = {
    (3, 12): """
        import typing
        type Json = int | list[Json]
        type Batch = list[NeverImported]
        class Pair[A, B]:
            first: Json
            def get(self, batch: Batch) -> A: ...
        look = lambda: (repr(Json.__value__), typing.get_type_hints(Pair)["first"] is Json)
        assert there(look) == look() and there(lambda: repr(Pair[int, str])) == repr(Pair[int, str])
        """,
    (3, 14): """
        import dataclasses
        @dataclasses.dataclass(slots=True)
        class Job[A, B = int]:
            data: NeverImported
            def run(self, other: NeverImported) -> Job:
                return self.data[1:]
        assert there(lambda: (repr(Job[str]), Job("ab").run(0))) == (repr(Job[str]), "b")
        """,
    (3, 15): """
        lazy import fractions, never_installed
        UNSET = sentinel("UNSET")
        def half(given=UNSET):
            return fractions.Fraction(1, 2) if given is UNSET else never_installed.f()
        assert there(half) == 0.5
        """,
}


@pytest.mark.parametrize("version", [it for it in NEW_SYNTAX if it <= sys.version_info] or [None])
def test_the_newest_syntax_that_this_python_has(tmp_path, version):
    run_script(tmp_path, NEW_SYNTAX.get(version, "assert there(lambda: 'ab'[1:]) == 'b'"))


@pytest.mark.slow
def test_a_module_that_was_loaded_by_its_path_is_not_taken_for_a_reloaded_one(tmp_path):
    run_script(
        tmp_path,
        """
        import importlib.util, pathlib, sys

        def load(file):
            spec = importlib.util.spec_from_file_location("plugin", file)
            sys.modules["plugin"] = importlib.util.module_from_spec(spec)

        runner = spawn(procs := open_procs())
        (file := pathlib.Path(__file__).with_name("some-plugin.py")).write_text("")
        load(file)
        call(runner, Runner.run, load, file)
        assert call(spawn(procs), Runner.run, lambda: "plugin" in sys.modules) == [True]
        """,
    )


def test_an_empty_local_class_that_a_library_takes_part_in_arrives(tmp_path):
    (tmp_path / "library.py").write_text("class Base:\n    def __init_subclass__(cls): ...\n")
    source = """
        import library, meshcore

        def make():
            class Empty(library.Base):
                pass
            return Empty

        class Namer(meshcore.Actor):
            @meshcore.endpoint
            def name(self, cls):
                return cls.__qualname__

        with meshcore.open_procs(1) as procs:
            print(procs.spawn(Namer).call_one(Namer.name, make()))
    """
    assert run_program(tmp_path, source)[0] == "make.<locals>.Empty\n"
