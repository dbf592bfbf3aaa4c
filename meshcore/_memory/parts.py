"""The large things in a message: copied out of the sender's values, and made into the receiver's.

    Part  --Staging-->  Staged, in a pooled block  ==some path==>  Region  --unload-->  a buffer

The pickle then takes each buffer as it is, or makes a view of it.
"""

import contextlib
import enum
import io
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import msgspec

from meshcore._memory.copier import BLOCKING, SLICE, Copier, finish
from meshcore._memory.copying import assign, failing, scratch
from meshcore._memory.gpu import Contexts, GpuJob
from meshcore._memory.kinds import GpuKind, HostKind, Kind, find_kind
from meshcore._memory.libraries import BYTES, kind_of
from meshcore._memory.mappings import Access, SegmentName, open_segment
from meshcore._memory.pool import BlockRef, Pool
from meshcore._memory.regions import Region
from meshcore._native.cuda import Device, devices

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
    block_ref: BlockRef
    start: int
    size: int
    form: Form


def stage_at_once(parts: Sequence[Any], allocate: Callable[[int], BlockRef]) -> list[Staged] | None:
    """What `Staging` would do, for the commonest message: a few MiB of flat host memory.

    `None` if these are anything else, and need a GPU, a thread or turns of the loop.
    """
    most = _WORTH_A_THREAD
    for part in parts:
        if type(part) is not Part or part.kind is not BYTES:
            return None
        if type(part.array.obj) is bytes:
            most = SLICE  # it cannot change, so any more is copied between turns of the loop
    if not parts or (total := _total(parts)) >= most:
        return None
    places = _lay_out(parts, block_ref := allocate(total))
    block = block_ref.region.view()
    for part, place in places.items():
        block[place.start : place.start + place.size] = part.array
    return list(places.values())


class Staging:
    """The one copy that a sender makes. Both steps raise `TransferError`.

    `add` takes a snapshot of every part that could change, with no checkpoint. `finish` does
    what is safe beside other tasks: it copies `bytes`, and waits for the GPUs.
    """

    def __init__(self, pool: Pool, copier: Copier, contexts: Contexts, *, shared: bool) -> None:
        self._pool = pool
        self._copier = copier
        self._shared = shared
        self._job = GpuJob(copier, contexts)
        self._constant: list[tuple[Region, Part]] = []

    def add(self, parts: Sequence[Part | Staged]) -> list[Staged]:
        """These get blocks of their own."""
        with self._copying():
            places = self._find_places([part for part in parts if isinstance(part, Part)])
            for part, place in places.items():
                self._take(part, place.block_ref.region.part(place.start, place.size))
        return [places[part] if isinstance(part, Part) else part for part in parts]

    async def finish(self) -> None:
        self._copier.begin()
        with self._copying():
            for to, part in self._constant:
                await assign(self._copier, BYTES, to.view(), part.array)
            await self._job.settle()

    @contextlib.contextmanager
    def _copying(self) -> Iterator[None]:
        try:
            with failing("its arrays could not be copied for sending"):
                yield
        except BaseException:
            self._job.abandon()
            raise

    def _find_places(self, parts: list[Part]) -> dict[Part, Staged]:
        pool = self._pool
        places: dict[Part, Staged] = {}
        by_device: dict[Device | None, list[Part]] = {None: []}
        for part in parts:
            kind = part.kind
            device = devices()[kind.ordinal(part.array)] if isinstance(kind, GpuKind) else None
            by_device.setdefault(device, []).append(part)
        on_host = by_device[None]
        for device, some in by_device.items():
            if device is not None:
                if block_ref := pool.on_device_now(device, _total(some)):
                    places |= _lay_out(some, block_ref)
                else:
                    on_host += some
        if on_host:
            allocate = pool.shared if self._shared else pool.private
            places |= _lay_out(on_host, allocate(_total(on_host)))
        return places

    def _take(self, part: Part, to: Region) -> None:
        kind, array = part.kind, part.array
        if isinstance(kind, GpuKind):
            return self._job.snapshot(to, kind, array)
        assert isinstance(kind, HostKind)
        if kind is BYTES and type(array.obj) is bytes:
            self._constant.append((to, part))
        elif to.size >= _WORTH_A_THREAD and kind.is_dense(array):
            self._copier.copy_now(to, Region(kind.address(array), to.size, array))
        else:
            kind.assign(kind.view(to.view(), kind.dtype(array), array.shape), array)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _total(parts: Sequence[Part]) -> int:
    return max(sum(_aligned(part.size) for part in parts[:-1]) + parts[-1].size, 1)


def _lay_out(parts: Sequence[Part], block_ref: BlockRef) -> dict[Part, Staged]:
    start, staged = 0, {}
    for part in parts:
        staged[part] = Staged(block_ref, start, part.size, part.form)
        start += _aligned(part.size)
    return staged


class Unloading:
    """The receiver's side. GPU arrays are made first, since that says which device they are on."""

    def __init__(self, forms: Sequence[Form], copier: Copier, contexts: Contexts) -> None:
        self._forms = forms
        self._copier = copier
        self._job = GpuJob(copier, contexts)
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
            await self._copier.pace(SLICE)
            write(view[start : start + SLICE])
        return file.getvalue() if form is HostForm.BYTES else array


def unload_here(parts: Sequence[Staged], copier: Copier, contexts: Contexts) -> list[Any]:
    """Unload in the sender, blocking. Receivers may be reading the same memory."""
    with failing("its arrays could not be unloaded"):
        blocks = {
            block_ref: _own_copy(block_ref, copier)
            for block_ref in {part.block_ref for part in parts}
        }
    regions = [blocks[part.block_ref].part(part.start, part.size) for part in parts]
    return finish(Unloading([part.form for part in parts], BLOCKING, contexts).finish(regions))


def _own_copy(block_ref: BlockRef, copier: Copier) -> Region:
    name, region = block_ref.block.name, block_ref.region
    if region.device is not None:
        return region
    if isinstance(name, SegmentName) and (mapping := open_segment(copier, name, Access.PRIVATE)):
        return Region(mapping.address, region.size, (mapping, block_ref))
    copy = scratch(copier, region.size)
    copy.view()[:] = region.view()
    return copy


def share_a_block(messages: Iterable[Sequence[Staged]]) -> bool:
    """Whether two of them have parts in one block, which neither's receiver may then write to."""
    blocks = [ref for parts in messages for ref in {part.block_ref for part in parts}]
    return len(set(blocks)) < len(blocks)
