"""pandas's frames, by way of `Table.from_pandas`, `concat_tables` and `to_pandas`."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from meshcore.shuffle import open_shuffle
from tests.shuffle.support import drain, on_ranks, shuffled
from tests.support import rank


def round_trip(frames, **options):
    got = shuffled([pa.Table.from_pandas(frame) for frame in frames], "row", 7, **options)
    partitions = [pa.concat_tables(tables).to_pandas() for tables in got]
    return pd.concat(partitions).sort_values("row")


def whole():
    rows = np.arange(40)
    days = [f"day {n:04}" for n in reversed(range(700))]
    return pd.DataFrame(
        {
            "row": rows,
            "day": pd.Categorical(days[::-10][:40], days, ordered=True),
            "colour": pd.Categorical(["red", None] * 20, ["unused", "red"]),
            "bin": pd.cut(rows, [0, 5, 30, 100, 200]),
            "label": pd.cut(rows, [-1, 5, 100], labels=["low", "high"]),
            "big": pd.array([2**62 + 1, None] * 20, "Int64"),
            "when": pd.date_range("2026-01-01", periods=40, tz="Europe/Oslo"),
            "month": pd.period_range("2026-01", periods=40, freq="M"),
        }
    )


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(100, 20, -2, name="id"),
        pd.RangeIndex(40, name="row"),
        pd.RangeIndex(40, name=7),
        pd.Index([f"n{n}" for n in range(40)], name="name"),
        pd.Index([*range(25), *(n * n for n in range(25, 40))]),
        pd.MultiIndex.from_product([range(8), [*"abcde"]], names=["x", "y"]),
    ],
    ids=repr,
)
def test_a_frame_comes_back_with_its_types_and_its_index(index):
    frame = whole().set_axis(index)
    first = frame[:25].set_axis(range(25)) if index.names == [None] else frame[:25]
    got = shuffled([pa.Table.from_pandas(each) for each in (first, frame[25:])], "day", 7)
    joined = pd.concat(pa.concat_tables(tables).to_pandas() for tables in got)
    pd.testing.assert_frame_equal(joined.iloc[np.argsort(joined["row"].to_numpy())], frame)


@pytest.mark.parametrize("key", ["bin", "month", "id"])
def test_a_bin_a_period_or_the_index_can_be_the_key(key):
    frame = whole().rename_axis("id")
    got = shuffled([pa.Table.from_pandas(frame)] * 2, key, 7)
    counts = [pa.concat_tables(tables).to_pandas().groupby(key).size() for tables in got]
    assert pd.concat(counts).to_dict() == (2 * frame.groupby(key).size()).to_dict()


def test_bins_that_are_too_many_to_send_whole_are_cut_down():
    bins = pd.cut([1, 19_999, 5], range(20_001), include_lowest=True).as_unordered()
    got = round_trip([pd.DataFrame({"row": range(3), "bin": bins})], memory_limit=0)
    assert [*got["bin"]] == [*bins]


def test_rows_that_were_only_numbered_gain_no_column():
    frame = pd.DataFrame({"row": range(8)})
    tables = [
        pa.Table.from_pandas(frame[:4]),
        pa.Table.from_pandas(frame[4:]),
        pa.Table.from_pandas(frame, preserve_index=False),
        pa.Table.from_pandas(frame)[:3],
    ]
    (got,) = shuffled(tables, "row", 1)
    pd.testing.assert_frame_equal(
        pa.concat_tables(got).to_pandas(), pa.concat_tables(tables).to_pandas()
    )


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        ([None, None], ["a", "b"], "str"),
        ([np.nan, np.nan], ["a", "b"], "str"),
        ([None, None], pd.Categorical(["b", "a"]), "category"),
        (pd.array([1, None], "Int8"), [2**62 + 1, 0], "Int64"),
        (pd.array([1, None], "Int8"), [0.5, 0], "Float64"),
        ([1, 2], [0.5, np.nan], "float64"),
        (pd.Categorical(["a", "b"]), pd.Categorical([*"12"], [*map(str, range(300))]), "category"),
    ],
)
def test_a_column_that_ranks_inferred_differently_is_one_column(first, second, dtype):
    frames = [pd.DataFrame({"row": [0, 1], "v": first}), pd.DataFrame({"row": [2, 3], "v": second})]
    got = round_trip(frames)["v"]
    assert str(got.dtype) == dtype
    assert [*got.dropna()] == [value for frame in frames for value in frame["v"].dropna()]
    assert [*got.isna()] == [is_null for frame in frames for is_null in frame["v"].isna()]


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_bins_reach_a_process_that_has_not_used_pandas():
    async def take_part(_):
        async with open_shuffle("s", 2) as shuffle:
            if rank() == 0:
                table = pa.Table.from_pandas(whole())
                await shuffle.insert(1, table)
                await shuffle.insert_table(table, "row")
            tables = (await drain(shuffle))[rank()]
        assert rank() == 0 or tables.pop(0) == pa.Table.from_pandas(whole())
        return pa.concat_tables(tables).to_pandas()

    got = pd.concat(await on_ranks(2, take_part)).sort_values("row", ignore_index=True)
    pd.testing.assert_frame_equal(got, whole())
