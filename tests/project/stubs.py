"""The types of the blocking handles. Running this module writes them, from the async classes."""

import ast
import inspect
import re
import subprocess
import sys
import textwrap
import typing

import meshcore.abc
import meshcore.blocking
import meshcore.graph
import meshcore.shuffle
import meshcore.store
import meshcore.sync
import meshcore.weights
from meshcore._base.blocking import PlainWith, methods_of
from tests.support import ROOT

STUB = ROOT / "meshcore/blocking.pyi"
# A name of a handle that is copied from the source means its blocking form here, as it should.
HEAD = """\
# Written by `python -m tests.project.stubs`, from the async classes.

from collections.abc import (
    AsyncIterable, AsyncIterator, Callable, Hashable, Iterable, Iterator, Mapping, Sequence
)
from types import TracebackType
from typing import Any, Concatenate, Generic, Self, SupportsIndex, overload

import meshcore
import meshcore.graph
import meshcore.shuffle
import meshcore.store
import meshcore.sync
import meshcore.weights
from meshcore import Block, Failure, NodeStatistics, ProcStatistics, ValueMesh
from meshcore._actors.client.replies import T_co
from meshcore._actors.handles.meshes import A_co, Coro, P, R, V
from meshcore._actors.handles.ports import T
from meshcore._actors.node import A
from meshcore._actors.policies import Policy
from meshcore._base.shape import Index
from meshcore.shuffle import ShuffleStatistics
from meshcore.store._client import Value
from meshcore.weights import WeightsStatistics
"""
WITH = """\
def __enter__(self) -> Self: ...
def __exit__(
    self,
    kind: type[BaseException] | None,
    error: BaseException | None,
    traceback: TracebackType | None,
) -> bool | None: ..."""
ITERATOR = "def __iter__(self) -> Self: ...\ndef __next__(self) -> T: ..."


class Unquote(ast.NodeTransformer):
    def visit_Constant(self, node):
        return ast.parse(node.value, mode="eval").body if isinstance(node.value, str) else node


def declare(function, summary):
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    result = ast.unparse(Unquote().visit(node.returns)).replace("AsyncIterator", "Iterator")
    result = re.sub(r"Block\[(\w+\[\w+\]), blocking\.", r"Block[meshcore.\1, ", result)
    decorators = "".join(f"@{ast.unparse(each)}\n" for each in node.decorator_list)
    body = f'\n    """{summary}"""' if summary else " ..."
    arguments = ast.unparse(node.args).replace("_AS_BEFORE", "...")
    return f"{decorators}def {node.name}({arguments}) -> {result}:{body}"


def summary_of(thing):
    return (inspect.getdoc(thing) or "").partition("\n")[0] if thing.__doc__ else ""


def members(cls):
    for name, kind in inspect.get_annotations(cls).items():
        if name[0] != "_":
            yield f"@property\ndef {name}(self) -> {kind.__name__}: ..."
    for name, it in inspect.getmembers_static(cls, lambda it: isinstance(it, property)):
        is_ours = it.fget.__module__.startswith("meshcore")
        if is_ours and name[0] != "_" and name not in ("aio", "blocking"):
            yield declare(it.fget, summary_of(it))
    for name, method in methods_of(cls):
        if name not in vars(PlainWith) and name not in vars(meshcore.abc.Launcher):
            for each in typing.get_overloads(method) or [method]:
                yield declare(each, summary_of(method))
    if issubclass(cls, PlainWith):
        yield WITH
    if hasattr(cls, "__anext__"):
        yield ITERATOR
    elif hasattr(cls, "__iter__"):
        yield declare(cls.__iter__, "")


def declare_class(name):
    modules = [meshcore, meshcore.graph, meshcore.shuffle, meshcore.store, meshcore.sync]
    modules.append(meshcore.weights)
    module = next(each for each in modules if hasattr(each, name))
    cls = getattr(module, name)
    variables = ", ".join(each.__name__ for each in cls.__parameters__)
    subscript = f"[{variables}]" if variables else ""
    body = [
        f'"""The blocking form of `{module.__name__}.{name}`."""',
        f"@property\ndef aio(self) -> {module.__name__}.{name}{subscript}: ...",
        "@property\ndef blocking(self) -> Self: ...",
        *members(cls),
    ]
    bases = f"(Generic{subscript})" if variables else ""
    return f"class {name}{bases}:\n" + textwrap.indent("\n".join(body), "    ")


def render():
    names = meshcore.blocking.__all__
    text = "\n".join([HEAD, f"__all__ = {names}", *map(declare_class, names)])
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", STUB]
    return subprocess.check_output(command, input=text, text=True, cwd=ROOT)


if __name__ == "__main__":
    STUB.write_text(render())
