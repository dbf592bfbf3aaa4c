"""Trying UCX and CUDA with nothing but their own libraries, for `meshcore doctor`."""

import contextlib
import ctypes

from meshcore._base.errors import MeshError, TransferError, UsageError
from meshcore._native import cuda, ucx
from meshcore._native.ucx_library import rdma_cards

_NO_DRIVER = "GPU arrays need NVIDIA's driver; in a container, pass the GPUs through"


class Missing(MeshError):
    """An option is not installed. The text says how to get it."""


def describe_ucx() -> str:
    try:
        worker = ucx.Worker("lo", with_cuda=True)
    except UsageError as error:
        raise Missing(str(error)) from None
    with contextlib.closing(worker):
        gpu = "takes" if worker.takes_gpu_memory else "does not take"
        transports = ", ".join(worker.transports())
        cards = ", ".join(sorted(rdma_cards())) or "none"
        return (
            f"version {worker.version}, which {gpu} GPU memory\n"
            f"transports on loopback: {transports}; RDMA cards: {cards}"
        )


def describe_gpus() -> list[str]:
    try:
        version, found = cuda.driver_version(), cuda.devices()
    except TransferError as error:
        if isinstance(error.__cause__, OSError):
            raise Missing(f"{error}. {_NO_DRIVER}") from None
        if "NO_DEVICE" in str(error) or "STUB_LIBRARY" in str(error):
            raise Missing(f"{error}; check CUDA_VISIBLE_DEVICES") from None
        raise
    return [f"GPU {each.ordinal}, {each.describe()}, CUDA {version}" for each in found]


class GpuProbe:
    """Bytes on a GPU, for another process to map."""

    def __init__(self, ordinal: int, data: bytes) -> None:
        self._device, self._size = cuda.devices()[ordinal], len(data)
        self._address = self._device.allocate(len(data))
        _write(self._device, self._address, data)
        self.handle = self._device.export(self._address)

    def take(self) -> bytes:
        """Once the other has closed it."""
        data = _read(self._device, self._address, self._size)
        self._device.free(self._address)
        return data


def turn_over_on_gpu(ordinal: int, handle: bytes, size: int) -> None:
    device = cuda.devices()[ordinal]
    address = device.open(handle)
    _write(device, address, _read(device, address, size)[::-1])
    device.close(address)


def _read(device: cuda.Device, address: int, size: int) -> bytes:
    _copy(device, ctypes.addressof(buffer := ctypes.create_string_buffer(size)), address, size)
    return buffer.raw


def _write(device: cuda.Device, address: int, data: bytes) -> None:
    _copy(device, address, ctypes.addressof(buffer := ctypes.create_string_buffer(data)), len(data))
    del buffer


def _copy(device: cuda.Device, to: int, source: int, size: int) -> None:
    device.host_stream.copy([(to, source, size)])
    device.host_stream.record().synchronize()
