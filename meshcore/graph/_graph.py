"""Building a graph, and compiling it."""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, Literal, NoReturn

import msgspec

from meshcore import ActorMesh, DeadlockError, blocking
from meshcore._base.blocking import aio_form
from meshcore._base.errors import InvalidType, InvalidValue
from meshcore._lowlevel import MeshInfo
from meshcore.graph._model import CALLER, Edge, Model, Task
from meshcore.graph._plan import Plan
from meshcore.graph._schedule import as_capacity
from meshcore.graph._trees import hollow


class _Origin(msgspec.Struct, frozen=True):
    party: int
    index: int  # among the tasks, or the inputs
    label: str


class Value:
    """Stands for what an input or a task will give in each run. Only a `Graph` makes one."""

    __slots__ = ("_capacity", "_graph", "_is_torch", "_origin")

    def __init__(
        self, graph: "Graph", origin: _Origin, capacity: float = 1, is_torch: bool = False
    ) -> None:
        self._graph = graph
        self._origin = origin
        self._capacity = capacity
        self._is_torch = is_torch

    def __repr__(self) -> str:
        return f"<graph value {self._origin.label}>"

    def __bool__(self) -> NoReturn:
        raise InvalidType(f"{self!r} has no truth until the graph runs; test it inside a task")

    def __reduce__(self) -> NoReturn:
        raise InvalidType(
            f"{self!r} can be a task's argument, or be inside lists, tuples and dictionaries "
            "that are; but not in their subclasses, or in any other object"
        )

    def __getitem__(self, key: object) -> NoReturn:
        raise InvalidType(f"{self!r} has no items until the graph runs; pick one out in a task")


class Graph:
    """Tasks, and the values that pass between them. An actor's tasks run in the order added."""

    def __init__(self) -> None:
        self._inputs = 0
        self._tasks: list[tuple[Task, list[Value]]] = []
        self._parties: dict[Hashable, int] = {}
        self._actors: list[ActorMesh[Any]] = []
        self._names = {CALLER: "caller"}
        self._namesakes = Counter(self._names.values())

    def input(self) -> Value:
        """The next positional argument of each run."""
        self._inputs += 1
        return Value(self, _Origin(CALLER, self._inputs - 1, f"input{self._inputs - 1}"))

    def task(
        self,
        actor: "ActorMesh[Any] | blocking.ActorMesh[Any]",
        method: Callable[..., Any] | str,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Value:
        """Have one actor call an endpoint in each run, whether or not its result is used.

        An argument is a `Value`, a constant, or lists, tuples and dictionaries of those. Constants
        are sent once, when the plan is opened.
        """
        info = MeshInfo.of_one(one := aio_form(actor))
        key, name = info.key(), info.label()
        method, is_async = info.endpoint(method)
        tree, values = hollow((args, kwargs), lambda each: isinstance(each, Value))
        for value in values:
            self._check_own(value, "an argument")
        if key not in self._parties:
            self._parties[key] = len(self._actors)
            self._actors.append(one)
            self._namesakes[name] += 1
            count = self._namesakes[name]
            self._names[self._parties[key]] = name if count == 1 else f"{name} ({count})"
        args, kwargs = tree.items if values else tree
        task = Task(len(self._tasks), self._parties[key], method, is_async, args, kwargs, [], [])
        self._tasks.append((task, values))
        return Value(self, _Origin(task.party, task.id, task.label))

    def edge(
        self,
        value: Value,
        *,
        capacity: float | None = None,
        transport: Literal["auto", "torch"] = "auto",
    ) -> Value:
        """The same value, with settings for its way from one actor to whichever task takes this.

        Args:
            value: A task's result.
            capacity: How many runs' values may be unread before the writer waits. The default is
                1. At 0 a write waits until it is read.
            transport: "torch" moves tensors by `torch.distributed`, always at capacity 0.
        """
        self._check_own(value, "what edge() takes")
        if not isinstance(transport, str) or transport not in ("auto", "torch"):
            raise InvalidValue(f'transport must be "auto" or "torch", not {transport!r}')
        is_torch = transport == "torch"
        size = int(not is_torch) if capacity is None else as_capacity("capacity", capacity)
        if is_torch and size:
            raise InvalidValue(f'an edge with transport="torch" has capacity 0, not {capacity}')
        return Value(self, value._origin, size, is_torch)

    def compile(self, *outputs: Value) -> Plan:
        """A plan whose runs give these outputs. Later changes to the graph do not affect it.

        Raises:
            DeadlockError: An edge of capacity 0 leads from an actor to itself.
        """
        for output in outputs:
            self._check_own(output, "an output")
        if not self._tasks:
            raise InvalidValue("this graph has no task")
        tasks = [msgspec.structs.replace(task, inputs=[], outputs=[]) for task, _ in self._tasks]
        model = Model(list(self._actors), dict(self._names), tasks, [], self._inputs, [])
        names = Counter[str]()
        for task, (_, values) in zip(tasks, self._tasks, strict=True):
            target = _Origin(task.party, task.id, task.label)
            task.inputs.extend(_join(model, value, target, names) for value in values)
        for index, value in enumerate(outputs):
            model.outputs.append(
                _join(model, value, _Origin(CALLER, index, f"output{index}"), names)
            )
        _add_signals(model)
        return Plan(model)

    def _check_own(self, value: object, what: str) -> None:
        if not isinstance(value, Value):
            raise InvalidType(f"{what} must come from input() or task(), unlike {value!r:.80}")
        if value._graph is not self:
            raise InvalidValue(f"{what}, {value!r}, belongs to another graph")


def _join(model: Model, value: Value, target: _Origin, names: Counter[str]) -> Edge:
    source, capacity = value._origin, value._capacity
    name = f"{source.label} -> {target.label}"
    names[name] += 1
    name += f" ({names[name]})" if names[name] > 1 else ""
    if CALLER in (source.party, target.party):
        if value._is_torch:
            raise InvalidValue(f'{name} cannot have transport="torch", which is between actors')
        capacity = math.inf  # `max_in_flight` is their limit
    elif source.party == target.party and not capacity:
        actor = model.names[source.party]
        why = f"{actor} waits to write {name} at capacity 0, which it reads itself, only later"
        raise DeadlockError([f"{why}; use an ordinary edge between the tasks of one actor"])
    ends = source.party, target.party, source.index, target.index
    model.edges.append(edge := Edge(len(model.edges), name, *ends, capacity, value._is_torch))
    if source.party != CALLER:
        model.tasks[source.index].outputs.append(edge)
    return edge


def _add_signals(model: Model) -> None:
    def add(name: str, *ends: int) -> Edge:
        writer, reader, source, target = ends
        edge = Edge(len(model.edges), name, writer, reader, source, target, math.inf, carries=False)
        model.edges.append(edge)
        return edge

    for party, first in {task.party: task for task in reversed(model.tasks)}.items():
        if not first.inputs:
            first.inputs.append(add(f"the start of {first.label}", CALLER, party, 0, first.id))
    for party, last in {task.party: task for task in model.tasks}.items():
        if not last.outputs:
            last.outputs.append(add(f"the end of {last.label}", party, CALLER, last.id, 0))
