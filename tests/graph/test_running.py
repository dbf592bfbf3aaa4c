import dataclasses
import os
import pathlib
import threading
import time

import anyio
import numpy as np
import pytest
import trio

import meshcore
from meshcore import UsageError
from meshcore.graph import Graph
from meshcore.launch import Local
from meshcore.testing import Faults, Stuck, simulate
from tests.bulk.conftest import path as path
from tests.bulk.samples import MB, noise
from tests.graph.support import Stage, chain
from tests.support import moved, until

pytestmark = pytest.mark.one_case

simulated = pytest.mark.simulate(seeds=5, faults=Faults(delay=0.3, longest_delay=0.002))
both_kinds = pytest.mark.parametrize("kind", ["run", "plain"])


def same(_, value):
    return value


@pytest.mark.anyio
@both_kinds
async def test_inputs_constants_nests_keywords_and_outputs(kind):
    def show(_, *args, **kwargs):
        return args, kwargs

    async with meshcore.open_procs(2) as procs:
        stages, graph = await procs.spawn(Stage), Graph()
        x, y, _unused = graph.input(), graph.input(), graph.input()
        a = graph.task(stages[0], kind, lambda _, x, y: x - y, x, y=y)
        b = graph.task(stages[1], kind, show, [a, {"k": (x, 7)}], a, "text", last=[1, 2])
        async with graph.compile(b, a, y, a).open() as run:
            assert await run(5, 3, threading.Lock()) == (
                (([2, {"k": (5, 7)}], 2, "text"), {"last": [1, 2]}),
                *(2, 3, 2),
            )
            for args, kwargs in [((1,), {}), ((1, 2, 3), {"x": 1})]:
                with pytest.raises(TypeError, match="takes 3 positional inputs"):
                    await run(*args, **kwargs)


@simulated
async def test_tasks_with_no_input_or_output_run_once_a_run_and_are_waited_for():
    async def step(stage):
        await trio.sleep(5)
        stage.log.append("step")
        return threading.Lock()  # which goes nowhere

    async with meshcore.open_procs(2) as procs:
        stages, graph = await procs.spawn(Stage), Graph()
        graph.task(stages[0], Stage.note, "source")
        graph.task(stages[1], Stage.run, step)
        async with graph.compile().open() as run:
            for runs in (1, 2):
                assert await run() is None
                assert await stages[1].call_one(Stage.beside, lambda s: s.log) == ["step"] * runs
            await trio.sleep(100)
            assert await stages[0].call_one(Stage.read_log) == ["source"] * 2


@pytest.mark.anyio
async def test_each_kind_of_task_runs_where_its_endpoint_would():
    def thread(_, before=()):
        return *before, threading.get_ident()

    async with meshcore.open_procs(1) as procs:
        stage = await procs.spawn(Stage)
        kinds = ["plain", "run", "run", "plain", "plain"]
        wanted = [(await stage.call_one(kind, thread))[0] for kind in kinds]
        async with chain(*((stage, kind, thread) for kind in kinds)).open() as run:
            assert [list(await run(())) for _ in range(2)] == [wanted] * 2


@pytest.mark.anyio
@both_kinds
async def test_values_of_any_size_take_the_usual_path_and_may_be_kept(path, kind):
    def add_one(_, array):
        array += 1
        return array

    sizes = [0, 1, 4071, 4072, 5000, 60_000, 70_000, 300_000, MB, 1_200_000, *[20 * MB] * 3, 3]
    async with path.open(2) as procs:
        stages = await procs.spawn(Stage)
        async with chain(*((stage, kind, add_one) for stage in stages)).open() as run:
            kept = [await run(noise(size) + at) for at, size in enumerate(sizes)]
        assert all(np.array_equal(kept[at], noise(n) + at + 2) for at, n in enumerate(sizes))
        kept_in_the_pickle = MB if path.bulk == "auto" else 256 << 10
        large = sum(size for size in sizes if size > kept_in_the_pickle)
        assert moved(procs.node) == {path.key: 2 * large}  # what it sent and got, and no more


@pytest.mark.anyio
@pytest.mark.parametrize("size", [10, MB])
async def test_a_result_is_taken_at_once_and_each_reader_has_its_own(size):
    def make(stage):
        stage.array = np.zeros(size, "u1")
        return stage.array

    def spoil(_, array):
        before = int(array.max())
        array += 1
        return before

    async with meshcore.open_procs(3) as procs:
        stages, graph = await procs.spawn(Stage), Graph()
        made = graph.task(stages[0], Stage.plain, make)
        graph.task(stages[0], Stage.plain, lambda stage: stage.array.fill(9))
        readers = [graph.task(stages[rank], Stage.plain, spoil, made) for rank in (1, 2, 2)]
        own = graph.task(stages[0], Stage.plain, spoil, made)
        async with graph.compile(*readers, own).open() as run:
            assert [await run() for _ in range(3)] == [(0, 0, 0, 0)] * 3


@pytest.mark.slow
@pytest.mark.anyio
@both_kinds
async def test_small_values_and_a_scripts_classes_leave_the_links_alone(kind):
    @dataclasses.dataclass
    class Batch:
        number: int

    async def link_bytes_of_ten_runs():
        before = procs.node.statistics().bytes_received
        assert [await run(Batch(n)) for n in range(10)] == [Batch(n) for n in range(10)]
        return procs.node.statistics().bytes_received - before

    async with meshcore.open_procs(2) as procs:
        stages = await procs.spawn(Stage)
        async with chain(*((stage, kind, same) for stage in stages)).open() as run:
            assert 0 in [await link_bytes_of_ten_runs() for _ in range(20)]


@pytest.mark.anyio
async def test_ports_and_handles_pass_through():
    async def use(_, pair):
        await pair[0].send(await pair[1].call_one(Stage.echo, "hello"))

    async with meshcore.open_procs(2) as procs:
        stages, (send, receive) = await procs.spawn(Stage), meshcore.open_port(5)
        async with chain((stages[0], "plain", same), (stages[1], "run", use)).open() as run:
            await run((send, stages[0]))
            await send.aclose()
            assert [item async for item in receive] == ["hello"]


@pytest.mark.slow
@pytest.mark.anyio
@both_kinds
async def test_many_tasks_each_get_their_own_result_even_when_the_pipes_are_full(kind):
    async def caller(number):
        for size in (1, 60_000, 9000, 200_000):
            assert await run(bytes([number]) * size) == bytes([number]) * size

    async with meshcore.open_procs(2) as procs:
        stages = await procs.spawn(Stage)
        plan = chain(*((stage, kind, same) for stage in [*stages, stages[0]]))
        async with plan.open(max_in_flight=40) as run, anyio.create_task_group() as group:
            for number in range(200):
                group.start_soon(caller, number)


@simulated
@pytest.mark.parametrize(
    ("capacity", "limit", "ahead"), [(0, 9, 2), (1, 9, 3), (3, 9, 5), (3, 4, 4), (10**9, 7, 7)]
)
async def test_a_writer_gets_only_as_far_ahead_as_capacity_and_the_limit_allow(
    capacity, limit, ahead
):  # G7
    async with meshcore.open_procs(2) as procs:
        stages, graph = await procs.spawn(Stage), Graph()
        value = graph.edge(graph.task(stages[0], Stage.tag, graph.input()), capacity=capacity)
        graph.task(stages[1], Stage.run, lambda stage, _: stage.gate.wait(), value)
        async with graph.compile().open(max_in_flight=limit) as run, trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(run, number)
                await trio.sleep(1)
            assert await stages[0].call_one(Stage.read_log) == list(range(ahead))
            await stages[1].call_one(Stage.release)
        assert await stages[0].call_one(Stage.read_log) == list(range(20))


@pytest.mark.anyio
@both_kinds
@pytest.mark.parametrize("other", ["run", "plain"])
async def test_calls_and_a_second_graph_take_turns_with_a_busy_graph(kind, other):
    def alone(stage, value):
        stage.log.append(value)
        os.sched_yield()
        assert stage.log == [value]
        return stage.log.pop()

    async def keep_running(run):
        while True:
            assert await run(1) == 1

    async with meshcore.open_procs(1) as procs:
        stage = await procs.spawn(Stage)
        async with (
            chain((stage, kind, alone)).open() as run,
            chain((stage, other, alone)).open() as second,
            anyio.create_task_group() as group,
        ):
            for _ in range(4):
                group.start_soon(keep_running, run)
            for number in range(2, 200):
                assert await stage.call_one(other, alone, number) == number
                assert await second(-number) == -number
            group.cancel_scope.cancel()


@pytest.mark.anyio
@both_kinds
async def test_a_run_does_not_overtake_an_earlier_cast(kind):  # G3
    async with meshcore.open_procs(1) as procs:
        stage = await procs.spawn(Stage)
        await stage.cast(Stage.beside, lambda stage: stage.gate.wait())
        async with chain((stage, kind, lambda stage, _: stage.log[-1])).open() as run:
            for number in range(200):
                await stage.cast(Stage.note, number)
                assert await run(None) == number
        await stage.call_one(Stage.release)


@pytest.mark.anyio
async def test_an_actor_can_drive_a_graph_of_others_and_the_callers_own_process_can_take_part():
    async def drive(_, plan):
        async with plan.open() as run:
            return await run(0)

    async with meshcore.open_procs(2) as procs:
        stages, local = await procs.spawn(Stage), await procs.node.spawn(Stage)
        plan = chain((local, "tag", "a"), (stages[1], "tag", "b"), (local, "plain_tag", "c"))
        assert await stages[0].call_one(Stage.run, drive, plan) == ("c", ("b", ("a", 0)))
        assert await drive(None, plan) == ("c", ("b", ("a", 0)))
        with pytest.raises(UsageError, match="cannot open a graph that it has tasks in"):
            await stages[1].call_one(Stage.run, drive, plan)


@pytest.mark.slow
@pytest.mark.anyio
@both_kinds
async def test_an_idle_graph_is_never_scheduled(kind):
    def times_scheduled():
        stats = [each for pid in pids for each in pathlib.Path(f"/proc/{pid}/task").iterdir()]
        return [(stat / "schedstat").read_text().split()[2] for stat in stats]

    async def is_asleep():
        before = times_scheduled()
        await anyio.sleep(0.3)
        return times_scheduled() == before

    async with meshcore.open_procs(2) as procs:
        stages = await procs.spawn(Stage)
        pids, plan = await stages.call(Stage.pid), chain(*((each, kind, same) for each in stages))
        async with plan.open() as run, plan.open() as again:
            assert [await run(1), await again(2)] == [1, 2]
            await until(is_asleep)


def test_a_stuck_run_says_what_it_lacks():
    async def main():
        async with meshcore.open_procs(2, launcher=Local(2)) as procs:
            stages = await procs.spawn(Stage)
            async with chain((stages[0], "echo"), (stages[1], "wait")).open() as run:
                await run(None)

    with pytest.raises(Stuck, match="whose run 0 lacks wait#1 -> output0"):
        simulate(main, seed=0)


@simulated
async def test_an_open_graph_is_no_load_and_containers_are_taken_as_they_were():
    async with meshcore.open_procs(2) as procs:
        stages, graph, items = await procs.spawn(Stage), Graph(), []
        outputs = [graph.task(stages[0], "echo", items.append(n) or items) for n in range(2)]
        async with graph.compile(*outputs).open() as run:
            assert await run() == ([0], [0, 1])
            assert {stages.choose(), stages.choose()} == set(stages)


@pytest.mark.anyio
async def test_a_plain_tasks_result_leaves_before_the_next_task_blocks_the_loop(tmp_path):  # G8
    def block_until_read(_, name):
        give_up = time.monotonic() + 10
        while not (tmp_path / name).exists() and time.monotonic() < give_up:
            time.sleep(0.001)
        return (tmp_path / name).exists()

    async with meshcore.open_procs(2, launcher=Local(hosts=2)) as procs:
        stages, graph = await procs.spawn(Stage), Graph()
        name = graph.task(stages[0], Stage.plain, same, graph.input())
        was_read = graph.task(stages[0], Stage.run, block_until_read, name)
        graph.task(stages[1], Stage.run, lambda _, name: (tmp_path / name).touch(), name)
        async with graph.compile(was_read).open() as run:
            for number in range(100):
                assert await run(str(number))
