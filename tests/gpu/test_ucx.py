"""UCX and CUDA in one process."""

import os

import numpy as np
import pytest

import meshcore
from meshcore.launch import Local
from tests.bulk.samples import MB, noise
from tests.gpu import arrays
from tests.gpu.support import ROUTES, download, late
from tests.support import Worker, moved, start_to_lend

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["trio"])]


def used_the_host(_):
    pool = meshcore.current_actor().node._core.bulk_transport.resources.pool
    return any(block.device is None for block in [*pool._idle, *pool._held])


async def test_a_fork_can_use_cuda_after_ucx_has_carried_host_data():
    def fork(_, array):
        if (pid := os.fork()) == 0:
            try:
                os._exit(download(None, arrays.empty(8).fill(42)).pop())
            finally:
                os._exit(1)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), moved()

    async with meshcore.open_procs(1, **ROUTES["ucx"]) as procs:
        one = await procs.spawn(Worker)
        assert await one.call_one(Worker.run, fork, noise(MB)) == (42, {"ucx": MB})


@pytest.mark.parametrize("receiver", ["tcp,cuda_copy", "tcp"])
async def test_the_real_ucx_is_given_gpu_pointers_if_it_has_cuda(receiver):
    def env(placement):
        return {"UCX_TLS": ["tcp,cuda_copy", receiver][placement.rank]}

    async def exchange(_, other):
        got = await other.call_one(Worker.echo, arrays.from_numpy(noise(9 * MB)))
        assert np.array_equal(got.numpy(), noise(9 * MB)) and moved() == {"ucx": 18 * MB}
        with arrays.using(0, arrays.Stream()):  # UCX's own streams know nothing of this one
            assert await other.call_one(Worker.run, download, late(3)) == {3}

    async with meshcore.open_procs(2, env=env, **ROUTES["ucx"]) as procs:
        mesh = await procs.spawn(Worker)
        await mesh[0].call_one(Worker.run, exchange, mesh[1])
        assert list(await mesh.call(Worker.run, used_the_host)) == [receiver == "tcp"] * 2


async def test_another_host_gets_a_lent_array_from_gpu_to_gpu(monkeypatch):
    async def read(_, loan):
        await loan.read_into(mine := arrays.empty(9 * MB))
        async with loan.borrow() as copy:
            return [np.array_equal(each.numpy(), noise(9 * MB)) for each in (mine, copy)], moved()

    monkeypatch.setenv("UCX_TLS", "sm,self,cuda_copy")
    async with meshcore.open_procs(2, launcher=Local(2), **ROUTES["ucx"]) as procs:
        lender, borrower = mesh = await procs.spawn(Worker)
        loan = await lender.call_one(
            Worker.run, start_to_lend, lambda: arrays.from_numpy(noise(9 * MB))
        )
        assert await borrower.call_one(Worker.run, read, loan) == ([True] * 2, {"ucx": 18 * MB})
        assert not any(await mesh.call(Worker.run, used_the_host))
        await lender.call_one(Worker.release)
