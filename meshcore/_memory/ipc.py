"""GPU memory that other processes on this machine can map, by CUDA IPC."""

import functools
import os
import weakref
from collections.abc import Callable

import msgspec

from meshcore._base.errors import TransferError
from meshcore._memory.copier import Copier
from meshcore._native.cuda import Device, devices


class IpcName(msgspec.Struct, frozen=True, array_like=True, tag=1):
    key: bytes  # never used again, unlike an address or a handle
    namespace: int  # of pids, in which the exporter will watch for the importer's exit
    uuid: bytes  # ordinals depend on CUDA_VISIBLE_DEVICES
    handle: bytes

    def find_device(self) -> Device | None:
        """The GPU that it is on, if this process can map it."""
        if self.namespace != _namespace():
            return None
        try:
            return next((each for each in devices() if each.uuid == self.uuid), None)
        except TransferError:
            return None


def _namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


# A process cannot open its own handles.
_exports: weakref.WeakValueDictionary[bytes, "Export"] = weakref.WeakValueDictionary()


class Export:
    """A whole allocation. It must be kept until every importer has closed it or exited (G11)."""

    def __init__(self, device: Device, address: int, size: int, owner: object = None) -> None:
        self.device = device
        self.address = address
        self.size = size
        self.owner = owner
        self.name = IpcName(os.urandom(12), _namespace(), device.uuid, device.export(address))
        _exports[self.name.key] = self


def allocate(copier: Copier, device: Device, size: int) -> Export:
    """Blocks."""
    address = device.allocate(size)
    return Export(device, address, size, _Undo(copier, functools.partial(device.free, address)))


class Import:
    """Another process's export, which is closed once nothing refers to this."""

    def __init__(
        self, copier: Copier, name: IpcName, on_closed: Callable[[], object], *, is_lent: bool
    ) -> None:
        """If it `is_lent`, the user's own kernels may touch it, on any stream."""
        self._copier = copier
        self._name = name
        self._own: Export | None = None
        self._opens: list[tuple[Device, int]] = []
        # One finalizer does both, since a collection would run two in any order (G11).
        self._undo = _Undo(copier, functools.partial(_close, self._opens, is_lent, on_closed))

    async def open(self, device: Device) -> int:
        """Its address for `device`, which raises `TransferError` if that cannot reach it."""
        if own := _exports.get(self._name.key):
            self._own = own
            return own.address
        if device not in dict(self._opens):
            await self._copier.run_blocking(functools.partial(self._open, device))
        return dict(self._opens)[device]

    def _open(self, device: Device) -> None:
        # Two tasks may get here. The driver counts opens, and each has its close.
        self._opens.append((device, device.open(self._name.handle)))


def _close(opens: list[tuple[Device, int]], is_lent: bool, on_closed: Callable[[], object]) -> None:
    """After an error it is still mapped, so its owner must not hear otherwise (G11)."""
    for device, address in opens:
        if is_lent:
            device.synchronize()
        device.close(address)
    on_closed()


class _Undo:
    def __init__(self, copier: Copier, undo: Callable[[], object]) -> None:
        self._copier = copier
        self._undo = undo
        self._pid = os.getpid()

    def __del__(self) -> None:
        if self._pid == os.getpid():  # a fork has no CUDA
            self._copier.dispose(vars(self).pop("_undo"))
