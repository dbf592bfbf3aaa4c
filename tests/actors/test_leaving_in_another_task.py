"""On asyncio one task may enter a block and another leave it, as fixtures and notebooks do."""

import asyncio
import contextlib
import os
import signal

import pytest

import meshcore
from meshcore.graph import Graph
from meshcore.store import open_store, open_store_server
from meshcore.sync import open_barrier
from tests.support import Worker, all_exit_within


def in_tasks(*steps):
    """Each step is a task of its own, and they share one exit stack."""
    with asyncio.Runner() as runner:
        stack, value = contextlib.AsyncExitStack(), None
        for step in steps:
            value = runner.run(step(stack, value))
        assert not asyncio.all_tasks(runner.get_loop())
        return value


async def enter(stack, _):
    procs = await stack.enter_async_context(meshcore.open_procs(1))
    mesh = await procs.spawn(Worker)
    return mesh, await mesh.call_one(Worker.pid)


def test_every_kind_of_block_is_left_in_good_order():
    async def enter_more(stack, given):
        mesh, pid = given
        hold, graph = stack.enter_async_context, Graph()
        store = await hold(open_store((await hold(open_store_server())).address))
        run = await hold(graph.compile(graph.task(mesh, Worker.echo, graph.input())).open())
        borrowed = await hold((await hold(meshcore.lend(b"lent"))).borrow())
        return mesh, pid, store, run, borrowed, await hold(open_barrier(1))

    async def use_and_leave(stack, given):
        mesh, pid, store, run, borrowed, barrier = given
        used = await store.add("k", 2), await run(3), borrowed, await barrier.wait(0)
        reply = await mesh.start_one(Worker.run, lambda _: asyncio.sleep(0.05, "seen out"))
        await stack.aclose()
        return pid, used, await reply.result()

    pid, *results = in_tasks(enter, enter_more, use_and_leave)
    assert results == [(2, 3, b"lent", 0), "seen out"] and all_exit_within(0.1, [pid])


def test_a_failure_after_the_entering_task_has_ended_is_raised_on_leaving():  # G9
    async def kill(_, given):
        mesh, pid = given
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(meshcore.ActorDied):
            await mesh.call_one(Worker.wait)

    async def leave(stack, _):
        await stack.aclose()

    with pytest.raises(meshcore.SupervisionError, match="SIGKILL"):
        in_tasks(enter, kill, leave)


@pytest.mark.parametrize("fails_first", [False, True])
def test_the_entering_task_goes_on_after_another_has_left_a_failed_block(fails_first):
    async def main():
        stack = contextlib.AsyncExitStack()
        mesh, _ = await enter(stack, None)
        await mesh.cast(Worker.fail)
        if fails_first:
            with pytest.raises(asyncio.CancelledError):
                await asyncio.Event().wait()
        leaving = asyncio.create_task(stack.aclose())
        while not leaving.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([leaving])
        await asyncio.sleep(0.01)
        return leaving.exception()

    assert "bad rank 0" in str(asyncio.run(main()))


def test_the_entering_task_goes_on_after_another_has_left_by_an_error():
    async def main():
        stack = contextlib.AsyncExitStack()
        _, pid = await enter(stack, None)
        assert not await asyncio.create_task(stack.__aexit__(KeyError, KeyError(), None))
        await asyncio.sleep(0.01)
        return pid

    assert all_exit_within(0.1, [asyncio.run(main())])
