"""A task that polls in the pump's place."""

import contextlib
import contextvars

import anyio
import pytest

import meshcore
from tests.support import Worker

pytestmark = pytest.mark.anyio

mine = contextvars.ContextVar("mine", default="the node's")


@contextlib.asynccontextmanager
async def polling():
    async with meshcore.open_procs(1, config=meshcore.Config(poll=1, grace=1)) as procs:
        worker = await procs.spawn(Worker)
        yield worker, procs.node._core.remoting.reactor


async def test_stand_ins_that_never_get_a_turn_starve_no_link():  # G7
    async def give_up_over_and_over():
        while True:
            with anyio.CancelScope() as scope:
                scope.cancel()
                await reactor.poll_inline(lambda: False)
            if not scope.cancelled_caught:
                await anyio.lowlevel.checkpoint()
            await anyio.lowlevel.checkpoint_if_cancelled()

    async with polling() as (worker, reactor), anyio.create_task_group() as group:
        group.start_soon(give_up_over_and_over)
        await anyio.lowlevel.checkpoint()
        with anyio.fail_after(10):
            assert [await worker.call_one(Worker.echo, n) for n in range(5)] == [0, 1, 2, 3, 4]
        group.cancel_scope.cancel()


async def test_callbacks_do_not_see_a_stand_ins_context():
    async with polling() as (_, reactor):
        token, seen = mine.set("the caller's"), []
        for count in range(20):
            reactor.soon(lambda: seen.append(mine.get()))
            await reactor.poll_inline(lambda count=count: len(seen) > count)
        mine.reset(token)
    assert seen == ["the node's"] * 20


async def test_a_callbacks_error_ends_the_block_and_not_the_stand_in():  # G9
    with pytest.raises(ZeroDivisionError):
        async with polling() as (_, reactor):
            reactor.soon(lambda: 1 / 0)
            with contextlib.suppress(ZeroDivisionError):
                await reactor.poll_inline(lambda: False)
            await anyio.sleep(10)
