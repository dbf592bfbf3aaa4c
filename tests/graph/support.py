"""An actor for graphs, and the shapes that a scheduler is most likely to get wrong."""

import meshcore
from meshcore.graph import Graph
from tests.support import Worker


class Stage(Worker):
    @meshcore.endpoint
    async def tag(self, name, *values):
        self.log.append(name)
        return (name, *values)

    @meshcore.endpoint
    def plain_tag(self, name, *values):
        self.log.append(name)
        return (name, *values)

    @meshcore.endpoint
    def plain(self, fn, *args, **kwargs):
        return fn(self, *args, **kwargs)


def chain(*steps):
    """Each step is an actor, an endpoint and constants, and is given the last one's result."""
    graph = Graph()
    value = graph.input()
    for step in steps:
        value = graph.task(*step, value)
    return graph.compile(value)


def one_f_one_b(stages, batches):
    """Tasks in an order in which each stage does its own 1F1B."""
    todo = []
    for stage in range(stages):
        warm = min(stages - stage, batches)
        order = [("f", batch) for batch in range(warm)]
        for batch in range(batches):
            order += [("b", batch)] + [("f", batch + warm)] * (batch + warm < batches)
        todo.append(order)
    tasks, index = [], {}
    while any(todo):
        for stage, order in enumerate(todo):
            while order:
                kind, batch = order[0]
                if kind == "f":
                    needs = [("f", batch, stage - 1)] * (stage > 0)
                else:
                    needs = [("f", batch, stage), *[("b", batch, stage + 1)] * (stage < stages - 1)]
                if not all(need in index for need in needs):
                    break
                index[*order.pop(0), stage] = len(tasks)
                tasks.append((stage, [index[need] for need in needs] or ["x"]))
    return tasks


# Each task is an actor's rank, and its arguments: earlier tasks, or the input.
SHAPES = {
    "reversed reads": [(0, ["x"]), (0, ["x"]), (1, [1, 0])],
    "swap": [(0, ["x"]), (1, ["x"]), (0, [1]), (1, [0])],
    "ring of three": [(0, ["x"]), (1, ["x"]), (2, ["x"]), (1, [0]), (2, [1]), (0, [2])],
    "A B A B A B": [(0, ["x"]), *((at % 2, [at - 1]) for at in range(1, 6))],
    "diamond": [(0, ["x"]), (1, [0]), (2, [0]), (3, [1, 2])],
    "one value read twice": [(0, ["x"]), (1, [0]), (1, [0])],
    "1F1B": one_f_one_b(4, 8),
}


def build(stages, tasks, method="tag", **edge):
    """Every task is an output. `edge` is for each edge between actors."""
    graph, values = Graph(), []
    x = graph.input()
    for at, (rank, sources) in enumerate(tasks):
        args = [
            x
            if source == "x"
            else graph.edge(values[source], **(edge if tasks[source][0] != rank else {}))
            for source in sources
        ]
        values.append(graph.task(stages[rank], method, at, *args))
    return graph.compile(*values)


def expected(tasks, x):
    values = []
    for at, (_, sources) in enumerate(tasks):
        values.append((at, *(x if source == "x" else values[source] for source in sources)))
    return tuple(values)
