import functools
import re
import threading

import pytest
import trio

import meshcore
from meshcore import SerializationError, UsageError
from meshcore.graph import Compute, DeadlockError, Graph, check
from meshcore.launch import Local
from meshcore.testing import Faults
from tests.graph.support import SHAPES, Stage, build, chain, expected

simulated = pytest.mark.simulate(seeds=1)


@pytest.mark.simulate(seeds=3, faults=Faults(delay=0.3, reset=0.002))
@pytest.mark.parametrize("shape", SHAPES)
async def test_a_hard_shape_is_safe_at_capacity_0_with_runs_in_flight_across_hosts(shape):
    async def one(x):
        assert await run(x) == expected(SHAPES[shape], x)

    async with meshcore.open_procs(4, launcher=Local(2)) as procs:
        plan = build(await procs.spawn(Stage), SHAPES[shape], capacity=0)
        check({name: ops * 3 for name, ops in plan.schedule.items()}, plan.schedule.capacity)
        async with plan.open(max_in_flight=3) as run, trio.open_nursery() as nursery:
            for x in range(5):
                nursery.start_soon(one, x)


@pytest.mark.anyio
@pytest.mark.parametrize("method", ["tag", "plain_tag"])
async def test_the_hard_shapes_run_on_real_processes_each_actors_tasks_in_order(method):
    async with meshcore.open_procs(4) as procs:
        for tasks in SHAPES.values():
            stages = await procs.spawn(Stage)
            async with build(stages, tasks, method, capacity=0).open() as run:
                assert [await run(x) for x in range(3)] == [expected(tasks, x) for x in range(3)]
            assert list(await stages.call(Stage.read_log)) == [
                [at for at, task in enumerate(tasks) if task[0] == rank] * 3 for rank in range(4)
            ]


@simulated
@pytest.mark.parametrize("capacity", [0, 1])
async def test_1f1b_takes_as_long_as_its_bubble_says(capacity):
    class Slow(Stage):
        @meshcore.endpoint
        async def tag(self, name, *values):
            await trio.sleep(1)

    async with meshcore.open_procs(4) as procs:
        async with build(await procs.spawn(Slow), SHAPES["1F1B"], capacity=capacity).open() as run:
            began = trio.current_time()
            await run(0)
            assert trio.current_time() - began == pytest.approx(2 * (8 + 4 - 1), abs=0.1)


@simulated
@pytest.mark.parametrize("edge", [{"capacity": 0}, {"transport": "torch"}])
async def test_capacity_0_within_an_actor_is_a_deadlock(edge):
    async with meshcore.open_procs({"a": 1, "b": 2}) as procs:
        stages, graph = await procs.spawn(Stage), Graph()
        first = graph.task(stages[1], Stage.echo, 1)
        second = graph.task(stages.slice(b=1), Stage.echo, graph.edge(first, **edge))
        with pytest.raises(DeadlockError, match=r"Stage\[a=0, b=1\] waits .* use an ordinary edge"):
            graph.compile(second)


@simulated
async def test_the_schedule_prints_as_a_table_and_can_be_checked():
    async with meshcore.open_procs(2) as procs:
        plan = build(await procs.spawn(Stage), SHAPES["reversed reads"], capacity=0)
    head, _, *rows = [re.split(r"\s*\|\s*", line) for line in str(plan.schedule).splitlines()]
    assert head == ["caller", "Stage[0]", "Stage[1]"]
    assert [row[2] for row in rows if row[2]] == [
        "read tag#0 -> tag#2",
        "read tag#1 -> tag#2",
        "tag#2",
        "write tag#2 -> output2",
    ]
    assert plan.schedule["Stage[1]"][2] == Compute("tag#2")
    assert plan.schedule.capacity["tag#0 -> tag#2"] == 0
    check(plan.schedule)


@simulated
async def test_names_stay_text_in_a_diagram_and_namesakes_are_told_apart():
    name = 'a"]\nend; <b>`x`#amp; _i_'
    async with meshcore.open_procs(1) as procs:
        odd = await procs.spawn(type(name, (Stage,), {}))
        one, two = await procs.spawn(Stage), await procs.spawn(Stage)
        graph = Graph()
        first = graph.task(odd, Stage.plain_tag, graph.input())
        second = graph.task(one, Stage.echo, graph.edge(first, capacity=0))
        plan = graph.compile(graph.task(two, Stage.echo, second))
    text = plan.to_mermaid()
    labels = re.findall(r'\["(.*)"\]$', text, re.MULTILINE)
    assert not set('"<>`[]') & set("".join(labels))
    assert [re.sub(r"#(\d+);", lambda found: chr(int(found[1])), each) for each in labels] == [
        *(f"{name}[0]", "plain_tag#0", "Stage[0]", "echo#1", "Stage[0] (2)", "echo#2")
    ]
    assert [line.strip() for line in text.splitlines() if "-->" in line] == [
        *("input0 --> t0", "t0 -->|capacity 0| t1", "t1 --> t2", "t2 --> output0")
    ]
    assert len(str(plan.schedule).splitlines()) == 5


@simulated
async def test_a_plan_is_not_changed_by_what_is_added_later():
    async with meshcore.open_procs(1) as procs:
        stage, graph = await procs.spawn(Stage), Graph()
        first = graph.task(stage, Stage.tag, "first")
        early = graph.compile(first)
        late = graph.compile(graph.task(stage, Stage.tag, "second", first, graph.input()))
        async with early.open() as run_early, late.open() as run_late:
            assert await run_early() == ("first",)
            assert await run_late(1) == ("second", ("first",), 1)


@simulated
async def test_mistakes_in_building_are_named():
    class Streamer(Stage):
        @meshcore.endpoint
        async def items(self):
            yield 1

    async with meshcore.open_procs(2) as procs:
        stages, graph = await procs.spawn(Streamer), Graph()
        x, foreign = graph.input(), Graph().input()
        by_torch = graph.edge(graph.task(stages[0], "echo", x), transport="torch")
        for mistake, text in [
            (lambda: graph.task(stages, Stage.echo, x), "this mesh has 2"),
            (lambda: graph.task(procs[0], Stage.echo, x), "expected one actor"),
            (lambda: graph.task(stages[0], "absent"), "is not an endpoint"),
            (lambda: graph.task(stages[0], Streamer.items), "generator"),
            (lambda: graph.task(stages[0], Stage.echo, [foreign]), "another graph"),
            (lambda: graph.edge(1), "must come from input"),
            (lambda: graph.edge(x, capacity=-1), "at least 0"),
            (lambda: graph.edge(x, capacity=1.5), "whole number"),
            (lambda: graph.edge(x, transport="nccl"), '"auto" or "torch"'),
            (lambda: graph.edge(x, transport="torch", capacity=1), "has capacity 0"),
            (lambda: graph.compile([x]), "an output must come from"),
            (lambda: graph.compile(by_torch), "between actors"),
            (lambda: graph.compile(x).open(max_in_flight=0), "max_in_flight"),
            (lambda: Graph().compile(), "no task"),
            (lambda: bool(x), "no truth"),
        ]:
            with pytest.raises(UsageError, match=text):
                mistake()

        for constant, text in [
            (threading.Lock(), "a constant of tag#0 cannot be pickled.*lock"),
            (functools.partial(print, x), "a constant of tag#0.*inside lists, tuples and dict"),
        ]:
            with pytest.raises(SerializationError, match=text):
                async with chain((stages[0], Stage.tag, constant)).open():
                    pass
