import re
import socket

import pytest

from tests.cli.support import job, why

pytestmark = pytest.mark.one_case

BARRIER = """
from meshcore.sync import open_barrier

class Trainer(Actor):
    @endpoint
    async def train(self, barrier):
        for epoch in range(10):
            await self.step(epoch)
            await barrier.wait(current_actor().rank, None)  # meets

    async def step(self, epoch):
        if (epoch, current_actor().rank) == (EPOCH, 3):
            JAM  # jams

async def main():
    async with meshcore.open_procs(4, launcher=Local(2)) as procs, open_barrier(4) as barrier:
        trainers = await procs.spawn(Trainer)
        print("ready")
        await trainers.call(Trainer.train, barrier)  # calls
"""


@pytest.mark.parametrize(
    ("backend", "epoch", "jam", "condition"),
    [
        ("trio", 3, "await anyio.sleep_forever()", ""),
        ("asyncio", 0, "await anyio.sleep_forever()", ""),
        ("trio", 0, "time.sleep(1000)", ", blocking the event loop"),
        ("asyncio", 3, "while True: pass", ", blocking the event loop"),
        ("trio", 3, "ctypes.PyDLL(None).sleep(1000)", "; something in its process keeps the GIL"),
    ],
)
def test_it_follows_a_barrier_to_the_line_of_the_late_rank(
    tmp_path, backend, epoch, jam, condition
):
    with job(tmp_path, BARRIER.replace("EPOCH", str(epoch)).replace("JAM", jam), backend) as owner:
        out = why(f"ranks 0 to 2 wait at epoch {epoch} for rank 3;", jam)
    calls, meets, jams = map(owner.line_of, ["calls", "meets", "jams"])
    lines = re.sub(r"for [\d.]+ s|on \S+ \(pid \d+\)|\".*\"", "_", out).splitlines()
    assert lines[1:4] == [
        f"the program waits for Trainer ranks 0 to 3 to finish train; in main, "
        f"program0.py line {calls}",
        f"  Trainer ranks 0 to 2 wait at epoch {epoch} for rank 3; in Trainer.train, "
        f"program0.py line {meets}, _",
        f"    Trainer[3] _ has been in Trainer.train, program0.py line {jams}, _{condition}",
    ]
    assert lines[5] == "          await self.step(epoch)"
    assert re.fullmatch(rf" +File _, line {jams}, in (Trainer\.)?step", lines[6])
    assert lines[7:] == [f"          {jam}  # jams"]


@pytest.mark.slow
def test_a_stopped_rank_is_named_with_its_handler_and_line(tmp_path):
    jam = "os.kill(os.getpid(), signal.SIGSTOP)"
    with job(tmp_path, BARRIER.replace("EPOCH", "1").replace("JAM", jam)):
        out = why("wait at epoch 1 for rank 3", "SIGCONT")
    assert re.search(r"\n    Trainer\[3\] .* has been in Trainer.train, .* been stopped", out)
    assert f"{jam}  # jams" in out


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_it_follows_room_a_queue_a_portal_and_a_child_task_to_a_thread(tmp_path, backend):
    source = """
    class Disk(Actor):
        @endpoint
        def write(self):
            time.sleep(1000)  # sleeps
        @endpoint
        def other(self): pass

    class Cache(Actor):
        @endpoint
        def put(self, disk):
            current_actor().portal.run(disk.cast, Disk.write)
            current_actor().portal.run(disk.call_one, Disk.other)

    class Front(Actor):
        @endpoint
        async def fill(self, cache, disk):
            async def flood():
                while True:
                    await cache.cast(Cache.put, disk)
            async with anyio.create_task_group() as group:
                group.start_soon(flood)

    async def main():
        async with meshcore.open_procs(3, config=meshcore.Config(window=2)) as procs:
            disk, cache, front = [await p.spawn(c) for p, c in zip(procs, [Disk, Cache, Front])]
            print("ready")
            await front.call(Front.fill, cache, disk)
    """
    with job(tmp_path, source, backend) as owner:
        lines = why("time.sleep(1000)", "for room", "finish other").splitlines()
    assert lines[2].startswith(
        "  Front[0] waits for room at Cache[0], to send it put; in Front.fill"
    )
    assert lines[3].startswith("    Cache[0] waits for Disk[0] to finish other; in Cache.put")
    assert f"has been in Disk.write, program0.py line {owner.line_of('sleeps')}, for" in lines[4]
    assert len(lines) == 7


@pytest.mark.parametrize(
    ("waiter", "laggard", "words"),
    [
        (
            "async with open_shuffle('s', partitions=2) as s: await s.finish()",
            "async with open_shuffle('s', partitions=2): await stall()",
            "waits in shuffle 's' for finish() at rank 1",
        ),
        (
            "async with meshcore.lend(b'x') as loan: "
            "await other.cast(A.borrow, loan); await other.call(A.wait_for_borrow)",
            "pass",
            "waits to end a loan that A[1] has borrowed",
        ),
        (
            "async with other.stream_one(A.items) as items: await anext(items)",
            "pass",
            "waits for A[1] to finish items",
        ),
        (
            "await other.cast(A.stall); await other.flush()",
            "pass",
            "waits for A[1] to finish stall",
        ),
        (
            "g = Graph(); plan = g.compile(g.task(other, A.stall, g.input()))\n"
            "            async with plan.open() as run: await run(1)",
            "pass",
            "waits for a graph, whose run 0 lacks",
        ),
    ],
    ids=["shuffle", "loan", "stream", "flush", "graph"],
)
def test_each_kind_of_wait_leads_to_whoever_holds_it_up(tmp_path, waiter, laggard, words):
    source = f"""
from meshcore.graph import Graph
from meshcore.shuffle import open_shuffle

async def stall():
    await anyio.sleep_forever()  # stalls

class A(Actor):
    def __init__(self): self.borrowed = anyio.Event()
    @endpoint
    async def go(self):
        other = current_actor().mesh[1]
        if current_actor().rank == 0:
            {waiter}
        else:
            {laggard}
    @endpoint
    async def borrow(self, loan):
        async with loan.borrow():
            self.borrowed.set()
            await stall()
    @endpoint(concurrent=True)
    async def wait_for_borrow(self): await self.borrowed.wait()
    @endpoint
    async def items(self): yield await stall()
    @endpoint
    async def stall(self, _=None): await stall()

async def main():
    async with meshcore.open_procs(2) as procs:
        mesh = await procs.spawn(A)
        print("ready")
        await mesh.call(A.go)
"""
    with job(tmp_path, source) as owner:
        out = why(words, "# stalls")
    chain = rf"\n  A\[0\] {re.escape(words)}.*\n    A\[1\] .* line {owner.line_of('stalls')}\b"
    assert re.search(chain, out), out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("late_rank", "items", "words", "culprit"),
    [(1, 10**6, "rank 1 to catch up", "consumer"), (None, 2, "the source", "source")],
)
def test_a_split_leads_to_its_slowest_consumer_or_its_source(
    tmp_path, late_rank, items, words, culprit
):
    source = f"""
    from meshcore.sync import open_split

    def make_source(epoch):
        yield from range({items})
        time.sleep(1000)  # source

    class A(Actor):
        @endpoint
        async def consume(self, shard):
            async with shard.epoch() as batches:
                async for batch in batches:
                    if current_actor().rank == {late_rank}:
                        await anyio.sleep_forever()  # consumer

    async def main():
        async with meshcore.open_procs(2) as procs, open_split(make_source, 2, equal=True) as s:
            mesh = await procs.spawn(A)
            print("ready")
            await mesh.scatter(A.consume, s)
    """
    with job(tmp_path, source) as owner:
        out = why(f"in epoch 0 for {words}", f"# {culprit}")
    assert re.search(rf"{words};.*\n    \S.* line {owner.line_of(culprit)}\b", out), out


STALLING = """
class A(Actor):
    @endpoint
    async def stall(self):
        await anyio.sleep_forever()  # stalls
    @endpoint
    async def items(self):
        while True:
            yield 1

class Unborn(Actor):
    async def __aenter__(self):
        await anyio.sleep_forever()  # enters
    async def __aexit__(self, *_): pass

async def main():
    async with meshcore.open_procs(2) as procs, anyio.create_task_group() as group:
        mesh = await procs.spawn(A)
        print("ready")
        BODY
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["trio", "asyncio"])
@pytest.mark.parametrize(
    ("body", "words", "mark"),
    [
        ("group.start_soon(mesh.call, A.stall)", "A ranks 0, 1 to finish stall", "stalls"),
        ("await mesh.cast(A.stall)", "A ranks 0, 1 to finish stall", "stalls"),
        ("await procs.spawn(Unborn)", "Unborn to be made", "enters"),
    ],
    ids=["a task of meshcore's own method", "leaving the block", "a spawn"],
)
def test_the_program_is_joined_to_what_it_waits_for(tmp_path, backend, body, words, mark):
    with job(tmp_path, STALLING.replace("BODY", body), backend) as owner:
        out = why(words, f"# {mark}")
    chain = rf"\nthe program waits for {words}.*\n  \w+ ranks 0, 1 .* line {owner.line_of(mark)}\b"
    assert re.search(chain, out), out


@pytest.mark.slow
def test_calling_an_actor_while_reading_its_serial_stream_is_shown_as_a_cycle(tmp_path):
    body = "async with mesh[0].stream_one(A.items): await mesh[0].call(A.stall)"
    with job(tmp_path, STALLING.replace("BODY", body)):
        assert "\n  A[0] waits for the program to read its stream; in A.items" in why("cycle")


@pytest.mark.parametrize(
    ("last", "words"),
    [("portal.run(mesh.call, A.stall)", "waits for A[0] to finish stall;"), ("input()", "is")],
)
def test_a_scripts_own_line_is_shown_when_it_uses_a_portal(tmp_path, last, words):
    source = f"""{STALLING}
portal = meshcore.Portal()
mesh = portal.run(portal.enter(meshcore.open_procs(1)).spawn, A)
print("ready")
{last}  # last
"""
    with job(tmp_path, source) as owner:
        why(f"{words} in <module>, program0.py line {owner.line_of('last')}")


@pytest.mark.slow
def test_a_cycle_that_has_a_deadline_is_shown_as_one(tmp_path):
    source = """
    class A(Actor):
        @endpoint
        async def ask(self):
            with anyio.fail_after(1000):
                await current_actor().mesh[1 - current_actor().rank].call(A.ask)

    async def main():
        async with meshcore.open_procs(2) as procs:
            mesh = await procs.spawn(A)
            print("ready")
            await mesh[0].call(A.ask)
    """
    with job(tmp_path, source):
        lines = why("cycle").splitlines()
    assert [line.partition(";")[0] for line in lines[2:]] == [
        "  A[0] waits for A[1] to finish ask",
        "    A[1] waits for A[0] to finish ask",
        "      A[0] again, which closes a cycle",
    ]


@pytest.mark.slow
def test_a_rank_that_has_not_been_asked_to_come_is_said_to_be_idle(tmp_path):
    source = BARRIER.replace("EPOCH", "0").replace("JAM", "pass")
    with job(tmp_path, source.replace("trainers.call", "trainers[:3].call")):
        assert re.search(r"for rank 3; .*\n    Trainer\[3\] .* is idle\n", why("ranks 0 to 2 wait"))


@pytest.mark.slow
def test_the_ranks_of_a_join_are_one_job(tmp_path, monkeypatch):
    source = """
    from meshcore.launch import join

    class A(Actor):
        @endpoint
        async def stall(self):
            time.sleep(1000)

    async def main():
        print("ready")
        async with join() as procs:
            if procs.rank == 0:
                await (await procs[1].spawn(A)).call(A.stall)
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "RANK": 0}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    with job(tmp_path, source):
        monkeypatch.setenv("RANK", "1")
        with job(tmp_path, source):
            out = why("time.sleep(1000)")
    assert out.count("waits for A[0] to finish stall") == out.count("has been in A.stall") == 1


CHILDREN = """
import asyncio

async def stuck():
    await anyio.sleep_forever()  # jams

async def also_stuck():
    JAM  # jams too

async def both():
    WAIT  # waits

async def in_a_group(open_group):
    async with open_group() as group:
        for fn in (stuck, also_stuck):
            group.start_soon(fn) if hasattr(group, "start_soon") else group.create_task(fn())

class Parent(Actor):
    @endpoint
    async def run(self):
        await both()

async def main():
    async with meshcore.open_procs(1) as procs:
        parent = await procs.spawn(Parent)
        print("ready")
        await START
"""
AWAKE = "await anyio.sleep(1000)"


@pytest.mark.parametrize("start", ["parent.call(Parent.run)", "both()"])
@pytest.mark.parametrize(
    ("backend", "wait", "jam"),
    [
        ("asyncio", "await asyncio.gather(stuck(), asyncio.gather(also_stuck()))", AWAKE),
        ("asyncio", "await asyncio.gather(stuck(), also_stuck())", "time.sleep(1000)"),
        ("asyncio", "await in_a_group(asyncio.TaskGroup)", AWAKE),
        ("asyncio", "await in_a_group(anyio.create_task_group)", AWAKE),
        ("asyncio", "await asyncio.wait(map(asyncio.create_task, [stuck(), also_stuck()]))", AWAKE),
        ("asyncio", "await asyncio.wait_for(asyncio.gather(stuck(), also_stuck()), 999)", AWAKE),
        ("asyncio", "await asyncio.shield(asyncio.gather(stuck(), also_stuck()))", AWAKE),
        ("asyncio", "await asyncio.gather(*map(asyncio.shield, [stuck(), also_stuck()]))", AWAKE),
        ("trio", "await in_a_group(anyio.create_task_group)", AWAKE),
        ("trio", "await in_a_group(sys.modules['trio'].open_nursery)", AWAKE),
    ],
)
def test_it_follows_child_tasks_to_each_line_that_is_stuck(tmp_path, backend, wait, jam, start):
    source = CHILDREN.replace("WAIT", wait).replace("JAM", jam).replace("START", start)
    with job(tmp_path, source, backend):
        out = why("# jams\n", "# jams too\n")
    assert out.count("# waits\n") == out.count("# jams") == 2
    assert not re.search(r"in (both|in_a_group), program", out)  # as if a parent were the end


def test_it_shows_a_task_from_before_the_block_and_tasks_that_wait_for_each_other(tmp_path):
    source = """
    import asyncio

    async def early():
        await asyncio.Event().wait()  # is early

    async def wait_for(tasks, index):
        await tasks[index]  # is in a ring

    async def main():
        first, ring = asyncio.create_task(early()), []
        async with meshcore.open_procs(1):
            ring += [asyncio.create_task(wait_for(ring, index)) for index in (1, 0)]
            print("ready")
            await first  # waits
    """
    with job(tmp_path, source, "asyncio"):
        assert "# waits" in why("# is early", "# is in a ring")
