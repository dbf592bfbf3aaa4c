"""Cutting an array of any strides into pieces of a bounded size, in C order."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

PIECE = 32 << 20  # the most memory that a copy takes besides its two ends


class Piece(msgspec.Struct, frozen=True):
    indices: tuple[int | slice, ...]  # to be applied in turn
    start: int  # these two are in bytes, as if the array were dense
    size: int


def pieces(shape: Sequence[int], itemsize: int, most: int = PIECE) -> Iterator[Piece]:
    """None is empty, and none is larger than `most` unless it is one item."""
    size = math.prod(shape) * itemsize
    if size <= most or not shape:
        if size:
            yield Piece((), 0, size)
        return
    length, row = shape[0], size // shape[0]
    if row <= most or len(shape) == 1:
        for at in range(0, length, step := most // row or 1):
            yield Piece((slice(at, at + step),), at * row, min(step, length - at) * row)
        return
    for at in range(length):
        for inner in pieces(shape[1:], itemsize, most):
            yield Piece((at, *inner.indices), at * row + inner.start, inner.size)


def cut(array: Any, piece: Piece) -> Any:
    for index in piece.indices:
        array = array[index]
    return array
