"""The large things in a message: copied out of the sender's values, and made into the receiver's.

    Part  --stage-->  Staged, in a pooled Hold  ==some path==>  Region  --unload-->  a buffer

The pickle then takes each buffer as it is, or makes a view of it.
"""

import enum
import io
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import msgspec

from meshcore._memory.copying import assign, failing, scratch
from meshcore._memory.gpu import Contexts, GpuJob
from meshcore._memory.kinds import GpuKind, HostKind, Kind, find_kind
from meshcore._memory.libraries import BYTES, kind_of
from meshcore._memory.mappings import SegmentName, open_segment
from meshcore._memory.mover import BLOCKING, SLICE, Mover, finish
from meshcore._memory.pool import Hold, Pool
from meshcore._memory.regions import Region
from meshcore._native.cuda import Device

_ALIGNMENT = 64  # what Arrow and torch ask of their own buffers
_WORTH_A_THREAD = 16 << 20


class HostForm(enum.IntEnum):
    VIEW = 0  # of the memory that it arrived in
    BYTES = 1
    BYTEARRAY = 2


class GpuForm(msgspec.Struct, frozen=True, array_like=True):
    kind: str
    dtype: str
    shape: tuple[int, ...]


Form: TypeAlias = HostForm | GpuForm


class Part(msgspec.Struct, frozen=True, eq=False):
    """Still the sender's own array."""

    kind: Kind
    array: Any
    size: int
    form: Form
    origin: object = None  # the value that `array` is a view of

    @property
    def identity(self) -> Hashable:
        """Equal for parts that were made of one thing."""
        if self.origin is None:
            return BYTES.address(self.array), self.size, self.form
        return id(self.origin)

    @classmethod
    def of_array(cls, kind: Kind, array: Any, origin: object) -> "Part":
        if isinstance(kind, GpuKind):
            form = GpuForm(kind.name, kind.dtype(array), tuple(array.shape))
            return cls(kind, array, array.nbytes, form, origin)
        return cls(kind, array, array.nbytes, HostForm.VIEW, origin)

    @classmethod
    def of_buffer(cls, buffer: Any) -> "Part":
        """What `unload` would make `buffer` of."""
        if isinstance(kind := kind_of(buffer), GpuKind):
            return cls.of_array(kind, buffer, buffer)
        view = memoryview(buffer)
        return cls(BYTES, view, view.nbytes, _FORMS.get(type(buffer), HostForm.VIEW))


_FORMS: dict[type, Form] = {bytes: HostForm.BYTES, bytearray: HostForm.BYTEARRAY}


class Staged(msgspec.Struct, frozen=True, eq=False):
    hold: Hold
    start: int
    size: int
    form: Form


async def stage(
    parts: Sequence[Part | Staged], pool: Pool, mover: Mover, contexts: Contexts, *, shared: bool
) -> list[Staged]:
    """Take the one copy that a sender makes. Raises `TransferError`."""
    mover.begin()
    job, staged = GpuJob(mover, contexts), {}
    fresh = [part for part in parts if isinstance(part, Part)]
    on_host = [part for part in fresh if isinstance(part.kind, HostKind)]
    on_gpu = {part: part.kind for part in fresh if isinstance(part.kind, GpuKind)}
    with failing("its arrays could not be copied for sending"):
        # Before any checkpoint, while the caller's stream is sure to be the current one.
        devices = {part: job.follow(kind, part.array)[0].device for part, kind in on_gpu.items()}
        for device in dict.fromkeys(devices.values()):
            assert device is not None
            some = [part for part in on_gpu if devices[part] is device]
            if hold := await pool.on_device(device, _total(some)):
                staged.update(_lay_out(some, hold))
            else:
                on_host += some
        if on_host:
            hold = (pool.shared if shared else pool.private)(_total(on_host))
            staged.update(_lay_out(on_host, hold))
        for part in on_host:
            if isinstance(kind := part.kind, HostKind):
                await _copy_out(mover, kind, part.array, _region(staged[part]))
        if on_gpu:
            sources = {part: await job.dense(kind, part.array) for part, kind in on_gpu.items()}
            await job.copy([(_region(staged[part]), source) for part, source in sources.items()])
    return [staged[part] if isinstance(part, Part) else part for part in parts]


async def _copy_out(mover: Mover, kind: HostKind, array: Any, to: Region) -> None:
    if to.size >= _WORTH_A_THREAD and kind.is_dense(array):
        await mover.copy(to, Region(kind.address(array), to.size, array))
    else:
        await assign(mover, kind, kind.view(to.view(), kind.dtype(array), array.shape), array)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _total(parts: Sequence[Part]) -> int:
    return max(sum(_aligned(part.size) for part in parts[:-1]) + parts[-1].size, 1)


def _lay_out(parts: Sequence[Part], hold: Hold) -> dict[Part, Staged]:
    start, staged = 0, {}
    for part in parts:
        staged[part] = Staged(hold, start, part.size, part.form)
        start += _aligned(part.size)
    return staged


def _region(staged: Staged) -> Region:
    return staged.hold.region.part(staged.start, staged.size)


class Unloading:
    """The receiver's side. GPU arrays are made first, since that says which device they are on."""

    def __init__(self, forms: Sequence[Form], mover: Mover, contexts: Contexts) -> None:
        self._forms = forms
        self._mover = mover
        self._job = GpuJob(mover, contexts)
        with failing("its arrays could not be put on a GPU"):
            self._arrays = {
                index: self._job.new(find_kind(form.kind), form.dtype, form.shape)
                for index, form in enumerate(forms)
                if isinstance(form, GpuForm)
            }

    def device_of(self, indices: Sequence[int]) -> Device | None:
        """A GPU that these parts go to, unless any of them is for the host."""
        if all(index in self._arrays for index in indices):
            return self._arrays[indices[0]][1].device
        return None

    async def finish(self, regions: Sequence[Region]) -> list[Any]:
        """A buffer for each form. Raises `TransferError`."""
        with failing("its arrays could not be unloaded"):
            if self._arrays:
                await self._job.copy([(to, regions[at]) for at, (_, to) in self._arrays.items()])
            return [
                self._arrays[at][0] if at in self._arrays else await self._on_host(region, form)
                for at, (region, form) in enumerate(zip(regions, self._forms, strict=True))
            ]

    async def _on_host(self, region: Region, form: Form) -> Any:
        view = region.view()
        if form is HostForm.VIEW:
            return view
        # Neither of these copies again, or touches a page before its turn.
        file, array = io.BytesIO(bytes(region.size * (form is HostForm.BYTES))), bytearray()
        write = file.write if form is HostForm.BYTES else array.__iadd__
        for start in range(0, region.size, SLICE):
            await self._mover.pace(SLICE)
            write(view[start : start + SLICE])
        return file.getvalue() if form is HostForm.BYTES else array


def unload_here(parts: Sequence[Staged], mover: Mover, contexts: Contexts) -> list[Any]:
    """Unload in the sender, blocking. Receivers may be reading the same memory."""
    with failing("its arrays could not be unloaded"):
        blocks = {hold: _own_copy(hold, mover) for hold in {part.hold for part in parts}}
    regions = [blocks[part.hold].part(part.start, part.size) for part in parts]
    return finish(Unloading([part.form for part in parts], BLOCKING, contexts).finish(regions))


def _own_copy(hold: Hold, mover: Mover) -> Region:
    name, region = hold.block.name, hold.region
    if region.device is not None:
        return region
    if isinstance(name, SegmentName) and (mapping := open_segment(mover, name, shared=False)):
        return Region(mapping.address, region.size, (mapping, hold))
    copy = scratch(mover, region.size)
    copy.view()[:] = region.view()
    return copy
