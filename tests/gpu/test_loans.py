import gc
import os
import signal
import weakref

import anyio
import numpy as np
import pytest

import meshcore
from meshcore import lend
from meshcore._loans.borrower import Borrow
from meshcore.launch import Local
from tests.bulk.samples import MB
from tests.gpu import arrays
from tests.gpu.support import download, live
from tests.support import Worker, moved, until

pytestmark = [pytest.mark.anyio, pytest.mark.one_case]

GRID = np.arange(1200, dtype="i4").reshape(30, 40)


async def keep(worker, loan):
    async with loan.borrow() as view:
        worker.log.append(view)


async def start_to_leave(_):
    for receiver in meshcore.current_actor().node._core.bulk_transport._receivers.values():
        receiver.close_mappings()


async def test_views_are_the_lenders_own_memory_after_its_queued_work():
    async def look(_, loan):
        async with loan.borrow() as (flat, part):
            return download(None, flat), part.numpy(), type(part)

    async with meshcore.open_procs(2) as procs:
        mesh, flat = await procs.spawn(Worker), arrays.empty(MB)
        part = arrays.from_numpy(GRID)[5:, 3::2].transpose((1, 0))
        with arrays.using(0, arrays.Stream()):
            arrays.keep_busy(0.1)
            async with lend([flat.fill(7), part]) as loan:
                for seen, items, cls in await mesh.call(Worker.run, look, loan):
                    assert (seen, items.tolist(), cls) == (
                        {7},
                        GRID[5:, 3::2].T.tolist(),
                        arrays.Array,
                    )
                await mesh.call(Worker.run, keep, loan[0])
                flat.fill(8).numpy()
                assert (
                    list(await mesh.call(Worker.run, lambda w: download(w, w.log[0]))) == [{8}] * 2
                )
        assert moved(procs.node) == {}


@pytest.mark.parametrize("how", ["mapped", "managed", "other host", "same node"])
async def test_the_borrowers_queued_writes_are_done_when_it_leaves(how):
    async def write(_, loan):
        with arrays.using(0, arrays.Stream()):
            async with loan.borrow() as view:
                arrays.keep_busy(0.1)
                view.fill(5)

    hosts = 2 if how == "other host" else 1
    async with meshcore.open_procs(hosts, launcher=Local(hosts)) as procs:
        borrower = (await (procs.node if how == "same node" else procs).spawn(Worker))[0]
        array = arrays.empty(MB, managed=how == "managed").fill(0)
        async with lend(array, writable=True) as loan:
            await borrower.call_one(Worker.run, write, loan)
            assert download(None, array) == {5}
        copied_by = {"managed": {"cuda_ipc": MB, "shm": MB}, "other host": {"link": 2 * MB}}
        assert moved(procs.node) == copied_by.get(how, {})


PLACES = {
    "host": lambda: np.zeros((30, 40), "i4"),
    "strided host": lambda: np.zeros((40, 60), "i4")[:, ::2].T,
    "gpu": lambda: arrays.empty((30, 40), "i4"),
    "strided gpu": lambda: arrays.empty((60, 40), "i4")[::2],
}


def items(array):
    return (array.numpy() if isinstance(array, arrays.Array) else array).tolist()


@pytest.mark.parametrize("hosts", [1, 2])
async def test_read_into_and_write_from_go_between_any_two_places(hosts):
    async def copy(_, loan, place):
        source = (
            GRID.copy() if "host" in place else arrays.from_numpy(GRID.T.copy()).transpose((1, 0))
        )
        await loan.write_from(source)
        await loan.read_into(mine := PLACES[place]())
        return items(mine)

    async with meshcore.open_procs(hosts, launcher=Local(hosts)) as procs:
        borrower = (await procs.spawn(Worker))[0]
        for make in PLACES.values():
            for place in PLACES:
                async with lend(lent := make(), writable=True) as loan:
                    read = await borrower.call_one(Worker.run, copy, loan, place)
                assert read == items(lent) == GRID.tolist()


@pytest.mark.parametrize("ending", ["drops it", "dies"])
@pytest.mark.parametrize("cancelled", [False, True])
async def test_lent_memory_is_kept_until_the_borrower_has_let_go(ending, cancelled):  # G11
    async with meshcore.open_procs(1, on_failure=id) as procs:
        borrower, array = await procs.spawn(Worker), arrays.empty(MB).fill(3)
        allocation = weakref.ref(array._owner)
        with anyio.CancelScope() as scope:
            async with lend(array) as loan:
                await borrower.call_one(Worker.run, keep, loan)
                scope.cancel() if cancelled else None
        del array
        for _ in range(3):
            gc.collect()
            assert await borrower.call_one(Worker.run, lambda w: download(w, w.log[0])) == {3}
        assert allocation() is not None
        if ending == "dies":
            os.kill(await borrower.call_one(Worker.pid), signal.SIGKILL)
        else:
            await borrower.call_one(Worker.run, lambda worker: worker.log.clear())
        await until(lambda: allocation() is None)


@pytest.mark.standin
@pytest.mark.parametrize("how", ["in a cycle", "as its node leaves"])
async def test_the_lender_hears_of_a_close_only_once_that_is_done(how, gpu):  # G11
    def let_go(worker):
        garbage = [worker.log.pop()]
        if how == "in a cycle":
            garbage.append(garbage)
        arrays.keep_busy(0.3)  # closing waits for this
        del garbage
        gc.collect()

    async with meshcore.open_procs(1) as procs:
        borrower, array = await procs.spawn(Worker), arrays.empty(MB)
        allocation = weakref.ref(array._owner)
        async with lend(array) as loan:
            await borrower.call_one(Worker.run, keep, loan)
            if how == "as its node leaves":
                await borrower.call_one(Worker.run, start_to_leave)
        del array
        await borrower.call_one(Worker.pid)
        await borrower.call_one(Worker.run, let_go)
        await until(lambda: allocation() is None)
        assert gpu.read_text() == ""


@pytest.mark.slow
@pytest.mark.standin
async def test_a_node_that_has_said_it_closed_an_allocation_does_not_map_it_again():  # G11
    async with meshcore.open_procs(1) as procs:
        borrower, array = await procs.spawn(Worker), arrays.empty(MB).fill(7)
        allocation = weakref.ref(array._owner)
        async with lend(array) as loan:
            await borrower.call_one(Worker.run, keep, loan)
            await borrower.call_one(Worker.run, lambda w: w.log.clear())
            await borrower.call_one(Worker.run, start_to_leave)
            await until(lambda: borrower.call_one(Worker.run, lambda _: not live()))
            await borrower.call_one(Worker.run, keep, loan)
        array.fill(8).numpy()
        assert await borrower.call_one(Worker.run, lambda w: download(w, w.log[0])) == {7}
        del array
        await until(lambda: allocation() is None)


@pytest.mark.slow
@pytest.mark.standin
async def test_an_allocation_is_opened_once_for_a_loan_and_closed_after_it():
    async def borrow_twice(_, loan):
        addresses = []
        for _ in range(2):
            async with loan.borrow() as views:
                addresses.append(views[0].address)
            del views
        return len(set(addresses)), live()

    async with meshcore.open_procs(1) as procs:
        borrower = await procs.spawn(Worker)
        for number in range(5):  # the lender's addresses are reused, and must not be confused
            array = arrays.empty(MB).fill(number)
            async with lend([array, array[100:]]) as loan:
                assert await borrower.call_one(Worker.run, borrow_twice, loan) == (1, 1)
                await borrower.call_one(Worker.run, keep, loan[1])
                assert await borrower.call_one(Worker.run, lambda w: download(w, w.log.pop())) == {
                    number
                }

            async def is_closed():
                return await borrower.call_one(Worker.run, live) == 0

            await until(is_closed)


@pytest.mark.slow
@pytest.mark.standin
async def test_a_borrower_that_cannot_see_the_device_gets_a_copy():
    async with meshcore.open_procs(1, env={"CUDA_VISIBLE_DEVICES": "1"}) as procs:
        borrower = await procs.spawn(Worker)
        async with lend(arrays.empty(MB).fill(4)) as loan:
            await borrower.call_one(Worker.run, keep, loan)
        assert await borrower.call_one(Worker.run, lambda w: download(w, w.log[0])) == {4}
        assert moved(procs.node) == {"cuda_ipc": MB}


@pytest.mark.slow
async def test_disjoint_changes_to_copies_of_a_gpu_array_all_land():
    async def change(worker, loan, entered):
        async with loan.borrow() as copy:
            await entered.send(None)
            await worker.gate.wait()
            copy[meshcore.current_actor().rank] = arrays.from_numpy(np.full(30, -1, "i4"))

    array = arrays.from_numpy(GRID)
    async with meshcore.open_procs(2, launcher=Local(2)) as procs, meshcore.open_port(2) as ends:
        borrowers = await procs.spawn(Worker)
        async with lend(array.transpose((1, 0)), writable=True) as loan:
            await borrowers.cast(Worker.beside, change, loan, ends[0])
            await ends[1].receive(), await ends[1].receive()
            await borrowers.call(Worker.release)
    expected = GRID.copy()
    expected[:, :2] = -1
    assert (array.numpy() == expected).all()


@pytest.mark.parametrize("where", ["same node", "same host", "other host"])
async def test_an_array_of_any_library_with_dlpack_is_lent(where):
    async def look(_, loan):
        await loan.read_into(mine := arrays.empty((30, 40), "i4"))
        async with loan.borrow() as theirs:
            return type(theirs), items(theirs.array), items(mine)

    hosts = 2 if where == "other host" else 1
    async with meshcore.open_procs(hosts, launcher=Local(hosts)) as procs:
        borrower = (await (procs.node if where == "same node" else procs).spawn(Worker))[0]
        array, source = arrays.empty((30, 40), "i4"), arrays.from_numpy(GRID)
        with arrays.using(0, arrays.Stream()):
            arrays.keep_busy(0.05)
            array[...] = source
            foreign = arrays.Foreign(array)
        async with lend(foreign) as loan:
            assert (loan.shape, loan.dtype) == ((30, 40), "int32")
            seen = await borrower.call_one(Worker.run, look, loan)
            assert seen == (arrays.Foreign, GRID.tolist(), GRID.tolist())
        assert bool(moved(procs.node)) == (where == "other host")
        with pytest.raises(meshcore.UsageError, match="the Foreign is read-only"):
            lend(foreign, writable=True)
        with pytest.raises(meshcore.UsageError, match=r"at \[0\]: it is not in C order"):
            lend([arrays.Foreign(array[::2])])


@pytest.mark.slow
@pytest.mark.parametrize("use", ["read_into", "write_from"])
async def test_a_lender_whose_node_closes_just_before_the_mapping_keeps_that_memory(use):  # G11
    async def copy_late(worker, loan, started):
        async def open_late(*args):
            await worker.wait(started)
            return await open_now(*args)

        open_now, Borrow._open = Borrow._open, open_late
        with pytest.raises(meshcore.ActorDied, match="the lender"):
            await getattr(loan, use)(arrays.empty(MB).fill(1))

    async def lend_and_leave(worker, started):
        array = arrays.empty(MB).fill(3)
        with anyio.CancelScope() as scope:
            async with meshcore.open_node(), lend(array, writable=True) as loan:
                await started.send(loan)
                await worker.gate.wait()
                scope.cancel()
                await anyio.sleep_forever()
        allocation = weakref.ref(array._owner)
        del array
        gc.collect()
        return allocation() is not None

    async with meshcore.open_procs(2) as procs, meshcore.open_port(1) as (send, receive):
        lender, borrower = await procs.spawn(Worker)
        is_kept = await lender.start_one(Worker.beside, lend_and_leave, send)
        copied = await borrower.start_one(Worker.beside, copy_late, await receive.receive(), send)
        await receive.receive()
        await lender.call_one(Worker.release)
        kept = await is_kept.result()
        await borrower.call_one(Worker.release)
        await copied.result()
        assert kept
