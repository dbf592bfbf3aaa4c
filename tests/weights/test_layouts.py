"""Any layout to any other, bit for bit."""

import concurrent.futures
import itertools
import math
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import meshcore
from meshcore.launch import Local
from meshcore.testing import simulate
from meshcore.weights import Region, open_weights
from tests.bulk.test_ucx import UCX
from tests.support import Worker, rank, run_program
from tests.weights.support import MB, grid, half, publish_rows, pull, received

DTYPES = ["bool", "uint8", "int16", "float16", "float32", "int64", "complex128"]


@st.composite
def sharding(draw, shape, ranks):
    """For each rank, the offsets and shapes of its boxes: uneven, empty, shared, or several."""
    edges = [sorted([0, *draw(st.lists(st.integers(0, n), max_size=2)), n]) for n in shape]
    boxes = [[] for _ in range(ranks)]
    for cell in itertools.product(*map(itertools.pairwise, edges)):
        for at in draw(st.sets(st.integers(0, ranks - 1), min_size=1)):
            boxes[at].append(([start for start, _ in cell], [stop - start for start, stop in cell]))
    return boxes


@st.composite
def jobs(draw):
    publishers, pullers = draw(st.integers(1, 3)), draw(st.integers(1, 4))
    keys = []
    for _ in range(draw(st.integers(1, 3))):
        shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 5, 7, 12]), max_size=3))
        sides = draw(sharding(shape, publishers)), draw(sharding(shape, pullers))
        keys.append((shape, draw(st.sampled_from(DTYPES)), *sides))
    return publishers, pullers, keys, draw(st.integers(1, 3)), draw(st.integers(0, 1 << 32))


def noise(shape, dtype, seed):
    """Any bits at all, NaNs' among them."""
    top = 2 if dtype == "bool" else 256
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.random.default_rng(seed).integers(0, top, size, "u1").view(dtype).reshape(shape)


def cut(whole, offset, shape):
    return whole[(*(slice(at, at + n) for at, n in zip(offset, shape, strict=True)), ...)]


def laid_out(array, how):
    """The same items in C order, in Fortran's, backwards, or with gaps."""
    if how % 4 < 2 or not array.ndim:
        return array.copy("CF"[how % 2])
    return array[::-1].copy()[::-1] if how % 4 == 2 else np.repeat(array, 2, -1)[..., ::2]


@pytest.mark.timeout(200)
@settings(max_examples=60)
@given(jobs())
def test_any_sharding_fills_any_other(job):
    publishers, pullers, keys, hosts, seed = job
    wholes = [noise(shape, dtype, seed + at) for at, (shape, dtype, *_) in enumerate(keys)]

    def regions(side, wholes):
        return {
            f"k{at}": [
                Region(laid_out(cut(whole, *box), seed + at + side), box[0], whole.shape)
                for box in key[side][rank()]
            ]
            for at, (whole, key) in enumerate(zip(wholes, keys, strict=True))
            if key[side][rank()]
        }

    async def publish(_, weights):
        await weights.publish(regions(2, wholes), version=3, rank=rank())

    async def fill(worker, weights):
        worker.log.append(mine := regions(3, list(map(np.zeros_like, wholes))))
        assert await weights.pull_into(mine) == 3
        for got, wanted in zip(mine.values(), regions(3, wholes).values(), strict=True):
            assert [it.array.tobytes() for it in got] == [it.array.tobytes() for it in wanted]
        wanted = sum(it.array.nbytes for some in mine.values() for it in some)
        assert sum(weights.statistics().bytes_by_path.values()) == wanted

    async def main():
        async with (
            meshcore.open_procs(6, launcher=Local(hosts)) as procs,
            open_weights(publishers) as weights,
        ):
            await (await procs[:publishers].spawn(Worker)).call(Worker.run, publish, weights)
            readers = await procs[-pullers:].spawn(Worker)
            await readers[::2].call(Worker.run, fill, weights)
            if pullers > 1:  # these find some relays that have finished
                await readers[1::2].call(Worker.run, fill, weights)

    with pytest.MonkeyPatch.context() as patch:  # so that small arrays go in many pieces
        patch.setattr("meshcore.weights._plans._LARGEST", 48)
        patch.setattr("meshcore.weights._relay._BLOCK", 24)
        patch.setattr("meshcore.weights._copying._SCRATCH", 64)
        simulate(main, seed=seed)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("shm", {}),
        ("link", {"launcher": Local(2)}),
        ("ucx", {"launcher": Local(2), "config": UCX}),
    ],
)
async def test_rows_become_columns_and_each_rank_gets_only_its_own(path, options):
    whole = noise((2048, 1024), "float32", 0)

    async def publish(_, weights):
        await weights.publish({"w": half(whole, 0, rank())}, version=1, rank=rank())

    async def fill(_, weights):
        await weights.pull_into({"w": (mine := half(whole, 1, rank(), fill=0))})
        return mine.array.tobytes() == half(whole, 1, rank()).array.tobytes(), received(_, weights)

    async with meshcore.open_procs(4, **options) as procs, open_weights(2) as weights:
        await (await procs[:2].spawn(Worker)).call(Worker.run, publish, weights)
        pullers = await procs[2:].spawn(Worker)
        before = procs.node.statistics()
        results = await pullers.call(Worker.run, fill, weights)
        assert list(results) == [(True, {path: 4 * MB})] * 2
        assert procs.node.statistics().bytes_received - before.bytes_received < 100_000


@pytest.mark.anyio
async def test_rows_are_got_by_ucx_with_no_part_for_their_publisher(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "sm,self")
    async with (
        meshcore.open_procs(4, launcher=Local(2), config=UCX) as procs,
        open_weights(2) as weights,
    ):
        trainers, puller = await procs[:2].spawn(Worker), await procs[3].spawn(Worker)
        await trainers.call(Worker.run, publish_rows, weights, 7)
        assert await puller.call_one(Worker.run, pull, weights) == (7, {7})
        assert await puller.call_one(Worker.run, received, weights) == {"ucx": 4 * MB}
        served = await trainers.call(Worker.run, lambda _: weights.statistics().bytes_served)
        assert list(served) == [0, 0]


@pytest.mark.simulate(seeds=1)
async def test_tied_fused_nested_and_scalar_values():
    embedding, q, k = noise((6, 4), "int64", 0), np.ones((2, 4)), np.full((3, 4), 2.0)
    published = {"embed": embedding, "head": embedding[:], "q": q, "k": k, "qk": np.vstack([q, k])}
    published |= {
        "scale": np.array(0.5),
        "state": {0: {"step": 7, "on": True}},
        "rate": np.float32(2),
    }
    async with meshcore.open_node(), open_weights() as weights:
        await weights.publish(published, version=0)
        assert weights.statistics().bytes_held == 8 * 256  # each of the eight is aligned

        fused, untied = np.zeros((5, 4), "f2"), {"embed": embedding * 0, "head": embedding * 0}
        await weights.pull_into({"q": fused[:2], "k": fused[2:], **untied})
        assert fused.tolist() == published["qk"].tolist()
        assert all(np.array_equal(each, embedding) for each in untied.values())

        halves = np.zeros((2, 4))  # one row of each part of a fused source
        parts = [Region(halves[:1], (1, 0), (5, 4)), Region(halves[1:], (4, 0), (5, 4))]
        rest = {"scale": np.zeros((), "f4"), "state": {0: {"step": 0, "on": False}}, "rate": 0.0}
        await weights.pull_into(mine := {"qk": parts, **rest})
        assert halves[:, 0].tolist() == [1, 2] and mine["scale"] == 0.5
        assert repr((mine["state"], mine["rate"])) == "({0: {'step': 7, 'on': True}}, 2.0)"


@pytest.mark.simulate(seeds=1)
async def test_tied_destinations_are_written_once_and_the_last_key_wins():
    async with meshcore.open_node(), open_weights() as weights:
        await weights.publish({"a": grid(1, 1), "b": grid(1, 2)}, version=0)
        await weights.pull_into({"b": (tied := grid(1)), "a": tied[:]})
        assert set(tied.ravel()) == {1} and received(None, weights) == {"shm": MB}


@pytest.mark.simulate(seeds=1)
async def test_dtype_casts_only_floating_arrays():
    values, counts = np.array([1 + 2**-20, -3.25, np.inf]), np.array([2**40 + 1])
    async with meshcore.open_node(), open_weights() as weights:
        await weights.publish({"w": values, "n": counts, "rate": 1e-8}, version=0, dtype=np.float16)
        await weights.pull_into(mine := {"w": values * 0.5, "n": counts * 0, "rate": 0.0})
        assert (mine["w"].tolist(), mine["n"].tolist()) == ([1, -3.25, np.inf], counts.tolist())
        assert received(None, weights) == {"shm": 3 * 2 + 8 + 8} and mine["rate"] == 1e-8


@pytest.mark.simulate(seeds=1)
async def test_any_mapping_can_be_published_and_a_rank_may_have_nothing():
    async with meshcore.open_node(), open_weights(2) as weights:
        await weights.publish(types.MappingProxyType({"n": 4}), version=np.int64(1), rank=0)
        await weights.publish({}, version=1, rank=1)
        assert await weights.pull_into({}) == 1
        await weights.pull_into(mine := {"n": 0})
        assert mine == {"n": 4}


def test_blocking_code_needs_no_torch(tmp_path):
    source = """
    import sys, numpy, meshcore
    from meshcore.weights import open_weights

    class Generator(meshcore.Actor):
        @meshcore.endpoint
        def load(self, weights):
            version = weights.blocking.pull_into(mine := {"w": numpy.zeros(2, "f4")})
            return version, mine["w"].tolist(), "torch" in sys.modules

    with meshcore.open_procs(1) as procs, open_weights() as weights:
        weights.publish({"w": numpy.arange(2.0)}, version=4, dtype="Float16")
        print(procs.spawn(Generator).call_one(Generator.load, weights), weights.latest())
    print("torch" in sys.modules)
    """
    assert run_program(tmp_path, source) == ("(4, [0.0, 1.0], False) 4\nFalse\n", "")


def test_a_snapshot_belongs_to_the_handles_node_whoever_publishes():
    with meshcore.open_procs(1) as procs, open_weights() as weights:
        with concurrent.futures.ThreadPoolExecutor(1) as threads:
            threads.submit(weights.publish, {"w": grid(4, 1)}, version=1).result()
        with meshcore.open_node():
            weights.publish({"w": grid(4, 2)}, version=2)
        puller = procs.spawn(Worker)
        for version in (1, 2):
            assert puller.call_one(Worker.run, pull, weights, version=version) == (
                version,
                {version},
            )
