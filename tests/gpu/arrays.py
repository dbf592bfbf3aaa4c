"""The smallest library of GPU arrays: enough to test on the driver alone, real or stand-in.

Like torch and CuPy, it has a current device and stream for each thread, shares allocations between
views, and reuses memory in the order of the stream that it was allocated on. It calls the driver by
ctypes, so it relies on none of meshcore's declarations of that.
"""

import collections
import contextlib
import ctypes
import functools
import os
import sys
import threading
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np

from meshcore._memory import freeing, kinds, libraries
from meshcore._native import dlpack

_CODES = {"i": 0, "u": 1, "f": 2}
_thread = threading.local()
_semaphores = []  # a stream may come to one at any time
_cache = collections.defaultdict(list)  # by device, stream and size

# Once the stand-in is loaded, it is what the name libcuda.so.1 means in a process.
if "STANDIN_CUDA" in os.environ:
    ctypes.CDLL(os.environ["STANDIN_CUDA"])


@functools.cache
def driver():
    library = ctypes.CDLL(os.environ.get("STANDIN_CUDA", "libcuda.so.1"))
    if status := library.cuInit(0):
        raise RuntimeError(f"there is no GPU here (error {status})")
    return library


def is_standin():
    return hasattr(driver(), "standin_live")


def standin(name, *args):
    """Call one of the stand-in's own functions."""
    function = getattr(driver(), f"standin_{name}")
    function.restype = ctypes.c_long
    return function(*map(c_size_t, args))


def call(function, *args):
    status = getattr(driver(), function)(*args)
    if status == 2:
        raise MemoryError("the GPU is out of memory")
    assert status == 0, f"{function} gave {status}"


def get(ctype, function, *args):
    call(function, byref(result := ctype()), *args)
    return result


@functools.cache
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
        freeing.lasting_streams.add((self.device, self.handle.value))


@contextlib.contextmanager
def capturing():
    """As `torch.cuda.graph` does: on a stream of its own, and in the strictest mode."""
    stream = Stream()
    with using(None, stream), on(stream.device):
        call("cuStreamBeginCapture_v2", stream.handle, 0)
        try:
            yield
        finally:
            call("cuStreamEndCapture", stream.handle, byref(c_void_p()))


def _stream_on(device):
    here, stream = current()
    return stream.handle if stream and here == device else None


def _handle_on(device):
    stream = _stream_on(device)
    return stream.value if stream else 0


def keep_busy(seconds):
    """Queue work that takes this long on the current stream."""
    with on(device := current()[0]):
        sleep = ctypes.cast(ctypes.CDLL(None).usleep, c_void_p)
        call("cuLaunchHostFunc", _stream_on(device), sleep, c_void_p(int(seconds * 1e6)))


@contextlib.contextmanager
def held_up():
    """What is queued on the current stream from now on runs only after this block."""
    libc, semaphore = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.sem_init(semaphore, 0, 0)
    _semaphores.append(semaphore)
    with on(device := current()[0]):
        call(
            "cuLaunchHostFunc", _stream_on(device), ctypes.cast(libc.sem_wait, c_void_p), semaphore
        )
    try:
        yield
    finally:
        libc.sem_post(semaphore)


class _Allocation:
    """What a test allocates is freed at once, and what meshcore allocates is kept for reuse."""

    address = None

    def __init__(self, size, managed=False, stream=None):
        self.device, size = current()[0], max(size, 1)
        self._cached = None if stream is None else _cache[self.device, stream, size]
        function, flags = ("cuMemAllocManaged", [1]) if managed else ("cuMemAlloc_v2", [])
        if self._cached:
            self.address = self._cached.pop()
        else:
            with on(self.device):
                self.address = get(c_uint64, function, c_size_t(size), *flags)

    def __del__(self):
        if self.address and self._cached is not None:
            self._cached.append(self.address)
        elif self.address:
            _free(self.device, self.address)


def _free(device, address):
    with on(device):
        call("cuMemFree_v2", address)


def empty_cache():
    for (device, _, _), addresses in list(_cache.items()):
        while addresses:
            _free(device, addresses.pop())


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
        if source.dtype != self.dtype:  # by way of the host, having no kernels
            cast, to = np.array(source.numpy(), self.dtype), self[index]
            return to._copy(to.address, to.strides, cast.ctypes.data, cast.strides, wait=True)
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
        assert stream == -1
        dtype = _CODES[self.dtype.kind], self.itemsize * 8, 1
        strides = tuple(stride // self.itemsize for stride in self.strides)
        tensor = dlpack.Tensor(self.address, dlpack.on_gpu(self.device), dtype, self.shape, strides)
        return dlpack.Offer(tensor, self).__dlpack__()

    def __reduce__(self):
        return from_numpy, (self.numpy(),)


class Lazy(Array):
    """As a conjugate view is: its plain form has to be computed, on the current stream."""

    def __init__(self, array):
        super().__init__(array._ghost(), array.device, array._owner)


class Subclass(Lazy):
    """meshcore does not know it, so it is pickled by a download on the current stream."""


class Foreign:
    """As JAX's: it never changes, and has only DLPack and a namespace."""

    def __init__(self, array):
        self.array, self.dtype, self._stream = array, array.dtype, _stream_on(array.device)

    def __array_namespace__(self):
        return sys.modules[__name__]

    def __dlpack_device__(self):
        return dlpack.on_gpu(self.array.device)

    def __dlpack__(self, *, stream):
        with on(self.array.device), using(self.array.device):
            event = get(c_void_p, "cuEventCreate", 2)
            call("cuEventRecord", event, self._stream)
            call("cuStreamWaitEvent", c_void_p(stream), event, 0)
            call("cuEventDestroy_v2", event)
            return self.array.__dlpack__(stream=-1)


def from_dlpack(offer):
    return Foreign(KIND.from_dlpack(offer))


def empty(shape, dtype="u1", *, keep=lambda memory: memory, **options):
    memory = _Allocation(int(np.prod(shape)) * np.dtype(dtype).itemsize, **options)
    shape = (shape,) if isinstance(shape, int) else shape
    ghost = np.asarray(_Ghost(memory.address.value, shape, dtype))
    return Array(ghost, memory.device, keep(memory))


def from_numpy(host, **options):
    host, array = np.array(host, order="C"), empty(host.shape, host.dtype, **options)
    array._copy(array.address, array.strides, host.ctypes.data, host.strides, wait=True)
    return array


class _Kind(kinds.GpuKind):
    def accepts(self, value):
        return type(value) in (Array, Lazy)

    def address(self, array):
        return array.address

    def undress(self, value):
        if type(value) is Array:
            return value, None
        with using(value.device):
            (plain := self.empty_like(value))[...] = value
        return plain, None

    def dtype(self, array):
        return str(array.dtype)

    def ordinal(self, array):
        return array.device

    def current(self):
        if not driver.cache_info().currsize:
            return None
        return kinds.Context(current()[0], tuple(map(_handle_on, range(device_count()))))

    def on_device(self, ordinal):
        return using(ordinal)

    def empty_like(self, array):
        return empty(array.shape, array.dtype, stream=_handle_on(array.device))

    def allocate(self, consumer, outlines):
        options = {"stream": consumer.device.stream.handle, "keep": consumer.keep}
        return [empty(shape, dtype, **options) for dtype, shape in outlines]

    def from_dlpack(self, offer):
        tensor = dlpack.read(capsule := offer.__dlpack__(max_version=(1, 0)))
        code, bits, _ = tensor.dtype
        dtype = np.dtype(f"{list(_CODES)[code]}{bits // 8}")
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides)
        ghost = np.asarray(_Ghost(tensor.address, tensor.shape, dtype, strides))
        return Array(ghost, tensor.device[1], capsule)


KIND = _Kind(f"{__name__}:KIND")
libraries.GPU_KINDS.append(KIND)
