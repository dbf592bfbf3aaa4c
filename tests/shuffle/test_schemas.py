"""What comes out of `insert_table` concatenates to what went in."""

import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from meshcore.shuffle import ShuffleBroken
from tests.shuffle.support import shuffled

NOON = datetime.datetime(2026, 1, 2, 12)


def coded(codes, values, index="int8", ordered=False):
    return pa.DictionaryArray.from_arrays(pa.array(codes, index), values, ordered=ordered)


def tables_of(columns):
    starts = np.cumsum([0, *map(len, columns)])
    return [
        pa.table({"row": np.arange(start, start + len(column)), "v": column})
        for start, column in zip(starts, columns, strict=False)
    ]


def rejoined(columns, **options):
    """The column from each rank as one, once its values are known to be the same."""
    got = shuffled(tables_of(columns), "row", 5, **options)
    joined = pa.concat_tables(table for tables in got for table in tables)
    joined.validate(full=True)
    rows = sorted(zip(*joined.to_pydict().values(), strict=True))
    assert all(got) and [row for row, _ in rows] == list(range(sum(map(len, columns))))
    return joined["v"], [value for _, value in rows]


@pytest.mark.parametrize(
    ("columns", "kind"),
    [
        ([pa.nulls(2), pa.array(["a", None])], pa.string()),
        ([pa.nulls(2, "double"), pa.array([NOON])], pa.timestamp("us")),
        ([pa.array([], "string"), pa.array([2**62 + 1])], pa.int64()),
        ([pa.nulls(2), pa.nulls(1, "int8"), pa.nulls(1, "string")], pa.int8()),
        ([pa.array([-1], "int8"), pa.array([255], "uint8")], pa.int16()),
        ([pa.array([-1]), pa.array([5], "uint64")], pa.int64()),
        ([pa.array([1]), pa.array([2**64 - 1], "uint64")], pa.uint64()),
        ([pa.array([-1]), pa.array([2**64 - 1], "uint64")], pa.decimal128(20)),
        ([pa.array([2**53]), pa.array([0.5, None], "float32")], pa.float64()),
        ([pa.array([2**24 + 1], "int32"), pa.array([0.5], "float32")], pa.float64()),
        ([pa.array([2**63 - 1]), pa.array([Decimal("0.25")])], pa.decimal128(22, 2)),
        ([pa.array(["a"], "string_view"), pa.array(["b"])], pa.large_string()),
        ([pa.array([NOON], "timestamp[s]"), pa.array([NOON])], pa.timestamp("us")),
        (
            [pa.array([NOON], pa.timestamp("s", zone)) for zone in ("Asia/Tokyo", "+01:00")],
            pa.timestamp("s", "UTC"),
        ),
        ([pa.array([[], None]), pa.array([["a", None]] * 9)[1:]], pa.list_(pa.string())),
        (
            [pa.array([[1]]), pa.array([[0.5]], pa.large_list(pa.float32()))],
            pa.large_list(pa.float64()),
        ),
        (
            [pa.array([{"a": None, "b": 1}, None]), pa.array([{"b": 0.5, "a": "x"}])],
            pa.struct({"a": "string", "b": "double"}),
        ),
        ([coded([1, None, 0], ["a", "b"]), pa.array(["c"])], pa.string()),
        (
            [coded([0], ["a"]), coded([199], [f"{n}" for n in range(200)], "int16"), pa.nulls(1)],
            pa.dictionary("int16", "string"),
        ),
        (
            [coded(range(100), [f"{side}{n}" for n in range(100)]) for side in "ab"],
            pa.dictionary("int16", "string"),
        ),
        (
            [coded([0, 1, 2], ["a", None, "a"]), coded([None], pa.array([], "double"))],
            pa.dictionary("int8", "string"),
        ),
        (
            [
                pa.ListArray.from_arrays([0, 2, 3], coded([1, 0, 1], [*pair]))
                for pair in ("ab", "c!")
            ],
            pa.list_(pa.dictionary("int8", "string")),
        ),
        (
            [coded([0], pa.array([number], pa.decimal32(3))) for number in (1, 2, 1)],
            pa.dictionary("int8", pa.decimal32(3)),
        ),
        ([coded([None], pa.nulls(1)), coded([], pa.nulls(0))], pa.dictionary("int8", "null")),
        ([pa.array([bytes(16)], pa.uuid()), pa.nulls(1)], pa.uuid()),
        ([pa.array([[("a", 1)]], pa.map_("string", "int8")), pa.nulls(1)], pa.map_("string", "i1")),
    ],
)
def test_a_column_comes_in_one_type_that_changes_no_value(columns, kind):
    column, values = rejoined(columns)
    assert column.type == kind
    assert values == [value for each in columns for value in each.to_pylist()]


@pytest.mark.parametrize(
    "columns",
    [
        [pa.array([2**53 + 1]), pa.array([0.5])],
        [pa.array([Decimal("0.1")]), pa.array([0.5])],
        [pa.array([1]), coded([0], ["a"])],
        [pa.array([{"a": 1}]), pa.array([{"a": "1"}])],
        [pa.array([datetime.datetime(9999, 1, 1)]), pa.array([1], "timestamp[ns]")],
    ],
)
def test_a_column_that_no_one_type_can_hold_keeps_its_types(columns):
    tables = tables_of(columns)
    assert shuffled(tables, "row", 1) == [tables]


def test_tables_with_other_columns_stay_apart_and_each_partition_has_every_schema():
    left = pa.table({"k": [1], "a": ["x"]}, metadata={"side": "left"})
    right = pa.table({"k": [1], "b": [0.5]})
    got = shuffled([[left, right], [], left.select(["a", "k"])], "k", 6)
    (full,) = [tables for tables in got if len(tables[0])]
    assert full == [left, right, left] and full[0].schema.metadata == {b"side": b"left"}
    assert got.count([left[:0], right[:0]]) == 5
    assert shuffled([left[:0], []], "k", 2) == [[left[:0]]] * 2


@pytest.mark.parametrize(
    ("orders", "wanted"),
    [(["zma", "zma"], "zma"), (["mh", "lm"], "lmh"), (["lh", "lmh", "hx"], "lmhx")],
)
def test_ordered_categories_keep_their_order_used_or_not(orders, wanted):
    columns = [coded([0, None], [*order], ordered=True) for order in orders]
    column, values = rejoined(columns)
    assert values == [value for order in orders for value in (order[0], None)]
    assert column.type.ordered
    assert {"".join(chunk.dictionary.to_pylist()) for chunk in column.chunks} == {wanted}


@pytest.mark.parametrize("ordered", [True, False])
def test_a_dictionary_too_large_for_the_limit_is_cut_down_unless_it_is_ordered(ordered):
    words = pa.array([f"{n:0100}" for n in reversed(range(9000))])
    columns = [coded(codes, words, "int16", ordered) for codes in ([8000, 5], [7, None, 5])]
    column, values = rejoined(columns, memory_limit=0)
    assert values == [value for each in columns for value in each.to_pylist()]
    assert all((chunk.dictionary == words) == ordered for chunk in column.chunks)


def test_orders_that_contradict_each_other_name_both_ranks():
    columns = [coded([0], [*order], ordered=True) for order in ("xy", "ab", "ba")]
    with pytest.raises(ShuffleBroken, match=r"rank 2, .* of 'v' .* contradicts rank 1's"):
        rejoined(columns)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pa.array([1]), pa.array(["1"])),
        (pa.array([1]), coded([0], ["1"])),
        (pa.array([1]), pa.array([1], "timestamp[ns]")),
        (pa.array([1], "duration[s]"), pa.array([1], "time32[s]")),
        (pa.array([NOON]), pa.array([NOON], pa.timestamp("us", "UTC"))),
        (pa.array([{"a": 1}]), pa.array([{"a": "1"}])),
        (pa.array([{"a": 1}]), pa.array([{"b": 1}])),
        (pa.array([{"a": 1}]), pa.array([1])),
    ],
)
def test_keys_that_cannot_be_compared_name_both_ranks(first, second):
    shares = [
        pa.table({"j": [1], "k": column}) for column in (pa.nulls(1, "double"), first, second)
    ]
    with pytest.raises(ShuffleBroken, match=r"rank 2, .* compared with rank 1's key") as caught:
        shuffled(shares, ["j", "k"])
    assert f"'k' ({first.type})" in str(caught.value) and f"({second.type})" in str(caught.value)


def test_a_key_that_is_all_null_goes_with_any_other():
    keys = [pa.nulls(1, "double"), pa.array([None, "a"]), pa.array([], "int8"), coded([None], [1])]
    got = shuffled([pa.table({"k": key}) for key in keys], "k", 16)
    assert sorted(pa.concat_tables(tables)["k"].null_count for tables in got)[-1] == 3
