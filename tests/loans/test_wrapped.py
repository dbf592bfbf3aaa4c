"""Subclasses, DTensors and JAX arrays, with the real libraries in host memory."""

import numpy as np
import pytest

import meshcore
from meshcore.launch import torch_env
from tests.support import Worker, rank

pytestmark = [pytest.mark.heavy, pytest.mark.anyio, pytest.mark.timeout(200)]


@pytest.fixture
def anyio_backend():
    return "trio"


def weight_class():
    import torch

    class Weight(torch.nn.Parameter):
        """As an inference server's: it has attributes, and a constructor of its own."""

        def __new__(cls, data, axis):
            return super().__new__(cls, data, requires_grad=False)

        def __init__(self, data, axis):
            self.axis = axis

    return Weight


@pytest.mark.parametrize("where", ["same node", "another process"])
async def test_a_subclass_is_borrowed_as_itself_and_written_through(where):
    import torch

    class Tagged(torch.Tensor):
        pass

    async def change(_, loan):
        async with loan.borrow() as (weight, tagged):
            weight[0], tagged[1] = 5, 6
            return type(weight), weight.axis, type(tagged)

    async def read(_, loan):
        await loan.read_into(mine := weight_class()(torch.zeros(3), 0))
        return mine.tolist(), mine.axis

    async with meshcore.open_procs(1) as procs:
        one = await (procs.node if where == "same node" else procs).spawn(Worker)
        weight, tagged = weight_class()(torch.ones(3), 1), torch.ones(2).as_subclass(Tagged)
        async with meshcore.lend((weight, tagged), writable=True) as loan:
            assert await one.call_one(Worker.run, change, loan) == (type(weight), 1, Tagged)
        assert (weight.tolist(), tagged.tolist()) == ([5, 1, 1], [1, 6])
        async with meshcore.lend((weight, tagged)) as loan:
            with pytest.raises(meshcore.UsageError, match="changed in place"):
                await one.call_one(Worker.run, change, loan)
            weight.loader = (each for each in "what cannot be pickled")
            assert await one.call_one(Worker.run, read, loan[0]) == ([5, 1, 1], 0)
            with pytest.raises(meshcore.SerializationError, match="read_into needs neither"):
                await one.call_one(Worker.run, change, loan)


async def test_what_has_no_items_to_lend_is_refused_with_the_reason():
    import torch

    for value, why in [
        (torch.nn.parameter.UninitializedParameter(), "not been initialised"),
        (torch.ones(2, device="meta"), "on the device meta"),
        (torch._subclasses.FakeTensorMode().from_tensor(torch.ones(2)), "__torch_dispatch__"),
    ]:
        with pytest.raises(meshcore.UsageError, match=why):
            meshcore.lend({"w": value})


async def test_a_dtensor_is_lent_as_its_shard_and_only_read_into_the_same_shard():
    def make(worker, scale):
        import torch
        from torch.distributed import tensor

        torch.distributed.init_process_group("gloo")
        mesh, whole = tensor.init_device_mesh("cpu", (2,)), torch.arange(8.0).view(4, 2) * scale
        worker.partial = tensor.DTensor.from_local(whole, mesh, [tensor.Partial()])
        worker.state = {
            "split": torch.nn.Parameter(tensor.distribute_tensor(whole, mesh, [tensor.Shard(0)])),
            "copied": tensor.distribute_tensor(whole, mesh, [tensor.Replicate()]),
        }

    async def lend(worker, generators):
        with pytest.raises(meshcore.UsageError, match="yet to be reduced"):
            meshcore.lend(worker.partial)
        async with meshcore.lend(worker.state) as loan:
            with pytest.raises(meshcore.UsageError, match=rf"has part {rank()} of 2 by Shard"):
                await generators[1 - rank()].call_one(Worker.beside, read, loan)
            return await generators[rank()].call_one(Worker.beside, read, loan)

    async def read(worker, loan):
        await loan.read_into(worker.state)
        async with loan.borrow() as state:
            return type(state["split"]).__name__, state["split"].tolist()

    def gather(worker):
        return [each.full_tensor().flatten().tolist() for each in worker.state.values()]

    async with (
        meshcore.open_procs(2, env=torch_env()) as first,
        meshcore.open_procs(2, env=torch_env()) as second,
    ):
        trainers, generators = await first.spawn(Worker), await second.spawn(Worker)
        await trainers.call(Worker.run, make, 1)
        await generators.call(Worker.run, make, 0)
        shards = list(await trainers.call(Worker.run, lend, generators))
        assert shards == [("Tensor", [[0, 1], [2, 3]]), ("Tensor", [[4, 5], [6, 7]])]
        assert list(await generators.call(Worker.run, gather)) == [[list(range(8))] * 2] * 2


async def test_jax_arrays_are_lent_for_reading():
    async def lend(_, to):
        import jax

        jax.config.update("jax_enable_x64", True)
        nest = {"w": jax.numpy.full((600, 500), 3, "bfloat16"), "wide": jax.numpy.ones(2)}
        with pytest.raises(meshcore.UsageError, match=r"at \['w'\] is read-only"):
            meshcore.lend(nest, writable=True)
        async with meshcore.lend(nest) as loan:
            await to.call_one(Worker.run, look, loan)
        async with meshcore.lend(mine := np.zeros(2), writable=True) as loan:
            await loan.write_from(nest["wide"])
        nest["wide"].delete()
        with pytest.raises(meshcore.UsageError, match=r"at \['wide'\]: it may have been deleted"):
            meshcore.lend(nest)
        return mine.tolist()

    async def look(_, loan):
        import jax
        import torch

        async with loan["w"].borrow() as array:
            assert isinstance(array, jax.Array) and array.dtype == "bfloat16" and (array == 3).all()
        await loan["w"].read_into(mine := torch.empty(600, 500, dtype=torch.bfloat16))
        assert mine.unique().tolist() == [3]
        with pytest.raises(meshcore.UsageError, match="read-only"):
            await loan["w"].read_into(array)
        with pytest.raises(meshcore.TransferError, match="would make float64 into float32"):
            async with loan["wide"].borrow():
                pass

    async with meshcore.open_procs(2, env={"JAX_PLATFORMS": "cpu"}) as procs:
        lender, borrower = await procs.spawn(Worker)
        assert await lender.call_one(Worker.run, lend, borrower) == [1, 1]
