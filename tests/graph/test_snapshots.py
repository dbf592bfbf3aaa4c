"""A task's result, or a run's input, is the value at that moment."""

import contextvars
import dataclasses
import threading

import numpy as np
import pytest
import trio

import meshcore
from meshcore.graph import Graph
from tests.bulk.samples import MB
from tests.graph.support import Stage

simulated = pytest.mark.simulate(seeds=2)
both_kinds = pytest.mark.parametrize("kind", ["run", "plain"])
variable = contextvars.ContextVar("variable")


@dataclasses.dataclass
class Record:
    items: np.ndarray
    notes: list


@simulated
@both_kinds
@pytest.mark.parametrize("size", [4, MB // 16, MB // 4])
async def test_no_task_sees_a_later_change_to_a_result(kind, size):
    def refill(stage, number):
        record = vars(stage).setdefault("record", Record(np.empty(size, "i8"), []))
        record.items[:], record.notes[:] = number, [number]
        return {"record": record}

    def spoil(_, *results):
        records = [each["record"] for each in results]
        seen = [(*np.unique(each.items).tolist(), *each.notes) for each in records]
        for each in records:
            each.items[:], each.notes[:] = -1, []
        return seen

    async with meshcore.open_procs(2) as procs:
        stages, graph = await procs.spawn(Stage), Graph()
        first, second = (graph.task(stages[0], kind, refill, number) for number in (1, 2))
        readers = [graph.task(stages[at], kind, spoil, first, second) for at in (0, 0, 1, 1)]
        async with graph.compile(*readers).open() as run:
            assert await run() == await run() == ([(1, 1), (2, 2)],) * 4


@simulated
async def test_what_cannot_be_copied_reaches_a_later_task_as_itself():
    def make(stage):
        stage.lock, stage.items = threading.Lock(), [1]
        return stage.lock, stage.items

    def compare(stage, made):
        return made[0] is stage.lock, made[1] is stage.items, made[1]

    async with meshcore.open_procs(1) as procs:
        stage, graph = await procs.spawn(Stage), Graph()
        made = graph.task(stage, "run", make)
        plan = graph.compile(*(graph.task(stage, "run", compare, made) for _ in range(2)))
        async with plan.open() as run:
            assert await run() == ((True, True, [1]), (True, False, [1]))


@simulated
async def test_a_result_is_taken_before_any_other_task_of_the_actor_runs():
    async def make(_):
        async def spoil():
            items[:] = -1

        items = np.ones(MB // 4)
        variable.set(1)  # after which the graph goes on in another task
        meshcore.current_actor().nursery.start_soon(spoil)
        return items

    async with meshcore.open_procs(1) as procs:
        graph = Graph()
        async with graph.compile(graph.task(await procs.spawn(Stage), "run", make)).open() as run:
            assert (await run() == 1).all()


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_inputs_are_taken_at_once_and_each_reader_has_its_own():
    async def spoil():
        items[:] = -1

    async def add(_, items):
        items += 1
        return np.unique(items).tolist()

    items = np.zeros(MB // 4)
    async with meshcore.open_procs(1) as procs:
        stage, graph = await procs.spawn(Stage), Graph()
        blob, x, y = graph.input(), graph.input(), graph.input()
        graph.task(stage, "run", lambda _, blob: None, blob)
        sums = [graph.task(stage, "run", add, each) for each in (x, y)]
        async with graph.compile(*sums, x).open() as run, trio.open_nursery() as nursery:
            nursery.start_soon(spoil)
            first, second, echo = await run(bytes(40 * MB), items, items)
    assert first == second == [1] and not echo.any()
