"""The CUDA driver. Every call that fails raises `TransferError` (G9)."""

import contextlib
import functools
import os
from collections.abc import Iterable
from typing import Any

from meshcore._base.errors import TransferError
from meshcore._native import address_of, ffi


@functools.cache
def _driver() -> Any:
    try:
        driver = ffi.dlopen("libcuda.so.1")
    except OSError as error:
        raise TransferError("this process cannot load the CUDA driver, libcuda.so.1") from error
    if (status := driver.cuInit(0)) == driver.CUDA_ERROR_NO_DEVICE:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        why = "" if visible is None else f", with CUDA_VISIBLE_DEVICES={visible!r}"
        raise TransferError(f"this process sees no GPU (CUDA_ERROR_NO_DEVICE){why}")
    _check(driver, "cuInit", status)
    return driver


def is_initialised() -> bool:
    """Whether anything in this process has started the driver. Asking does not."""
    try:
        driver = ffi.dlopen("libcuda.so.1", os.RTLD_NOW | os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ffi.new("int *")) == driver.CUDA_SUCCESS)


def _check(driver: Any, function: str, status: int) -> None:
    if status != driver.CUDA_SUCCESS:
        name = ffi.new("char **")
        known = driver.cuGetErrorName(status, name) == driver.CUDA_SUCCESS
        raise TransferError(f"{function} gave {ffi.string(name[0]).decode() if known else status}")


def _call(function: str, *args: object) -> None:
    driver = _driver()
    if status := getattr(driver, function)(*args):
        _check(driver, function, status)


def _get(ctype: str, function: str, *args: object) -> Any:
    """Call a function whose first parameter is its result."""
    result = ffi.new(f"{ctype} *")
    _call(function, result, *args)
    return result[0]


def _is_ready(function: str, handle: Any) -> bool:
    driver = _driver()
    if (status := getattr(driver, function)(handle)) == driver.CUDA_ERROR_NOT_READY:
        return False
    _check(driver, function, status)
    return True


class RelaxedCapture:
    """By default, allocating or waiting would spoil a graph that any other thread is capturing.

    This and `_Current` are around every call, for which generators would be slow.
    """

    __slots__ = ("_mode",)

    def __enter__(self) -> None:
        self._mode = ffi.new("CUstreamCaptureMode *", _driver().CU_STREAM_CAPTURE_MODE_RELAXED)
        _call("cuThreadExchangeStreamCaptureMode", self._mode)

    def __exit__(self, *_: object) -> None:
        _driver().cuThreadExchangeStreamCaptureMode(self._mode)


class _Current(RelaxedCapture):
    __slots__ = ("_context",)

    def __init__(self, context: Any) -> None:
        self._context = context

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            super().__enter__()
        except TransferError:
            _driver().cuCtxPopCurrent_v2(ffi.NULL)
            raise

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        _driver().cuCtxPopCurrent_v2(ffi.NULL)


class Device:
    """One GPU. `current` makes its primary context current, which most calls need.

    That is the context that torch and CuPy use. It is made on first use, and kept.
    """

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._handle = _get("CUdevice", "cuDeviceGet", ordinal)
        uuid = _get("CUuuid", "cuDeviceGetUuid_v2", self._handle)
        self.uuid = bytes(ffi.buffer(uuid.bytes))

    def describe(self) -> str:
        _call("cuDeviceGetName", name := ffi.new("char[256]"), len(name), self._handle)
        size = _get("size_t", "cuDeviceTotalMem_v2", self._handle)
        return f"{ffi.string(name).decode(errors='replace')} with {size / 2**30:.0f} GiB"

    @functools.cached_property
    def _context(self) -> Any:
        return _get("CUcontext", "cuDevicePrimaryCtxRetain", self._handle)

    @functools.cached_property
    def stream(self) -> "Stream":
        """For copies between GPUs. It never waits for other work, so a copy here starts at once."""
        return self._new_stream()

    @functools.cached_property
    def host_stream(self) -> "Stream":
        """The same for copies to and from the host, which take far longer."""
        return self._new_stream()

    def _new_stream(self) -> "Stream":
        """It is never destroyed, since a library may remember that it allocated on it."""
        with self.current():
            stream = _get("CUstream", "cuStreamCreate", _driver().CU_STREAM_NON_BLOCKING)
        return Stream(self, address_of(stream))

    def current(self) -> contextlib.AbstractContextManager[None]:
        return _Current(self._context)

    def allocate(self, size: int) -> int:
        with self.current():
            return int(_get("CUdeviceptr", "cuMemAlloc_v2", size))

    def free(self, address: int) -> None:
        """Blocks until the device is idle, and so does any other thread that queues work on it."""
        with self.current():
            _call("cuMemFree_v2", address)

    def free_bytes(self) -> int:
        with self.current():
            return int(_get("size_t", "cuMemGetInfo_v2", ffi.new("size_t *")))

    def allocation_around(self, address: int) -> tuple[int, int] | None:
        """The base and size of what a handle for `address` would name, if it can have one."""
        attribute = _driver().CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
        size = ffi.new("size_t *")
        with self.current():
            if not _get("uint64_t", "cuPointerGetAttribute", attribute, address):
                return None
            return _get("CUdeviceptr", "cuMemGetAddressRange_v2", size, address), size[0]

    def export(self, base: int) -> bytes:
        with self.current():
            handle = _get("CUipcMemHandle", "cuIpcGetMemHandle", base)
        return bytes(ffi.buffer(handle.reserved))

    def open(self, handle: bytes) -> int:
        """Map another process's allocation. Blocks, for longer the larger that is.

        It may be on any GPU that this one has peer access to, even one that is not visible.
        """
        struct = ffi.new("CUipcMemHandle *", [handle])
        flags = _driver().CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        with self.current():
            return int(_get("CUdeviceptr", "cuIpcOpenMemHandle_v2", struct[0], flags))

    def synchronize(self) -> None:
        """Blocks until every stream is idle."""
        with self.current():
            _call("cuCtxSynchronize")

    def close(self, address: int) -> None:
        """Blocks as `free` does."""
        with self.current():
            _call("cuIpcCloseMemHandle", address)


def driver_version() -> str:
    version = _get("int", "cuDriverGetVersion")
    return f"{version // 1000}.{version % 1000 // 10}"


@functools.cache
def devices() -> tuple[Device, ...]:
    """Those that this process can see, by ordinal."""
    return tuple(Device(ordinal) for ordinal in range(_get("int", "cuDeviceGetCount")))


class Stream:
    """Anyone's, by its handle. That of the legacy default stream is 0."""

    def __init__(self, device: Device, handle: int) -> None:
        self.device = device
        self.handle = handle
        self._stream = ffi.cast("CUstream", handle)

    def copy(self, copies: Iterable[tuple[int, int, int]]) -> None:
        """Each is to where, from where, and a size. Blocks if an address is in host memory."""
        driver = _driver()
        with self.device.current():
            for to, source, size in copies:
                if status := driver.cuMemcpyAsync(to, source, size, self._stream):
                    _check(driver, "cuMemcpyAsync", status)

    def record(self, event: "Event | None" = None) -> "Event":
        """An event that is done once what has been queued so far is."""
        event = event or Event.create(self.device)
        with self.device.current():
            _call("cuEventRecord", event.handle, self._stream)
        return event

    def wait_for(self, other: "Stream") -> None:
        """Have what is queued here from now on wait for what is queued there so far."""
        self.wait_until(other.record())

    def wait_until(self, event: "Event") -> None:
        with self.device.current():
            _call("cuStreamWaitEvent", self._stream, event.handle, 0)

    def is_idle(self) -> bool:
        with self.device.current():
            return _is_ready("cuStreamQuery", self._stream)

    def is_capturing(self) -> bool:
        """If so, anything that is done with it becomes part of a graph, or spoils that."""
        driver, capture = _driver(), ffi.new("CUstreamCaptureStatus *")
        with self.device.current():
            status = driver.cuStreamIsCapturing(self._stream, capture)
        if status == driver.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
            return True
        _check(driver, "cuStreamIsCapturing", status)
        return bool(capture[0] != driver.CU_STREAM_CAPTURE_STATUS_NONE)


class Event:
    """It is done until it is first recorded."""

    def __init__(self, device: Device, handle: Any) -> None:
        self.device = device
        self.handle = handle
        self._pid = os.getpid()

    @classmethod
    def create(cls, device: Device, *, interprocess: bool = False) -> "Event":
        driver = _driver()
        kind = driver.CU_EVENT_INTERPROCESS if interprocess else driver.CU_EVENT_BLOCKING_SYNC
        flags = kind | driver.CU_EVENT_DISABLE_TIMING
        with device.current():
            return cls(device, _get("CUevent", "cuEventCreate", flags))

    @classmethod
    def open(cls, device: Device, exported: bytes) -> "Event":
        """Another process's. Only ask `is_done` of it: a wait would outlast that process."""
        struct = ffi.new("CUipcEventHandle *", [exported])
        with device.current():
            return cls(device, _get("CUevent", "cuIpcOpenEventHandle", struct[0]))

    def export(self) -> bytes:
        with self.device.current():
            handle = _get("CUipcEventHandle", "cuIpcGetEventHandle", self.handle)
        return bytes(ffi.buffer(handle.reserved))

    def is_done(self) -> bool:
        with self.device.current():
            return _is_ready("cuEventQuery", self.handle)

    def synchronize(self) -> None:
        """Blocks."""
        with self.device.current():
            _call("cuEventSynchronize", self.handle)

    def close(self) -> None:
        handle, self.handle = self.handle, None
        if handle is not None:
            with self.device.current():
                _call("cuEventDestroy_v2", handle)

    def __del__(self) -> None:
        with contextlib.suppress(TransferError):  # it fails at exit
            if self._pid == os.getpid():  # a fork has no CUDA
                self.close()
