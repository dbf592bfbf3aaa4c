import collections
import ctypes
import os
import pickle
import signal

import anyio
import numpy as np
import pyarrow as pa
import pytest

import meshcore
from meshcore import lend, shared_empty
from meshcore.launch import Local
from tests.bulk.samples import MB, noise
from tests.support import Worker, moved, segments, until

pytestmark = pytest.mark.anyio

Pair = collections.namedtuple("Pair", "left right")


def shared(array):
    copy = shared_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


@pytest.fixture(params=["same node", "shared", "same host", "other host", "ucx"])
async def setting(request, anyio_backend):
    """How to open a borrower, and how to make an array to lend it."""
    where = request.param
    return where, (np.array if where == "same host" else shared)


def open_borrower(where, **options):
    config = meshcore.Config(bulk="ucx", encrypt=False) if where == "ucx" else None
    hosts = 2 if where in ("other host", "ucx") else 1
    return meshcore.open_procs(hosts, launcher=Local(hosts), config=config, **options)


async def spawn_borrower(where, procs):
    return (await (procs.node if where == "same node" else procs).spawn(Worker))[0]


async def hold(worker, loan, entered):
    async with loan.borrow() as array:
        worker.log.append(array)
        await entered.send(os.getpid())
        await worker.gate.wait()


async def test_a_nest_is_borrowed_as_it_was_lent(setting):
    where, make = setting
    grid = make(np.arange(240_000.0).reshape(400, 600))
    nest = collections.OrderedDict(
        grid=grid,
        views=Pair(grid.T, [grid[::-3, 5:], grid[:0]]),
        raw=b"bytes",
        table=pa.table({"a": [1, None]}),
        step=3,
    )

    async def look(_, loan, expected):
        async with loan.borrow() as got, loan["views"][1][0].borrow() as part:
            assert type(got) is collections.OrderedDict and type(got["views"]) is Pair
            np.testing.assert_equal(got["views"], expected["views"])
            assert [got[key] for key in list(loan)[2:]] == [b"bytes", expected["table"], 3]
            assert np.array_equal(part, expected["views"].right[0])
            assert (loan["grid"].shape, loan["grid"].dtype) == ((400, 600), np.float64)
            with pytest.raises(ValueError, match="read-only"):
                got["grid"][0, 0] = 1

    async with open_borrower(where) as procs:
        borrower = await spawn_borrower(where, procs)
        async with lend(nest) as loan:
            assert len(pickle.dumps(loan)) < 2000
            await borrower.call_one(Worker.run, look, loan, nest)
    assert grid.flags.writeable


async def test_it_is_the_same_memory_where_it_can_be(setting):
    where, make = setting
    array = make(np.zeros(MB, "u1"))
    async with open_borrower(where) as procs, meshcore.open_port(1) as (send, receive):
        borrower = await spawn_borrower(where, procs)
        async with lend(array) as loan:
            await borrower.cast(Worker.beside, hold, loan, send)
            await receive.receive()
            array[:] = 9
            seen = await borrower.call_one(Worker.run, lambda self: self.log[0][-1])
            await borrower.call_one(Worker.release)
        copied_by = {"same host": "shm", "other host": "link", "ucx": "ucx"}.get(where)
        assert (seen, moved(procs.node)) == ((0, {copied_by: MB}) if copied_by else (9, {}))


async def test_writes_reach_a_writable_loan(setting):
    where, make = setting
    nest = {"a": make(np.zeros((600, 500))), "b": [make(np.zeros(4, "i2"))[::2]], "c": bytearray(2)}

    async def write(_, loan):
        async with loan.borrow() as arrays:
            arrays["a"] += 0.5
            arrays["c"][0] = 7
            arrays["a"] = arrays["a"] * 2  # one that is replaced is written too
        await loan["b"].write_from([np.array([5, 6], "i2")])
        mine = {"a": np.empty((500, 600)).T, "b": [np.empty(2, "i2")], "c": np.empty(2, "u1")}
        await loan.read_into(mine)
        await loan["a"].write_from(mine["a"] * 3)
        return mine

    async with open_borrower(where) as procs:
        borrower = await spawn_borrower(where, procs)
        async with lend(nest, writable=True) as loan:
            read = await borrower.call_one(Worker.run, write, loan)
    np.testing.assert_equal(read, {"a": 1, "b": [[5, 6]], "c": [7, 0]})
    np.testing.assert_equal(nest, {"a": 3, "b": [[5, 6]], "c": bytearray([7, 0])})


@pytest.mark.one_case
@pytest.mark.parametrize("error", [None, KeyError])
@pytest.mark.parametrize("ending", ["returns", "is cancelled", "dies"])
async def test_leaving_waits_for_an_open_borrow_and_refuses_new_ones(ending, error):
    events = []
    async with (
        meshcore.open_procs(1, on_failure=id) as procs,
        meshcore.open_port(1) as (send, receive),
        anyio.create_task_group() as group,
    ):
        borrower, call = await procs.spawn(Worker), anyio.CancelScope()

        async def borrow(loan):
            with call:
                await borrower.try_call(Worker.beside, hold, loan, send)

        async def end_the_borrow(loan, pid):
            await anyio.wait_all_tasks_blocked()
            with pytest.raises(meshcore.UsageError, match=r"the loan on .* has ended"):
                await borrower.call_one(Worker.run, lambda _: loan.read_into(np.empty(3)))
            events.append(ending)
            if ending == "returns":
                await borrower.call_one(Worker.release)
            call.cancel() if ending == "is cancelled" else None
            os.kill(pid, signal.SIGKILL) if ending == "dies" else None

        try:
            async with lend(shared_empty(3)) as loan:
                group.start_soon(borrow, loan)
                group.start_soon(end_the_borrow, loan, await receive.receive())
                if error:
                    raise error
        except KeyError:
            assert error
        assert events == [ending]
        with pytest.raises(meshcore.UsageError, match="has ended"):
            await loan.read_into(np.empty(3))


async def test_a_cancelled_lend_leaves_at_once_and_nothing_is_written_back(setting):  # G11
    where, make = setting
    async with open_borrower(where) as procs, meshcore.open_port(1) as (send, receive):
        borrower, array, outcomes = await spawn_borrower(where, procs), make(noise(MB)), []
        before = array.copy()

        async def borrow():
            outcomes.extend(await borrower.try_call(Worker.beside, hold, loan, send))

        async with anyio.create_task_group() as group:
            with anyio.CancelScope() as scope:
                async with lend(array, writable=True) as loan:
                    group.start_soon(borrow)
                    await receive.receive()
                    scope.cancel()
            assert scope.cancelled_caught
            with pytest.raises(meshcore.UsageError, match="has ended"):
                await borrower.call_one(Worker.run, lambda _: loan.write_from(noise(MB)))
            await borrower.call_one(Worker.run, lambda self: self.log[0].fill(4))
            await borrower.call_one(Worker.release)
    if where in ("same node", "shared"):  # it is the lender's own memory
        assert outcomes == [None] and (array == 4).all()
    else:
        assert "nothing more can be written" in str(*outcomes) and (array == before).all()


async def test_a_view_stays_valid_while_referenced_and_the_memory_then_goes():  # G11
    async def keep(worker, loan):
        async with loan.borrow() as array:
            worker.log.append(array[10:])

    async with meshcore.open_procs(1) as procs:
        borrower, before = await procs.spawn(Worker), segments()
        pid = await borrower.call_one(Worker.pid)
        async with lend(shared(noise(MB))) as loan:
            await borrower.call_one(Worker.run, keep, loan)
        await until(lambda: segments() <= before)
        assert (
            await borrower.call_one(Worker.run, lambda self: self.log.pop().sum())
            == noise(MB)[10:].sum()
        )
        await until(lambda: not segments(pid))


@pytest.mark.parametrize("writable", [False, True])
async def test_the_lenders_death_leaves_views_valid_and_is_named(writable):  # G6, G11
    async def lend_for_ever(_, port):
        async with lend(shared(noise(MB)), writable=writable) as loan:
            await port.send((loan, os.getpid()))
            await anyio.sleep_forever()

    died = anyio.Event()
    async with (
        meshcore.open_procs(1, on_failure=lambda _: died.set(), on_undeliverable=id) as procs,
        meshcore.open_port(1) as (send, receive),
    ):
        await (await procs.spawn(Worker)).cast(Worker.run, lend_for_ever, send)
        loan, pid = await receive.receive()
        lost = []
        try:
            async with loan.borrow() as array:
                os.kill(pid, signal.SIGKILL)
                await died.wait()
        except meshcore.ActorDied as error:
            lost.append(error)
        assert np.array_equal(array, noise(MB)) and len(lost) == writable
        with pytest.raises(meshcore.ActorDied, match=rf"lender on .*{pid}\) was killed by SIGKILL"):
            await loan.read_into(noise(MB))


@pytest.mark.slow
async def test_a_cancelled_read_does_not_touch_its_argument_afterwards(setting):  # G11
    where, make = setting

    async def read(_, loan):
        mine = np.zeros(100 * MB, "u1")
        async with anyio.create_task_group() as group:
            group.start_soon(loan.read_into, mine)
            while not mine[0]:
                await anyio.lowlevel.checkpoint()
            group.cancel_scope.cancel()
        written = np.count_nonzero(mine)
        await loan.read_into(np.empty_like(mine))
        assert 0 < written == np.count_nonzero(mine) < len(mine)

    async with open_borrower(where) as procs, lend(make(np.ones(100 * MB, "u1"))) as loan:
        await (await spawn_borrower(where, procs)).call_one(Worker.run, read, loan)


class Trainer(meshcore.Actor):
    @meshcore.endpoint
    def publish(self, peer):
        portal = meshcore.current_actor().portal
        with portal.wrap(lend(shared(np.arange(5)))) as loan:
            return portal.run(peer.call_one, Trainer.total, loan)

    @meshcore.endpoint
    def total(self, loan):
        with meshcore.current_actor().portal.wrap(loan.borrow()) as array:
            return array.sum()


async def test_blocking_code_lends_and_borrows_through_its_portal():
    async with meshcore.open_procs(2) as procs:
        trainers = await procs.spawn(Trainer)
        assert await trainers[0].call_one(Trainer.publish, trainers[1]) == 10


def frozen():
    array = np.zeros((2, 3), "f4")
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("mine", "error", "text"),
    [
        ({"w": [np.zeros(6, "f4")]}, ValueError, r"shape \(2, 3\) at \['w'\]\[0\], not \(6,\)"),
        ({"w": [np.zeros((2, 3), "i4")]}, ValueError, "dtype float32 .*, not int32"),
        ({"w": [np.zeros((2, 3), ">f4")]}, ValueError, "not >f4"),
        ({"w": []}, ValueError, "1 items"),
        ({}, ValueError, "only the loan has the key 'w'"),
        ({"w": [], "x": 1}, ValueError, "only the argument has the key 'x'"),
        ({"w": [[1.0]]}, TypeError, "an array .*, not a list"),
        ({"w": np.zeros(1)}, TypeError, "a sequence"),
        (np.zeros(1), TypeError, "a dictionary"),
    ],
)
async def test_a_wrong_argument_is_named_and_nothing_is_written(mine, error, text):
    nest = {"w": [np.ones((2, 3), "f4")]}
    async with meshcore.open_node(), lend(nest, writable=True) as loan:
        for method in (loan.read_into, loan.write_from):
            with pytest.raises(error, match=text) as caught:
                await method(mine)
            assert isinstance(caught.value, meshcore.UsageError)
    assert nest["w"][0].all()


async def test_what_is_read_only_cannot_be_written():
    async with meshcore.open_node(), lend(frozen()) as loan:
        with pytest.raises(meshcore.UsageError, match="lend with writable=True"):
            await loan.write_from(frozen())
        with pytest.raises(ValueError, match=r"read_into writes to its argument.*read-only"):
            await loan.read_into(frozen())
        with pytest.raises(TypeError, match="lend a slice"):
            loan[0]
        for value in [frozen(), b"x", pa.array([1])]:
            with pytest.raises(ValueError, match=r"at \[0\] is read-only"):
                lend([value], writable=True)


async def test_what_cannot_be_lent_is_refused():
    cycle = []
    cycle.append(cycle)
    for value, text in [
        ({"a": {1}}, r"a set at \['a'\]"),
        (np.array([None]), r"ndarray \(object\)"),
        (np.array(None), r"ndarray \(object\)"),
        ([1, 2], "no array"),
        (cycle, "holds itself"),
    ]:
        with pytest.raises(meshcore.UsageError, match=text):
            lend(value)
    with pytest.raises(meshcore.UsageError, match="pass node="):
        async with lend(np.zeros(1)):
            pass


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_shared_empty_needs_no_node_and_goes_with_its_last_view():
    before = segments()
    view = shared_empty([4, np.int64(5)], "i2")[1:]
    assert (view.shape, view.dtype, len(segments() - before)) == ((3, 5), np.int16, 1)
    del view
    assert segments() <= before
    assert [shared_empty(shape).shape for shape in (0, (), 3)] == [(0,), (), (3,)]
    for args in [(-1,), (1.5,), ("3",), (3, object), (3, "nonsense"), ((1 << 40, 1 << 40),)]:
        with pytest.raises(meshcore.UsageError):
            shared_empty(*args)


async def test_settings_among_the_arrays_are_read_and_are_never_dropped_in_silence():
    def state(step, betas):
        return {"w": np.full(2, step), "step": step, "groups": [{"betas": betas}]}

    async with meshcore.open_node(), lend(lent := state(5, (0.9, 0.99)), writable=True) as loan:
        await loan.read_into(mine := state(0, (0, 0)))
        np.testing.assert_equal(mine, lent)
        with pytest.raises(ValueError, match=r"only arrays can be written.*\['step'\] differs"):
            await loan.write_from(state(9, (0.9, 0.99)))
        with pytest.raises(ValueError, match=r"\['step'\] differs"):
            async with loan.borrow() as borrowed:
                borrowed["step"] += 1
        assert (len(loan), lent["w"].tolist()) == (3, [5, 5])


async def test_a_write_to_a_read_only_loan_reaches_nobody(setting):
    where, make = setting
    array = make(np.zeros(MB, "u1"))

    async def scribble(_, loan):
        async with loan.borrow() as view:
            seen = int(view.max())
            ctypes.memset(view.ctypes.data, 7, view.nbytes)  # as torch.from_numpy would allow
        await loan.read_into(mine := np.empty(MB, "u1"))
        return seen, int(mine.max())

    async with open_borrower(where) as procs, lend(array) as loan:
        borrower = await spawn_borrower(where, procs)
        for _ in range(2):
            assert await borrower.call_one(Worker.run, scribble, loan) == (0, 0)
    assert not array.any()


async def test_disjoint_changes_to_copies_all_land(anyio_backend):
    def make():
        return {
            "rows": np.zeros((2, 200_000)),
            "columns": np.full((300, 4), np.nan, "f4")[::-1, ::2],
            "records": np.zeros(3, [("0", "u1"), ("1", "c16", 2), ("lender", "U3")]),
            "apart": [np.zeros(()), np.zeros((), "M8[s]")],
            "replaced": np.zeros(2, "i2"),
            "bytes": bytearray(3),
            "empty": np.zeros((0, 3)),
        }

    def change(nest, rank):
        nest["rows"][rank] = -0.0 if rank else 1
        nest["columns"][5:, rank] = rank
        nest["records"][str(rank)] = 9
        nest["apart"][rank][...] = 4
        nest["replaced"] = nest["replaced"] + np.eye(2, dtype="i2")[rank]
        nest["bytes"][rank] = 1

    async def borrow(worker, loan, entered):
        async with loan.borrow() as nest:
            await entered.send(None)
            await worker.gate.wait()
            change(nest, meshcore.current_actor().rank)

    nest, expected = make(), make()
    async with meshcore.open_procs(2) as procs, meshcore.open_port(2) as (send, receive):
        borrowers = await procs.spawn(Worker)
        async with lend(nest, writable=True) as loan:
            await borrowers.cast(Worker.beside, borrow, loan, send)
            await receive.receive(), await receive.receive()
            nest["records"]["lender"] = expected["records"]["lender"] = "own"
            await borrowers.call(Worker.release)
    change(expected, 0), change(expected, 1)
    for key in nest:
        pairs = zip(
            *(each[key] if key == "apart" else [each[key]] for each in (nest, expected)),
            strict=True,
        )
        assert all(np.array(a).tobytes() == np.array(b).tobytes() for a, b in pairs), key


async def test_arrays_that_swap_places_are_both_written(setting):
    where, make = setting
    pair = [make(np.zeros(3)), make(np.ones(3))]

    async def swap(_, loan):
        async with loan.borrow() as arrays:
            arrays.reverse()

    async with open_borrower(where) as procs, lend(pair, writable=True) as loan:
        await (await spawn_borrower(where, procs)).call_one(Worker.run, swap, loan)
    assert [array.sum() for array in pair] == [3, 0]
