"""The large things in a message, and copying them out of the sender's values.

    Part  --Staging-->  Staged, in a pooled block  ==some path==>  Region  --Unloading-->  a buffer

The pickle then takes each buffer as it is, or makes a view of it.
"""

import contextlib
import enum
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import msgspec

from meshcore._memory.copier import SLICE, Copier
from meshcore._memory.copying import assign, failing
from meshcore._memory.gpu import GpuJob, hold_until, region_of
from meshcore._memory.kinds import GpuKind, HostKind, Kind
from meshcore._memory.libraries import BYTES, kind_of
from meshcore._memory.pool import BlockRef, Pool
from meshcore._memory.regions import Region
from meshcore._memory.streams import Contexts
from meshcore._native.cuda import Event, devices

_ALIGNMENT = 64  # what Arrow and torch ask of their own buffers
_WORTH_A_THREAD = 16 << 20


class HostForm(enum.IntEnum):
    VIEW = 0  # of the memory that it arrived in
    BYTES = 1
    BYTEARRAY = 2


class GpuForm(msgspec.Struct, frozen=True, array_like=True, tag=0):
    kind: str
    dtype: str
    shape: tuple[int, ...]


class RegionForm(msgspec.Struct, frozen=True, array_like=True, tag=1):
    """Of an array that stays as the `Region` it arrived in, for the receiver to copy from."""

    ordinal: int | None  # of the receiver's GPU that it is for


Form: TypeAlias = HostForm | GpuForm | RegionForm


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
    def as_region(cls, kind: Kind, array: Any, ordinal: int | None) -> "Part":
        """It arrives as a `Region`, for that GPU of the receiver's."""
        return cls(kind, array, array.nbytes, RegionForm(ordinal), array)

    @classmethod
    def of_buffer(cls, buffer: Any) -> "Part":
        """What `Unloading` would make `buffer` of."""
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
    """The one copy that a sender makes. Each step raises `TransferError`.

    `add` takes a snapshot of every part that could change, with no checkpoint. `finish` copies
    `bytes`, which is safe beside other tasks. Then the parts can be sent. A block that is `on_gpus`
    says for itself when it has been written, and until then something must `see_out` the copies.
    """

    def __init__(self, pool: Pool, copier: Copier, contexts: Contexts, *, shared: bool) -> None:
        self.on_gpus: list[BlockRef] = []
        self._pool = pool
        self._copier = copier
        self._shared = shared
        self._job = GpuJob(copier, contexts)
        self._constant: list[tuple[Region, Part]] = []
        self._sources: list[object] = []  # that a GPU may still be reading (G11)

    def add(self, parts: Sequence[Part | Staged]) -> list[Staged]:
        """These get blocks of their own."""
        with self._copying():
            places = self._find_places([part for part in parts if isinstance(part, Part)])
            from_gpus: dict[tuple[GpuKind, int], list[tuple[Region, Any]]] = {}
            for part, place in places.items():
                kind, to = part.kind, place.block_ref.region.part(place.start, place.size)
                if isinstance(kind, GpuKind):
                    key = kind, kind.ordinal(part.array)
                    from_gpus.setdefault(key, []).append((to, part.array))
                else:
                    self._take(part, to)
            for (kind, ordinal), arrays in from_gpus.items():
                self._sources.append(arrays)
                self._job.snapshot(kind, devices()[ordinal], arrays)
        return [places[part] if isinstance(part, Part) else part for part in parts]

    async def finish(self) -> None:
        self._copier.begin()
        with self._copying():
            for to, part in self._constant:
                await assign(self._copier, BYTES, to.view(), part.array)
        self._constant.clear()

    async def see_out(self) -> None:
        with self._copying():
            for event in self._events():
                await self._copier.poll(event.is_done)

    def _events(self) -> list[Event]:
        return [each.region.written for each in self.on_gpus if each.region.written]

    @contextlib.contextmanager
    def _copying(self) -> Iterator[None]:
        try:
            with failing("its arrays could not be copied for sending"):
                yield
        except BaseException:
            if self.on_gpus:
                held, self._sources = [self._sources, [*self.on_gpus]], []
                self._copier.dispose(functools.partial(hold_until, self._events(), held))
            raise

    def _find_places(self, parts: list[Part]) -> dict[Part, Staged]:
        pool = self._pool
        places: dict[Part, Staged] = {}
        by_device: dict[int | None, list[Part]] = {None: []}
        for part in parts:
            kind = part.kind
            ordinal = kind.ordinal(part.array) if isinstance(kind, GpuKind) else None
            by_device.setdefault(ordinal, []).append(part)
        on_host = by_device[None]
        for ordinal, some in by_device.items():
            if ordinal is not None:
                if block_ref := pool.on_device_now(devices()[ordinal], _total(some)):
                    self.on_gpus.append(block_ref)
                    places |= _lay_out(some, block_ref)
                else:
                    on_host += some
        if on_host:
            allocate = pool.shared if self._shared else pool.private
            places |= _lay_out(on_host, allocate(_total(on_host)))
        return places

    def _take(self, part: Part, to: Region) -> None:
        kind, array = part.kind, part.array
        assert isinstance(kind, HostKind)
        if kind is BYTES and type(array.obj) is bytes:
            self._constant.append((to, part))
        elif to.size >= _WORTH_A_THREAD and kind.is_dense(array):
            self._copier.copy_now(to, region_of(kind, array))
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


def share_a_block(messages: Iterable[Sequence[Staged]]) -> bool:
    """Whether two of them have parts in one block, which neither's receiver may then write to."""
    blocks = [ref for parts in messages for ref in {part.block_ref for part in parts}]
    return len(set(blocks)) < len(blocks)
