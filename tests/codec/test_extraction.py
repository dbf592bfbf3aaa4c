import pickle
import struct
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from meshcore._codec.extraction import LARGE
from meshcore._codec.values import Codec
from meshcore._memory.copier import BLOCKING, finish
from meshcore._memory.parts import Staging
from meshcore._memory.pool import Pool
from meshcore._memory.unloading import unload_here
from tests.bulk.samples import assert_same


class FreshMemory(Pool):
    def _take_back(self):
        pass  # that needs a clock


def round_trip(values):
    codec, pool = Codec(), FreshMemory(BLOCKING, 0, id)
    payload = codec.pack(values)
    staging = Staging(pool, BLOCKING, {}, shared=False)
    staged = staging.add(payload.parts)
    finish(staging.finish())
    assert len(payload.body) < 2 * LARGE
    return codec.unpack(payload.body, len(values), (), unload_here(staged, BLOCKING, {}))


SIZES = st.sampled_from([0, 3, 65_530, 65_535, 65_536, 100_000, LARGE - 1, LARGE, 300_000])
# Strings that end as if they were announcing the next one, or begin like a frame.
ENDS = st.builds(
    lambda opcode, size: opcode + struct.pack("<I", size),
    st.sampled_from([pickle.BINBYTES, pickle.BINUNICODE, pickle.FRAME, pickle.PROTO]),
    SIZES,
)
STRINGS = st.builds(
    lambda kind, size, end: kind((end + b"." * size + end)[-size:] if size else b""),
    st.sampled_from([bytes, bytearray, lambda data: data.decode("latin-1")]),
    SIZES,
    ENDS,
)
LEAVES = STRINGS | st.integers() | SIZES.map(lambda size: np.arange(size, dtype="i1"))


@settings(max_examples=300)
@given(st.lists(st.recursive(LEAVES, st.lists, max_leaves=8), min_size=1, max_size=3))
def test_any_mix_of_long_and_short_strings_is_taken_apart_and_put_together(values):
    got = round_trip([*values, values[0]])
    assert_same(got[:-1], values)
    assert got[-1] is got[0] or isinstance(values[0], int)


def test_a_frame_that_happens_to_end_like_an_announcement_is_left_alone():
    for size in range(65_536, 65_560):
        (number,) = struct.unpack(">d", b"@@@" + pickle.BINBYTES + struct.pack("<I", size))
        values = [bytes(LARGE), [number] * 30_000]
        assert_same(round_trip(values), values)


@pytest.mark.slow
@settings(max_examples=200)
@given(
    st.data(), hnp.scalar_dtypes() | hnp.array_dtypes(), hnp.array_shapes(min_dims=0, min_side=0)
)
def test_any_view_of_any_array_keeps_its_items(data, dtype, shape):
    rows = 3 * LARGE // max(dtype.itemsize * int(np.prod(shape)), 1)
    base = np.zeros((rows, *shape), dtype)
    base.reshape(-1).view("u1")[:] = np.random.default_rng(0).integers(0, 2, base.nbytes)
    view = base[(slice(None, None, data.draw(st.sampled_from([1, -1]))), ...)]
    view = view.transpose(data.draw(st.permutations(range(view.ndim))))
    view = view[(*(data.draw(st.slices(length)) for length in view.shape[1:2]), ...)]
    (got,) = round_trip([view])
    assert got.shape == view.shape and got.astype(view.dtype).tobytes() == view.tobytes()


def test_a_large_string_is_not_copied_by_packing():
    data = bytes(LARGE)
    (part,) = Codec().pack([{"key": [data]}]).parts
    assert part.array.obj is data


@pytest.mark.parametrize("is_alone", [True, False])
@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", "f4", "g", "c16", ">i4", "M8[s]"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (40, 50), (LARGE - 1,), (2, LARGE)])
def test_a_dense_array_arrives_as_its_receivers_own(shape, dtype, is_alone):
    array = (np.arange(np.prod(shape, dtype=int)) % 7).astype(dtype).reshape(shape)
    array.flags.writeable = False
    got = round_trip([array] if is_alone else [array, None])[0]
    assert (type(got), got.shape, got.dtype) == (np.ndarray, shape, array.dtype)
    assert np.array_equal(got, array) and not np.shares_memory(got, array)
    assert got.flags.writeable and got.flags.aligned


@pytest.mark.parametrize("others", [[], [None]])
def test_an_array_that_stayed_in_the_pickle_can_be_resized(others):
    got = round_trip([np.arange(5000), *others])[0]
    got.resize(7, refcheck=False)
    assert got.tolist() == list(range(7))


def test_a_codec_keeps_nothing_of_an_array_that_it_has_packed():
    codec, array = Codec(), np.zeros(LARGE)
    alive = weakref.ref(array)
    assert codec.pack([{"key": array}]).parts
    del array
    assert alive() is None
