"""Taking and giving GPU memory by DLPack, which torch and CuPy both speak."""

import ctypes
import weakref
from typing import Any

import msgspec

from meshcore._native import address_of, ffi, libc

_CAPSULES = {b"dltensor": "DLManagedTensor *", b"dltensor_versioned": "DLManagedTensorVersioned *"}

# By ctypes, since these need the GIL and cffi lets go of it.
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(msgspec.Struct, frozen=True):
    """What a capsule says. `strides` count items, and are `None` for C order."""

    address: int
    device: tuple[int, int]  # its type and ordinal
    dtype: tuple[int, int, int]  # code, bits and lanes
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None


def _inside(capsule: object) -> Any:
    name = _name_of(capsule)
    return ffi.cast(_CAPSULES[name], _pointer_in(capsule, name)).dl_tensor


def read(capsule: object) -> Tensor:
    """The capsule is not consumed, so the memory lasts as long as it does."""
    tensor = _inside(capsule)
    return Tensor(
        address_of(tensor.data) + tensor.byte_offset,
        (tensor.device.device_type, tensor.device.device_id),
        (tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes),
        tuple(tensor.shape[axis] for axis in range(tensor.ndim)),
        tuple(tensor.strides[axis] for axis in range(tensor.ndim)) if tensor.strides else None,
    )


def on_gpu(ordinal: int) -> tuple[int, int]:
    return libc.kDLCUDA, ordinal


class Offer:
    """What a library's `from_dlpack` takes. `owner` lives as long as the array that it makes.

    A deleter written in Python crashes if it runs while an exception is unwinding. So this lets
    NumPy make the capsule, with its own deleter, and then overwrites what the capsule describes.
    """

    def __init__(self, tensor: Tensor, owner: object) -> None:
        self._tensor = tensor
        self._owner = owner

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.device

    def __dlpack__(self, *, max_version: tuple[int, int] | None = None, **_: object) -> object:
        """The memory is ready, so there is nothing for the consumer's stream to wait for."""
        import numpy

        tensor, carrier = self._tensor, numpy.empty(1)
        options: dict[str, Any] = {"max_version": max_version} if max_version else {}
        capsule = carrier.__dlpack__(**options)
        shape = ffi.new("int64_t[]", tensor.shape)
        strides = ffi.NULL if tensor.strides is None else ffi.new("int64_t[]", tensor.strides)
        inside = _inside(capsule)
        inside.data, inside.byte_offset = ffi.cast("void *", tensor.address), 0
        inside.device, inside.dtype = tensor.device, tensor.dtype
        inside.ndim, inside.shape, inside.strides = len(tensor.shape), shape, strides
        weakref.finalize(carrier, len, (self._owner, shape, strides)).atexit = False
        return capsule
