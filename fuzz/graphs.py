"""Random graphs, run many at a time through faults, and what must be true of each run."""

import collections
import math
import random

import trio

import meshcore
from meshcore.graph import Graph, check
from meshcore.launch import Local
from meshcore.testing import Faults, current_simulation, simulate


class Record:
    """Simulated processes share it."""

    current = None

    def __init__(self, chance):
        self.size = chance.randint(1, 4)
        self.tasks = []  # each an actor's rank, and earlier tasks
        for at in range(chance.randint(1, 9)):
            sources = chance.sample(range(at), chance.randint(0, min(at, 3)))
            self.tasks.append((chance.randrange(self.size), sources))
        self.outputs = chance.sample(range(len(self.tasks)), min(len(self.tasks), 2))
        self.runs = chance.randint(1, 10)
        self.limit = chance.choice([1, 2, 4, 16])
        self.padding = bytes(chance.choice([0] * 12 + [10_000] * 3 + [70_000] * 4 + [1_200_000]))
        self.bad = {run: chance.randrange(len(self.tasks)) for run in some(chance, self.runs)}
        self.impatient = some(chance, self.runs)
        self.victim = chance.choice([None, None, None, chance.choice(self.tasks)[0]])
        self.began = collections.defaultdict(list)  # runs and tasks, by rank
        self.busy = set()
        self.outcomes = {}

    def wanted(self, run, at):
        return run, at, [self.wanted(run, source) for source in self.tasks[at][1]]


def some(chance, count):
    return [each for each in range(count) if chance.random() < 0.15]


class Stage(meshcore.Actor):
    @meshcore.endpoint
    def plain(self, at, run, *inputs):
        record = Record.current
        record.began[meshcore.current_actor().rank].append((run, at))
        self.check_alone()
        if record.bad.get(run) == at:
            raise KeyError(run)
        return (run, at, [value for value, _ in inputs]), record.padding

    @meshcore.endpoint
    async def waiting(self, at, run, *inputs):
        result = self.plain(at, run, *inputs)
        Record.current.busy.add(self)
        try:
            await trio.sleep(random.Random(run * 100 + at).choice([0, 0.1, 1]))
        finally:
            Record.current.busy.remove(self)
        return result

    @meshcore.endpoint
    def check_alone(self):
        assert self not in Record.current.busy, "two handlers overlapped"


def build(stages, chance):
    record, graph, values = Record.current, Graph(), []
    run = graph.input()
    for at, (rank, sources) in enumerate(record.tasks):
        least = [int(record.tasks[source][0] == rank) for source in sources]
        inputs = [
            graph.edge(values[source], capacity=chance.choice([low, low, 1, 3]))
            for source, low in zip(sources, least, strict=True)
        ]
        method = chance.choice([Stage.plain, Stage.waiting])
        values.append(graph.task(stages[rank], method, at, run, *inputs))
    return graph.compile(*(values[at] for at in record.outputs))


async def main(chance):
    record = Record.current

    async def one_run(number, delay, patience):
        await trio.sleep(delay)
        with trio.move_on_after(patience):
            try:
                record.outcomes[number] = await run(number)
            except (KeyError, meshcore.ActorDied) as error:
                record.outcomes[number] = error

    async def meddle():
        for _ in range(3):
            await trio.sleep(chance.random())
            await stages.call(Stage.check_alone)
        if record.victim is not None:
            current_simulation().kill(procs[record.victim])

    launcher = Local(chance.randint(1, record.size))
    async with meshcore.open_procs(
        record.size, launcher=launcher, on_failure=lambda _: None
    ) as procs:
        stages = await procs.spawn(Stage)
        plan = build(stages, chance)
        check({name: ops * 3 for name, ops in plan.schedule.items()}, plan.schedule.capacity)
        async with plan.open(max_in_flight=record.limit) as run, trio.open_nursery() as nursery:
            nursery.start_soon(meddle)
            for number in range(record.runs):
                patience = chance.random() if number in record.impatient else math.inf
                nursery.start_soon(one_run, number, chance.choice([0, 0, 1, 3]), patience)


def judge(record):
    for rank, began in record.began.items():
        assert len(began) == len(set(began)), f"G2: a task ran twice: {began}"
        runs = list(dict.fromkeys(run for run, _ in began))
        in_order = sorted(began, key=lambda each: (runs.index(each[0]), each[1]))
        assert began == in_order, f"G3: rank {rank} ran its tasks out of order: {began}"
    for run in range(record.runs):
        outcome = record.outcomes.get(run)
        if outcome is None:
            assert run in record.impatient, f"run {run} had no outcome"
        elif isinstance(outcome, meshcore.ActorDied):
            assert f"Stage[{record.victim}]" in str(outcome), f"G6: {outcome}"
        elif run in record.bad:
            assert repr(outcome) == repr(KeyError(run)), f"run {run} hid its error: {outcome}"
        else:
            assert not isinstance(outcome, Exception), f"run {run} had another's error: {outcome}"
            outputs = [value for value, _ in (outcome if len(record.outputs) > 1 else [outcome])]
            wanted = [record.wanted(run, at) for at in record.outputs]
            assert outputs == wanted, f"run {run} has a wrong result: {outputs}"
            for at, (rank, _) in enumerate(record.tasks):
                assert (run, at) in record.began[rank], f"G2: task {at} of run {run} never ran"


def run_seed(seed):
    chance = random.Random(seed)
    record = Record.current = Record(chance)
    faults = Faults(delay=chance.random() / 2, split_read=0.2, reset=chance.choice([0, 0.01]))
    simulate(main, chance, seed=seed, faults=faults, shrink=False)
    judge(record)
    failed = sum(isinstance(outcome, Exception) for outcome in record.outcomes.values())
    return {"graph runs passed": len(record.outcomes) - failed, "graph runs failed": failed}
