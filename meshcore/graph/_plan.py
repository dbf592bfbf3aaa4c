"""A compiled graph."""

import functools

from meshcore import blocking
from meshcore._base.blocking import Block, loop_of
from meshcore._base.config import as_whole
from meshcore.graph._driver import Runner, open_graph
from meshcore.graph._mermaid import draw
from meshcore.graph._model import Model, Step, Verb
from meshcore.graph._placing import place
from meshcore.graph._schedule import Compute, Operation, Read, Schedule, Write

MAX_IN_FLIGHT = 1 << 16


class Plan:
    """What `Graph.compile` gives. It can be opened any number of times."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._steps = place(model)

    @functools.cached_property
    def schedule(self) -> Schedule:
        """What each actor does in one run, in order."""
        model = self._model
        columns = {model.names[party]: _show(steps) for party, steps in self._steps.items()}
        channels = [edge for edge in model.edges if edge.carries and edge.writer != edge.reader]
        return Schedule(columns, {edge.name: edge.capacity for edge in channels})

    def to_mermaid(self) -> str:
        """The graph as the text of a Mermaid flowchart."""
        return draw(self._model)

    def open(self, *, max_in_flight: int = 16) -> Block[Runner, "blocking.Runner"]:
        """`async with plan.open() as run` connects the actors, and `await run(*inputs)` runs once.

        A run gives its one output, a tuple of several, or `None`, once every task has finished.
        Any task may call `run`. Past `max_in_flight` runs at once, it waits its turn.

        If a task raises, `run` raises the same, and later runs are not affected. If an actor dies
        or stops, every run raises `ActorDied` (G6). Cancelling `run` returns at once. That run
        still passes through the graph, with its tasks cancelled wherever they next wait.
        """
        limit = as_whole("max_in_flight", max_in_flight, 1, MAX_IN_FLIGHT)
        return Block(open_graph(self._model, self._steps, limit), loop_of(self._model.actors[0]))

    def __repr__(self) -> str:
        return f"<Plan of {len(self._model.tasks)} tasks on {len(self._model.actors)} actors>"


def _show(steps: list[Step]) -> list[Operation]:
    shown: list[Operation] = []
    for verb, item in steps:
        if verb is Verb.COMPUTE:
            shown.append(Compute(item.label))
        elif item.carries:
            shown.append(Read(item.name) if verb is Verb.READ else Write(item.name))
    return shown
