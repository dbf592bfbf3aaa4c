"""How much GPU memory a transfer takes, and what happens when there is none, or no GPU."""

import contextlib
import gc
import os
import signal

import anyio
import numpy as np
import pytest

import meshcore
from meshcore._memory.pieces import PIECE
from meshcore._memory.pool import GPU_BURST_SECONDS, GPU_IDLE_BYTES
from meshcore.launch import Local, torch_env
from tests.bulk.samples import MB, noise
from tests.gpu import arrays
from tests.gpu.support import ROUTES, download, late, live, used
from tests.support import Worker, moved, start_to_lend, until

pytestmark = [pytest.mark.anyio, pytest.mark.one_case]

ROWS, WIDTH = 40, 4 * MB
UCX = {"launcher": Local(2), **ROUTES["ucx"]}


def peak(_=None):
    return arrays.standin("peak")


def copied(_=None):
    return arrays.standin("copied")


def rows(**options):
    array = arrays.empty((ROWS, WIDTH), **options)
    for at in range(ROWS):
        array[at].fill(at)
    return array


def check_rows(array):
    assert [download(None, array[at]) for at in range(ROWS)] == [{at} for at in range(ROWS)]


@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize("gpus", ["0,0", "0,1"], ids=["one gpu", "a gpu each"])
@pytest.mark.standin
async def test_read_into_is_one_copy_with_no_other_memory(gpus):
    async def read(_, loan):
        mine, _ = arrays.empty((ROWS, WIDTH)), peak()
        await loan.read_into(mine)
        check_rows(mine)
        return peak(), copied(), moved()

    async with meshcore.open_procs(2, env=torch_env(gpus)) as procs:
        lender, borrower = await procs.spawn(Worker)
        loan = await lender.call_one(Worker.run, start_to_lend, rows)
        assert await borrower.call_one(Worker.run, read, loan) == (ROWS * WIDTH, ROWS * WIDTH, {})
        assert await lender.call_one(Worker.run, lambda _: (peak(), copied())) == (ROWS * WIDTH, 0)
        await lender.call_one(Worker.release)


@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize(
    ("options", "managed", "step"),
    [({}, True, 1), ({}, False, 2), (ROUTES["link"], False, 1), (UCX, False, 1), (UCX, True, 1)],
    ids=[
        "it cannot be mapped",
        "into a strided array",
        "another host",
        "by ucx",
        "managed, by ucx",
    ],
)
@pytest.mark.standin
async def test_otherwise_it_takes_a_few_pieces_at_either_end(options, managed, step, monkeypatch):
    async def read(_, loan):
        mine, _ = arrays.empty((ROWS * step, WIDTH))[::step], peak()
        await loan.read_into(mine)
        check_rows(mine)
        return peak() - step * ROWS * WIDTH

    monkeypatch.setenv("UCX_TLS", "sm,self,cuda_copy")
    async with meshcore.open_procs(2, **options) as procs:
        lender, borrower = await procs.spawn(Worker)
        loan = await lender.call_one(Worker.run, start_to_lend, lambda: rows(managed=managed))
        assert await borrower.call_one(Worker.run, read, loan) <= 2 * PIECE
        extra = await lender.call_one(Worker.run, peak) - ROWS * WIDTH
        assert extra <= (MB if options is UCX else 2 * PIECE)
        await lender.call_one(Worker.release)


@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize("managed", [True, False])
@pytest.mark.standin
async def test_write_from_takes_no_more(managed):
    async def write(_, loan):
        await loan.write_from(rows())
        return peak() - ROWS * WIDTH

    async with meshcore.open_procs(1) as procs:
        borrower, array = await procs.spawn(Worker), arrays.empty((ROWS, WIDTH), managed=managed)
        before, _ = used(), peak()
        async with meshcore.lend(array, writable=True) as loan:
            extra = await borrower.call_one(Worker.run, write, loan)
        check_rows(array)
        assert extra <= 2 * PIECE * managed and peak() == before


async def test_a_gpu_array_is_written_to_a_lender_that_has_no_gpu():
    async def lend(_, to):
        async with meshcore.lend(array := np.zeros(MB, "u1"), writable=True) as loan:
            await to.call_one(Worker.run, lambda _, it: it.write_from(late(3)), loan)
        return set(array.tolist())

    async with meshcore.open_procs(2, env=torch_env([99, 0])) as procs:
        lender, writer = await procs.spawn(Worker)
        assert await lender.call_one(Worker.run, lend, writer) == {3}


@pytest.mark.parametrize("managed", [False, True])
async def test_a_process_with_no_gpu_reads_a_loan_into_host_memory_and_cannot_borrow_it(managed):
    async def read(_, loan):
        await loan.read_into(mine := np.empty(MB, "u1"))
        return mine

    async def borrow(_, loan):
        async with loan.borrow():
            pass

    async with meshcore.open_procs(1, env={"CUDA_VISIBLE_DEVICES": "99"}) as procs:
        one, array = await procs.spawn(Worker), arrays.from_numpy(noise(MB), managed=managed)
        async with meshcore.lend(array) as loan:
            assert np.array_equal(await one.call_one(Worker.run, read, loan), noise(MB))
            for args in [(borrow, loan), (download, array)]:
                with pytest.raises(meshcore.TransferError, match=r"no GPU.*VISIBLE_DEVICES='99'"):
                    await one.call_one(Worker.run, *args)


@pytest.mark.slow
@pytest.mark.standin
async def test_little_is_kept_once_a_burst_is_over_and_one_block_serves_within_it():
    async with meshcore.open_procs(1) as procs:
        one, array = await procs.spawn(Worker), arrays.empty(64 * MB)
        before, _ = used(), peak()
        for _ in range(10):
            await one.call_one(Worker.run, lambda *_: None, array)
        assert peak() - before <= 2 * 64 * MB
        await one.call_one(Worker.run, download, array[:MB])
        await anyio.sleep(2 * GPU_BURST_SECONDS)  # by when the small block could have gone too
        await until(lambda: used() - before <= GPU_IDLE_BYTES)
        assert used() > before


@pytest.mark.standin
async def test_nothing_large_is_kept_on_a_gpu_that_is_nearly_full():
    async def send(_, to):
        array = arrays.empty(64 * MB)
        arrays.standin("leave_room", 200 * MB)
        await to.call_one(Worker.run, lambda *_: None, array)
        await until(lambda: used() == 64 * MB)

    def keep_for_ever(_):
        meshcore._memory.pool.GPU_BURST_SECONDS = 1000

    async with meshcore.open_procs(2) as procs:
        sender, receiver = await procs.spawn(Worker)
        await sender.call_one(Worker.run, keep_for_ever)
        await sender.call_one(Worker.run, send, receiver)


@pytest.mark.standin
async def test_the_pool_is_given_back_before_an_arrival_fails_and_a_failure_holds_nothing():
    async def fill_the_pool(_, to):
        await to.call_one(Worker.run, download, arrays.empty(16 * MB))
        await to.call_one(Worker.pid)
        arrays.standin("leave_room", 0)
        return used()

    async with meshcore.open_procs(2) as procs:
        full, other = await procs.spawn(Worker)
        assert await full.call_one(Worker.run, fill_the_pool, other) == 16 * MB
        assert await full.call_one(Worker.run, download, arrays.empty(10 * MB).fill(1)) == {1}
        await until(lambda: full.call_one(Worker.run, lambda _: not used()))
        await full.call_one(Worker.run, lambda _: gc.disable())
        with pytest.raises(meshcore.TransferError, match=r"put on a GPU.*out of memory"):
            await full.call_one(Worker.note, [arrays.empty(6 * MB) for _ in range(3)])
        await until(lambda: full.call_one(Worker.run, lambda _: not used()))


@pytest.mark.standin
async def test_an_arrival_waits_for_memory_that_only_queued_work_still_holds():
    async with meshcore.open_procs(1) as procs:
        one, array = await procs.spawn(Worker), arrays.empty(40 * MB)
        await one.call_one(Worker.run, lambda _: arrays.standin("leave_room", 60 * MB))
        for _ in range(2):
            assert await one.call_one(Worker.run, lambda *_: arrays.keep_busy(0.2) or 1, array)


@pytest.mark.parametrize("managed", [False, True])
@pytest.mark.parametrize("when", ["before", "during"])
async def test_a_dead_lender_is_named_and_nothing_of_it_stays_mapped(when, managed):
    async def kill():
        await anyio.sleep(0.1)
        os.kill(pid, signal.SIGKILL)
        await until(lambda: failures)
        await anyio.sleep(0.05)

    async def read():
        with pytest.raises(meshcore.ActorDied, match=r"the lender .*SIGKILL"):
            await loan.read_into(mine)

    failures, mine = [], arrays.empty(MB)
    async with meshcore.open_procs(1, on_failure=failures.append) as procs:
        lender, before = await procs.spawn(Worker), live()
        pid = await lender.call_one(Worker.pid)
        loan = await lender.call_one(
            Worker.run, start_to_lend, lambda: arrays.empty(MB, managed=managed)
        )
        await loan.read_into(mine)
        await kill() if when == "before" else None
        async with anyio.create_task_group() as group:
            with arrays.held_up():  # which the copy into `mine` has to follow
                group.start_soon(read)
                await kill() if when == "during" else None
        await until(lambda: live() == before)


async def test_the_answer_to_a_last_try_is_written_before_the_next_request_may_kill(tmp_path):
    def die(_):
        os.kill(os.getpid(), signal.SIGKILL)

    def make(_):
        with open(tmp_path / "tries", "a") as tries:
            print(file=tries, flush=True)
            if tries.tell() == 1:
                die(None)
        array = arrays.empty(MB)
        arrays.keep_busy(0.5)
        return array.fill(7)

    async def kill(_, workers):
        with contextlib.suppress(meshcore.ActorDied):
            await workers.call_one(Worker.run, die)

    # One caller sends its next request only once it has the answer, so this takes two.
    async with meshcore.open_pool(1) as pool, meshcore.open_procs(1) as procs:
        workers, other = await pool.spawn(Worker), await procs.spawn(Worker)
        reply = await workers.options(retries=1).start_one(Worker.run, make)
        await until(lambda: (path := tmp_path / "tries").exists() and path.read_text() == "\n\n")
        await other.call_one(Worker.run, kill, workers)
        assert download(None, await reply.result()) == {7}


async def test_a_sender_that_dies_before_its_gpu_has_written_hangs_nothing():  # G6
    def make(worker):
        array, worker.hold = arrays.empty(MB), arrays.held_up()
        worker.hold.__enter__()
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        return array

    async with meshcore.open_procs(1, on_failure=id) as procs:
        one, before = await procs.spawn(Worker), live()
        with pytest.raises(meshcore.ActorDied, match="SIGALRM"):
            await one.call_one(Worker.run, make)
        await until(lambda: live() == before)
