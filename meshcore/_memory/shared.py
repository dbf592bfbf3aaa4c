"""`shared_empty`: arrays that a borrower on the same host can map."""

import math
import operator
import weakref
from collections.abc import Iterable
from typing import Any, SupportsIndex

from meshcore._base.errors import InvalidType, InvalidValue, TransferError
from meshcore._base.system import require_linux
from meshcore._memory.copier import BLOCKING
from meshcore._memory.mappings import Segment
from meshcore._memory.regions import Region

MAX_SIZE = 1 << 46

_segments: weakref.WeakValueDictionary[int, Segment] = weakref.WeakValueDictionary()


def shared_empty(shape: SupportsIndex | Iterable[SupportsIndex], dtype: Any = float) -> Any:
    """A NumPy array that processes on this host can borrow with no copy. See `lend`.

    So can its views, and `torch.from_numpy` of it. It needs no node, and lives while it is
    referenced, here or by a borrower. Until then it takes one file descriptor.
    """
    import numpy

    require_linux()
    try:
        lengths = shape if isinstance(shape, Iterable) else [shape]
        shape, dtype = tuple(map(operator.index, lengths)), numpy.dtype(dtype)
    except TypeError as error:
        raise InvalidType(f"shared_empty takes a shape and a NumPy dtype: {error}") from None
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject:
        raise InvalidValue(f"items of dtype {dtype} are pointers, which cannot be shared")
    if size > MAX_SIZE:
        raise InvalidValue(f"{size} bytes is past the limit of {MAX_SIZE} for a shared array")
    if min(shape, default=0) < 0 or len(shape) > 32:
        raise InvalidValue(f"no shared array can have the shape {shape}")
    try:
        segment = Segment(BLOCKING, max(size, 1))
    except OSError as error:
        raise TransferError(f"no shared memory for {size} bytes: {error.strerror}") from None
    _segments[segment.address] = segment
    return numpy.ndarray(shape, dtype, Region(segment.address, segment.size, segment).view())


def segment_around(address: int) -> Segment | None:
    for reference in _segments.valuerefs():
        if (segment := reference()) and segment.address <= address < segment.address + segment.size:
            return segment
    return None
