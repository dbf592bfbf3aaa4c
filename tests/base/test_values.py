import itertools
import math
import pickle

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshcore
from meshcore._base.address import parse_address
from meshcore._base.shape import Selection, parse_shape


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("127.0.0.1:80", "127.0.0.1:80"),
        ("[::1]:80", "[::1]:80"),
        (" LocalHost:080\r\n", "localhost:80"),
        ("TCP://node_07.example.:29500/", "node_07.example.:29500"),
        ("unix:@meshcore-1f", "unix:@meshcore-1f"),
    ],
)
def test_addresses_are_read_as_people_type_them(typed, meant):
    assert str(parse_address(typed)) == meant


@pytest.mark.parametrize(
    "typed", ["", "host", ":80", "::1:80", "[nope]:80", "h:65536", "h:-1", "a b:1", "a..b:1", 80]
)
def test_a_bad_address_is_named(typed):
    with pytest.raises(meshcore.UsageError, match=r"address|port"):
        parse_address(typed)


@pytest.mark.parametrize("shape", [0, -1, 2.0, True, "4", {}, {"dp": 0}, {"a b": 1}, {1: 1}, 10**9])
def test_a_bad_shape_is_refused_before_anything_starts(shape):
    with pytest.raises(meshcore.UsageError, match=r"shape|dimension"):
        meshcore.open_procs(shape)


@pytest.mark.parametrize(
    ("field", "value"),
    [("grace", -1), ("grace", math.nan), ("window", 0), ("window", 1.5), ("poll", "1")],
)
def test_a_bad_setting_is_named(field, value):
    with pytest.raises(meshcore.UsageError, match=f"Config.{field} must be"):
        meshcore.Config(**{field: value})


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.data())
def test_slices_select_what_numpy_would(sizes, data):
    names = "abc"[: len(sizes)]
    indexes = {
        name: data.draw(st.integers(-size, size - 1) | st.slices(size))
        for name, size in zip(names, sizes, strict=True)
    }
    whole = Selection.whole(parse_shape(dict(zip(names, sizes, strict=True))))
    expected = numpy.arange(math.prod(sizes)).reshape(sizes)[tuple(indexes.values())]
    if expected.size == 0:
        with pytest.raises(IndexError, match="selects nothing"):
            whole.slice(indexes)
    else:
        picked = whole.slice(indexes)
        assert list(picked.ranks) == list(expected.flat)
        assert tuple(picked.shape.values()) == expected.shape


def test_coordinates_are_row_major():
    shape = parse_shape({"dp": 2, "tp": 3})
    coords = [tuple(shape.coords(rank).values()) for rank in range(6)]
    assert coords == list(itertools.product(range(2), range(3)))
    assert shape.label(4) == "[dp=1, tp=1]"


@pytest.mark.parametrize(
    "error",
    [
        meshcore.CallError("no", {2: KeyError("k")}),
        meshcore.ConnectTimeout("late"),
        meshcore.DeadlockError(["a", "b"]),
        meshcore.RemoteError("odd", "Odd"),
        meshcore.SupervisionError(meshcore.Failure(1, "A", "why")),
    ],
)
def test_errors_survive_pickling(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), repr(vars(copy))) == (type(error), str(error), repr(vars(error)))
    assert repr(copy.__cause__) == repr(error.__cause__)
