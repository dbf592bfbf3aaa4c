"""Making the parts of a message that has arrived into the receiver's own buffers and arrays."""

import io
from collections.abc import Sequence
from typing import Any

from meshcore._memory.copier import SLICE, BlockingCopier, Copier, finish
from meshcore._memory.copying import failing, scratch
from meshcore._memory.gpu import GpuJob, region_of
from meshcore._memory.kinds import find_kind
from meshcore._memory.mappings import Access, SegmentName, open_segment
from meshcore._memory.parts import Form, GpuForm, HostForm, RegionForm, Staged
from meshcore._memory.pool import BlockRef
from meshcore._memory.regions import Region
from meshcore._memory.streams import Contexts
from meshcore._native.cuda import Device, devices


class Unloading:
    """Each step raises `TransferError`."""

    def __init__(self, forms: Sequence[Form], copier: Copier, contexts: Contexts) -> None:
        self._forms = forms
        self._copier = copier
        self._job = GpuJob(copier, contexts)
        self._arrays: dict[int, Region] = {}  # each is owned by its array
        self._queued: set[int] = set()

    async def allocate(self) -> None:
        """GPU arrays are made first, since that says which device they are on."""
        by_kind: dict[str, dict[int, GpuForm]] = {}
        for at, form in enumerate(self._forms):
            if isinstance(form, GpuForm):
                by_kind.setdefault(form.kind, {})[at] = form
        for name, forms in by_kind.items():
            with failing("its arrays could not be put on a GPU"):
                outlines = [(form.dtype, form.shape) for form in forms.values()]
                arrays = await self._job.new(kind := find_kind(name), outlines)
            for at, array in zip(forms, arrays, strict=True):
                self._arrays[at] = region_of(kind, array)

    def device_of(self, indices: Sequence[int]) -> Device | None:
        """A GPU that these parts go to, unless any of them is for the host."""
        if isinstance(form := self._forms[indices[0]], RegionForm):
            return None if form.ordinal is None else devices()[form.ordinal]
        if all(index in self._arrays for index in indices):
            return self._arrays[indices[0]].device
        return None

    def queue_unwritten(self, regions: Sequence[Region]) -> None:
        """Leave to the user's streams the copies from blocks that those have yet to write.

        Such a stream may be stuck in a collective with the process whose death brought us here.
        """
        by_kind: dict[str, list[tuple[Region, Region]]] = {}
        with failing("its arrays could not be unloaded"):
            for at, (form, region) in enumerate(zip(self._forms, regions, strict=True)):
                if isinstance(form, GpuForm) and region.written and not region.written.is_done():
                    by_kind.setdefault(form.kind, []).append((self._arrays[at], region))
                    self._queued.add(at)
            for name, copies in by_kind.items():
                self._job.copy_in_order(find_kind(name), copies)

    async def finish(self, regions: Sequence[Region]) -> list[Any]:
        """A buffer for each form."""
        with failing("its arrays could not be unloaded"):
            if rest := [at for at in self._arrays if at not in self._queued]:
                await self._job.copy([(self._arrays[at], regions[at]) for at in rest])
            return [
                self._arrays[at].owner if at in self._arrays else await self._on_host(region, form)
                for at, (region, form) in enumerate(zip(regions, self._forms, strict=True))
            ]

    async def _on_host(self, region: Region, form: Form) -> Any:
        if isinstance(form, RegionForm):
            return region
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
    unloading = Unloading([part.form for part in parts], BlockingCopier(copier), contexts)
    finish(unloading.allocate())
    unloading.queue_unwritten(regions)
    return finish(unloading.finish(regions))


def _own_copy(block_ref: BlockRef, copier: Copier) -> Region:
    name, region = block_ref.block.name, block_ref.region
    if region.device is not None:
        return region
    if isinstance(name, SegmentName) and (mapping := open_segment(copier, name, Access.PRIVATE)):
        return Region(mapping.address, region.size, (mapping, block_ref))
    copy = scratch(copier, region.size)
    copy.view()[:] = region.view()
    return copy
