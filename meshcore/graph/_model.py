"""A compiled graph, as its plan and its actors know it.

A *party* is an actor's index, or `CALLER`. Each use of a value is an edge of its own, and one
between two parties is a channel. Two kinds of edge carry nothing: one starts an actor whose first
task would otherwise wait for nobody, and one says that an actor has done its last task, if that
tells nobody else. So an actor never runs ahead, and the caller hears when a run is over.
"""

import enum
from typing import Any, Final

import msgspec

from meshcore import ActorMesh

CALLER: Final = -1


class Edge(msgspec.Struct, frozen=True):
    id: int
    name: str
    writer: int
    reader: int
    source: int  # a task, or the caller's input
    target: int  # a task, or the caller's output
    capacity: float
    is_torch: bool = False
    carries: bool = True

    @property
    def is_between_actors(self) -> bool:
        return self.writer != self.reader and CALLER not in (self.writer, self.reader)


class Task(msgspec.Struct, frozen=True):
    id: int
    party: int
    method: str
    is_async: bool
    args: Any  # these two are templates, with a gap for each of the first `inputs`
    kwargs: Any
    inputs: list[Edge]
    outputs: list[Edge]

    @property
    def label(self) -> str:
        return f"{self.method}#{self.id}"


class Verb(enum.Enum):
    READ = enum.auto()
    COMPUTE = enum.auto()
    WRITE = enum.auto()


Step = tuple[Verb, Any]  # and an edge, or a task


class ActorProgram(msgspec.Struct, frozen=True):
    """What an actor is told of the graph."""

    party: int
    names: dict[int, str]  # its own, and its neighbours'
    steps: list[Step]
    width: int
    max_in_flight: int

    @property
    def edges(self) -> list[Edge]:
        return [edge for verb, edge in self.steps if verb is not Verb.COMPUTE]


class Model(msgspec.Struct, frozen=True):
    actors: list[ActorMesh[Any]]
    names: dict[int, str]  # of the parties
    tasks: list[Task]
    edges: list[Edge]
    inputs: int
    outputs: list[Edge]

    @property
    def width(self) -> int:
        """How many tags each run has: one for each edge, and the last for news of the run."""
        return len(self.edges) + 1
