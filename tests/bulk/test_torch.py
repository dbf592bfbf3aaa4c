"""Tensors in host memory."""

import numpy as np
import pytest

import meshcore
from tests.support import Worker, moved

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.heavy,
    pytest.mark.parametrize("anyio_backend", ["trio"]),
]


def tensors(side):
    import torch

    grid = torch.randn(side, side)
    marked = torch.nn.Parameter(grid.clone())
    marked.mark = "kept"
    with torch.inference_mode():
        inferred = grid + 1
    return {
        "plain": grid,
        "transposed": grid.T,
        "strided": grid[1:, ::2],
        "expanded": grid[0].expand(side, side),
        "channels last": torch.randn(1, 3, side, side).to(memory_format=torch.channels_last),
        "bfloat16": grid.bfloat16(),
        "float8": grid.to(torch.float8_e4m3fn),
        "bool": grid > 0,
        "conjugate": torch.complex(grid, grid).conj(),
        "empty": grid[:0],
        "scalar": grid[0, 0],
        "needs grad": grid.clone().requires_grad_(),
        "computed": marked * 2,
        "parameter": marked,
        "frozen": torch.nn.Parameter(grid.clone(), requires_grad=False),
        "inferred": inferred,
    }


@pytest.mark.parametrize("side", [4, 700])
async def test_tensors_come_back_equal(path, side):
    import torch

    sent = tensors(side)
    async with path.open() as procs:
        got = await (await procs.spawn(Worker))[0].call_one(Worker.echo, sent)
        assert set(moved(procs.node)) == ({path.key} if side > 4 else set())
    for name, tensor in sent.items():
        facts = [(type(t), t.dtype, t.shape, t.requires_grad, vars(t)) for t in (tensor, got[name])]
        assert facts[0] == facts[1] and torch.equal(tensor.cdouble(), got[name].cdouble()), name
    assert all(
        got[name].stride() == sent[name].stride() for name in ("transposed", "channels last")
    )
    (got["parameter"].sum() + got["needs grad"].sum()).backward()
    assert got["parameter"].grad.all() and got["needs grad"].grad.all()


async def test_a_model_keeps_its_tied_weights_and_a_slice_leaves_its_storage_behind():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.Linear(600, 600))
    model[1].weight = model[0].weight
    odd = [torch.eye(300).to_sparse(), torch.empty(9, device="meta")]
    async with meshcore.open_node() as node:
        echo = await node.spawn(Worker)
        assert (await echo.call_one(Worker.echo, model[0].weight.data[3])).shape == (600,)
        assert moved(node) == {}
        state = await echo.call_one(Worker.echo, model.state_dict())
        assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
        copy, (sparse, meta) = await echo.call_one(Worker.echo, (model, odd))
    assert copy[0].weight is copy[1].weight
    assert torch.equal(copy(torch.ones(600)), model(torch.ones(600)))
    assert torch.equal(sparse.to_dense(), torch.eye(300)) and meta.is_meta


@pytest.mark.parametrize("size", [6, 50_000, 300_000])
async def test_a_tie_holds_whether_one_both_or_neither_would_leave_the_pickle(size):
    import torch

    plain = torch.arange(float(size))
    tied = [plain, plain.detach(), torch.nn.Parameter(plain)]
    async with meshcore.open_procs(1) as procs:
        echo = await procs.spawn(Worker)
        for some in (tied, tied[::-1]):
            got = await echo.call_one(Worker.echo, some)
            assert [type(it) for it in got] == [type(it) for it in some]
            assert len({it.data_ptr() for it in got}) == 1 and torch.equal(got[1], plain)
            assert not any(it._is_view() for it in got)


async def test_small_tensors_keep_their_ties_and_are_the_receivers_own():
    import torch

    plain = torch.arange(6.0)
    tied = [plain, plain.detach(), torch.nn.Parameter(plain)]
    many = {at: torch.full((16, 16), at) for at in range(5000)}  # past what the pickle keeps
    async with meshcore.open_node() as node:
        echo = await node.spawn(Worker)
        for some in (tied, tied[::-1]):
            *got, part = await echo.call_one(Worker.echo, [*some, plain[:2]])
            assert [type(it) for it in got] == [type(it) for it in some]
            assert len({it.data_ptr() for it in got}) == 1 and torch.equal(got[1], plain)
            assert part.tolist() == [0, 1] and part.data_ptr() != got[0].data_ptr()
        alone, others = await echo.call_one(Worker.echo, (plain, many))
    assert alone.resize_(1000)[:6].tolist() == plain.tolist()
    assert all(torch.equal(others[at], many[at]) for at in many)


@pytest.mark.parametrize("is_shared", [False, True])
async def test_a_state_dict_is_lent(is_shared):
    import torch

    async def load(_, loan):
        model = torch.nn.Linear(600, 500)
        await loan.read_into(dict(model.named_parameters()))
        await loan["weight"].read_into(array := np.empty((500, 600), "f4"))
        with pytest.raises(meshcore.UsageError, match=r"read-only.*changed in place"):
            async with loan.borrow() as state:
                state["weight"].zero_()
        async with loan.borrow() as state:
            assert type(state["bias"]) is torch.nn.Parameter
            assert (
                torch.equal(state["weight"], model.weight)
                and (array == state["weight"].numpy()).all()
            )
        return model.weight.sum().item()

    model = torch.nn.Linear(600, 500)
    weight = torch.from_numpy((meshcore.shared_empty if is_shared else np.empty)((600, 500), "f4"))
    state = {"weight": weight.T.copy_(model.weight.data), "bias": model.bias}
    async with meshcore.open_procs(1) as procs, meshcore.lend(state) as loan:
        total = await (await procs.spawn(Worker)).call_one(Worker.run, load, loan)
        assert (moved(procs.node) == {}) == is_shared
    assert total == pytest.approx(model.weight.sum().item(), abs=1e-3)
    assert torch.equal(state["weight"], model.weight)


async def test_tensors_that_are_made_for_sending_are_not_taken_for_tied_ones():
    import torch

    sent = [torch.randn(1000, dtype=torch.complex64).conj() for _ in range(30)]
    async with meshcore.open_node() as node:
        got = await (await node.spawn(Worker)).call_one(Worker.echo, sent)
    assert all(map(torch.equal, got, sent))


async def test_autograd_hears_of_a_write_back_and_a_read_only_loan_has_none():
    import torch

    async def double(_, loan):
        async with loan.borrow() as tensor:
            tensor.data.mul_(2)

    weight, scale = torch.ones(3, requires_grad=True), torch.ones(3)
    async with meshcore.open_procs(1) as procs:
        for where in (procs.node, procs):
            async with meshcore.lend(scale) as loan:
                await (await where.spawn(Worker)).call(Worker.run, double, loan)
        loss = (weight * scale).sum()
        async with meshcore.lend(scale, writable=True) as loan:
            await (await procs.spawn(Worker)).call(Worker.run, double, loan)
    assert scale.tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
