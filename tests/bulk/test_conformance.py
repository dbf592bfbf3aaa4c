"""What every path promises. The GPU's tests are in tests/gpu."""

import contextlib
import functools
import os
import signal

import anyio
import numpy as np
import pytest

import meshcore
from tests.bulk.samples import MB, assert_same, everything, noise
from tests.support import Worker, moved, until

pytestmark = [pytest.mark.anyio, pytest.mark.one_case]
trio_only = pytest.mark.parametrize("anyio_backend", ["trio"])


class Mover(Worker):
    @meshcore.endpoint
    async def each(self, values):
        for value in values:
            yield value

    @meshcore.endpoint
    async def count_up(self, size, count, then_fail):
        array = np.empty(size, "u1")
        for number in range(count):
            array[:] = number
            yield array if number % 2 else number
        if then_fail:
            raise KeyError("after the items")


class Blocking(meshcore.Actor):
    @meshcore.endpoint
    def echo(self, value):
        return value


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def midway(node, path):
    """Call it before a transfer begins, and await it to hear that it has."""
    before = moved(node).get(path.key, 0)

    async def wait():
        while moved(node).get(path.key, 0) == before:
            await anyio.lowlevel.checkpoint()

    return wait()


async def test_every_value_comes_back_equal_by_every_kind_of_send(path):
    values = everything()
    async with path.open(2) as procs:
        mesh = await procs.spawn(Mover, values, key=values["bytes"])
        one = mesh[1]
        assert_same(await one.call_one(Mover.echo, values), values)
        assert_same(list(await mesh.call(Mover.echo, value=values)), [values] * 2)
        pair = [values["plain"], values["bytes"]]
        assert_same(list(await mesh.scatter(Mover.echo, pair)), pair)
        made_with = await one.call_one(Mover.run, lambda self: self.args)
        assert_same(made_with, ((values,), {"key": values["bytes"]}))

        await mesh.cast(Mover.note, values)
        assert_same(list(await mesh.call(Mover.read_log)), [[values]] * 2)
        async with one.stream_one(Mover.each, list(values.values())) as items:
            assert_same([item async for item in items], list(values.values()))
        async with meshcore.open_port(1) as (send, receive):
            await one.call_one(Mover.run, lambda self: send.send(self.log[0]))
            assert_same(await receive.receive(), values)
        for other in [await procs[0].spawn(Blocking), await procs.node.spawn(Mover)]:
            assert_same(await other.call_one("echo", values), values)
        assert path.key in moved(procs.node)


@trio_only
async def test_both_ends_count_what_went_by_the_path(path):
    async with path.open() as procs:
        one = (await procs.spawn(Worker))[0]
        await one.call_one(Worker.echo, noise(1000))
        assert procs.node.statistics().bytes_by_path == dict.fromkeys(
            ["shm", "cuda_ipc", "ucx", "link"], 0
        )
        await one.call_one(Worker.echo, noise(5 * MB))
        assert moved(procs.node) == {path.key: 10 * MB}
        assert await one.call_one(Worker.run, lambda _: moved()) == {path.key: 10 * MB}
        assert (procs.node.statistics().bytes_sent > MB) == (path.key == "link")


@trio_only
async def test_a_value_is_taken_at_the_send_and_is_then_the_receivers_own(path):
    def scribble(self, array):
        self.log.append(array.copy())
        array[:] = meshcore.current_actor().rank + 100
        self.kept = array

    async with path.open(2) as procs:
        mesh = await procs.spawn(Worker)
        array = np.empty(3 * MB, "u1")
        for number, send in enumerate([mesh.cast, mesh.call, mesh[0].call, mesh[1].cast] * 2):
            array[:] = number
            await send(Worker.run, scribble, array)
            assert (array == number).all()
        seen = await mesh.call(
            Worker.run, lambda self: [set(np.unique(a)) for a in [*self.log, self.kept]]
        )
        assert seen[0] == [{0}, {1}, {2}, {4}, {5}, {6}, {100}]
        assert seen[1] == [{0}, {1}, {3}, {4}, {5}, {7}, {101}]


async def test_small_messages_do_not_overtake_large_ones(path):  # G3
    async with path.open(2) as procs:
        mesh = await procs.spawn(Mover)
        for number in range(40):
            padding = [bytes(3 * MB), None, np.ones(MB), None, None][number % 5]
            to = mesh if number % 3 else mesh[1]
            await to.cast(
                Mover.run, lambda self, number, _: self.log.append(number), number, padding
            )
        assert await mesh[1].call_one(Mover.read_log) == list(range(40))

        async with anyio.create_task_group() as group:  # even while it is still being copied
            group.start_soon(
                mesh[1].cast, Mover.run, lambda self, _: self.log.clear(), noise(40 * MB)
            )
            await anyio.lowlevel.checkpoint()
            await anyio.lowlevel.checkpoint()
            assert await mesh[1].call_one(Mover.read_log) == []

        seen = []
        with pytest.raises(KeyError, match="after the items"):
            async with mesh[0].stream_one(Mover.count_up, 3 * MB, 20, True) as items:
                async for item in items:
                    seen += np.unique(item).tolist()
        assert seen == list(range(20))


@pytest.mark.slow
@trio_only
async def test_a_receiver_keeps_what_it_gets_even_after_the_block(path):  # G11
    async with path.open() as procs:
        one = (await procs.spawn(Worker))[0]
        kept = [
            await one.call_one(Worker.echo, np.full(300_000, n % 256, "u1")) for n in range(300)
        ]
        assert set(moved(procs.node)) == {path.key}
    assert [np.unique(array).tolist() for array in kept] == [[n % 256] for n in range(300)]


@pytest.mark.slow
@trio_only
async def test_other_actors_are_answered_during_a_transfer(path):  # G7
    async with path.open() as procs:
        busy, other = (await procs.spawn(Worker))[0], (await procs.spawn(Worker))[0]
        answered = 0

        async def ping():
            nonlocal answered
            while True:
                answered += await other.call_one(Worker.echo, 1)

        async with anyio.create_task_group() as group:
            group.start_soon(ping)
            await busy.call_one(Worker.run, lambda _, data: None, bytes(200 * MB))
            group.cancel_scope.cancel()
        assert answered >= 4  # a copy has at most 16 MiB in a turn, and a call takes a few turns


@pytest.mark.parametrize("direction", ["argument", "result"])
async def test_a_transfer_that_is_cancelled_midway_disturbs_no_other(path, direction):
    async with path.open() as procs:
        one = (await procs.spawn(Worker))[0]
        if direction == "argument":
            what = lambda self, array: self.gate.wait(), np.ones(100 * MB, "u1")
        else:
            what = (lambda self: bytes(100 * MB),)
        for seed in range(3):
            async with anyio.create_task_group() as group:
                group.start_soon(one.call_one, Worker.run, *what)
                await midway(procs.node, path)
                group.cancel_scope.cancel()
            assert_same(await one.call_one(Worker.echo, noise(9 * MB, seed)), noise(9 * MB, seed))
        assert moved(procs.node)[path.key] < 300 * MB or path.key == "shm"


@pytest.mark.slow
@trio_only
async def test_a_stopped_receiver_delays_no_other_and_loses_nothing(path):  # G8
    async with path.open(3, meshcore.Config(window_bytes=100 * MB)) as procs:
        mesh = await procs.spawn(Worker)
        pids, array = await mesh.call(Worker.pid), noise(40 * MB)
        await mesh.call(Worker.echo, array[:MB])
        async with anyio.create_task_group() as group, meshcore.open_port(3) as (send, receive):
            with stopped(pids[2]):
                with anyio.move_on_after(0.3) as scope:
                    await mesh[2].call_one(Worker.echo, array)
                assert scope.cancelled_caught
                group.start_soon(mesh.cast, Worker.run, lambda _, a: send.send(a.sum()), array)
                assert [await receive.receive() for _ in range(2)] == [array.sum()] * 2
            assert await receive.receive() == array.sum()


@pytest.mark.parametrize("send", ["call_one", "cast"])
async def test_a_receiver_that_is_killed_midway_is_named(path, send):  # G2, G4, G6
    back, array = [], noise(100 * MB)
    async with path.open(2, on_failure=id, on_undeliverable=back.append) as procs:
        mesh = await procs.spawn(Worker)
        pid = await mesh[1].call_one(Worker.pid)

        async def kill(begun):
            await begun
            os.kill(pid, signal.SIGKILL)

        async with anyio.create_task_group() as group:
            group.start_soon(kill, midway(procs.node, path))
            expected = pytest.raises(
                meshcore.ActorDied, match=rf"pid {pid}\) was killed by SIGKILL"
            )
            with expected if send == "call_one" else contextlib.nullcontext():
                await getattr(mesh[1], send)(Worker.run, lambda self, _: self.gate.wait(), array)
        await mesh.flush()
        assert len(back) == (send == "cast")
        for message in back:
            assert_same(message.args[1], array)
        assert_same(await mesh[0].call_one(Worker.echo, array[: 9 * MB]), array[: 9 * MB])


@pytest.mark.slow
@trio_only
async def test_a_sender_that_is_killed_midway_is_named(path):  # G6
    async with path.open(on_failure=id) as procs:
        one = (await procs.spawn(Worker))[0]
        pid = await one.call_one(Worker.pid)

        async def kill():
            await midway(procs.node, path)
            os.kill(pid, signal.SIGKILL)

        async with anyio.create_task_group() as group:
            group.start_soon(kill)
            (outcome,) = await one.try_call(Worker.run, lambda _: np.ones(200 * MB, "u1"))
        if path.key == "shm":  # it had all arrived
            assert outcome.all()
        else:
            assert isinstance(outcome, meshcore.ActorDied) and "SIGKILL" in str(outcome)


@trio_only
async def test_a_dead_senders_casts_are_handled_up_to_the_first_that_is_not_whole(path):  # G2
    async def send_and_die(self, to, pid):
        await to.cast(Worker.note, "first")
        await to.flush()
        os.kill(pid, signal.SIGSTOP)
        casts = meshcore.current_actor()._cell.identity.casts
        async with anyio.create_task_group() as group:
            group.start_soon(to.cast, Worker.note, noise(40 * MB))
            await until(lambda: len(casts) == 1)
            group.start_soon(to.cast, Worker.note, "last")
            await until(lambda: len(casts) == 2)
            await anyio.sleep(0.1)  # for as much of them to leave as can
            os._exit(1)

    config = meshcore.Config(window_bytes=100 * MB)
    async with path.open(2, config, on_failure=id) as procs:
        mesh = await procs.spawn(Worker)
        pid = await mesh[1].call_one(Worker.pid)
        with pytest.raises(meshcore.ActorDied, match="exited"):
            await mesh[0].call_one(Worker.run, send_and_die, mesh[1], pid)
        os.kill(pid, signal.SIGCONT)

        async def nothing_is_queued(self):
            await until(lambda: not meshcore.current_actor()._cell.handlers._mailbox.queues)

        await mesh[1].call_one(Worker.run, nothing_is_queued)
        assert await mesh[1].call_one(Worker.read_log) == ["first"]


@trio_only
async def test_a_restart_is_made_from_the_arguments_as_they_were(path):
    async with path.open(2) as procs:
        array = noise(2 * MB)
        mesh = await procs.spawn(Worker, array)
        array[:] = 0
        await mesh.call(Worker.run, lambda self: self.args[0][0].fill(1))
        await procs.restart()
        assert_same(
            list(await mesh.call(Worker.run, lambda self: self.args[0][0])), [noise(2 * MB)] * 2
        )

        async def spawn_another(self, procs):
            return await procs.spawn(Worker, self.args[0][0], bytes(MB))

        another = await mesh[0].call_one(Worker.run, spawn_another, procs)
        assert_same(
            await another[1].call_one(Worker.run, lambda self: self.args[0]),
            (noise(2 * MB), bytes(MB)),
        )


def resident(_=None):
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE"), len(
            os.listdir("/proc/self/fd")
        )


@pytest.mark.slow
@trio_only
@pytest.mark.timeout(240)
@pytest.mark.parametrize("count", [500, pytest.param(10_000, marks=pytest.mark.heavy)])
async def test_memory_stays_flat(path, count):
    async with path.open() as procs:
        one, array, usage = (await procs.spawn(Worker))[0], noise(MB // 2), []
        for rounds in (200, count // 2):
            for number in range(rounds):
                await one.call_one(Worker.echo, array[: -1 - number % 1000])
            usage.append([*resident(), *await one.call_one(Worker.run, resident)])
        assert (np.diff(usage, axis=0) < [8 * MB, 6] * 2).all(), usage


@trio_only
@pytest.mark.heavy
@pytest.mark.timeout(300)
async def test_over_2_gib_arrives_and_the_sender_holds_one_extra_copy(path):
    async def send(self, to):
        array = np.arange((2 << 30) // 8 + 1000)
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")  # resets the peak
        before, _ = resident()
        is_whole = await to.call_one(Worker.run, lambda _, a: (len(a), int(a.sum()), a[-1]), array)
        assert is_whole == (len(array), array.sum(), array[-1])
        with open("/proc/self/status") as status:
            peak = next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
        return (peak - before) / array.nbytes

    async with path.open(2) as procs:
        mesh = await procs.spawn(Worker)
        assert await mesh[0].call_one(Worker.run, send, mesh[1]) < 1.05


@pytest.mark.slow
@trio_only
async def test_a_scatter_copies_what_its_ranks_have_in_common_once(path):
    def scribble(self, mine, array, data):
        total = int(mine.sum()) + int(array.sum()) + len(data)
        array[:] = 0
        return total

    async with path.open(3) as procs:
        mesh, array = await procs.spawn(Worker), np.ones(8 * MB, "u1")
        firsts = [functools.partial(scribble, mine=np.full(MB, n, "u1")) for n in range(3)]
        totals = await mesh.scatter(Worker.run, firsts, array=array, data=bytes(8 * MB))
        assert list(totals) == [16 * MB, 17 * MB, 18 * MB]
        pool = procs.node._core.bulk_transport.resources.pool
        await until(lambda: len(pool._idle) >= 4)
        assert sum(block.size for block in pool._idle) < 24 * MB


@trio_only
async def test_a_ports_items_keep_the_order_in_which_their_sends_began(path):  # G3
    async def send_both(_, port):
        async with anyio.create_task_group() as group:
            for item in (bytes(30 * MB), b"small"):
                group.start_soon(port.send, item)
                await anyio.lowlevel.checkpoint()
                await anyio.lowlevel.checkpoint()

    async with path.open() as procs, meshcore.open_port(2) as (send, receive):
        await (await procs.spawn(Worker))[0].call_one(Worker.run, send_both, send)
        assert [len(await receive.receive()) for _ in range(2)] == [30 * MB, 5]


@pytest.mark.slow
@trio_only
async def test_a_result_that_is_all_here_counts_though_its_sender_then_goes(path):  # G2
    async def serve(*, task_status):
        async with meshcore.open_node(config=config) as server:
            await server.options(name="server").spawn(Worker)
            task_status.started(server.address)
            await until(lambda: moved(server))

    config = meshcore.Config(bulk=path.bulk, grace=1000)  # the result moves while the server leaves
    async with meshcore.open_node(config=config) as client, anyio.create_task_group() as group:
        one = await client.lookup(await group.start(serve), "server")
        assert len(await one.call_one("run", lambda _: bytes(200 * MB))) == 200 * MB
