"""torch and CuPy, which need a real GPU. Only `make test-gpu` runs these."""

import numpy as np
import pytest

import meshcore
from tests.gpu.test_arguments import ROUTES
from tests.support import Worker, moved

pytestmark = [pytest.mark.anyio, pytest.mark.real_gpu, pytest.mark.timeout(300)]


@pytest.mark.parametrize("route", ROUTES)
async def test_tensors_and_cupy_arrays_come_back_equal(route):
    import cupy
    import torch

    grid = torch.randn(300, 400, device="cuda")
    tensors = [grid, grid.T, grid[5:, ::3], grid[:0], grid[1, 1], grid.bfloat16(), grid > 0]
    tensors += [torch.nn.Parameter(grid), grid.clone().requires_grad_()]
    array = cupy.arange(120_000.0).reshape(300, 400)
    arrays = [array, array.T, array[::-2], array[:0]]
    async with meshcore.open_procs(2, **ROUTES[route]) as procs:
        got = await (await procs.spawn(Worker))[1].call_one(Worker.echo, (tensors, arrays))
        assert set(moved(procs.node)) == {route}
    for ours, theirs in zip(tensors, got[0], strict=True):
        facts = [(type(t), t.dtype, t.device, t.requires_grad) for t in (ours, theirs)]
        assert facts[0] == facts[1] and torch.equal(ours, theirs)
    for ours, theirs in zip(arrays, got[1], strict=True):
        assert type(theirs) is cupy.ndarray and cupy.array_equal(ours, theirs)


class Slow(meshcore.Actor):
    def __init__(self):
        import torch

        torch.cuda.set_stream(torch.cuda.Stream())

    @meshcore.endpoint
    def fill(self, tensor, number):
        import torch

        torch.cuda._sleep(200_000_000)
        return tensor.fill_(number)

    @meshcore.endpoint
    def fill_loan(self, loan, number):
        with meshcore.current_actor().portal.wrap(loan.borrow()) as tensor:
            self.fill(tensor, number)


async def test_work_on_a_side_stream_is_waited_for():
    import torch

    async with meshcore.open_procs(1) as procs:
        slow, tensor = await procs.spawn(Slow), torch.zeros(1 << 24, device="cuda")
        assert (await slow.call_one(Slow.fill, tensor, 1)).unique().tolist() == [1]
        async with meshcore.lend(tensor, writable=True) as loan:
            await slow.call_one(Slow.fill_loan, loan, 2)
        assert tensor.unique().tolist() == [2]
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            echo = await procs.spawn(Worker, tensor.fill_(3))
        assert await echo.call_one(Worker.run, lambda w: w.args[0][0].unique().tolist()) == [3]


@pytest.mark.parametrize("allocator", ["expandable_segments:False", "expandable_segments:True"])
async def test_a_state_dict_is_borrowed_and_read_into_other_libraries(allocator):
    async def lend_to(_, other):
        import cupy
        import torch

        weights = torch.nn.Linear(300, 200).cuda().state_dict()
        nest = {"torch": weights, "half": weights["weight"].bfloat16().T, "cupy": cupy.arange(9)}
        async with meshcore.lend(nest) as loan:
            await other.call_one(Worker.run, look, loan, weights["weight"].cpu())
        return moved()

    async def look(_, loan, weight):
        import cupy
        import torch

        async with loan.borrow() as nest:
            assert torch.equal(nest["torch"]["weight"].cpu(), weight)
            assert torch.equal(nest["half"].cpu(), weight.bfloat16().T)
            assert type(nest["cupy"]) is cupy.ndarray and nest["cupy"].tolist() == list(range(9))
        for mine in (np.empty((200, 300), "f4"), cupy.empty((300, 200), "f4").T):
            await loan["torch"]["weight"].read_into(mine)
            assert mine.tolist() == weight.tolist()

    async with meshcore.open_procs(2, env={"PYTORCH_CUDA_ALLOC_CONF": allocator}) as procs:
        mesh = await procs.spawn(Worker)
        paths = await mesh[0].call_one(Worker.run, lend_to, mesh[1])
        assert ("cuda_ipc" in paths) == allocator.endswith("True")  # only a copy is counted
