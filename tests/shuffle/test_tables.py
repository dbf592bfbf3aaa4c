import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

import meshcore
from meshcore import UsageError
from meshcore.shuffle import open_shuffle
from meshcore.shuffle._tables.hashing import hash_rows
from meshcore.testing import current_simulation
from tests.shuffle.support import drain, on_ranks, shuffled
from tests.support import rank


def hashes(*columns):
    return hash_rows(columns).tolist()


def table_of(sender):
    """Each rank has its own idea of the schema."""
    numbers = np.arange(30_000) * (sender + 1) % 1000
    text = pa.array([None if n % 50 == 0 else "é" * (n % 23) for n in numbers])
    text = [text, text.cast(pa.large_string()), text.dictionary_encode()][sender]
    number = pa.array(numbers % 100, mask=numbers % 7 == 0).cast(
        ["int8", "uint64", "double"][sender]
    )
    rows = np.arange(30_000) + sender * 10**6
    table = pa.table({"text": text, "number": number, "nothing": pa.nulls(30_000), "row": rows})
    return pa.concat_tables([table[:17], table[17:17], table[17:]])


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize("key", ["text", "number", "nothing", ["number", "text"]], ids=str)
async def test_equal_keys_meet_whichever_process_and_type_they_come_from(key):
    async def take_part(_):
        async with open_shuffle("s", 10, memory_limit=100_000) as shuffle:
            await shuffle.insert_table(table_of(rank()), key=key)
            await shuffle.insert_table(table_of(rank())[:0], key=key)
            return {
                at: [row for table in tables for row in table.to_pylist()]
                for at, tables in (await drain(shuffle)).items()
            }

    env = {"env": lambda placement: {"PYTHONHASHSEED": str(placement.rank)}}
    partitions = {
        at: rows for got in await on_ranks(3, take_part, **env) for at, rows in got.items()
    }
    homes, names = {}, [key] if isinstance(key, str) else key
    for at, rows in partitions.items():
        assert all(homes.setdefault(tuple(row[n] for n in names), at) == at for row in rows)
        assert rows == sorted(rows, key=lambda row: row["row"])
    everything = sorted(
        (row for rows in partitions.values() for row in rows), key=lambda r: r["row"]
    )
    assert everything == [row for sender in range(3) for row in table_of(sender).to_pylist()]
    assert len(set(homes.values())) >= min(len(homes), 7)


@given(st.lists(st.none() | st.binary(max_size=40), min_size=1), st.integers(0, 5))
def test_a_strings_hash_depends_on_it_alone(values, skipped):
    alone = [hashes(pa.array([value], pa.binary()))[0] for value in values]
    for kind in (pa.binary(), pa.large_binary(), pa.binary_view()):
        assert hashes(pa.array([b"junk"] * skipped + values, kind)[skipped:]) == alone
    assert len(set(alone)) == len(set(values))


@pytest.mark.parametrize(
    ("values", "kinds"),
    [
        ([-3, None, 0, 5], ["int8", "int64", "float32", "double", pa.decimal128(25, 3)]),
        ([2**53 + 1, 2**53], ["int64", pa.decimal256(70, 40)]),
        ([0.5, 2.0**140], ["double", pa.decimal256(50, 1)]),
        (
            [{"a": 1, "b": 2}],
            [pa.struct({"a": "i1", "b": "i1"}), pa.struct({"b": "i1", "a": "i1"})],
        ),
        ([1, 0], ["bool", "uint8", "float16"]),
        ([2**63, 2**63 + 1, 2**64 - 1], ["uint64", pa.decimal128(20), pa.decimal256(50, 9)]),
        ([-(2**63), 2**63 - 1], ["int64", pa.decimal128(19), pa.decimal128(30, 2)]),
        ([2.0**63, 2.0**64, -(2.0**63), -(2.0**64)], ["float32", "double", pa.decimal128(30, 2)]),
        ([-7.0, 0.25], ["double", pa.decimal32(5, 2), pa.decimal64(18, 9), pa.decimal128(3, 2)]),
        ([datetime.time(1, 2, 3)], ["time32[s]", "time32[ms]", "time64[ns]"]),
        ([datetime.timedelta(days=-2)], ["duration[s]", "duration[ns]"]),
        ([bytes(range(16))], [pa.binary(16), "binary", pa.uuid()]),
        (["", "abc", None], ["string", "large_string", "string_view", "binary"]),
        ([b"ab"], [pa.binary(2), "binary"]),
        ([None], ["null", "string", "int8"]),
        ([datetime.datetime(2026, 1, 2)], ["timestamp[s]", "timestamp[ns]", "date32", "date64"]),
        ([decimal.Decimal("1.5"), decimal.Decimal(0)], [pa.decimal128(5, 1), pa.decimal256(40, 9)]),
        ([{"a": 1}, None], [pa.struct({"a": "int8"}), pa.struct({"a": "int64"})]),
    ],
)
def test_equal_values_hash_alike_in_any_type(values, kinds):
    array = pa.array(values, "uint64" if 2**64 - 1 in values else None)
    is_wrapped = -(2.0**63) in values  # it has the bits of 2**63
    first, *others = (hashes(array.cast(kind)) for kind in kinds)
    assert all(each == first for each in others) and len(set(first)) >= len(values) - is_wrapped
    codes = pa.array(range(len(values)), pa.uint8())
    assert hashes(pa.DictionaryArray.from_arrays(codes, array.cast(kinds[-1]))) == first


def test_floats_that_are_equal_or_all_nan_hash_alike():
    nans = np.array([0x7FF8 << 48, (0xFFF8 << 48) + 1], np.uint64).view("f8")
    zero, minus_zero, nan, other_nan, *rest = hashes(
        pa.array([0.0, -0.0, *nans, np.inf, 0.5, 1e30])
    )
    assert zero == minus_zero and nan == other_nan and len({zero, nan, *rest}) == 5


@pytest.mark.parametrize(
    "columns",
    [
        lambda n: [n * 64],
        lambda n: [n << 40],
        lambda n: [np.char.add("https://example.org/", n.astype(str))],
        lambda n: [n % 256, n // 256],
        lambda n: [n, n],
    ],
)
@pytest.mark.parametrize("partitions", [7, 64, 300])
def test_regular_keys_spread_evenly(columns, partitions):
    table = pa.table({str(at): each for at, each in enumerate(columns(np.arange(90_000)))})
    got = shuffled([table], table.column_names, partitions)
    sizes = [sum(map(len, tables)) for tables in got]
    mean = 90_000 / partitions
    assert len(sizes) == partitions and max(abs(size - mean) for size in sizes) < 5 * mean**0.5


@pytest.mark.simulate(seeds=1)
async def test_a_table_that_cannot_be_split_is_refused_whole():
    async def take_part(_):
        table = pa.table({"a": [1], "list": [[1]]})
        async with open_shuffle("s", 1) as shuffle:
            for bad, key, text in [
                (table, "A", "0 columns named 'A'; it has 'a', 'list'"),
                (table.append_column("a", [[2]]), "a", "2 columns named 'a'"),
                (table, [], "a column's name"),
                (table, 0, "a column's name"),
                (table, "list", "cannot have the type list"),
                ({"a": [1]}, "a", "not a dict"),
                (table.append_column("r", pc.run_end_encode([1])), "a", "the column 'r'"),
            ]:
                with pytest.raises(UsageError, match=text):
                    await shuffle.insert_table(bad, key)
            await shuffle.insert_table(table.to_batches()[0], "a")
            with pytest.raises(UsageError, match=r"'a' \(string\) .* 'a' \(int64\), which rank 0"):
                await shuffle.insert_table(pa.table({"a": ["1"]}), "a")
            return await drain(shuffle) == {0: [table]}

    assert await on_ranks(1, take_part) == [True]


@pytest.mark.simulate(seeds=1)
async def test_a_table_that_was_cut_short_cannot_be_passed_over():  # G2
    async def take_part(_):
        async with open_shuffle("s", memory_limit=0) as shuffle:
            if rank() == 0:
                current_simulation().pause(meshcore.current_actor().mesh[1], 10)
                with trio.move_on_after(1):
                    await shuffle.insert_table(pa.table({"a": range(10**5)}), "a")
            await shuffle.finish()

    assert all("lacks some rows" in str(error) for error in await on_ranks(2, take_part))


def coded(values, kind="string", index="int8", **options):
    array = pa.array(values).dictionary_encode(**options)
    return pa.DictionaryArray.from_arrays(array.indices.cast(index), array.dictionary.cast(kind))


@pytest.mark.parametrize(
    "column",
    [
        pa.chunked_array([coded([f"{side}{n}" for n in range(100)]) for side in "ab"]),
        pa.chunked_array([coded([side, None], null_encoding="encode") for side in "ab"]),
        coded(["a", "b", None], "string_view"),
        pa.array([{"s": "a"}, None], pa.struct({"s": "string_view"})),
        coded([None, *(f"{n:050}" for n in range(5000))], index="int32"),
    ],
    ids=["narrow indices", "nulls in dictionaries", "of views", "struct", "large dictionary"],
)
def test_awkward_encodings_are_split_whole_and_do_not_grow(column):
    table = pa.table({"key": column, "row": range(len(column))})
    pieces = [piece for tables in shuffled([table], "key", 8, memory_limit=0) for piece in tables]
    joined = pa.concat_tables(pieces)
    assert sorted(joined.to_pylist(), key=lambda row: row["row"]) == table.to_pylist()
    assert joined.get_total_buffer_size() < 1.1 * table.nbytes + 16 * 4096
