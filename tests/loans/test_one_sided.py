"""Loans between hosts by UCX's get and put. The real library is used throughout."""

import os
import signal
import weakref

import anyio
import numpy as np
import pytest

import meshcore
from meshcore.launch import Local
from tests.bulk.samples import MB, noise
from tests.bulk.test_ucx import UCX, break_ucx_connections
from tests.support import ROOT, Worker, moved, run_program, start_to_lend, until

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def over_shared_memory(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "sm,self")


def open_far(**options):
    return meshcore.open_procs(2, launcher=Local(2), config=UCX, **options)


def forbid_tagged_transfers(_=None):
    worker = meshcore.current_actor().node._core.bulk_transport.resources.ucx_worker
    worker.native.send = worker.native.receive = None


async def test_arrays_are_got_and_put_with_no_send_at_either_end():
    def make():
        tied = noise(9 * MB).reshape(9, -1)
        return {"a": tied, "b": tied, "small": np.arange(3), "step": 4}

    async def lend(_, to):
        async with meshcore.lend(nest := make(), writable=True) as loan:
            await to.call_one(Worker.run, use, loan)
        return np.array_equal(nest["a"], make()["a"] + 1), moved()

    async def use(_, loan):
        async with loan.borrow() as copy:
            assert np.shares_memory(copy["a"], copy["b"]) and copy["small"].tolist() == [0, 1, 2]
            assert np.array_equal(copy["a"], make()["a"])
        await loan["a"].read_into(mine := np.empty((MB, 9), "u1").T)
        assert np.array_equal(mine, make()["a"])
        await loan["a"].write_from(mine + 1)

    async with open_far() as procs:
        mesh = await procs.spawn(Worker)
        await mesh.call(Worker.run, forbid_tagged_transfers)
        assert await mesh[0].call_one(Worker.run, lend, mesh[1]) == (True, {"ucx": 27 * MB})


async def test_a_get_from_a_stopped_lender_is_cancelled_at_once_and_touches_nothing_later():  # G11
    async def stop_midway(scope):
        await until(lambda: moved(procs.node))
        os.kill(pid, signal.SIGSTOP)
        await anyio.sleep(0.1)
        scope.cancel()

    async with open_far() as procs:
        lender, mine = (await procs.spawn(Worker))[1], np.zeros(200 * MB, "u1")
        pid = await lender.call_one(Worker.pid)
        loan = await lender.call_one(Worker.run, start_to_lend, lambda: np.ones(200 * MB, "u1"))
        async with anyio.create_task_group() as group:
            group.start_soon(stop_midway, group.cancel_scope)
            await loan.read_into(mine)
        mine[:] = 0
        os.kill(pid, signal.SIGCONT)
        await lender.call_one(Worker.release)  # which frees the array, once the gets are done
        assert np.array_equal(await lender.call_one(Worker.echo, noise(MB)), noise(MB))
        assert not mine.any()


@pytest.mark.one_case
@pytest.mark.parametrize("what", ["the lender dies", "tcp breaks"])
async def test_a_failure_midway_is_an_error_that_says_why(what, monkeypatch):  # G6, G9
    async def sabotage():
        await until(lambda: moved(procs.node))
        os.kill(pid, signal.SIGKILL) if dies else break_ucx_connections()

    dies = what == "the lender dies"
    monkeypatch.setenv("UCX_TLS", "sm,self" if dies else "tcp")
    error, text = (meshcore.ActorDied, "SIGKILL") if dies else (meshcore.TransferError, "ucp_tag")
    async with open_far(on_failure=id) as procs:
        lender, mine = (await procs.spawn(Worker))[1], np.zeros(200 * MB, "u1")
        pid = await lender.call_one(Worker.pid)
        loan = await lender.call_one(Worker.run, start_to_lend, lambda: np.ones(200 * MB, "u1"))
        async with anyio.create_task_group() as group:
            group.start_soon(sabotage)
            with pytest.raises(error, match=text):
                await loan.read_into(mine)
        if not dies:
            await loan.read_into(mine)
            assert mine.all()
            await lender.call_one(Worker.release)


@pytest.mark.one_case
@pytest.mark.parametrize("then", [signal.SIGCONT, signal.SIGKILL])
async def test_exposed_memory_outlasts_the_loan_until_the_borrower_is_done_or_dead(then):  # G11
    async def read(_, loan):
        await loan.read_into(np.empty(loan.shape, "u1"))

    async with open_far(on_failure=id) as procs:
        borrower, array = (await procs.spawn(Worker))[1], np.ones(200 * MB, "u1")
        pid, alive = await borrower.call_one(Worker.pid), weakref.ref(array)
        with anyio.CancelScope() as scope:
            async with meshcore.lend(array) as loan:
                reply = await borrower.start_one(Worker.run, read, loan)
                await until(lambda: moved(procs.node))
                os.kill(pid, signal.SIGSTOP)
                scope.cancel()
        del array
        await anyio.sleep(0.1)
        assert alive() is not None
        os.kill(pid, then)
        try:
            await reply.result()
        except meshcore.ActorDied:
            assert then == signal.SIGKILL
        await until(lambda: alive() is None)


async def test_a_put_that_is_under_way_when_the_loan_is_cancelled_never_lands():
    async def write(_, loan):
        await loan.write_from(np.ones(loan.shape, "u1"))

    async with open_far() as procs:
        borrower, array = (await procs.spawn(Worker))[1], np.zeros(100 * MB, "u1")
        pool = procs.node._core.bulk_transport.resources.pool
        with anyio.CancelScope() as scope:
            async with meshcore.lend(array, writable=True) as loan:
                reply = await borrower.start_one(Worker.run, write, loan)
                await until(lambda: pool._held)
                scope.cancel()
        with pytest.raises(meshcore.UsageError, match="has ended"):
            await reply.result()
        assert not array.any()


@pytest.mark.parametrize("transports", ["tcp", "all"])
async def test_over_tcp_they_are_not_used_since_a_break_could_abort_the_lender(
    transports, monkeypatch
):  # G9
    async def bump(_, loan):
        worker = meshcore.current_actor().node._core.bulk_transport.resources.ucx_worker
        worker.native.access = None
        await loan.read_into(mine := np.empty(MB, "u1"))
        await loan.write_from(mine + 1)

    monkeypatch.setenv("UCX_TLS", transports)
    array = np.ones(MB, "u1")
    async with open_far() as procs, meshcore.lend(array, writable=True) as loan:
        await (await procs.spawn(Worker))[1].call_one(Worker.run, bump, loan)
        assert (set(array.tolist()), moved(procs.node)) == ({2}, {"ucx": 2 * MB})


@pytest.mark.heavy
def test_the_systems_ucx_gets_and_puts_too(tmp_path):
    source = """
        import numpy, meshcore
        from tests.loans.test_one_sided import Worker, forbid_tagged_transfers, open_far

        async def bump(_, loan):
            forbid_tagged_transfers()
            await loan.read_into(mine := numpy.empty(loan.shape))
            await loan.write_from(mine + 1)

        array = numpy.ones(1 << 20)
        with open_far() as procs, meshcore.lend(array, writable=True) as loan:
            procs.spawn(Worker)[1].call_one(Worker.run, bump, loan)
        print(set(array.tolist()))
    """
    env = {"MESHCORE_UCX_LIBRARY": "libucp.so.0", "PYTHONPATH": str(ROOT)}
    assert run_program(tmp_path, source, env=env) == ("{2.0}\n", "")
