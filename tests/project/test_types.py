"""What mypy and pyright make of a user's program."""

import importlib
import os
import re
import subprocess
import sys

import pytest

from meshcore import blocking
from meshcore._base.blocking import Handle
from tests.project import stubs, surface
from tests.support import ROOT

PROGRAM = """
from collections.abc import AsyncIterator, Iterator
from typing import assert_type
import meshcore
from meshcore import ActorMesh, Reply, ValueMesh, blocking
from meshcore.graph import Graph
from meshcore.store import open_store
from meshcore.sync import open_barrier, open_split

class A(meshcore.Actor):
    def __init__(self, start: int) -> None: ...
    @meshcore.endpoint
    async def add(self, n: int) -> int: return n
    @meshcore.endpoint(concurrent=False)
    def plain(self, *, text: str) -> bytes: return b""
    @meshcore.endpoint
    async def items(self) -> AsyncIterator[float]: yield 1.0
    @meshcore.endpoint
    def rows(self, n: int) -> Iterator[str]: yield ""

class B(meshcore.Actor):
    @meshcore.endpoint
    async def other(self) -> None: ...

async def awaiting() -> None:
    async with meshcore.open_procs(2) as procs:
        mesh = await procs.spawn(A, 1)
        assert_type(await mesh.call(A.add, 1), ValueMesh[int])
        assert_type(await mesh[0].call_one(A.plain, text=""), bytes)
        assert_type((await mesh.scatter(A.add, [1]))[0], int)
        assert_type((await mesh.try_call(A.add, 1))[0], int | Exception)
        assert_type(await mesh.start(A.add, 1), Reply[ValueMesh[int]])
        assert_type(await (await mesh.start_one(A.plain, text="")).result(), bytes)
        async with mesh.stream(A.items) as items:
            assert_type(await anext(items), tuple[int, float])
        send, receive = meshcore.open_port(1)
        await send.send(await receive.receive())
        assert_type(mesh.blocking, blocking.ActorMesh[A])
        await mesh.call("add", 1)
        await mesh.call(A.add, "one")  # wrong
        await mesh.start(A.add)  # wrong
        await mesh.cast(A.plain)  # wrong
        await mesh.call(B.other)  # wrong
        await procs.spawn(A, "one")  # wrong

def numbers(epoch: int) -> list[int]: return []

def blocked(loan: meshcore.Loan, port: meshcore.SendPort[int]) -> None:
    with meshcore.open_procs(2) as procs, meshcore.blocking_deadline(1):
        mesh = procs.spawn(A, 1)
        assert_type(mesh, blocking.ActorMesh[A])
        assert_type(mesh.aio, ActorMesh[A])
        assert_type(procs.options(name="b").spawn(B), blocking.ActorMesh[B])
        assert_type(procs.node, blocking.Node)
        assert_type(mesh.call(A.add, 1), ValueMesh[int])
        assert_type(mesh.slice(rank=0).call_one(A.plain, text=""), bytes)
        assert_type([one.call_one(A.add, 1) for one in mesh], list[int])
        assert_type(mesh.scatter(A.add, [1])[0], int)
        assert_type(mesh.start(A.add, 1).result(), ValueMesh[int])
        with mesh[0].stream_one(A.rows, 1) as rows, mesh.stream(A.items) as items:
            assert_type(list(rows), list[str])
            assert_type(next(items), tuple[int, float])
        with open_split(numbers, 1, proc=procs[0]) as shards, shards[0].epoch() as batches:
            assert_type((next(batches), batches.epoch), tuple[int, int])
        with open_barrier(1, node=procs.node) as barrier, open_store("") as store:
            assert_type((barrier.wait(0), store.get("")), tuple[int, bytes])
        with meshcore.open_port(1) as (send, receive), loan.borrow() as array:
            send.send((receive.receive(), array))
        graph = Graph()
        with graph.compile(graph.task(mesh, A.add, graph.input())).open() as run:
            print(run(1) + 1)
        mesh.call(A.add, "one")  # wrong
        mesh.call_one(A.add, 1).upper()  # wrong
        mesh.start_one(B.other)  # wrong
        mesh.stream(A.rows, "")  # wrong
        procs.spawn(A)  # wrong
        port.blocking.send("")  # wrong
        mesh.cal(A.add, 1)  # wrong

def through_a_portal() -> None:
    with meshcore.Portal() as portal:
        procs = portal.enter(meshcore.open_procs(2))
        mesh = portal.run(procs.spawn, A, 1)
        assert_type(mesh, ActorMesh[A])
        assert_type(portal.run(len, "one"), int)
        portal.run(procs.spawn, A, "one")  # wrong
"""
CHECKERS = {
    "mypy": ["--strict", "--follow-imports=silent"],
    "pyright": ["--pythonpath", sys.executable],
}


@pytest.mark.slow
@pytest.mark.timeout(240)
@pytest.mark.parametrize("checker", CHECKERS)
def test_a_type_checker_knows_each_argument_and_result(tmp_path, checker):
    (tmp_path / "user.py").write_text(PROGRAM)
    command = [sys.executable, "-m", checker, *CHECKERS[checker], "user.py"]
    # pyright's launcher would ask the package index whether there is a newer one.
    env = {**os.environ, "MYPYPATH": str(ROOT), "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    out = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    wrong = {at for at, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert {int(at) for at in re.findall(r"user.py:(\d+):(?:\d+ -)? error", out)} == wrong, out


def test_the_blocking_types_follow_the_async_classes():
    assert stubs.render() == stubs.STUB.read_text()


def test_every_public_class_with_a_method_to_await_has_a_blocking_form():
    modules = [importlib.import_module(f"meshcore{suffix}") for suffix in surface.MODULES[:-1]]
    public = {getattr(module, name) for module in modules for name in module.__all__}
    awaited = {
        cls
        for cls in public
        if isinstance(cls, type)
        and any(line.startswith("await ") for line, _ in surface.members(cls))
    }
    handles = {cls for cls in public if isinstance(cls, type) and issubclass(cls, Handle)}
    assert awaited and awaited <= handles
    assert sorted(cls.__name__ for cls in handles) == blocking.__all__
