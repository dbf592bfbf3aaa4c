"""Each transfer is in order with the user's streams, and holds up neither them nor the loop."""

import os
import signal
import threading
import time

import anyio
import numpy as np
import pytest

import meshcore
from meshcore._memory import streams
from meshcore.shuffle import open_shuffle
from tests.bulk.samples import MB
from tests.gpu import arrays
from tests.gpu.support import ROUTES, Stage, download, late, live
from tests.support import Worker, start_to_lend, until

pytestmark = [pytest.mark.anyio, pytest.mark.one_case]


class Opaque:
    """Nothing of it that the pickler sees is on a GPU."""

    def __init__(self, array):
        self.array = array

    def __reduce__(self):
        return arrays.from_numpy, (self.array.numpy(),)


FORMS = {
    "plain": lambda array: array,
    "strided": lambda array: array[::4096],
    "computed": arrays.Lazy,
    "subclass": arrays.Subclass,
    "opaque": Opaque,
}


@pytest.mark.standin
@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize("waits", [False, True])
async def test_on_the_standin_a_missing_wait_gives_an_order_that_follows_the_seed(waits):
    def race(seed):
        arrays.standin("seed", seed)
        array.fill(0).numpy()
        with arrays.using(0, writer):
            array.fill(1)
            array.numpy() if waits else None
        with arrays.using(0, reader):
            copy[...] = array
            seen = download(None, copy)
        with arrays.using(0, writer):
            array.numpy()
        return seen.pop()

    array, copy, writer, reader = arrays.empty(8), arrays.empty(8), arrays.Stream(), arrays.Stream()
    seen = [race(seed) for seed in range(20)]
    assert seen == [race(seed) for seed in range(20)]
    assert set(seen) == ({1} if waits else {0, 1})


async def test_every_form_of_value_is_taken_after_the_stream_of_the_actors_own_thread():
    def fail(_, form):
        raise ValueError(form(late(6)))

    def send(_, form, to):
        return to.blocking.call_one(Worker.run, download, form(late(7)))

    async with meshcore.open_procs(1) as procs:
        stage, sink = await procs.spawn(Stage), await procs.node.spawn(Worker)
        for name, form in FORMS.items():
            result = await stage.call_one(Stage.run, lambda _, form: form(late(5)), form)
            with pytest.raises(ValueError) as caught:
                await stage.call_one(Stage.run, fail, form)
            seen = [download(None, each) for each in (result, *caught.value.args)]
            seen.append(await stage.call_one(Stage.run, send, form, sink))
            assert seen == [{5}, {6}, {7}], name


@pytest.mark.parametrize("form", ["plain", "strided", "computed"])
async def test_loans_and_shuffles_follow_that_stream_too(form):
    def lend(_, to):
        with meshcore.lend(FORMS[form](late(3))) as loan:
            return to.blocking.call_one(Worker.run, look, loan)

    async def look(_, loan):
        await loan.read_into(mine := np.empty(loan.shape, "u1"))
        return set(mine.tolist())

    def write(_, loan):
        loan.blocking.write_from(FORMS[form](late(4)))

    def shuffle(_):
        with open_shuffle("s", 1) as shuffle:
            shuffle.insert(0, FORMS[form](late(5, 100_000)))
            shuffle.finish()
            return [download(None, chunk) for _, chunks in shuffle.extract() for chunk in chunks]

    async with meshcore.open_procs(1) as procs:
        stage, sink = await procs.spawn(Stage), await procs.node.spawn(Worker)
        assert await stage.call_one(Stage.run, lend, sink) == {3}
        array = arrays.empty(FORMS[form](arrays.empty(MB)).shape)
        async with meshcore.lend(array, writable=True) as loan:
            await stage.call_one(Stage.run, write, loan)
        assert download(None, array) == {4}
        assert await stage.call_one(Stage.run, shuffle) == [{5}]


async def test_an_array_that_another_library_wrote_is_taken_after_that_librarys_stream(monkeypatch):
    class Other(type(arrays.KIND)):
        def accepts(self, value):
            return False

        def current(self):
            return context

    with arrays.using(0, stream := arrays.Stream()):
        context = arrays.KIND.current()
    monkeypatch.setattr(streams, "GPU_KINDS", [arrays.KIND, Other("other")])
    async with meshcore.open_procs(1) as procs:
        one = await procs.spawn(Worker)
        await one.call_one(Worker.run, download, arrays.empty(MB))
        with arrays.using(0, stream):
            array = late(3)
        assert await one.call_one(Worker.run, download, array) == {3}


async def test_what_the_actors_thread_queues_after_a_send_is_not_in_it():
    def send(_, to):
        array = arrays.empty(MB)
        for number in range(20):
            to.blocking.cast(Worker.note, array.fill(number))
            array.fill(99).numpy()
        return to.blocking.call_one(Worker.run, lambda w: [download(w, a) for a in w.log])

    async with meshcore.open_procs(2) as procs:
        stage, sink = await procs[0].spawn(Stage), await procs[1].spawn(Worker)
        assert await stage.call_one(Stage.run, send, sink) == [{number} for number in range(20)]


async def test_a_cast_does_not_wait_for_the_gpu_and_needs_its_senders_loop_no_more(tmp_path):
    def prove(_, array):
        (tmp_path / "proof").write_text(str(download(None, array)))
        (tmp_path / "proof").rename(tmp_path / "done")

    async with meshcore.open_procs(1) as procs:
        one, array = await procs.spawn(Worker), arrays.empty(MB).fill(0)
        await one.call_one(Worker.run, download, array)
        with arrays.held_up():
            await one.cast(Worker.run, prove, array.fill(1))
            time.sleep(0.1)
            assert not (tmp_path / "done").exists()
        while not (tmp_path / "done").exists():
            time.sleep(0.01)
        assert (tmp_path / "done").read_text() == "{1}"


@pytest.mark.parametrize("route", ROUTES)
async def test_an_arrival_waits_for_none_of_the_receivers_work(route):
    async with meshcore.open_procs(2, **ROUTES[route]) as procs:
        stage = (await procs.spawn(Stage))[1]
        await stage.call_one(Stage.run, lambda _: late(3))  # UCX's first endpoint waits for the GPU
        with arrays.held_up():
            array = await stage.call_one(Stage.run, lambda _: late(4))
            with arrays.using(0, arrays.Stream()):
                assert download(None, array) == {4}


async def test_an_arrival_is_not_put_in_memory_that_queued_work_still_reads():  # G11
    def copy_later(stage, array):
        arrays.keep_busy(0.02)
        stage.copies.append(copy := stage.spare.pop())
        copy[...] = array

    def prepare(stage):
        stage.copies, stage.spare = [], [arrays.empty(MB) for _ in range(10)]

    async with meshcore.open_procs(1) as procs:
        stage, array = await procs.spawn(Stage), arrays.empty(MB)
        await stage.call_one(Stage.run, prepare)
        for number in range(10):
            await stage.call_one(Stage.run, copy_later, array.fill(number))
        seen = await stage.call_one(Stage.run, lambda s: [download(s, a) for a in s.copies])
        assert seen == [{number} for number in range(10)]


@pytest.mark.parametrize("route", ROUTES)
async def test_transfers_do_not_spoil_a_graph_that_another_thread_is_capturing(route):
    def capture(began, done):
        with arrays.capturing():
            began.set()
            done.wait()

    async def transfer(_, one):
        began, done = threading.Event(), threading.Event()
        thread = threading.Thread(target=capture, args=(began, done))
        array, mine = arrays.empty(MB), arrays.empty(MB)
        loan = await one.call_one(Worker.run, start_to_lend, lambda: arrays.empty(MB).fill(3))
        array.fill(2)
        thread.start()
        try:
            began.wait()
            got = [await one.call_one(Worker.echo, array) for _ in range(3)]
            await loan.read_into(mine)
            await one.call_one(Worker.release)
            await anyio.sleep(0.1)  # in which the lender has its memory closed here
        finally:
            done.set()
            thread.join()
        return [download(None, each) for each in (*got, mine)]

    env = {"UCX_MODULES": "^cuda,gda"}  # UCX's own CUDA calls spoil it, as docs/ucx.md says
    async with meshcore.open_procs(2, env=env, **ROUTES[route]) as procs:
        mesh = await procs.spawn(Worker)
        assert await mesh[0].call_one(Worker.run, transfer, mesh[1]) == [{2}, {2}, {2}, {3}]


async def test_a_send_from_a_stream_that_is_capturing_is_refused_and_spoils_nothing():
    async with meshcore.open_procs(1) as procs:
        one, array = await procs.spawn(Worker), arrays.empty(MB).fill(1)
        with arrays.capturing(), pytest.raises(meshcore.TransferError, match="being captured"):
            await one.call_one(Worker.echo, array)
        assert await one.call_one(Worker.run, download, array) == {1}


@pytest.mark.standin
async def test_a_message_is_copied_once_at_each_end_and_blocks_neither_loop():
    def counts(_=None):
        return np.array([arrays.standin("copied"), arrays.standin("blocks")])

    async with meshcore.open_procs(1) as procs:
        one, state = await procs.spawn(Worker), [arrays.empty(MB) for _ in range(30)]
        before = counts(), await one.call_one(Worker.run, counts)
        await one.call_one(Worker.note, state)
        after = counts(), await one.call_one(Worker.run, counts)
        assert np.subtract(after, before).tolist() == [[30 * MB, 0]] * 2


@pytest.mark.parametrize("route", ["link", "ucx"])
async def test_a_large_array_goes_through_the_host_with_few_threads(route, monkeypatch):
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda it: started.append(it) or start(it))
    monkeypatch.setenv("UCX_TLS", "tcp")
    async with meshcore.open_procs(2, **ROUTES[route]) as procs:
        one, array = (await procs.spawn(Worker))[1], arrays.empty(70 * MB).fill(1)
        started.clear()
        assert await one.call_one(Worker.run, download, array) == {1}
        assert 3 <= len(started) <= 5


@pytest.mark.standin
@pytest.mark.parametrize("busy", [0, 0.5], ids=["as it waits", "before it looks"])
async def test_a_receiver_hears_if_the_senders_gpu_fails_and_keeps_nothing_mapped(busy):  # G6, G11
    def make(_):
        array = late(1)
        threading.Timer(0.01, arrays.standin, ["fault"]).start()
        arrays.keep_busy(0.5)
        return array

    async with meshcore.open_procs(2) as procs:
        stages, before = await procs.spawn(Stage), live()
        reply = await stages[0].start_one(Stage.run, make)
        time.sleep(busy)
        with pytest.raises(meshcore.TransferError, match="ILLEGAL_ADDRESS"):
            await reply.result()
        del reply
        await until(lambda: live() == before)
        assert await stages[0].call_one(Stage.run, lambda _: 1) == 1
        assert download(None, await stages[1].call_one(Stage.run, lambda _: late(2))) == {2}


async def test_one_thread_waits_for_all_that_is_dropped_while_the_gpu_is_busy():
    async with meshcore.open_procs(1) as procs:
        one, before = await procs.spawn(Worker), threading.active_count()
        await one.call_one(Worker.run, lambda worker: worker.log.append(arrays.empty(8)))
        with arrays.held_up():
            for _ in range(30):
                await one.call_one(Worker.run, lambda worker: worker.log[0])
            assert threading.active_count() <= before + 2


async def test_a_cast_comes_back_without_blocking_the_loop_on_a_stream_that_is_stuck():  # G4, G6
    back = []
    async with meshcore.open_procs(1, on_failure=id, on_undeliverable=back.append) as procs:
        one, array = await procs.spawn(Worker), arrays.empty(MB).fill(0)
        await one.call_one(Worker.run, download, array)
        os.kill(await one.call_one(Worker.pid), signal.SIGKILL)
        with arrays.held_up():
            await one.cast(Worker.note, array.fill(2))
            await one.flush()
            assert len(back) == 1
        assert download(None, back.pop().args[0]) == {2}


async def test_an_argument_ignores_the_device_of_a_blocking_call_that_is_under_way(two_gpus):
    def wait_elsewhere(_, other, started):
        with arrays.using(0):
            other.blocking.call_one(Worker.wait, started)

    async with meshcore.open_procs(1) as procs, meshcore.open_port(1) as (send, receive):
        stage, other = await procs.spawn(Stage, 1), await procs.node.spawn(Worker)
        await stage.cast(Stage.run, wait_elsewhere, other, send)
        await receive.receive()
        reply = await stage.start_one(Stage.look, arrays.empty(MB).fill(3))
        await anyio.sleep(0.1)
        await other.call_one(Worker.release)
        assert await reply.result() == (1, {3})


def test_a_result_arrives_on_the_device_of_the_thread_that_called(two_gpus):
    with meshcore.open_procs(1) as procs, arrays.using(1):
        array = procs.spawn(Stage).call_one(Stage.run, lambda _: late(2))
        assert (array.device, download(None, array)) == (1, {2})
