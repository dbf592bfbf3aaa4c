"""Values with large parts, and a strict way to compare them."""

import collections
import dataclasses

import numpy as np

MB = 1 << 20


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, dtype="u1")


@dataclasses.dataclass
class Box:
    content: object


def everything():
    import pyarrow as pa  # here, since a machine that runs the GPU tests need not have it

    grid = np.arange(600_000, dtype="f8").reshape(100, 60, 100)
    records = np.zeros(50_000, [("id", ">i4"), ("name", "U3"), ("xy", "f4", 2)])
    records["id"], records["name"] = np.arange(50_000), "é"
    frozen = grid.copy()
    frozen.flags.writeable = False
    table = pa.table(
        {"n": np.arange(100_000), "s": [f"{n}" if n % 7 else None for n in range(100_000)]}
    )
    return {
        "plain": grid,
        "fortran": np.asfortranarray(grid),
        "permuted": grid.transpose(1, 2, 0),
        "strided": grid[::-2, 1:, ::3],
        "long rows": noise(6 * MB).reshape(2, -1)[:, ::2],
        "broadcast": np.broadcast_to(np.arange(1000), (200, 1000)),
        "read-only": frozen,
        "small and read-only": frozen[0, 0],
        "empty": np.empty((0, 5)),
        "one huge item": np.array(b"x" * 2 * MB),
        "structured": records,
        "recarray": records.view(np.recarray),
        "times": np.arange(100_000).astype("M8[s]"),
        "objects": np.array([b"x" * MB, None], dtype=object),
        "masked": np.ma.masked_less(grid, 10),
        "many small": [np.full(1000, n) for n in range(300)],
        "bytes": noise(3 * MB + 1).tobytes(),
        "bytearray": bytearray(noise(MB + 3)),
        "text": "é" * MB,
        "arrow": [table, table.slice(5, 50_000), table["s"], table.to_batches()[0]],
        "nested": Box(collections.OrderedDict(deep=[(noise(MB), "tail")])),
    }


def assert_same(got, sent, where="the value"):
    assert type(got) is type(sent), where
    if isinstance(sent, np.ndarray):
        assert (got.shape, got.dtype) == (sent.shape, sent.dtype), where
        assert got.flags.writeable and np.array_equal(got, sent), where
        assert got.flags.f_contiguous or not sent.flags.f_contiguous, where
    elif isinstance(sent, Box):
        assert_same(got.content, sent.content, where)
    elif isinstance(sent, dict):
        assert list(got) == list(sent), where
        for key in sent:
            assert_same(got[key], sent[key], key)
    elif isinstance(sent, list | tuple):
        for ours, theirs in zip(got, sent, strict=True):
            assert_same(ours, theirs, where)
    else:
        is_equal = got == sent  # or pytest would try to show how megabytes differ
        assert is_equal, where
