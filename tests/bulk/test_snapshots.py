"""What is sent is the value at that moment, and what is received is the receiver's own."""

import os
import pickle
import re

import anyio
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import meshcore
from meshcore._codec.values import BadValue, Codec
from tests.bulk.samples import MB
from tests.support import Worker, run_program


def versions(_, *arrays):
    return {int(end(array)) for array in arrays for end in (np.min, np.max)}


class Trainer(Worker):
    def __init__(self, *args):
        super().__init__(*args)
        self.weights = np.zeros(20 * MB // 8, "i8")

    @meshcore.endpoint(concurrent=True)
    async def result(self):
        self.begin_a_step()
        return self.weights

    @meshcore.endpoint
    async def items(self):
        self.begin_a_step()
        yield self.weights

    def begin_a_step(self):
        self.weights[:] = 0
        meshcore.current_actor().nursery.start_soon(step, self.weights)


async def step(*arrays):
    for array in arrays:
        array += 1


@pytest.mark.anyio
async def test_no_other_task_gets_to_change_what_is_being_sent():
    dense, constant = np.zeros(20 * MB // 8, "i8"), bytes(20 * MB)
    strided = np.zeros(5 * MB, "i8")[::2]

    def note(worker, *args):
        worker.log.append(versions(worker, *[each for each in args if type(each) is not bytes]))

    async with meshcore.open_procs(2) as procs, anyio.create_task_group() as group:
        mesh = await procs.spawn(Trainer)
        for send in [
            lambda: mesh.call(Worker.run, note, constant, dense, strided),
            lambda: mesh.cast(Worker.run, note, constant, dense, strided),
            lambda: mesh.scatter(Worker.run, [note, lambda *args: note(*args)], constant, dense),
        ]:
            dense[:] = strided[:] = 0
            group.start_soon(step, dense, strided)
            await send()
            assert dense[0] == 1
        assert list(await mesh.call(Worker.read_log)) == [[{0}] * 3] * 2

        dense[:] = strided[:] = 0
        group.start_soon(step, dense, strided)
        made = await procs[0].spawn(Worker, constant, dense)
        assert await made.call_one(Worker.run, lambda it: versions(it, it.args[0][1])) == {0}

        assert versions(None, await mesh[0].call_one(Trainer.result)) == {0}
        async with mesh[0].stream_one(Trainer.items) as items:
            assert versions(None, await anext(items)) == {0}


def test_parent_and_child_do_not_see_each_others_writes_after_a_fork(tmp_path):
    out, _ = run_program(
        tmp_path,
        """
        import os, numpy, trio, meshcore

        class Source(meshcore.Actor):
            @meshcore.endpoint
            async def full(self, size, value):
                return numpy.full(size, value)

        def fork_with(array):
            array[0] = 5  # before the fork, so both see it
            read, write = os.pipe()
            if not (pid := os.fork()):
                os.read(read, 1)
                array[2] = -1
                os._exit(int(array[:2].sum()))
            array[1] = 100
            os.write(write, b"x")
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), *array[:3])
            array[1] = 1

        async def main():
            async with meshcore.open_procs(1) as procs:
                source = await procs.spawn(Source)
                for size in (10, 100_000, 100_000):
                    array = await source.call_one(Source.full, size, 1)
                    fork_with(array), fork_with(array)
                    del array
                    for value in range(3):  # no block comes back with pages of its own
                        assert (await source.call_one(Source.full, size, value) == value).all()

        trio.run(main)
        """,
        env={**os.environ, "PYTHONWARNINGS": "ignore::DeprecationWarning"},
    )
    assert out.splitlines() == ["6 5 100 1"] * 6


def columns(count):
    text = [f"{number:030}" for number in range(count)]
    tags, places = pa.array([0] * count, pa.int8()), pa.array(range(count), pa.int32())
    return {
        "numbers": pa.array(range(count)),
        "flags": pa.array([True, None] * (count // 2)),
        "text": pa.array(text),
        "views": pa.array(text, pa.string_view()),
        "lists": pa.array([[each] for each in text]),
        "list views": pa.array([[each] for each in text], pa.list_view(pa.string())),
        "nested views": pa.array(
            [{"a": [each]} for each in text], pa.struct({"a": pa.list_(pa.string_view())})
        ),
        "maps": pa.array([[(each, 1)] for each in text], pa.map_(pa.string(), pa.int8())),
        "union": pa.UnionArray.from_dense(tags, places, [pa.array(text)]),
        "runs": pc.run_end_encode(pa.array(text)),
        "categories": pa.array(["a", "b"] * (count // 2)).dictionary_encode(),
        "tensors": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((count, 2))),
    }


def containers(items):
    """Each has a row for each item, and nulls if it can."""
    count = len(items)
    offsets, ones = pa.array(range(count + 1), pa.int32()), pa.array([1] * count, pa.int32())
    mask = pa.array([number % 7 == 3 for number in range(count)])
    codes = pa.array([5, 2] * (count // 2), pa.int8())
    yield pa.StructArray.from_arrays([items, ones], ["a", "b"], mask=mask)
    yield pa.ListArray.from_arrays(offsets, items, mask=mask)
    yield pa.FixedSizeListArray.from_arrays(items, 1, mask=mask)
    yield pa.ListViewArray.from_arrays(offsets[:count], ones, items, mask=mask)
    yield pa.MapArray.from_arrays(offsets, ones, items, mask=mask)
    yield pa.UnionArray.from_sparse(codes, [items, ones], ["a", "b"], [5, 2])
    yield pa.UnionArray.from_dense(codes, offsets[:count], [items, ones], ["a", "b"], [5, 2])
    if not isinstance(items, pa.ExtensionArray):  # Arrow aborts on one that is in another
        yield pa.RunEndEncodedArray.from_arrays(offsets[1:], items)
        yield pa.ExtensionArray.from_storage(pa.opaque(items.type, "name", "vendor"), items)


@pytest.mark.parametrize(("start", "length"), [(0, 10), (501, 10), (990, 10), (7, 0)])
@pytest.mark.parametrize("kind", [pa.string(), pa.string_view(), pa.binary_view()], ids=str)
def test_however_arrow_data_is_nested_a_slice_has_no_other_rows_bytes(kind, start, length):
    items = pa.array([f"row {number:030}" for number in range(1000)], kind)
    for inner in containers(items):
        for array in [inner, *containers(inner)]:
            rows = array.slice(start, length)
            body = Codec().pack([rows]).body
            arrived = pickle.loads(body)
            arrived.validate(full=True)
            assert (arrived.type, arrived.to_pylist()) == (rows.type, rows.to_pylist())
            sent = set(map(int, re.findall(rb"row (\d{30})", body)))
            assert sent <= set(range(start, start + length)), array.type


def test_a_slice_that_arrow_cannot_cut_out_is_refused_and_not_sent_whole():
    values = pa.array(["1", "2"], pa.json_())
    runs = pa.RunEndEncodedArray.from_arrays(pa.array([1, 2], pa.int32()), values)
    with pytest.raises(BadValue, match=r"arrow\.json"):
        Codec().pack([runs.slice(1)])


@pytest.mark.parametrize(("start", "length"), [(0, 10), (501, 10), (9990, 10), (7, 0)])
def test_a_slice_of_arrow_data_sends_only_its_own_rows(start, length):
    table = pa.table(columns(10_000), metadata={"kept": "yes"})
    rows = table.slice(start, length)
    for value in [rows, *rows.to_batches(), *rows.columns]:
        payload = Codec().pack([value])
        assert payload.size < 10_000
        arrived = pickle.loads(payload.body)
        assert arrived.to_pylist() == value.to_pylist()
        assert repr(getattr(arrived, "schema", None)) == repr(getattr(value, "schema", None))
