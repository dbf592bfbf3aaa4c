"""Blocks in a plain `with`, and the handles that they give."""

import asyncio
import concurrent.futures
import contextlib
import copy
import os
import pickle
import signal
import threading

import anyio
import numpy
import pytest
import trio

import meshcore
from meshcore import (
    CallError,
    DeadlockError,
    SupervisionError,
    UsageError,
    blocking,
    blocking_deadline,
)
from meshcore.graph import Graph
from meshcore.shuffle import open_shuffle
from meshcore.store import open_store, open_store_server
from meshcore.sync import open_barrier, open_split
from meshcore.testing import Faults, Stuck, current_simulation, simulate
from tests.support import Worker, all_exit_within, program, rank, run_program

simulated = pytest.mark.simulate(seeds=5, faults=Faults(delay=0.3, longest_delay=0.01))


class Counting(Worker):
    @meshcore.endpoint
    async def count(self, stop):
        for number in range(stop):
            yield number


class Plain(meshcore.Actor):
    @meshcore.endpoint
    def run(self, fn, *args):
        return fn(*args)


def loops():
    return [each for each in threading.enumerate() if each.name == "meshcore portal"]


def in_a_thread(fn, *args):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(fn, *args).result()


def test_every_way_of_sending():
    with meshcore.open_procs({"dp": 2}) as procs:
        mesh = procs.options(name="mesh").spawn(Counting)
        assert mesh.call(Worker.echo, 1) == [1, 1] and mesh.scatter("echo", "ab") == ["a", "b"]
        with pytest.raises(CallError, match="bad rank 1"):
            mesh.call(Worker.fail, 1)
        assert isinstance(mesh.try_call(Worker.fail, 1)[1], ValueError)
        mesh.cast(Worker.note, value="cast")
        mesh.flush()
        assert [one.call_one(Worker.read_log) for one in mesh] == [["cast"], ["cast"]]
        with mesh.slice(dp=1).stream_one(Counting.count, 40) as numbers:
            assert list(numbers) == list(range(40))
        with mesh.stream(Counting.count, 10**9) as pairs:
            assert next(pairs)[1] == 0
        held, reply = mesh.start(Worker.wait), mesh.choose().start_one(Worker.echo, "later")
        held.cancel()
        assert procs.node.lookup(procs.node.address, "mesh").call(Worker.echo, 2) == [2, 2]
        assert procs.node.statistics().bytes_sent and procs.failure is None
        pids = mesh.call(Worker.pid)
    assert all_exit_within(0.1, pids) and not loops()
    assert (reply.done(), reply.result()) == (True, "later")
    mesh.aclose()
    with pytest.raises(UsageError, match="after the block"):
        mesh.call(Worker.echo, 1)


def test_every_kind_of_block_shares_one_loop():
    array = numpy.zeros(3)
    with (
        open_store_server() as server,
        open_store(server.address) as store,
        meshcore.open_procs(1) as procs,
        meshcore.lend(array, writable=True) as loan,
        open_barrier(1, proc=procs[0]) as barrier,
        open_split(lambda epoch: [epoch, "x"], 1, node=procs.node) as (shard,),
        meshcore.open_port(1) as (send, receive),
    ):
        assert (store.add("k", 2), barrier.wait(0), barrier.parties, len(loops())) == (2, 0, 1, 1)
        with loan.borrow() as borrowed:
            borrowed += 1
        with shard.epoch() as batches:
            assert (list(batches), batches.epoch, batches.dropped) == ([0, "x"], 0, 0)
        mesh, graph = procs.spawn(Worker), Graph()
        with graph.compile(graph.task(mesh, Worker.echo, graph.input())).open() as run:
            assert run(5) == 5
        with send:
            mesh.call(Worker.run, lambda _, port: port.send("sent"), send)
        assert list(receive) == ["sent"]
    assert list(array) == [1, 1, 1]


def test_handles_convert_and_arrive_in_the_async_form():
    with meshcore.open_node() as node:
        mesh = node.spawn(Counting)
        assert type(mesh) is type(mesh[0]) is type(copy.deepcopy(mesh)) is blocking.ActorMesh
        assert type(mesh.aio) is meshcore.ActorMesh and mesh.aio.aio is mesh.aio
        assert mesh.blocking is mesh and {mesh, mesh.aio, mesh.aio.blocking} == {mesh}
        assert repr(mesh) == f"{mesh.aio!r}.blocking" and "call_one" in dir(mesh)
        send, receive = meshcore.open_port(1)
        send.blocking.send(mesh)
        for arrived in (
            mesh.call_one(Worker.echo, mesh),
            mesh.call_one(Worker.echo, (mesh,))[0],
            mesh.start_one(Worker.echo, mesh).result(),
            next(receive.blocking),
            pickle.loads(pickle.dumps(mesh)),
        ):
            assert type(arrived) is meshcore.ActorMesh
            assert arrived.blocking.call_one(Worker.echo, 1) == 1
        assert mesh.call_one(Worker.echo, blocking.ActorMesh[Worker]) == blocking.ActorMesh[Worker]


def test_any_thread_may_call_and_may_leave_a_block_that_another_entered():
    def rows(mesh):
        with mesh.stream_one(Counting.count, 3) as numbers:
            yield from numbers

    with meshcore.open_node() as node, concurrent.futures.ThreadPoolExecutor(8) as pool:
        mesh = node.spawn(Counting)
        echoed = pool.map(lambda number: mesh.call_one(Worker.echo, number), range(200))
        assert list(echoed) == list(range(200))
        generator = rows(mesh)
        assert [in_a_thread(next, generator), *generator] == [0, 1, 2]


@pytest.mark.parametrize("block", [open_store_server, lambda: meshcore.open_procs(1)])
def test_blocks_may_be_left_in_any_order(block):
    with contextlib.ExitStack() as first, contextlib.ExitStack() as second:
        first.enter_context(block())
        mesh = second.enter_context(meshcore.open_procs(1)).spawn(Worker)
        first.close()
        assert mesh.call_one(Worker.echo, 1) == 1
    assert not loops()


def test_a_block_that_the_collector_leaves_on_its_own_loop_ends_that_loop():  # G1
    def hold():
        with meshcore.open_node() as node:
            yield node

    generators = [hold()]
    node, (loop,) = next(generators[0]), loops()
    node.aio._core.runtime.guard.call_soon(generators.clear)
    loop.join()
    with pytest.raises(UsageError, match="after the block"):
        node.spawn(Worker)


def test_ctrl_c_just_before_a_call_is_handed_over_does_not_hang(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with meshcore.open_node() as node:
        mesh = node.spawn(Worker)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("meshcore._transport.reactor.Reactor.soon_from_thread", interrupt)
            mesh.cast(Worker.note, "sent")
        assert mesh.call_one(Worker.read_log) == []


def test_a_deadline_bounds_the_closing_of_a_portal():  # G5
    portal = meshcore.Portal()
    portal.enter(meshcore.open_node()).blocking.spawn(Worker).cast(Worker.wait)
    with pytest.raises(TimeoutError), blocking_deadline(0.02):
        portal.close()


def test_a_pools_thread_that_leaves_a_stream_to_another_is_in_no_deadlock():
    def rows(mesh):
        with mesh.stream_one(Counting.count, 100) as numbers:
            yield from numbers

    with meshcore.open_node() as node, concurrent.futures.ThreadPoolExecutor(1) as pool:
        mesh = node.spawn(Counting)
        pool.submit(next, generator := rows(mesh)).result()
        call = pool.submit(mesh.call_one, Worker.echo, "answered")
        concurrent.futures.wait([call], 0.6)  # long enough for the detector
        assert (len(list(generator)), call.result()) == (99, "answered")


@pytest.mark.anyio
async def test_an_async_blocks_failure_ends_the_wait_of_a_thread_that_it_started():  # G6
    with pytest.raises(SupervisionError, match="bad rank 0"):
        async with meshcore.open_node() as node, meshcore.open_port(1) as (_, receive):
            mesh = (await node.spawn(Worker)).blocking
            await anyio.to_thread.run_sync(lambda: (mesh.cast("fail"), receive.blocking.receive()))


def test_on_restart_may_make_its_calls_from_a_thread():
    async def restore(_):
        await anyio.to_thread.run_sync(mesh.call, Worker.note, "restored")

    with meshcore.open_node() as node:
        mesh = node.options(on_failure=meshcore.Restart(on_restart=restore)).spawn(Worker)
        mesh.cast(Worker.fail)
        while mesh.try_call(Worker.read_log) != [["restored"]]:
            pass
        assert mesh.call_one(Worker.read_log) == ["restored"]


@simulated
async def test_a_plain_endpoint_goes_on_after_a_block_of_its_own_has_failed():  # G9
    def work(peer):
        with pytest.raises(SupervisionError, match="bad rank 0"):
            with meshcore.open_procs(1) as procs:
                mesh = procs.spawn(Worker)
                mesh.cast(Worker.run, lambda _: trio.sleep(5))
                mesh.cast(Worker.fail)
                peer.blocking.call(Worker.wait)
        return peer.blocking.call_one(Worker.read_log)

    async with meshcore.open_procs(2) as procs:
        plain, peer = await procs[0].spawn(Plain), await procs[1].spawn(Worker)
        assert await plain.call_one(Plain.run, work, peer) == ["cancelled"]


@simulated
async def test_a_plain_handler_that_is_cancelled_can_still_cancel_its_replies():
    def work(peer):
        reply = peer.blocking.start(Worker.wait)
        try:
            reply.result()
        finally:
            reply.cancel()

    async with meshcore.open_procs(2) as procs:
        plain, peer = await procs[0].spawn(Plain), await procs[1].spawn(Worker)
        with trio.move_on_after(5):
            await plain.call(Plain.run, work, peer)
        assert await peer.call_one(Worker.read_log) == ["cancelled"]


def test_a_plain_with_takes_the_loop_of_an_enclosing_portal():
    def library(_):
        return type(asyncio.current_task()).__name__

    with meshcore.Portal(backend="asyncio"), meshcore.open_node() as node:
        assert node.spawn(Worker).call_one(Worker.run, library) == "Task"
    with contextlib.closing(meshcore.Portal()) as portal:
        node = portal.enter(meshcore.open_node()).blocking
        with open_barrier(1) as barrier:
            assert (barrier.wait(0), node.statistics().actors, len(loops())) == (0, 1, 1)


@pytest.mark.anyio
async def test_a_thread_of_an_async_program_uses_that_programs_loop():
    def work(mesh, store):
        with meshcore.lend(b"lent") as loan, loan.borrow() as borrowed:
            return mesh.call_one(Worker.echo, borrowed), store.add("k", 1), loops()

    async with open_store_server() as server, open_store(server.address) as store:
        async with meshcore.open_node() as node:
            mesh = await node.spawn(Worker)
            result = await anyio.to_thread.run_sync(work, mesh.blocking, store.blocking)
    assert result == (b"lent", 1, [])


@pytest.mark.anyio
async def test_a_thread_is_told_when_the_async_block_ends_around_it():  # G6
    inside, ended = threading.Event(), threading.Event()

    def read(mesh):
        with pytest.raises(UsageError, match="after the block"):
            with mesh.stream(Counting.count, 1):
                inside.set()
                ended.wait()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        async with meshcore.open_node() as node:
            future = pool.submit(read, (await node.spawn(Counting)).blocking)
            await anyio.to_thread.run_sync(inside.wait)
        ended.set()
        future.result()  # with the loop standing still


@pytest.mark.anyio
async def test_a_loop_that_is_not_meshcores_may_block_as_a_notebooks_does():
    with meshcore.open_node() as node, blocking_deadline(30):
        assert node.spawn(Worker).call_one(Worker.echo, 1) == 1


@simulated
async def test_blocking_on_meshcores_own_loop_says_what_to_write():
    async with meshcore.open_node() as node:
        mesh = (await node.spawn(Counting)).blocking
        with pytest.raises(UsageError, match=r"write `await handle\.aio\.call_one\("):
            mesh.call_one(Worker.echo, 1)
        for block in (meshcore.open_procs(1), open_store_server(), mesh.stream("count", 1)):
            with pytest.raises(UsageError, match="write `async with`"), block:
                pass
        with pytest.raises(UsageError, match="use a cancel scope"), blocking_deadline(1):
            pass


def test_a_death_is_raised_by_the_call_in_progress_and_once():  # G6
    with pytest.raises(SupervisionError, match="SIGKILL") as caught:
        with meshcore.open_procs(2) as procs:
            mesh = procs.spawn(Worker)
            mesh[0].cast(Worker.run, lambda _: os.kill(os.getpid(), signal.SIGKILL))
            mesh[1].call_one(Worker.wait)
    assert not isinstance(caught.value.__context__, SupervisionError) and not loops()


def test_a_failure_that_no_call_raised_is_raised_on_leaving():  # G9
    with pytest.raises(SupervisionError, match="nobody asked for its result"):
        with meshcore.open_node() as node:
            node.spawn(Worker).start(Worker.fail)


def test_a_deadline_cancels_the_handler_and_bounds_each_later_call():  # G5
    with meshcore.open_node() as node:
        mesh = node.spawn(Worker)
        send, receive = meshcore.open_port(1)
        reply = mesh.start(Worker.wait, send)
        receive.blocking.receive()
        with blocking_deadline(0.02), blocking_deadline(60):
            for call in (reply.result, lambda: mesh.cast(Worker.note, "too late")):
                with pytest.raises(TimeoutError, match=r"blocking_deadline of 0\.02 s"):
                    call()
            reply.cancel()
        assert mesh.call_one(Worker.read_log) == ["cancelled"]
    with pytest.raises(UsageError, match="seconds"), blocking_deadline(-1):
        pass


@simulated
async def test_a_deadline_in_a_plain_endpoint_covers_its_calls_together():  # G5
    def work(peer):
        with pytest.raises(TimeoutError), blocking_deadline(10):
            peer.blocking.call_one(Worker.run, lambda _: trio.sleep(6))
            peer.blocking.call_one(Worker.wait)
        return peer.blocking.call_one(Worker.read_log)

    async with meshcore.open_procs(2) as procs:
        plain, peer = await procs[0].spawn(Plain), await procs[1].spawn(Worker)
        began = trio.current_time()
        assert await plain.call_one(Plain.run, work, peer) == ["cancelled"]
        assert 10 <= trio.current_time() - began < 11


@simulated
async def test_a_deadline_bounds_entering_and_leaving_a_block_but_not_the_time_between():
    def work(shard):
        with pytest.raises(TimeoutError, match="blocking_deadline"), blocking_deadline(5):
            with shard.epoch(timeout=None):  # the other consumer never comes
                pass
        with contextlib.ExitStack() as stack:
            with blocking_deadline(5):
                mesh = stack.enter_context(meshcore.open_procs(1)).spawn(Worker)
            mesh.call(Worker.run, lambda _: trio.sleep(60))
            mesh.cast(Worker.wait)
            with pytest.raises(TimeoutError, match="blocking_deadline"), blocking_deadline(5):
                stack.close()

    async with meshcore.open_procs(1) as procs, open_split(range, 2) as shards:
        await (await procs.spawn(Plain)).call(Plain.run, work, shards[0])


@simulated
async def test_plain_endpoints_use_loans_splits_barriers_and_shuffles():
    def work(shard, barrier, loan):
        with loan.borrow() as offset, shard.epoch() as batches, open_shuffle("s", 2) as shuffle:
            for number in batches:
                shuffle.insert(number % 2, bytes([number + offset[0]]))
            shuffle.finish()
            barrier.blocking.wait(rank())
            return {at: sorted(b"".join(chunks)) for at, chunks in shuffle.extract()}

    async with (
        meshcore.open_procs(2) as procs,
        open_split(lambda _: range(6), 2) as shards,
        open_barrier(2) as barrier,
        meshcore.lend(bytes([10])) as loan,
    ):
        mesh = await procs.spawn(Plain)
        replies = [
            await one.start_one(Plain.run, work, shard, barrier, loan)
            for one, shard in zip(mesh, shards, strict=True)
        ]
        results = [await reply.result() for reply in replies]
    assert results == [{0: [10, 12, 14]}, {1: [11, 13, 15]}]


@simulated
async def test_cancelling_a_plain_handler_cancels_its_blocking_call():
    async with meshcore.open_procs(2) as procs:
        plain, peer = await procs[0].spawn(Plain), await procs[1].spawn(Worker)
        with trio.move_on_after(5):
            await plain.call(Plain.run, lambda peer: peer.blocking.call(Worker.wait), peer)
        assert await peer.call_one(Worker.read_log) == ["cancelled"]


@simulated
async def test_the_simulator_takes_blocking_handles():
    async with meshcore.open_procs(1, on_failure=lambda _: None) as procs:
        mesh = await procs.spawn(Worker)
        current_simulation().kill(mesh.blocking)
        with pytest.raises(meshcore.ActorDied):
            await mesh.call_one(Worker.wait)


def call_while_reading(mesh):
    with mesh.blocking.stream_one(Counting.count, 100) as numbers:
        next(numbers)
        with pytest.raises(DeadlockError, match="to read count"):
            mesh.blocking.call_one(Worker.echo, 1)


def test_a_script_that_calls_the_actor_whose_stream_it_reads_is_told_so():  # G6
    with meshcore.open_node() as node:
        call_while_reading(node.spawn(Counting))


@simulated
async def test_a_plain_endpoint_that_calls_the_actor_whose_stream_it_reads_is_told_so():  # G6
    async with meshcore.open_procs(2) as procs:
        plain, peer = await procs[0].spawn(Plain), await procs[1].spawn(Counting)
        await plain.call(Plain.run, call_while_reading, peer)


def test_a_thread_that_an_actor_starts_may_call_too():
    def work(peer):
        return in_a_thread(peer.blocking.call_one, Worker.echo, "answered")

    with meshcore.open_procs(1) as procs:
        assert procs.spawn(Plain).call_one(Plain.run, work, procs.spawn(Worker)) == "answered"


SCRIPT = """
import contextlib, os, sys, time, trio, meshcore

class Sleeper(meshcore.Actor):
    @meshcore.endpoint
    async def sleep(self, seconds):
        print(os.getpid())
        try:
            await trio.sleep(seconds)
            print("woke")
        except trio.Cancelled:
            print("cancelled")
            raise
"""


@pytest.mark.parametrize("is_caught", [False, True])
def test_ctrl_c_cancels_the_handlers_and_leaves_no_process(tmp_path, is_caught):  # G1
    source = f"""
with meshcore.open_procs(1) as procs:
    sleeper = procs.spawn(Sleeper)
    with contextlib.suppress({"KeyboardInterrupt" if is_caught else ""}):
        sleeper.call(Sleeper.sleep, 600)
    sleeper.call(Sleeper.sleep, 0)
"""
    with program(tmp_path, SCRIPT + source) as process:
        pid = int(process.stdout.readline().split()[-1])
        os.killpg(process.pid, signal.SIGINT)
        out, err = process.communicate(timeout=50)
    assert "cancelled" in out and ("woke" in out) == is_caught
    assert process.returncode == (0 if is_caught else -signal.SIGINT), err
    assert err.count("Traceback") == (not is_caught) and all_exit_within(0.1, [pid])


def test_a_second_ctrl_c_skips_the_grace(tmp_path):
    source = """
class Stubborn(Sleeper):
    async def __aenter__(self):
        pass

    async def __aexit__(self, *_):
        print("exiting")
        await trio.sleep(600)

with meshcore.open_procs(1, config=meshcore.Config(grace=600)) as procs:
    procs.spawn(Stubborn).call(Sleeper.sleep, 600)
"""
    with program(tmp_path, SCRIPT + source) as process:
        pid = int(process.stdout.readline().split()[-1])
        os.killpg(process.pid, signal.SIGINT)
        next(line for line in process.stdout if "exiting" in line)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(50) == -signal.SIGINT and all_exit_within(2, [pid])


def test_a_block_that_is_open_when_python_exits_is_left_normally(tmp_path):  # G2
    source = """
stack = contextlib.ExitStack()
stack.enter_context(meshcore.open_procs(1)).spawn(Sleeper).cast(Sleeper.sleep, 0.2)
"""
    out, err = run_program(tmp_path, SCRIPT + source)
    assert "woke" in out and not err


def test_a_job_is_joined_in_a_plain_with(tmp_path):
    source = """
from meshcore.store import open_store_server

with open_store_server() as server:
    with meshcore.launch.join(rank=0, world_size=1, address=server.address) as procs:
        print(procs.rank, len(procs.spawn(Sleeper).call(Sleeper.sleep, 0)))
"""
    assert run_program(tmp_path, SCRIPT + source)[0].splitlines()[-2:] == ["woke", "0 1"]


def test_a_fork_is_refused_its_parents_handles_and_opens_its_own(tmp_path):
    source = """
with meshcore.open_node() as node:
    sleeper = node.spawn(Sleeper)
    if not os.fork():
        with meshcore.open_node() as own:
            own.spawn(Sleeper).call(Sleeper.sleep, 0)
        try:
            sleeper.call(Sleeper.sleep, 0)
        except meshcore.UsageError as error:
            sys.exit(str(error))
    os.wait()
    sleeper.call(Sleeper.sleep, 0)
"""
    out, err = run_program(tmp_path, SCRIPT + source)
    assert out.count("woke") == 2 and "before a fork" in err and "Traceback" not in err


def test_calls_that_never_wait_do_not_keep_the_loop_from_its_other_work():
    with meshcore.open_procs(1) as procs:
        worker = procs.spawn(Worker)
        reply = worker.start_one(Worker.run, lambda _: anyio.sleep(0.05))
        while not reply.done():
            worker.choose()
        assert reply.result() is None


@simulated
async def test_a_cancelled_handler_still_closes_what_it_closes_as_it_unwinds():
    class Producer(meshcore.Actor):
        @meshcore.endpoint
        def produce(self, port):
            try:
                port.blocking.send(1)
                meshcore.current_actor().portal.run(anyio.sleep_forever)
            finally:
                try:
                    self.child.call_one("mistyped")
                except BaseException as error:
                    if not isinstance(error, Exception):  # its cancellation outranks the typo
                        self.child.aclose()

        @meshcore.endpoint
        def adopt(self, child):
            self.child = child.blocking

    async with meshcore.open_procs(2) as procs:
        producer, child = await procs[0].spawn(Producer), await procs[1].spawn(Worker)
        await producer.call_one(Producer.adopt, child)
        send, receive = meshcore.open_port(1)
        reply = await producer.start_one(Producer.produce, send)
        await receive.receive()
        reply.cancel()
        await trio.sleep(10)
        with pytest.raises(meshcore.ActorDied, match="stopped"):
            await child.call_one(Worker.echo, 1)


def test_the_simulator_says_where_a_plain_endpoint_is_stuck():
    class Waiter(meshcore.Actor):
        @meshcore.endpoint(concurrent=True)
        async def never(self):
            await anyio.Event().wait()

        @meshcore.endpoint
        def ask(self, other):
            other.blocking.call_one(Waiter.never)

    async def main():
        async with meshcore.open_procs(2) as procs:
            first, second = await procs.spawn(Waiter)
            await first.call_one(Waiter.ask, second)

    line = r"Waiter\[0\] waits for Waiter\[1\] to finish never, at .*forms.py:\d+ in ask"
    with pytest.raises(Stuck, match=line):
        simulate(main, seed=1)
