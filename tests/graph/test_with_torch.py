import datetime
import os
import random
import signal
import threading
import time

import anyio
import pytest

import meshcore
from meshcore.graph import DeadlockError, Graph, Read, Write, check
from meshcore.graph._groups import PairGroup
from tests.graph.support import SHAPES, Stage, build
from tests.support import moved, rank, until

pytestmark = [pytest.mark.heavy, pytest.mark.anyio, pytest.mark.timeout(240)]


@pytest.fixture
def anyio_backend():
    return "trio"


class Member(Stage):
    def __init__(self):
        import torch

        super().__init__()
        size = len(meshcore.current_actor().mesh)
        torch.distributed.init_process_group(
            "gloo", os.environ["MEET"], rank=rank(), world_size=size
        )

    @meshcore.endpoint
    def add(self, at, *tensors):
        return sum(tensors) + at

    @meshcore.endpoint
    def follow(self, programs, seconds):
        """Whether this rank gets through its sends and receives."""
        import torch

        group = torch.distributed.new_group(timeout=datetime.timedelta(seconds=60))
        torch.distributed.barrier()
        self.log.append(group)  # closing it would end the others' waits early
        try:
            for op in programs[rank()]:
                tag, writer, reader = op.channel
                move, peer = (group.send, reader) if type(op) is Write else (group.recv, writer)
                move([torch.zeros(1)], peer, tag).wait(datetime.timedelta(seconds=seconds))
        except RuntimeError:
            return False
        return True


def open_group(size, **options):
    def env(placement):
        return {"MEET": f"tcp://{placement.rendezvous}", "GLOO_SOCKET_IFNAME": "lo"}

    return meshcore.open_procs(size, env=env, **options)


async def test_verdicts_agree_with_blocking_gloo():
    chance, verdicts = random.Random(1), []
    async with open_group(3) as procs:
        members = await procs.spawn(Member)
        for _ in range(20):
            programs = {at: [] for at in range(3)}
            for tag in range(chance.randint(2, 4)):
                channel = (tag, *chance.sample(range(3), 2))
                programs[channel[1]].append(Write(channel))
                programs[channel[2]].append(Read(channel))
            for program in programs.values():
                chance.shuffle(program)
            try:
                check(programs)
                verdicts.append(True)
            except DeadlockError:
                verdicts.append(False)
            patience = 30 if verdicts[-1] else 1
            assert all(await members.call(Member.follow, programs, patience)) == verdicts[-1]
    assert 5 <= sum(verdicts) <= 15


async def test_the_hard_shapes_run_on_gloo_with_runs_in_flight():
    import torch

    async def one(x):
        wanted = []
        for at, (_, sources) in enumerate(tasks):
            wanted.append(at + sum(x if each == "x" else wanted[each] for each in sources))
        assert [got.tolist() for got in await run(torch.full([2], x))] == [[n, n] for n in wanted]

    async with open_group(4) as procs:
        members = await procs.spawn(Member)
        for tasks in SHAPES.values():
            plan = build(members, tasks, "add", transport="torch")
            async with plan.open() as run, anyio.create_task_group() as group:
                for x in range(4):
                    group.start_soon(one, x)


def samples(_, divisor=1):
    import torch

    grid = torch.arange(1e6).view(1000, 1000) * (1 // divisor)
    return {
        "large": grid.T,
        "rest": [grid[0, 1].bfloat16(), grid[0] > 5, grid[:0], (grid[1].requires_grad_(), "text")],
    }


def pair(members, first, second):
    graph = Graph()
    value = graph.task(members[0], Stage.run, first, graph.input())
    return graph.compile(
        graph.task(members[1], "plain", second, graph.edge(value, transport="torch"))
    )


async def test_tensors_in_a_nest_go_by_torch_and_an_error_fails_only_its_run():
    def compare(_, got):
        import torch

        assert got["rest"].pop()[0].requires_grad
        torch.testing.assert_close(got, samples(None) | {"rest": samples(None)["rest"][:-1]})
        return moved()

    async with open_group(2) as procs:
        plan = pair(await procs.spawn(Member), samples, compare)
        async with plan.open() as run:
            assert await run(1) == {}
            with pytest.raises(ZeroDivisionError):
                await run(0)
            assert await run(1) == {}
            with pytest.raises(meshcore.UsageError, match="in another open graph"):
                async with plan.open():
                    pass


async def test_calls_and_leaving_at_any_moment_leave_the_process_group_sound():  # G6
    def all_reduce(_):
        import torch

        torch.distributed.all_reduce(tensor := torch.ones(1))
        return tensor.item()

    def call(_, other):
        return other.call_one(Member.add, 1, 1)

    async def keep_running():
        while True:
            assert await run(1) == 2

    async with open_group(2) as procs:
        members = await procs.spawn(Member)
        plan = pair(members, samples, lambda _, got: len(got))
        for delay in range(40):
            with anyio.CancelScope() as scope:
                async with plan.open() as run, anyio.create_task_group() as group:
                    group.start_soon(keep_running)
                    group.start_soon(keep_running)
                    await anyio.sleep(delay / 1000)
                    assert list(await members.call(Stage.plain, all_reduce)) == [2, 2]
                    assert await members[0].call_one(Stage.run, call, members[1]) == 2
                    scope.cancel()
            assert list(await members.call(Stage.plain, all_reduce)) == [2, 2]
        async with plan.open() as run:
            assert await run(1) == 2


async def test_an_edge_is_never_paired_with_the_users_own_sends():
    def listen(member):
        import torch

        member.log += [(got := torch.zeros(4, dtype=torch.uint8)), torch.distributed.irecv(got, 0)]
        for name in ("send", "recv", "isend", "irecv"):  # NCCL has no tags, so these must not serve
            setattr(torch.distributed, name, None)

    def speak(_):
        import torch

        torch.distributed.send(torch.full([4], 7, dtype=torch.uint8), 1)

    async with open_group(3) as procs:  # and the third takes no part in making their group
        members = await procs.spawn(Member)
        await members[1].call_one(Stage.plain, listen)
        for _ in range(2):
            async with pair(members, samples, lambda _, got: len(got)).open() as run:
                assert await run(1) == 2
        await members[0].call_one(Stage.plain, speak)
        heard = await members[1].call_one(Stage.plain, lambda m: m.log[-1].wait() and m.log[-2])
        assert heard.tolist() == [7] * 4


@pytest.mark.parametrize("runs_before", [0, 1])
async def test_a_death_is_reported_as_one_and_not_as_gloos_error(runs_before):  # G1, G6
    def die_while_sending(_, dies):
        import torch

        if dies:
            PairGroup.move = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
        return torch.ones(1)

    def is_idle(_):
        return "meshcore memory" not in [thread.name for thread in threading.enumerate()]

    async with open_group(2, on_failure=lambda _: None) as procs:
        members = await procs.spawn(Member)
        async with pair([members[1], members[0]], die_while_sending, lambda *_: None).open() as run:
            for _ in range(runs_before):
                await run(False)
            with pytest.raises(meshcore.ActorDied, match=r"Member\[1\].*SIGKILL"):
                await run(True)
        await until(lambda: members[0].call_one(Stage.run, is_idle))


async def test_a_missing_group_or_a_shared_rank_is_refused_at_the_start():
    async with open_group(1) as procs:
        stages = [await procs.spawn(Stage), await procs.spawn(Stage)]
        for text in ("no process group", "both have rank 0"):
            with pytest.raises(meshcore.UsageError, match=text):
                async with pair(stages, samples, samples).open():
                    pass
            if text.startswith("no"):
                await procs.spawn(Member)


async def test_actors_in_two_process_groups_are_refused_and_can_go_on():
    async with open_group(2) as first, open_group(2) as second:
        ours, theirs = await first.spawn(Member), await second.spawn(Member)
        with pytest.raises(meshcore.UsageError, match="different process groups"):
            async with pair([ours[0], theirs[1]], samples, samples).open():
                pass
        async with pair(ours, samples, lambda _, got: len(got)).open() as run:
            assert await run(1) == 2


async def test_a_reader_that_blocks_its_loop_past_the_grace_is_not_left_in_a_transfer():  # G8
    async def stall(_, started):
        await started.send(None)
        time.sleep(2)

    async with open_group(2, config=meshcore.Config(grace=1)) as procs:
        members, graph, (send, receive) = await procs.spawn(Member), Graph(), meshcore.open_port(1)
        value = graph.edge(graph.task(members[0], "run", samples), transport="torch")
        graph.task(members[1], "run", stall, send)
        graph.task(members[1], "echo", value)
        async with anyio.create_task_group() as group, graph.compile().open() as run:
            group.start_soon(run)
            await receive.receive()
            await anyio.sleep(0.2)
            group.cancel_scope.cancel()
        async with pair(members, samples, lambda _, got: len(got)).open() as run:
            assert await run(1) == 2
