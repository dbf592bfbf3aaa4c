"""A publisher's copy of its arrays: one flat buffer for each device, on loan while it lasts.

A buffer serves one version after another, since its first use is the slow one, both here and for
each process that maps it.
"""

import functools
from collections.abc import Hashable
from typing import Any

import anyio
import msgspec

from meshcore import Loan, MeshError, lend, shared_empty
from meshcore._base.errors import InvalidValue
from meshcore._lowlevel import Device
from meshcore._memory import freeing
from meshcore._memory.copier import Copier, Disposal
from meshcore._memory.copying import failing
from meshcore._memory.gpu import region_of
from meshcore._memory.libraries import RawArray
from meshcore._memory.regions import Region as Memory
from meshcore.weights._copying import Copy, Copying
from meshcore.weights._dtypes import cast_size, is_floating
from meshcore.weights._layouts import Layout, Shard
from meshcore.weights._values import Local

_ALIGNMENT = 256  # as a GPU's kernels like it


class Packing:
    """Where each array goes in a snapshot. Tied weights go to one place."""

    def __init__(self, locals: list[Local], dtype: str | None) -> None:
        self.sizes: dict[Device | None, int] = {None: 0}
        self.to_copy: list[tuple[Local, Shard]] = []
        self._starts: dict[Hashable, int] = {}
        self.layout = Layout.of([self._place(each, _cast(each, dtype)) for each in locals])

    def _place(self, local: Local, shard: Shard) -> Shard:
        if not shard.nbytes:
            return shard
        device, identity = region_of(local.kind, local.array).device, local.identity
        start = self._starts.get(identity, end := self.sizes.setdefault(device, 0))
        shard = msgspec.structs.replace(shard, buffer=list(self.sizes).index(device), start=start)
        if identity not in self._starts:
            self._starts[identity] = start
            self.sizes[device] = end - (-shard.nbytes // _ALIGNMENT) * _ALIGNMENT
            self.to_copy.append((local, shard))
        return shard


def _cast(local: Local, dtype: str | None) -> Shard:
    shard = local.shard
    if dtype in (None, shard.dtype) or not is_floating(shard.dtype) or local.is_number:
        return shard
    assert dtype is not None
    if (itemsize := cast_size(local.kind, local.array, dtype)) is None:
        raise InvalidValue(
            f"{shard.key!r:.200} is of a library that cannot cast it to {dtype}; cast it yourself, "
            "or make it a torch tensor"
        )
    return msgspec.structs.replace(shard, dtype=dtype, itemsize=itemsize)


class Snapshot:
    loan: Loan  # once it has been opened
    layout: Layout  # and these two once it has been given to a version
    id: int

    def __init__(self, rank: int, sizes: dict[Device | None, int]) -> None:
        self.rank = rank
        self.sizes = sizes
        self.failure = ""
        self._is_lent = anyio.Event()
        self._buffers: list[Memory] = []
        self._scope = anyio.CancelScope()

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())

    async def allocate(self, copier: Copier) -> list[Any]:
        """The arrays to lend. Raises `TransferError`."""
        arrays = []
        for device, size in self.sizes.items():
            if device is None:
                arrays.append(shared_empty(size, "uint8"))
                self._buffers.append(Memory.of(arrays[-1]))
                continue
            with failing(
                f"there is no room on GPU {device.ordinal} for a snapshot of {size} bytes"
            ):
                memory = await copier.run_blocking(
                    functools.partial(_allocate, copier, device, size)
                )
            self._buffers.append(memory)
            arrays.append(RawArray(memory, "uint8", 1, (size,)))
        return arrays

    async def lend(self, arrays: list[Any]) -> None:
        """Until it is closed."""
        try:
            with self._scope:
                async with lend(arrays) as self.loan:
                    self._is_lent.set()
                    await anyio.sleep_forever()
        except MeshError as error:
            self.failure = str(error)
        finally:
            self._is_lent.set()

    async def wait_until_lent(self) -> None:
        await self._is_lent.wait()

    async def fill(self, packing: Packing, copying: Copying) -> None:
        await copying.store(self._copies(packing))

    async def matches(self, packing: Packing, copying: Copying) -> bool:
        """Whether filling it would change nothing."""
        if self.layout.digest != packing.layout.digest:
            return False
        for copy in self._copies(packing):
            if not await copying.compare(copy):
                return False
        return True

    def _copies(self, packing: Packing) -> list[Copy]:
        pairs = packing.to_copy
        return [Copy(local, shard.box, shard, self.memory_of(shard)) for local, shard in pairs]

    def memory_of(self, shard: Shard) -> Memory:
        return self._buffers[shard.buffer].part(shard.start, shard.nbytes)

    def close(self) -> None:
        """Its memory goes once no copy is under way, and no other process has it mapped (G11)."""
        self._scope.cancel()


def _allocate(copier: Copier, device: Device, size: int) -> Memory:
    """Not from the array's library, some of whose memory cannot be mapped by another process."""
    address = device.allocate(size)
    return Memory(address, size, Disposal(copier, lambda: freeing.free(device, address)), device)
