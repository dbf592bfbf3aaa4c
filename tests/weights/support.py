"""What the tests of weights share. Every item of a version is that version's number."""

import numpy as np

from meshcore.weights import Region
from tests.support import rank

MB = 1 << 20


def half(whole, axis, at, fill=None):
    """One of two shards of `whole`, as a copy."""
    middle = whole.shape[axis] // 2
    offset = [middle * at * (each == axis) for each in range(whole.ndim)]
    part = np.split(whole, [middle], axis)[at].copy()
    return Region(part if fill is None else np.full_like(part, fill), offset, whole.shape)


def grid(megabytes, fill=0):
    return np.full((megabytes * 256, 1024), fill, "f4")


async def publish_rows(_, weights, version, megabytes=4, **options):
    """As one of two ranks."""
    arrays = {"w": half(grid(megabytes, version), 0, rank())}
    await weights.publish(arrays, version=version, rank=rank(), **options)


async def pull(worker, weights, megabytes=4, columns=None, **options):
    """Into an array that the worker keeps. It gives the version, and the items that it then has."""
    if not worker.log:
        whole = grid(megabytes, -1)
        worker.log.append(whole if columns is None else half(whole, 1, columns))
    version = await weights.pull_into({"w": worker.log[0]}, **options)
    return version, items(worker)


def items(worker):
    array = getattr(worker.log[0], "array", worker.log[0])
    return {float(array.min()), float(array.max())}


def statistics(_, weights):
    return weights.statistics()


def received(_, weights):
    return {path: size for path, size in weights.statistics().bytes_by_path.items() if size}
