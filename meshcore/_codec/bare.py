"""A message whose one value is a plain NumPy array, which is the commonest, needs no pickle.

For a small array, most of the time of pickling and unpickling goes in looking up one global.
Such a body is msgpack, whose first byte no pickle has.
"""

import pickle
from collections.abc import Sequence
from typing import Any

import msgspec

from meshcore._codec.arrays import large_array, plain_part, small_array
from meshcore._memory.kinds import Shape
from meshcore._protocol.frames import Bytes


class _Array(msgspec.Struct, array_like=True, gc=False):
    shape: Shape
    dtype: str
    items: memoryview | None  # unless they are the message's one part


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Array).decode

BARE = _encode(_Array((), "", None))[0]


def pack_bare(array: Any, large: int) -> tuple[bytes, Sequence[Any]]:
    if array.nbytes < large:
        return _encode((array.shape, array.dtype.char, pickle.PickleBuffer(array).raw())), ()
    return _encode((array.shape, array.dtype.char, None)), [plain_part(array)]


def unpack_bare(body: Bytes, buffers: Sequence[Any]) -> Any:
    array = _decode(body)
    if array.items is None:
        return large_array(array.shape, array.dtype, buffers[0])
    return small_array(array.shape, array.dtype, array.items)
