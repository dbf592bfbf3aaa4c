"""`Portal` on its own."""

import contextlib
import gc
import os
import signal
import threading
import time

import anyio
import pytest

import meshcore
from meshcore import Portal, SupervisionError, UsageError
from meshcore.sync import open_barrier
from tests.support import ROOT, Worker, all_exit_within, marked_processes, program


@pytest.fixture(params=["trio", "asyncio"])
def portal(request):
    with Portal(backend=request.param) as portal:
        yield portal


class Numbers(Worker):
    @meshcore.endpoint(concurrent=True)
    async def count(self, stop):
        for number in range(stop):
            yield number


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    assert all_exit_within(5, [pid])


def test_blocking_code_spawns_calls_and_streams(portal):
    procs = portal.enter(meshcore.open_procs(2))
    mesh = portal.run(procs.options(name="numbers").spawn, Numbers)
    assert portal.run(mesh.call, Numbers.echo, value=7) == [7, 7]
    assert portal.run(mesh.choose().call_one, Numbers.echo, 8) == 8
    with pytest.raises(ValueError, match="bad rank 1"):
        portal.run(mesh[1].call_one, Numbers.fail)

    def numbers(rank):
        with portal.wrap(mesh[rank].stream_one(Numbers.count, 2 + rank)) as items:
            yield from portal.iterate(items)

    first, second = numbers(0), numbers(1)  # left in the order entered
    assert [next(first), next(second), *first, *second] == [0, 0, 1, 1, 2]


def test_what_it_runs_has_the_node_of_the_blocks_that_are_open(portal):
    with portal.wrap(meshcore.open_node()) as node:
        with portal.wrap(meshcore.open_procs(1)) as procs, portal.wrap(open_barrier(1)) as barrier:
            assert procs.node is node and portal.run(barrier.wait, 0) == 0
    with pytest.raises(UsageError, match="needs a node"):
        portal.run(meshcore.open_port, 1)


def test_a_failure_between_uses_is_raised_once_by_the_next(portal):
    procs = portal.enter(meshcore.open_procs(2))
    barrier = portal.enter(open_barrier(1))
    mesh = portal.run(procs.spawn, Worker)
    pids = list(portal.run(mesh.call, Worker.pid))
    kill(pids[0])
    assert all_exit_within(10, pids)
    with pytest.raises(SupervisionError, match=r"Worker\[0\] .* killed by SIGKILL"):
        portal.run(anyio.sleep, 0)
    with pytest.raises(UsageError, match="had ended"):
        portal.run(barrier.wait, 0)
    assert len(portal.enter(meshcore.open_procs(1))) == 1


@pytest.mark.parametrize("how", ["enter", "wrap"])
@pytest.mark.parametrize("waits_for_it", [True, False])
def test_a_failure_ends_the_call_in_progress(portal, how, waits_for_it):  # G6
    with (
        pytest.raises(SupervisionError, match="exited with code 3"),
        contextlib.ExitStack() as stack,
    ):
        block = meshcore.open_procs(1)
        procs = portal.enter(block) if how == "enter" else stack.enter_context(portal.wrap(block))
        mesh = portal.run(procs.spawn, Worker)

        async def cause_it():
            await (mesh.call if waits_for_it else mesh.cast)(Worker.run, lambda _: os._exit(3))
            await anyio.sleep_forever()

        portal.run(cause_it)
    assert portal.run(len, "ok") == 2


def test_closing_drains_casts_and_raises_a_failure_that_nobody_has_heard_of(portal, tmp_path):
    mesh = portal.run(portal.enter(meshcore.open_procs(1)).spawn, Worker)
    portal.run(mesh.cast, Worker.run, lambda _: anyio.sleep(0.2))
    portal.run(mesh.cast, Worker.run, lambda _: (tmp_path / "done").touch())
    portal.run(mesh.cast, Worker.fail)
    with pytest.raises(SupervisionError, match="bad rank 0"):
        portal.close()
    assert (tmp_path / "done").exists() and marked_processes() == []
    portal.close()
    with pytest.raises(UsageError, match="has been closed"):
        portal.run(print)


def test_an_error_in_the_body_goes_through_the_block_as_itself(portal):
    @contextlib.asynccontextmanager
    async def swallowing():
        with contextlib.suppress(KeyError):
            yield

    with portal.wrap(swallowing()):
        raise KeyError
    with pytest.raises(OSError) as caught, portal.wrap(meshcore.open_procs(1)):
        raise (error := OSError("mine"))
    assert caught.value is error
    with pytest.raises(UsageError, match=r"cannot write Config\.trace"):
        portal.enter(meshcore.open_node(config=meshcore.Config(trace="/nowhere/trace.json")))


def test_ctrl_c_cancels_the_call_and_its_handler_and_keeps_the_blocks(portal):
    mesh = portal.run(portal.enter(meshcore.open_procs(1)).spawn, Worker)
    with pytest.raises(KeyboardInterrupt):

        async def interrupted(self, pid):
            os.kill(pid, signal.SIGINT)
            await self.wait()

        portal.run(mesh.call, Worker.run, interrupted, os.getpid())
    assert portal.run(mesh.call_one, Worker.read_log) == ["cancelled"]


def test_threads_share_it_and_closing_ends_their_calls(portal):
    mesh, outcomes = portal.run(portal.enter(meshcore.open_procs(1)).spawn, Worker), []
    ready = threading.Barrier(9)

    def work(number):
        outcomes.append([portal.run(mesh.call_one, Worker.echo, number) for _ in range(50)])
        ready.wait()
        try:
            portal.run(anyio.sleep_forever)
        except UsageError as error:
            outcomes.append(str(error))

    threads = [threading.Thread(target=work, args=[number]) for number in range(8)]
    for thread in threads:
        thread.start()
    ready.wait()
    portal.close()
    for thread in threads:
        thread.join()
    assert sorted(outcomes[:8]) == [[number] * 50 for number in range(8)]
    assert outcomes[8:] == ["this portal has been closed"] * 8


def test_an_iteration_that_is_collected_on_the_loops_thread_is_closed(portal):
    closed = threading.Event()

    async def numbers():
        try:
            yield 1
        finally:
            closed.set()

    cycle = [portal.iterate(numbers())]
    cycle += [cycle, next(cycle[0])]
    del cycle
    portal.run(gc.collect)
    assert closed.wait(10)


def test_misuse_is_named(portal):
    with pytest.raises(UsageError, match="on the event loop, use await"):
        portal.run(portal.run, print)
    with pytest.raises(TypeError, match="takes a function and its arguments"):
        portal.run(3)
    with pytest.raises(TypeError, match="expected an async context manager"):
        portal.enter(meshcore.open_procs)
    with pytest.raises(ValueError, match="backend must be"):
        Portal(backend="curio")


@pytest.mark.one_case
@pytest.mark.parametrize("backend", ["trio", "asyncio"])
@pytest.mark.parametrize("last", ["time.sleep(1.5)", "time.sleep(1000)"])
def test_python_exits_with_one_open_and_leaves_nothing_unsaid(tmp_path, backend, last):  # G1
    grace = 0.5 if "1000" in last else 3  # a stuck handler is given several
    source = f"""
    import time, meshcore
    from tests.support import Worker

    def last(_):
        {last}
        print("handled")

    portal = meshcore.Portal(backend={backend!r})
    procs = portal.enter(meshcore.open_procs(2, config=meshcore.Config(grace={grace})))
    mesh = portal.run(procs.spawn, Worker)
    input()
    portal.run(mesh[0].cast, Worker.run, last)
    """
    with program(tmp_path, source, env={"PYTHONPATH": str(ROOT)}) as process:
        while len(pids := [pid for pid, _ in marked_processes()]) < 5:
            time.sleep(0.01)
        out, err = process.communicate("\n", timeout=40)
    assert process.returncode == 0 and "Traceback" not in err
    assert "was killed at the end" in err if "1000" in last else out == "[0] handled\n"
    assert (
        all_exit_within(5, pids) and os.listdir(f"{os.environ['XDG_RUNTIME_DIR']}/meshcore") == []
    )


def test_a_block_that_is_cancelled_from_outside_shows_its_thread_no_cancellation(portal):
    async def wait(error):
        try:
            await anyio.sleep_forever()
        finally:
            if error:
                cancelled.set()
                raise error

    async def fail():
        await anyio.to_thread.run_sync(inside.wait)
        raise KeyError("the outer block")

    @contextlib.asynccontextmanager
    async def running(*tasks):
        async with anyio.create_task_group() as group:
            for task in tasks:
                group.start_soon(*task)
            yield

    inside, cancelled = threading.Event(), threading.Event()
    with pytest.raises(ExceptionGroup), portal.wrap(running([fail])):
        with pytest.raises(BaseExceptionGroup) as caught:
            with portal.wrap(running([wait, ValueError()], [wait, None])):
                inside.set()
                cancelled.wait()
    assert [type(error) for error in caught.value.exceptions] == [ValueError]
