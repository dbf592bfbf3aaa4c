"""The smallest library of GPU arrays: enough to test on the driver alone, real or stand-in.

Like torch it has a current device and stream for each thread, and it shares allocations between
views. It calls the driver by ctypes, so it relies on none of meshcore's declarations of that.
"""

import contextlib
import ctypes
import functools
import os
import threading
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np

from meshcore._memory import kinds, libraries
from meshcore._native import dlpack

_CODES = {"i": 0, "u": 1, "f": 2}
_thread = threading.local()

# Once the stand-in is loaded, it is what the name libcuda.so.1 means in a process.
if "STANDIN_CUDA" in os.environ:
    ctypes.CDLL(os.environ["STANDIN_CUDA"])


@functools.cache
def driver():
    library = ctypes.CDLL(os.environ.get("STANDIN_CUDA", "libcuda.so.1"))
    if status := library.cuInit(0):
        raise RuntimeError(f"there is no GPU here (error {status})")
    return library


def call(function, *args):
    status = getattr(driver(), function)(*args)
    assert status == 0, f"{function} gave {status}"


def get(ctype, function, *args):
    call(function, byref(result := ctype()), *args)
    return result


def device_count():
    return get(ctypes.c_int, "cuDeviceGetCount").value


@contextlib.contextmanager
def on(device):
    call("cuCtxPushCurrent_v2", get(c_void_p, "cuDevicePrimaryCtxRetain", device))
    try:
        yield
    finally:
        get(c_void_p, "cuCtxPopCurrent_v2")


def current():
    return getattr(_thread, "context", (0, None))


def set_device(device):
    _thread.context = device, None


@contextlib.contextmanager
def using(device, stream=None):
    before = current()
    device = before[0] if device is None else device
    _thread.context = device, stream or (before[1] if device == before[0] else None)
    try:
        yield
    finally:
        _thread.context = before


class Stream:
    def __init__(self):
        self.device = current()[0]
        with on(self.device):
            self.handle = get(c_void_p, "cuStreamCreate", 1)

    def __del__(self):
        with on(self.device):
            call("cuStreamDestroy_v2", self.handle)


def _stream_on(device):
    here, stream = current()
    return stream.handle if stream and here == device else None


def keep_busy(seconds):
    """Queue work that takes this long on the current stream."""
    with on(device := current()[0]):
        sleep = ctypes.cast(ctypes.CDLL(None).usleep, c_void_p)
        call("cuLaunchHostFunc", _stream_on(device), sleep, c_void_p(int(seconds * 1e6)))


class _Allocation:
    address = None

    def __init__(self, size, managed):
        self.device = current()[0]
        function, flags = ("cuMemAllocManaged", [1]) if managed else ("cuMemAlloc_v2", [])
        with on(self.device):
            self.address = get(c_uint64, function, c_size_t(max(size, 1)), *flags)

    def __del__(self):
        if self.address:
            with on(self.device):
                call("cuMemFree_v2", self.address)


class _Ghost:
    """Lets NumPy work out shapes and strides for memory that it must never read."""

    def __init__(self, address, shape, dtype, strides=None):
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": tuple(shape),
            "strides": strides,
            "typestr": np.dtype(dtype).str,
        }


class Array:
    def __init__(self, ghost, device, owner):
        self._ghost = lambda: ghost  # out of sight of anything that prints attributes
        self.device, self._owner = device, owner
        for name in ("shape", "dtype", "strides", "itemsize", "nbytes"):
            setattr(self, name, getattr(ghost, name))
        self.address = ghost.ctypes.data

    def __getitem__(self, index):
        return Array(self._ghost()[index], self.device, self._owner)

    def transpose(self, axes):
        return Array(self._ghost().transpose(axes), self.device, self._owner)

    def __setitem__(self, index, source):
        self[index]._copy(self[index].address, self[index].strides, source.address, source.strides)

    def fill(self, byte):
        """Queued, not waited for."""
        with on(self.device):
            stream = _stream_on(self.device)
            call("cuMemsetD8Async", c_uint64(self.address), byte, c_size_t(self.nbytes), stream)
        return self

    def numpy(self):
        host = np.empty(self.shape, self.dtype)
        self._copy(host.ctypes.data, host.strides, self.address, self.strides, wait=True)
        return host

    def _copy(self, to, to_strides, source, strides, wait=False):
        shape, size = list(self.shape), self.itemsize
        while shape and to_strides[len(shape) - 1] == strides[len(shape) - 1] == size:
            size *= shape.pop()
        with on(self.device):
            stream = _stream_on(self.device)
            for index in np.ndindex(*shape) if self.nbytes else ():
                at = [sum(map(int.__mul__, index, each)) for each in (to_strides, strides)]
                ends = c_uint64(to + at[0]), c_uint64(source + at[1])
                call("cuMemcpyAsync", *ends, c_size_t(size), stream)
            if wait:
                call("cuStreamSynchronize", stream)

    def __dlpack__(self, *, stream):
        assert current()[0] == self.device  # as torch insists
        with on(self.device):
            event = get(c_void_p, "cuEventCreate", 2)
            call("cuEventRecord", event, _stream_on(self.device))
            call("cuStreamWaitEvent", c_void_p(stream), event, 0)
            call("cuEventDestroy_v2", event)
        dtype = _CODES[self.dtype.kind], self.itemsize * 8, 1
        strides = tuple(stride // self.itemsize for stride in self.strides)
        tensor = dlpack.Tensor(self.address, dlpack.on_gpu(self.device), dtype, self.shape, strides)
        return dlpack.Offer(tensor, self).__dlpack__()

    def __reduce__(self):
        return from_numpy, (self.numpy(),)


def empty(shape, dtype="u1", *, managed=False):
    memory = _Allocation(int(np.prod(shape)) * np.dtype(dtype).itemsize, managed)
    shape = (shape,) if isinstance(shape, int) else shape
    return Array(np.asarray(_Ghost(memory.address.value, shape, dtype)), memory.device, memory)


def from_numpy(host, **options):
    host, array = np.array(host, order="C"), empty(host.shape, host.dtype, **options)
    array._copy(array.address, array.strides, host.ctypes.data, host.strides, wait=True)
    return array


class _Kind(kinds.GpuKind):
    def accepts(self, value):
        return type(value) is Array

    def dtype(self, array):
        return str(array.dtype)

    def ordinal(self, array):
        return array.device

    def current(self):
        return current()

    def using(self, ordinal, stream=None):
        return using(ordinal, stream)

    def stream_handle(self):
        stream = _stream_on(current()[0])
        return stream.value if stream else 0

    def empty(self, dtype, shape):
        return empty(shape, dtype)

    def from_dlpack(self, offer):
        tensor = dlpack.read(capsule := offer.__dlpack__(max_version=(1, 0)))
        code, bits, _ = tensor.dtype
        dtype = np.dtype(f"{list(_CODES)[code]}{bits // 8}")
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides)
        ghost = np.asarray(_Ghost(tensor.address, tensor.shape, dtype, strides))
        return Array(ghost, tensor.device[1], capsule)


KIND = _Kind(f"{__name__}:KIND")
libraries.GPU_KINDS.append(KIND)
