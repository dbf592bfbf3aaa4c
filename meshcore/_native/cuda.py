"""The CUDA driver. Every call that fails raises `TransferError` (G9)."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from meshcore._base.errors import TransferError
from meshcore._native import address_of, ffi


@functools.cache
def _driver() -> Any:
    try:
        driver = ffi.dlopen("libcuda.so.1")
    except OSError as error:
        raise TransferError("this process cannot load the CUDA driver, libcuda.so.1") from error
    _check(driver, "cuInit", driver.cuInit(0))
    return driver


def _check(driver: Any, function: str, status: int) -> None:
    if status != driver.CUDA_SUCCESS:
        name = ffi.new("char **")
        known = driver.cuGetErrorName(status, name) == driver.CUDA_SUCCESS
        raise TransferError(f"{function} gave {ffi.string(name[0]).decode() if known else status}")


def _call(function: str, *args: object) -> None:
    driver = _driver()
    _check(driver, function, getattr(driver, function)(*args))


def _get(ctype: str, function: str, *args: object) -> Any:
    """Call a function whose first parameter is its result."""
    result = ffi.new(f"{ctype} *")
    _call(function, result, *args)
    return result[0]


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

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        # By default, some of these calls would spoil a graph that any thread is capturing.
        mode = ffi.new("CUstreamCaptureMode *", _driver().CU_STREAM_CAPTURE_MODE_RELAXED)
        _call("cuCtxPushCurrent_v2", self._context)
        _call("cuThreadExchangeStreamCaptureMode", mode)
        try:
            yield
        finally:
            _call("cuThreadExchangeStreamCaptureMode", mode)
            _get("CUcontext", "cuCtxPopCurrent_v2")

    def allocate(self, size: int) -> int:
        with self.current():
            return int(_get("CUdeviceptr", "cuMemAlloc_v2", size))

    def free(self, address: int) -> None:
        """Blocks until the device is idle."""
        with self.current():
            _call("cuMemFree_v2", address)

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
        """Map another process's allocation. Blocks, for longer the larger that is."""
        struct = ffi.new("CUipcMemHandle *", [handle])
        flags = _driver().CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        with self.current():
            return int(_get("CUdeviceptr", "cuIpcOpenMemHandle_v2", struct[0], flags))

    def synchronize(self) -> None:
        """Blocks until every stream is idle."""
        with self.current():
            _call("cuCtxSynchronize")

    def close(self, address: int) -> None:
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
    """A stream of meshcore's own, so that a copy waits only for the work that it must."""

    _stream: Any = None

    def __init__(self, device: Device) -> None:
        self.device = device
        with device.current():
            self._stream = _get("CUstream", "cuStreamCreate", _driver().CU_STREAM_NON_BLOCKING)
        self.handle = address_of(self._stream)

    def copy(self, to: int, source: int, size: int) -> None:
        """Blocks if either address is in host memory."""
        with self.device.current():
            _call("cuMemcpyAsync", to, source, size, self._stream)

    def is_idle(self) -> bool:
        driver = _driver()
        with self.device.current():
            status = driver.cuStreamQuery(self._stream)
        if status == driver.CUDA_ERROR_NOT_READY:
            return False
        _check(driver, "cuStreamQuery", status)
        return True

    def precede(self, other: int) -> None:
        """Have what is queued on that stream from now on wait for what this one has so far."""
        with self._mark() as event:
            _call("cuStreamWaitEvent", ffi.cast("CUstream", other), event, 0)

    def synchronize(self) -> None:
        """Blocks, asleep. `cuStreamSynchronize` would spin."""
        with self._mark() as event:
            _call("cuEventSynchronize", event)

    @contextlib.contextmanager
    def _mark(self) -> Iterator[Any]:
        flags = _driver().CU_EVENT_BLOCKING_SYNC | _driver().CU_EVENT_DISABLE_TIMING
        with self.device.current():
            event = _get("CUevent", "cuEventCreate", flags)
            try:
                _call("cuEventRecord", event, self._stream)
                yield event
            finally:
                _call("cuEventDestroy_v2", event)

    def __del__(self) -> None:
        if self._stream is not None:
            # It fails in a fork, or at exit.
            with contextlib.suppress(TransferError), self.device.current():
                _call("cuStreamDestroy_v2", self._stream)
