"""What is inserted is the value at the moment of the call."""

import numpy as np
import pyarrow as pa
import pytest
import trio

import meshcore
from meshcore.shuffle import open_shuffle
from meshcore.testing import current_simulation
from tests.bulk.samples import MB
from tests.shuffle.support import drain, on_ranks
from tests.support import rank


def over(buffer, form):
    """Something to insert that shares `buffer`'s memory."""
    codes = pa.array(np.arange(len(buffer), dtype="i4"))
    return {
        "array": lambda: buffer,
        "strided": lambda: buffer[::-1],
        "memoryview": lambda: memoryview(buffer),
        "arrow": lambda: pa.array(buffer),
        "table": lambda: pa.table({"k": codes, "v": buffer}),
        "lists": lambda: pa.table(
            {"k": codes[1:], "v": pa.ListArray.from_arrays(codes, pa.array(buffer))}
        ),
        "dictionary": lambda: pa.table(
            {"k": codes, "v": pa.DictionaryArray.from_arrays(codes, pa.array(buffer))}
        ),
    }[form]()


def numbers_in(chunk):
    if isinstance(chunk, pa.Table):
        column = chunk["v"].combine_chunks()
        return np.asarray(column.flatten() if pa.types.is_list(column.type) else column.cast("i8"))
    return np.frombuffer(chunk, "i8") if isinstance(chunk, bytes) else np.asarray(chunk)


@pytest.mark.one_case
@pytest.mark.simulate(seeds=1)
@pytest.mark.parametrize("limit", [0, 2**30])
@pytest.mark.parametrize(
    "form", ["array", "strided", "memoryview", "arrow", "table", "lists", "dictionary"]
)
async def test_a_buffer_that_changes_while_its_insert_waits_is_not_torn(form, limit):
    sizes = [3 * MB // 8, 10, 2000, 3 * MB // 8, 2]

    async def scribble(buffer):
        while True:
            buffer[:] = -1
            await trio.sleep(0.5)

    async def take_part(_):
        async with open_shuffle("s", 2, memory_limit=limit) as shuffle:
            if rank() == 0:
                whole = np.empty(max(sizes), "i8")
                for number, size in enumerate(sizes):
                    current_simulation().pause(meshcore.current_actor().mesh[1], 2)
                    async with trio.open_nursery() as nursery:
                        whole[:size] = np.arange(size) + number * MB
                        chunk = over(whole[:size], form)
                        nursery.start_soon(scribble, whole)
                        if isinstance(chunk, pa.Table):
                            await shuffle.insert_table(chunk, "k")
                        else:
                            await shuffle.insert(1, chunk)
                        nursery.cancel_scope.cancel()
            return [numbers_in(chunk) for chunk in (await drain(shuffle))[rank()]]

    got = np.concatenate([each for chunks in await on_ranks(2, take_part) for each in chunks])
    wanted = [np.arange(size - (form == "lists")) + n * MB for n, size in enumerate(sizes)]
    np.testing.assert_array_equal(np.sort(got), np.concatenate(wanted))


@pytest.mark.simulate(seeds=2)
async def test_tasks_whose_copies_do_not_fit_in_memory_each_insert_their_own():  # G7
    async def feed(shuffle, buffer, number):
        for size in (200_000, 2000, 10):
            buffer[:] = number
            await shuffle.insert(0, buffer[:size])

    async def take_part(_):
        buffer = np.empty(200_000, "u1")
        async with open_shuffle("s", 1, memory_limit=0) as shuffle:
            async with trio.open_nursery() as nursery:
                for number in range(40):
                    nursery.start_soon(feed, shuffle, buffer, number)
            return [(*{*chunk.tobytes()}, len(chunk)) for chunk in (await drain(shuffle))[0]]

    (got,) = await on_ranks(1, take_part)
    wanted = [(number, size) for number in range(40) for size in (200_000, 2000, 10)]
    assert sorted(got, key=lambda pair: pair[0]) == wanted
