"""GPU memory that other processes on this machine can map, by CUDA IPC."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable

import msgspec

from meshcore._base.errors import TransferError
from meshcore._memory import freeing
from meshcore._memory.copier import Copier, Disposal
from meshcore._native.cuda import Device, Event, devices


class IpcName(msgspec.Struct, frozen=True, array_like=True, tag=1):
    key: bytes  # never used again, unlike an address or a handle
    namespace: int  # of pids, in which the exporter will watch for the importer's exit
    uuid: bytes  # ordinals depend on CUDA_VISIBLE_DEVICES
    handle: bytes
    event: bytes | None

    def find_device(self) -> Device | None:
        """The GPU that it is on, if this process sees that. It may be opened for another too."""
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

    failure = ""  # why `written` will never be done

    def __init__(
        self, device: Device, address: int, size: int, owner: object, written: Event | None = None
    ) -> None:
        self.device = device
        self.address = address
        self.size = size
        self.owner = owner
        self.written = written
        handles = device.export(address), written.export() if written else None
        self.name = IpcName(os.urandom(12), _namespace(), device.uuid, *handles)
        _exports[self.name.key] = self


def allocate(copier: Copier, device: Device, size: int, on_freed: Callable[[], object]) -> Export:
    """With an event that says when it has been written. Blocks."""

    def free() -> None:
        freeing.free(device, address)
        on_freed()

    address = device.allocate(size)
    owner = Disposal(copier, free)
    return Export(device, address, size, owner, Event.create(device, interprocess=True))


class _Opened:
    """What an `Import` has to close."""

    def __init__(self, on_closed: Callable[[], object]) -> None:
        self.addresses: list[tuple[Device, int]] = []
        self.events: list[Event] = []
        self.is_exposed = False
        self._on_closed = on_closed

    def close(self) -> None:
        """After an error it is still mapped, so its owner must not hear otherwise (G11)."""
        for event in self.events:
            event.close()
        for device, address in self.addresses:
            if self.is_exposed:
                device.synchronize()
            freeing.unmap(device, address)
        self._on_closed()


class Import:
    """Another process's export, which is closed once nothing refers to this."""

    def __init__(self, copier: Copier, name: IpcName, on_closed: Callable[[], object]) -> None:
        self._copier = copier
        self._name = name
        self._own = _exports.get(name.key)
        self._opened = _Opened(on_closed)
        self._addresses: dict[Device, int] = {}
        # One finalizer does it all, since a collection would run several in any order (G11).
        self._disposal = Disposal(copier, self._opened.close)

    async def open(self, device: Device) -> int | None:
        """Its address for `device`, unless that cannot reach it."""
        if self._own is not None:
            return self._own.address
        if device not in self._addresses and self._name.namespace == _namespace():
            with contextlib.suppress(TransferError):
                await self._copier.run_blocking(functools.partial(self._open, device))
        return self._addresses.get(device)

    def is_written(self) -> bool:
        """Whether the exporter's GPU has finished writing to it, once it is open."""
        event = self._own.written if self._own else self._opened.events[0]
        return event is None or event.is_done()

    def expose(self) -> None:
        """The user's own kernels may touch it from now on, on any stream."""
        self._opened.is_exposed = True

    def _open(self, device: Device) -> None:
        # Two tasks may get here. The driver counts opens, and each has its close.
        opened, name = self._opened, self._name
        opened.addresses.append((device, address := device.open(name.handle)))
        if name.event is not None and not opened.events:
            opened.events.append(Event.open(device, name.event))
        self._addresses[device] = address
