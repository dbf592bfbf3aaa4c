"""Under `asyncio.run` itself, which unlike `anyio.run` tells anyio nothing."""

import asyncio

import pytest

import meshcore
from tests.support import Worker, run_program


async def await_a_cancelled_task(*_):
    task = asyncio.ensure_future(asyncio.sleep(60))
    task.cancel()
    await task


class Threaded(meshcore.Actor):
    @meshcore.endpoint
    def use_portal(self, fn, *args):
        return meshcore.current_actor().portal.run(fn, *args)

    @meshcore.endpoint(concurrent=True)
    async def overlapping(self):
        return "ran"


class Careless(Worker):
    async def __aenter__(self):
        pass

    __aexit__ = await_a_cancelled_task


def test_a_nodes_own_actor_can_use_its_thread():
    async def main():
        async with meshcore.open_node() as node:
            actor = await node.spawn(Threaded)
            for _ in range(2):
                await actor.cast(Threaded.use_portal, asyncio.sleep, 0)
            assert await actor.call_one(Threaded.overlapping) == "ran"
            with pytest.raises(RuntimeError, match="nobody cancelled it"):
                await actor.call_one(Threaded.use_portal, await_a_cancelled_task)

    asyncio.run(main())


def test_a_stray_cancelled_error_is_an_error_and_takes_nothing_else_down():  # G9
    def in_the_nursery(_):
        meshcore.current_actor().nursery.start_soon(await_a_cancelled_task)

    async def main():
        failures = []
        async with meshcore.open_procs(1, on_failure=failures.append) as procs:
            bystander, careless = await procs.spawn(Worker), await procs.spawn(Careless)
            await careless.aclose()
            for _ in range(2):
                await bystander.call_one(Worker.run, in_the_nursery)
                await asyncio.sleep(0.1)
        assert ["nobody cancelled it" in failure.reason for failure in failures] == [True]

        with pytest.raises(RuntimeError, match="nobody cancelled it"):
            async with meshcore.open_procs(1, on_failure=await_a_cancelled_task) as procs:
                await (await procs.spawn(Worker)).cast(Worker.fail)
                await asyncio.Event().wait()

    asyncio.run(main())


def test_a_loop_that_ends_while_a_block_is_being_entered_does_not_hang(tmp_path):  # G1
    """`asyncio.run` then cancels every task, whether or not that has begun."""
    source = """
        import asyncio, meshcore

        async def hold():
            async with meshcore.open_procs(1):
                await asyncio.Event().wait()

        async def main(turns):
            task = asyncio.create_task(hold())
            for _ in range(turns):
                await asyncio.sleep(0)
            return task

        print({asyncio.run(main(turns)).cancelled() for turns in range(12)})
    """
    assert run_program(tmp_path, source)[0] == "{True}\n"


def test_blocking_calls_on_a_loop_with_eager_tasks():
    def cast(worker):
        for number in range(2000):
            worker.cast(Worker.echo, number)
        return worker.call_one(Worker.echo, "done")

    async def main():
        eager = getattr(asyncio, "eager_task_factory", None)  # from Python 3.12
        asyncio.get_running_loop().set_task_factory(eager)
        async with meshcore.open_procs(1) as procs:
            worker = await procs.spawn(Worker)
            threads = asyncio.gather(*(asyncio.to_thread(cast, worker.blocking) for _ in range(2)))
            while not threads.done():
                await worker.call_one(Worker.echo, 1)
            return await threads

    assert asyncio.run(main()) == ["done", "done"]
