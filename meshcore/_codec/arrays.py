"""Pickling an array as its description, and its items as one dense block."""

import ctypes
import pickle
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import msgspec

from meshcore._codec.extraction import BufferExtractor
from meshcore._codec.pickler import reduce_swapped
from meshcore._memory.kinds import Dress, HostKind, Kind, Shape
from meshcore._memory.libraries import BYTES, NUMPY, TORCH, TORCH_CUDA, kind_of
from meshcore._memory.parts import HostForm, Part
from meshcore._memory.regions import Region


class _Later(msgspec.Struct, frozen=True, eq=False):
    """Something that is pickled once, however many arrays are made of it."""

    reduced: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduced


def reduce_array(value: Any, extractor: BufferExtractor, seen: dict[Hashable, Any]) -> Any:
    """Like `value.__reduce__()`, or `None` if it is no array that we know."""
    if is_plain_array(value):
        return _reduce_plain(value, extractor)
    kind = kind_of(value)
    if kind is None:
        return None
    is_extracted = not isinstance(kind, HostKind) or extractor.wants(value.nbytes)
    if kind is NUMPY and not is_extracted:
        swapped = reduce_swapped(value)  # by protocol 5, one that is read-only would arrive so
        return value.__reduce__() if swapped is NotImplemented else swapped
    if kind is TORCH_CUDA and _is_plain_and_unseen(value, seen):
        return extractor.reduce(Part.of_array(kind, value, value))
    if kind is TORCH and _is_plain_and_unseen(value, seen):
        return _reduce_plain_tensor(value, extractor if is_extracted else None)
    array, dress = kind.undress(value)
    identity, axes = kind.identity(array), _dense_order(kind, array)
    block, _ = seen.get(identity, (None, None))
    if block is None and kind in (TORCH, TORCH_CUDA):
        block = _plain_twin(array, seen)
    if block is None:
        block = _block(kind, kind.permute(array, axes), is_extracted, value)
        if identity is not None:
            seen[identity] = block, array  # which may be a temporary, whose address must stay taken
    back = sorted(range(len(axes)), key=axes.__getitem__)
    return _restore, (kind, block, back, dress), kind.attributes(value), None, None, _set_attributes


def is_plain_array(value: Any) -> bool:
    """Whether it is NumPy's, of numbers, and all said by its shape, one letter and its bytes."""
    if type(value) is not getattr(sys.modules.get("numpy"), "ndarray", None):
        return False
    dtype = value.dtype
    return bool(dtype.isbuiltin == 1 and dtype.kind in "biufc" and value.flags.c_contiguous)


def _reduce_plain(array: Any, extractor: BufferExtractor) -> Any:
    """NumPy's own pickle names three globals and a dtype, which takes longer than the items."""
    if extractor.wants(array.nbytes):
        return large_array, (array.shape, array.dtype.char, extractor.extract(plain_part(array)))
    return small_array, (array.shape, array.dtype.char, array.tobytes())


def plain_part(array: Any) -> Part:
    return Part(BYTES, pickle.PickleBuffer(array).raw(), array.nbytes, HostForm.VIEW, array)


def small_array(shape: Shape, dtype: str, items: bytes | memoryview) -> Any:
    import numpy

    return numpy.ndarray(shape, dtype, items).copy()


def large_array(shape: Shape, dtype: str, items: memoryview) -> Any:
    import numpy

    return numpy.ndarray(shape, dtype, items)


def _is_plain_and_unseen(tensor: Any, seen: dict[Hashable, Any]) -> bool:
    """Of the commonest sort, as in a state dict, which takes far fewer calls into torch."""
    is_plain = type(tensor) is sys.modules["torch"].Tensor and not tensor.requires_grad
    if not is_plain or vars(tensor) or tensor.is_conj() or tensor.is_neg():
        return False
    if not (address := tensor.data_ptr()) or address in seen or not tensor.is_contiguous():
        return False
    seen[address] = tensor  # thousands of whole identities would bring on a full collection
    return True


def _reduce_plain_tensor(tensor: Any, extractor: BufferExtractor | None) -> Any:
    address, size, shape = tensor.data_ptr(), tensor.nbytes, tuple(tensor.shape)
    if extractor is None:
        return small_tensor, (shape, tensor.dtype, ctypes.string_at(address, size))
    part = Part(BYTES, Region(address, size, tensor).view(), size, HostForm.VIEW, tensor)
    return large_tensor, (shape, tensor.dtype, extractor.extract(part))


def _plain_twin(array: Any, seen: dict[Hashable, Any]) -> Any:
    """A tensor with the same identity that has gone by the short way. Later ones will not."""
    first = seen.setdefault(TORCH.address(array), None)
    return first if first is not None and TORCH.identity(first) == TORCH.identity(array) else None


def small_tensor(shape: Shape, dtype: object, items: bytes) -> Any:
    torch = sys.modules["torch"]  # which unpickling the dtype has imported
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if type(tensor) is not torch.Tensor:  # a mode has made it, perhaps with no memory
        return torch.frombuffer(bytearray(items), dtype=dtype).view(shape).clone()
    ctypes.memmove(tensor.data_ptr(), items, len(items))
    return tensor


def large_tensor(shape: Shape, dtype: object, items: memoryview) -> Any:
    return sys.modules["torch"].frombuffer(items, dtype=dtype).view(shape).data


def _dense_order(kind: Kind, array: Any) -> list[int]:
    """The order of axes in which `array` is dense, as a Fortran one is backwards. Or else C's."""
    axes = list(range(len(array.shape)))
    if kind.is_dense(array):
        return axes
    strides = kind.strides(array)
    by_stride = sorted(axes, key=lambda axis: -strides[axis])
    return by_stride if kind.is_dense(kind.permute(array, by_stride)) else axes


def _block(kind: Kind, array: Any, is_extracted: bool, origin: object) -> object:
    if not isinstance(kind, HostKind):
        return Part.of_array(kind, array, origin)
    dtype, shape = kind.dtype(array), tuple(array.shape)
    if is_extracted:
        return _Later((_view, (kind, Part.of_array(kind, array, origin), dtype, shape)))
    items = bytearray(array.nbytes)
    kind.assign(kind.view(memoryview(items), dtype, shape), array)
    return _Later((_clone, (kind, items, dtype, shape)))


def _view(kind: HostKind, memory: memoryview, dtype: Any, shape: Shape) -> Any:
    return kind.view(memory, dtype, shape)


def _clone(kind: HostKind, items: bytearray, dtype: Any, shape: Shape) -> Any:
    return kind.view(memoryview(items), dtype, shape).clone()


def _restore(kind: Kind, block: Any, axes: Sequence[int], dress: Dress) -> Any:
    array = kind.permute(block, axes)
    return dress(array) if dress else array


def _set_attributes(array: object, attributes: dict[str, object]) -> None:
    vars(array).update(attributes)
