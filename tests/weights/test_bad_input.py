"""Each mistake is a `UsageError` that names it, and changes nothing."""

import numpy as np
import pytest

import meshcore
from meshcore import UsageError
from meshcore.weights import Region, open_weights
from tests.support import Worker

pytestmark = pytest.mark.simulate(seeds=1)

ROW = np.ones((1, 3))
LOOP = {}
LOOP["again"] = LOOP


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (Region(ROW, (2, 0), (3, 3)), r"no rank has \[1:2, 0:3\] of 'w', whose shape is \(3, 3\)"),
        (ROW, r"'w' has the shape \(3, 3\) on rank 0, and \(1, 3\) on rank 1; give a shard as"),
        (np.ones((3, 3), "f4"), "'w' has the dtype float64 on rank 0, and float32 on rank 1"),
    ],
)
async def test_parts_that_do_not_make_a_whole_are_refused_and_can_be_given_again(second, words):
    first = {"w": Region(ROW, (0, 0), (3, 3))}
    async with meshcore.open_node(), open_weights(2) as weights:
        await weights.publish(first, version=1, rank=0)
        with pytest.raises(UsageError, match=f"version 1 was refused: {words}"):
            await weights.publish({"w": second}, version=1, rank=1)
        with pytest.raises(TimeoutError, match=words):
            await weights.pull_into({})
        await weights.publish({"w": Region(np.ones((2, 3)), (1, 0), (3, 3))}, version=1, rank=1)
        assert await weights.latest() is None
        await weights.publish(first, version=1, rank=0)
        assert await weights.latest() == 1


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"weigth": np.zeros(3)}, "version 1 has no key 'weigth'; the nearest is 'weight'"),
        ({"weight": np.zeros(4)}, r"'weight' has the shape \(3,\) in version 1, not \(4,\)"),
        ({"weight": Region(np.zeros(0), [0], [4])}, r"has the shape \(3,\) in version 1"),
        ({"weight": np.zeros(3, "i8")}, "float64 in version 1, which cannot be cast to .* int64"),
        ({"count": np.zeros(3, "i4")}, "int64 in version 1, which cannot be cast to .* int32"),
        ({"count": np.zeros(3)}, "int64 in version 1, which cannot be cast to .* float64"),
        ({"weight": np.broadcast_to(0.0, 3)}, "'weight' cannot be weights: it is read-only"),
    ],
)
async def test_a_pull_that_does_not_fit_writes_nothing_and_holds_nothing(odd, words):
    published = {"a": np.ones(3), "weight": np.ones(3), "count": np.ones(3, "i8")}
    async with meshcore.open_node(), open_weights(keep=1) as weights:
        await weights.publish(published, version=1)
        with pytest.raises(UsageError, match=words):
            await weights.pull_into({"a": (first := np.zeros(3)), **odd}, timeout=None)
        assert not first.any()


@pytest.mark.parametrize(
    ("arrays", "options", "words"),
    [
        ([ROW], {}, "weights are a dictionary of arrays, such as .*, not a list"),
        ({"w": "text"}, {}, "'w' cannot be weights: it is a str"),
        ({"w": None}, {}, "'w' cannot be weights: it is a NoneType"),
        ({"w": [ROW]}, {}, "'w' cannot be weights: it is a list"),
        ({"w": np.array(["a"])}, {}, "its dtype is <U1"),
        ({"w": ROW.astype(">f8")}, {}, "its dtype is >f8"),
        ({"w": np.ma.masked_array(ROW)}, {}, "it is a MaskedArray"),
        ({"w": 1 << 80}, {}, "'w' cannot be weights"),
        ({("w",): ROW}, {}, "a key of weights is printable text or an int"),
        ({"\udc80": ROW}, {}, "a key of weights is printable text or an int"),
        ({"a.b": ROW, "a": {"b": ROW}}, {}, "two values have the key 'a.b'"),
        (LOOP, {}, "nested over 32 deep, or hold themselves"),
        ({}, {"rank": None}, "publish needs rank=, since there are 2 publishers"),
        ({}, {"rank": 2}, r"no rank 2 in open_weights\(publishers=2\)"),
        ({}, {"version": -1}, "version must be from 0"),
        ({}, {"version": "3"}, "version must be a whole number"),
        ({}, {"dtype": "int8"}, "dtype must be a floating type"),
        ({}, {"dtype": 16}, "dtype must be NumPy's, torch's or a name"),
        ({"w": ROW}, {"dtype": "float8_x"}, "'w' is of a library that cannot cast it to float8_x"),
        ({}, {"timeout": -1}, "timeout must be at least 0"),
    ],
)
async def test_what_cannot_be_published(arrays, options, words):
    async with meshcore.open_node(), open_weights(2) as weights:
        with pytest.raises(UsageError, match=words):
            await weights.publish(arrays, **{"version": 1, "rank": 0, **options})
        assert weights.statistics().bytes_held == 0


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Region(ROW, (3, 0), (3, 3)), "does not lie within a whole of shape"),
        (lambda: Region(ROW, (-1, 0), (3, 3)), "does not lie within a whole of shape"),
        (lambda: Region(ROW, (0,), (3, 3)), "does not lie within a whole of shape"),
        (lambda: Region(ROW, 0, (3, 3)), "each have a whole number a dimension"),
        (lambda: Region([1], (0,), (3,)), "a Region is of a plain array, not a list"),
        (lambda: open_weights(0), "publishers must be from 1"),
        (lambda: open_weights(keep=0), "keep must be from 1"),
    ],
)
async def test_bad_arguments(make, words):
    with pytest.raises(UsageError, match=words):
        make()


async def test_a_publisher_cannot_give_one_number_two_meanings():
    async with meshcore.open_node(), open_weights() as weights:
        await weights.publish({"n": 1}, version=5)
        await weights.publish({"n": 1}, version=5)
        for other in ({"n": 2}, {"m": 1}):
            with pytest.raises(UsageError, match="rank 0 has published other values as version 5"):
                await weights.publish(other, version=5)
        with pytest.raises(UsageError, match="version 4 is below 5"):
            await weights.publish({"n": 1}, version=4)
        assert await weights.pull_into(mine := {"n": 0}) == 5 and mine == {"n": 1}


async def test_two_actors_of_a_mesh_cannot_both_be_one_rank():
    async with meshcore.open_procs(2) as procs, open_weights(2) as weights:
        mesh = await procs.spawn(Worker)
        results = await mesh.try_call(Worker.run, lambda _: weights.publish({}, version=1, rank=0))
        (error,) = filter(None, results)
        assert isinstance(error, UsageError) and "give each its own rank=" in str(error)
