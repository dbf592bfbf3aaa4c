"""torch, CuPy, JAX and NCCL, which need a real GPU. Only `make test-gpu` runs these."""

import importlib.util
import os
import signal
import threading
import time

import numpy as np
import pytest

import meshcore
from meshcore._memory import freeing
from meshcore._memory.streams import current_contexts
from meshcore._native.cuda import devices
from meshcore.graph import Graph
from meshcore.launch import torch_env
from tests.gpu.support import ROUTES
from tests.support import Worker, moved, start_to_lend

pytestmark = [pytest.mark.anyio, pytest.mark.real_gpu, pytest.mark.timeout(120)]

LONG = 200_000_000  # cycles


@pytest.fixture
def anyio_backend():
    return "trio"


def needs(name):
    return pytest.mark.skipif(not importlib.util.find_spec(name), reason=f"it needs {name}")


class Slow(meshcore.Actor):
    """Its own thread has a side stream."""

    def __init__(self):
        import torch

        torch.cuda.set_stream(torch.cuda.Stream())

    @meshcore.endpoint
    def run(self, fn, *args):
        return fn(self, *args)


def late(number, dtype="float32"):
    import torch

    tensor = torch.zeros(1 << 22, dtype=getattr(torch, dtype), device="cuda")
    torch.cuda.synchronize()
    torch.cuda._sleep(LONG)
    return tensor.fill_(number)


def items(array):
    return set(array[:: 1 << 12].tolist())


@pytest.mark.parametrize("route", ROUTES)
async def test_tensors_come_back_equal(route):
    import torch

    grid = torch.randn(300, 400, device="cuda")
    tensors = [grid, grid.T, grid[5:, ::3], grid[:0], grid[1, 1], grid.bfloat16(), grid > 0]
    tensors += [torch.nn.Parameter(grid), grid.clone().requires_grad_(), grid.detach()]
    async with meshcore.open_procs(2, **ROUTES[route]) as procs:
        got = await (await procs.spawn(Worker))[1].call_one(Worker.echo, tensors)
        assert set(moved(procs.node)) == {route}
    for ours, theirs in zip(tensors, got, strict=True):
        facts = [(type(t), t.dtype, t.device, t.requires_grad) for t in (ours, theirs)]
        assert facts[0] == facts[1] and torch.equal(ours, theirs)
    assert got[0].data_ptr() == got[-1].data_ptr()
    got[5].untyped_storage().resize_(0)  # as FSDP does, which only torch's own memory allows


@needs("cupy")
@pytest.mark.parametrize("route", ROUTES)
async def test_cupy_arrays_come_back_equal(route):
    import cupy

    array = cupy.arange(120_000.0).reshape(300, 400)
    arrays = [array, array.T, array[::-2], array[:0]]
    cupy.cuda.runtime.deviceSynchronize()
    side = cupy.cuda.Stream(non_blocking=True).use()
    try:
        async with meshcore.open_procs(2, **ROUTES[route]) as procs:
            got = await (await procs.spawn(Worker))[1].call_one(Worker.echo, arrays)
        assert cupy.cuda.get_current_stream() == side
    finally:
        cupy.cuda.Stream.null.use()
    for ours, theirs in zip(arrays, got, strict=True):
        assert type(theirs) is cupy.ndarray and cupy.array_equal(ours, theirs)


async def test_every_kind_of_tensor_is_taken_after_its_side_stream():
    import torch

    class Tagged(torch.Tensor):
        pass

    def fill(_, loan):
        with loan.borrow() as tensor:
            torch.cuda._sleep(LONG)
            tensor.fill_(4)

    async with meshcore.open_procs(1) as procs:
        slow = await procs.spawn(Slow)
        for make, wanted in [
            (lambda _: late(1), 1),
            (lambda _: late(2j, "complex64").conj(), -2j),
            (lambda _: late(3).as_subclass(Tagged), 3),
            (lambda _: late(5)[::2], 5),
        ]:
            assert items(await slow.call_one(Slow.run, make)) == {wanted}
        async with meshcore.lend(tensor := late(0), writable=True) as loan:
            await slow.call_one(Slow.run, fill, loan)
        assert items(tensor) == {4}


@needs("cupy")
@pytest.mark.parametrize("stream", ["a side stream", "the per-thread default", "torch's"])
async def test_a_cupy_array_is_taken_after_whichever_stream_wrote_it(stream):
    def make(actor):
        import cupy
        import torch

        actor.stream = cupy.cuda.Stream(non_blocking=True) if "side" in stream else None
        (actor.stream or cupy.cuda.Stream.ptds).use()
        array = cupy.zeros(1 << 22, "f4")
        body = f"long long start = clock64(); while (clock64() - start < {LONG});"
        spin = cupy.RawKernel(f'extern "C" __global__ void spin() {{ {body} }}', "spin")
        spin.compile()
        array.fill(0)
        cupy.cuda.runtime.deviceSynchronize()
        if stream == "torch's":
            tensor = torch.from_dlpack(array)
            torch.cuda._sleep(LONG)
            tensor.fill_(7)
        else:
            spin((1,), (1,), ())
            array.fill(7)
        return array

    async with meshcore.open_procs(1) as procs:
        assert items(await (await procs.spawn(Slow)).call_one(Slow.run, make)) == {7}


async def test_an_arrival_is_not_put_in_memory_that_queued_work_still_reads():  # G11
    import torch

    def copy_later(actor, tensor):
        torch.cuda._sleep(LONG // 4)
        vars(actor).setdefault("copies", []).append(tensor.clone())

    async with meshcore.open_procs(1) as procs:
        slow = await procs.spawn(Slow)
        for number in range(10):
            await slow.call_one(Slow.run, copy_later, torch.full([1 << 22], number, device="cuda"))
        seen = await slow.call_one(Slow.run, lambda actor: list(map(items, actor.copies)))
        assert seen == [{number} for number in range(10)]


async def test_a_graph_that_another_thread_captures_survives_arrivals():
    import torch

    def capture():
        with torch.cuda.graph(graph):
            tensor.add_(1)
            began.set()
            done.wait()

    began, done, thread = threading.Event(), threading.Event(), threading.Thread(target=capture)
    graph, tensor = torch.cuda.CUDAGraph(), torch.zeros(4, device="cuda").add_(0)
    async with meshcore.open_procs(1) as procs:
        slow = await procs.spawn(Slow)
        thread.start()
        try:
            assert began.wait(60)
            got = [await slow.call_one(Slow.run, lambda _, n: late(n), n) for n in range(3)]
        finally:
            done.set()
            thread.join()
    graph.replay()
    assert (tensor.tolist(), list(map(items, got))) == ([1] * 4, [{0}, {1}, {2}])


@pytest.mark.parametrize("expandable", [False, True])
async def test_a_state_dict_is_borrowed_and_read_with_no_second_copy(expandable):
    def make():
        import torch

        weight = torch.arange(1 << 26, device="cuda", dtype=torch.int32).view(1 << 13, -1)
        return {"w": weight, "half": weight[:9, :5].bfloat16().T}

    async def look(_, loan):
        import torch

        wanted = make()
        mine = {key: torch.zeros_like(each) for key, each in wanted.items()}
        torch.cuda.reset_peak_memory_stats()
        await loan.read_into(mine)
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 1 << 20
        await loan["w"].read_into(on_host := np.empty(loan["w"].shape, "i4"))
        assert np.array_equal(on_host, wanted["w"].cpu().numpy())
        async with loan.borrow() as theirs:
            for nest in (mine, theirs):
                torch.testing.assert_close(nest, wanted)
        return moved().get("cuda_ipc", 0)

    env = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
    async with meshcore.open_procs(2, env=env) as procs:
        lender, borrower = await procs.spawn(Worker)
        loan = await lender.call_one(Worker.run, start_to_lend, make)
        sent = await borrower.call_one(Worker.run, look, loan)
        assert (sent > 1 << 20) == expandable  # only what could not be mapped is counted
        await lender.call_one(Worker.release)


@needs("jax")
async def test_a_jax_array_is_lent_on_the_gpu():
    def make():
        import jax

        return jax.numpy.full((1 << 10, 1 << 10), 3, "bfloat16", device=jax.devices("gpu")[0])

    async def look(_, loan):
        import torch

        mine = torch.zeros(loan.shape, dtype=torch.bfloat16, device="cuda")
        await loan.read_into(mine)
        async with loan.borrow() as theirs:
            return mine.unique().tolist(), theirs.device.platform, bool((theirs == 3).all())

    async with meshcore.open_procs(2, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}) as procs:
        lender, borrower = await procs.spawn(Worker)
        loan = await lender.call_one(Worker.run, start_to_lend, make)
        assert await borrower.call_one(Worker.run, look, loan) == ([3], "gpu", True)
        await lender.call_one(Worker.release)


async def test_a_receiver_that_is_out_of_memory_says_so_and_holds_none():
    import torch

    def limit(_):
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction((100 << 20) / total)

    async with meshcore.open_procs(1) as procs:
        one = await procs.spawn(Worker)
        await one.call_one(Worker.run, limit)
        tensors = [torch.empty(60 << 20, dtype=torch.uint8, device="cuda") for _ in range(2)]
        with pytest.raises(meshcore.TransferError, match="out of memory"):
            await one.call_one(Worker.note, tensors)
        assert await one.call_one(Worker.run, lambda _: torch.cuda.memory_allocated()) == 0
        await one.call_one(Worker.note, tensors[0])


async def test_ranks_with_a_gpu_each_use_ipc_and_nccl_edges(two_gpus):
    def join(_):
        import torch

        torch.distributed.init_process_group("nccl")

    def all_reduce(_):
        import torch

        torch.distributed.all_reduce(tensor := torch.ones(1, device="cuda"))
        return tensor.item()

    def send(_, other):
        return other.blocking.call_one(Slow.run, lambda _, got: (items(got), moved()), late(2))

    async with meshcore.open_procs(2, env=torch_env(range(2))) as procs:
        ranks = await procs.spawn(Slow)
        assert await ranks[0].call_one(Slow.run, send, ranks[1]) == ({2}, {"cuda_ipc": 16 << 20})
        await ranks.call(Slow.run, join)
        graph = Graph()
        made = graph.task(ranks[0], Slow.run, lambda _, number: late(number), graph.input())
        edge = graph.edge(made, transport="torch")
        plan = graph.compile(graph.task(ranks[1], Slow.run, lambda _, got: items(got), edge))
        async with plan.open() as run:
            for number in range(3):
                assert await run(number) == {number}
                assert list(await ranks.call(Slow.run, all_reduce)) == [2, 2]


@pytest.mark.parametrize("busy", [0, 3], ids=["as it waits", "before it looks"])
@pytest.mark.parametrize("how", ["its kernel fails", "it is killed"])
async def test_what_a_senders_gpu_never_wrote_is_not_delivered(how, busy):  # G6
    def make(_):
        import torch

        index, tensor = torch.tensor([1 << 30], device="cuda"), late(1)
        tensor[index % 2] = 1  # loading a kernel waits for the GPU
        torch.cuda._sleep(LONG * 4)
        if how == "its kernel fails":
            tensor[index] = 1
        else:
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGKILL]).start()
        return tensor.fill_(2)

    async with meshcore.open_procs(1, on_failure=id) as procs:
        slow = await procs.spawn(Slow)
        assert items(await slow.call_one(Slow.run, lambda _: late(1))) == {1}
        reply = await slow.start_one(Slow.run, make)
        time.sleep(busy)
        with pytest.raises(meshcore.ActorDied if "killed" in how else meshcore.TransferError):
            pytest.fail(f"it arrived, with {items(await reply.result())}")


async def test_only_streams_that_are_never_destroyed_are_waited_for_before_a_free():
    def make_each_current(_):
        import torch

        own, theirs = torch.cuda.Stream(), torch.cuda.ExternalStream(devices()[0].stream.handle)
        for stream in (own, theirs):
            with torch.cuda.stream(stream):
                current_contexts()
        return [(0, each.cuda_stream) in freeing.lasting_streams for each in (own, theirs)]

    async with meshcore.open_procs(1) as procs:
        slow = await procs.spawn(Slow)
        assert await slow.call_one(Slow.run, make_each_current) == [True, False]
