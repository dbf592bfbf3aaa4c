import asyncio
import os
import pickle
import threading

import anyio
import pytest
import sniffio

import meshcore
from tests.support import Worker, rank

pytestmark = pytest.mark.anyio


async def test_shapes_slices_and_ranks(anyio_backend):
    def whoami(worker):
        me = meshcore.current_actor()
        return me.rank, me.coords, len(me.mesh), worker.args, sniffio.current_async_library()

    async with meshcore.open_procs({"dp": 2, "tp": 2}) as procs:
        workers = await procs.spawn(Worker, 1, cls=2)
        assert (workers.shape, len(workers), len(procs)) == ({"dp": 2, "tp": 2}, 4, 4)
        assert await workers[-2].call_one(Worker.run, whoami) == (
            (2, {"dp": 1, "tp": 0}, 4, ((1,), {"cls": 2}), anyio_backend)
        )
        ranks = await workers.call("run", lambda _: rank())
        assert (list(ranks), ranks.shape, ranks[3]) == ([0, 1, 2, 3], workers.shape, 3)
        assert list(ranks.slice(tp=1)) == [1, 3]
        assert await workers.slice(tp=1).call("run", lambda _: rank()) == ranks.slice(tp=1)
        assert [await each.call_one("run", lambda _: rank()) for each in workers] == [0, 1, 2, 3]
        assert list(await workers.scatter(Worker.echo, "abcd")) == list("abcd")

        pids = await workers.call(Worker.pid)
        assert len({*pids, os.getpid()}) == 5
        half = await procs.slice(dp=1).spawn(Worker)
        assert list(await half.call(Worker.run, lambda _: (rank(), os.getpid()))) == (
            [(0, pids[2]), (1, pids[3])]
        )
        sender = await half[0].call_one(Worker.run, lambda _: meshcore.current_actor().sender)
        assert sender.startswith("the program on ")


async def test_mistakes_are_refused_at_the_call_and_list_what_exists():
    async with meshcore.open_procs({"dp": 2}) as procs:
        workers = await procs.spawn(Worker)
        for mistake, kind, text in [
            (
                lambda: workers.call("nope"),
                ValueError,
                "'nope' is not an endpoint .* has: beside, e",
            ),
            (
                lambda: workers.cast(Worker.__init__),
                ValueError,
                "Worker.__init__ is not an endpoint",
            ),
            (lambda: workers.call(len), ValueError, "len is not an endpoint"),
            (lambda: workers.slice(tp=0), ValueError, "no dimension 'tp'; this mesh has: dp"),
            (lambda: workers.slice(dp=2), IndexError, "dp=2 is out of range"),
            (lambda: workers["0"], TypeError, "not an index"),
            (lambda: workers.call_one("pid"), ValueError, "has 2 ranks"),
            (lambda: workers.scatter("echo", [1]), ValueError, "needs 2 values.* not 1"),
            (lambda: workers.scatter("echo", {0: 1, 1: 2}), TypeError, "in rank order, not a dict"),
            (lambda: procs.spawn(type("Half", (Worker,), {"__aexit__": id})), TypeError, "both"),
            (lambda: workers.stream("pid"), TypeError, "no generator"),
            (lambda: procs.spawn(dict), TypeError, "subclass of meshcore.Actor"),
            (lambda: procs.options(name=""), ValueError, "a name is"),
            (meshcore.current_actor, Exception, "outside any actor"),
        ]:
            with pytest.raises(kind, match=text) as caught:
                await mistake()
            assert isinstance(caught.value, meshcore.UsageError)


async def test_the_first_failure_cancels_the_other_ranks():
    async def fail_or_wait(worker, started, go):
        if rank() == 2:
            await worker.gate.wait()
            raise ValueError("bad rank")
        await go.cast(Worker.release)
        await worker.wait()

    async with meshcore.open_procs(3) as procs:
        workers = await procs.spawn(Worker)
        with pytest.raises(
            meshcore.CallError, match=r"run failed on Worker\[2\]: ValueError"
        ) as caught:
            await workers[1:].call(Worker.run, fail_or_wait, None, workers[2])
        assert not isinstance(caught.value, ExceptionGroup)
        assert caught.value.errors == {1: caught.value.__cause__}  # a slice counts from 0
        assert list(await workers.call(Worker.read_log)) == [[], ["cancelled"], []]

        outcomes = await workers.try_call(Worker.fail, on_rank=1)
        assert [repr(each) for each in outcomes] == ["None", "ValueError('bad rank 1')", "None"]


async def test_cancelling_a_call_cancels_its_handler_or_takes_it_out_of_the_mailbox():
    async with meshcore.open_procs(1) as procs, meshcore.open_port(1) as (started, heard):
        worker = await procs.spawn(Worker)
        async with anyio.create_task_group() as running:
            running.start_soon(worker.call_one, Worker.wait, started)
            await heard.receive()
            async with anyio.create_task_group() as queued:
                queued.start_soon(worker.call_one, Worker.note, "never")
                await anyio.wait_all_tasks_blocked()
                queued.cancel_scope.cancel()
            running.cancel_scope.cancel()
        with anyio.CancelScope() as scope:
            scope.cancel()
            await worker.cast(Worker.note, "never")
        assert await worker.call_one(Worker.read_log) == ["cancelled"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_asyncios_own_cancellation_works_on_calls_and_in_handlers(anyio_backend):
    async def await_a_cancelled_task(_):
        task = asyncio.ensure_future(asyncio.sleep(60))
        task.cancel()
        await task

    async with meshcore.open_procs(1) as procs:
        worker = await procs.spawn(Worker)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(worker.call_one(Worker.wait), 0.2)
        with pytest.raises(RuntimeError, match="nobody cancelled it"):
            await worker.call_one(Worker.run, await_a_cancelled_task)
        assert await asyncio.gather(*(worker.call_one("echo", n) for n in range(3))) == [0, 1, 2]


async def test_choose_takes_turns_and_avoids_busy_and_stopped_ranks():
    async with meshcore.open_procs(3) as procs:
        workers = await procs.spawn(Worker)

        async def choices(count):
            return [await workers.choose().call_one("run", lambda _: rank()) for _ in range(count)]

        assert await choices(6) == [0, 1, 2, 0, 1, 2]
        await workers[0].cast(Worker.wait)
        assert await choices(4) == [1, 2, 1, 2]
        await workers[1].aclose()
        assert await choices(3) == [2, 2, 2]
        await workers[0].call(Worker.release)
        await workers.aclose()
        with pytest.raises(meshcore.ActorDied, match="no live rank"):
            workers.choose()


async def test_handles_work_from_other_actors_and_meshes():
    async def ring(_):
        me = meshcore.current_actor()
        return await me.mesh[(me.rank + 1) % 2].call_one(
            Worker.beside, lambda _: meshcore.current_actor().sender.split()[0]
        )

    async def spawn_there(_, procs):
        return await procs.spawn(Worker, "from afar")

    async with meshcore.open_procs(2) as first, meshcore.open_procs(1) as second:
        workers, other = await first.spawn(Worker), await second.spawn(Worker)
        assert list(await workers.call(Worker.run, ring)) == ["Worker[0]", "Worker[1]"]
        assert await other.call_one(Worker.echo, workers[1]) == workers[1]
        local = await first.node.spawn(Worker)
        assert await other.call_one(Worker.run, lambda _: local.call_one("pid")) == os.getpid()
        spawned = await other.call_one(Worker.run, spawn_there, first)
        assert list(await spawned.call(Worker.run, lambda it: it.args[0])) == [("from afar",)] * 2
        assert await pickle.loads(pickle.dumps(other)).call_one(Worker.echo, 1) == 1


async def test_a_handle_says_when_it_is_used_in_the_wrong_place():
    async with meshcore.open_node():
        async with meshcore.open_procs(1) as procs:
            worker = await procs.spawn(Worker)

            def use():
                try:
                    worker.call_one(Worker.pid).send(None)
                except meshcore.UsageError as error:
                    return str(error)

            said = []
            thread = threading.Thread(target=lambda: said.append(use()))
            thread.start()
            thread.join()
            assert "another thread's event loop" in said[0]

            def use_in_a_fork(_, mesh):
                if (pid := os.fork()) == 0:
                    try:
                        mesh.call_one(Worker.pid).send(None)
                    except meshcore.UsageError as error:
                        os._exit(7 if "before a fork" in str(error) else 1)
                return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

            assert await worker.call_one(Worker.run, use_in_a_fork, worker) == 7
        with pytest.raises(meshcore.ActorDied, match="ended with its block"):
            await worker.call_one(Worker.pid)
        with pytest.raises(meshcore.UsageError, match="has ended"):
            await procs.spawn(Worker)
    with pytest.raises(meshcore.UsageError, match="after the block"):
        await worker.call_one(Worker.pid)
    with pytest.raises(meshcore.UsageError, match="node="):
        meshcore.open_port(1)


async def test_a_run_of_casts_lets_other_tasks_run_and_stops_when_cancelled():
    turns = 0

    async def count_turns():
        nonlocal turns
        while True:
            turns += 1
            await anyio.sleep(0)

    config = meshcore.Config(window=10_000)
    async with meshcore.open_procs(1, config=config) as procs, anyio.create_task_group() as group:
        one = await procs.spawn(Worker)
        group.start_soon(count_turns)
        with anyio.CancelScope() as scope:
            for number in range(2000):
                await one.cast(Worker.note, number)
                if number == 1000:
                    scope.cancel()
        group.cancel_scope.cancel()
        assert turns >= 1000 // 16 - 1
        with anyio.CancelScope(shield=True):
            assert await one.call_one(Worker.read_log) == list(range(1001))
