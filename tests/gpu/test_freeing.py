"""The driver frees only once a GPU is idle, and lets nothing be queued on it until then."""

import contextlib
import gc
import os
import signal
import threading
import time

import anyio
import pytest

import meshcore
from meshcore._memory import freeing
from meshcore._native.cuda import devices
from meshcore.weights import open_weights
from tests.bulk.samples import MB
from tests.gpu import arrays
from tests.gpu.support import download, live
from tests.support import Worker, until

pytestmark = [pytest.mark.anyio, pytest.mark.one_case]


@contextlib.asynccontextmanager
async def stuck(stream=None):
    """As in a collective. It gives a list that has an item once something has waited too long."""

    def give_up():
        late.append(True)
        hold.close()

    late, hold, timer = [], contextlib.ExitStack(), threading.Timer(20, give_up)
    gc.collect()  # the tests' own arrays are freed where they are dropped
    with arrays.using(0, stream):
        hold.enter_context(arrays.held_up())
    timer.start()
    try:
        yield late
    finally:
        timer.cancel()
        timer.join()
        hold.close()


async def until_a_thread_frees():
    await until(lambda: "meshcore memory" in [each.name for each in threading.enumerate()])
    await anyio.sleep(0.1)


@pytest.mark.parametrize("side", [False, True], ids=["the default stream", "a side stream"])
@pytest.mark.parametrize("what", ["a dead peer's block", "the pool's block", "a snapshot"])
async def test_memory_that_goes_behind_a_stuck_stream_holds_up_no_arrival(what, side):  # G6
    array, stream = arrays.empty(MB).fill(1), arrays.Stream() if side else None
    async with meshcore.open_procs(2, on_failure=id) as procs, contextlib.AsyncExitStack() as stack:
        doomed, other = await procs.spawn(Worker)
        await other.call_one(Worker.run, lambda it: it.log.append(arrays.empty(MB).fill(7)))
        kept = [await doomed.call_one(Worker.echo, array)]
        weights = await stack.enter_async_context(open_weights())
        await weights.publish({"w": array}, version=0)
        async with stuck(stream) as late:
            if what == "a dead peer's block":
                os.kill(await doomed.call_one(Worker.pid), signal.SIGKILL)
            elif what == "the pool's block":
                procs.node._core.bulk_transport.resources.pool.drop_idle()
            else:
                await stack.aclose()
            await until_a_thread_frees()
            kept.append(await other.call_one(Worker.run, lambda it: it.log[0]))
            assert not late
        assert [download(None, each) for each in kept] == [{1}, {7}]


async def test_a_gpu_that_is_never_idle_gets_its_memory_back(monkeypatch):
    monkeypatch.setattr(freeing, "_PATIENCE", 0.05)
    monkeypatch.setattr(freeing.Stream, "is_idle", lambda _: False)
    device, before = devices()[0], live()
    freeing.free(device, address := device.allocate(MB))
    with pytest.raises(meshcore.TransferError, match="INVALID_VALUE"):
        device.allocation_around(address)
    assert live() == before


@pytest.mark.standin
async def test_a_node_that_closes_gets_its_memory_back_from_a_peer_that_is_never_idle():  # G1
    def seem_busy(_):
        freeing.Stream.is_idle = lambda _: time.sleep(0.03)

    async with meshcore.open_procs(1) as procs:
        busy = await procs.spawn(Worker)
        await busy.call_one(Worker.run, seem_busy)
        before = live()
        async with meshcore.open_node() as node:
            sender = await node.spawn(Worker)
            await sender.call_one(
                Worker.run, lambda _: busy.call_one(Worker.note, arrays.empty(MB))
            )
        await until(lambda: live() == before)
