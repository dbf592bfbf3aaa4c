"""Where a `DTensor`'s local shard lies in the whole.

torch gives only a shard's first offset, which is not enough for the strided placement of FSDP2 over
tensor parallelism. So this follows the placements, from the mesh's first dimension to its last.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from meshcore.weights._boxes import Box


def boxes_of(dtensor: Any, local_shape: tuple[int, ...]) -> Iterator[tuple[Box, Box]]:
    """Each box in the whole, and where it is in the local tensor. Raises `BufferError`."""
    mesh, runs = dtensor.device_mesh, [[range(length)] for length in dtensor.shape]
    for at, count, placement in zip(
        mesh.get_coordinate(), mesh.shape, dtensor.placements, strict=True
    ):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            ways = int(getattr(placement, "split_factor", 1))
            parts = [_chunk(runs[placement.dim], ways, each) for each in range(ways)]
            runs[placement.dim] = [run for part in parts for run in _chunk(part, count, at)]
        elif not placement.is_replicate():
            raise BufferError(f"its placement {placement!r} is neither a Shard nor a Replicate")
    expected = tuple(sum(map(len, each)) for each in runs)
    if expected != local_shape and (all(expected) or all(local_shape)):
        raise BufferError(
            f"its shard has the shape {local_shape}, and its placements give {expected}; "
            "say where the shard lies with a Region"
        )
    placed = [
        zip(each, itertools.accumulate(map(len, each), initial=0), strict=False) for each in runs
    ]
    for corner in itertools.product(*placed):
        shape = [len(run) for run, _ in corner]
        offset, local = [run.start for run, _ in corner], [start for _, start in corner]
        yield Box.at(offset, shape), Box.at(local, shape)


def _chunk(runs: list[range], count: int, at: int) -> list[range]:
    """One of the parts that `torch.chunk` would cut these indices into, or else none."""
    size = -(-sum(map(len, runs)) // count)
    start, part = at * size, []
    for run in runs:
        if inside := run[max(start, 0) : max(start + size, 0)]:
            part.append(inside)
        start -= len(run)
    return part
