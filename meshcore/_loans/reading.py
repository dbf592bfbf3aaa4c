"""Getting the items of lent arrays, each by the shortest way that there is.

    mapped here             copied straight from it
    exposed to UCX          got a piece at a time, into a buffer that is reused
    otherwise on a GPU      sent a piece at a time, and copied from where that arrives
    otherwise               sent as any result is

So `read_into` takes no more GPU memory than a few pieces, at either end.
"""

from typing import Any

from meshcore._loans.borrower import Batch, Borrow
from meshcore._loans.shares import RemoteShare
from meshcore._loans.trees import Leaf
from meshcore._memory.copying import copy_arrays, failing, scratch
from meshcore._memory.kinds import GpuKind, HostKind, Kind
from meshcore._memory.libraries import BYTES, NUMPY, kind_of
from meshcore._memory.pieces import PIECE, Piece, cut
from meshcore._memory.regions import Region
from meshcore._native.cuda import Device, devices

_GET = 4 << 20  # so that it is still in the processor's cache when it is copied on


async def read(borrow: Borrow) -> dict[int, Any]:
    """Every array: the lender's own memory, or else a copy."""
    values = dict(borrow.shared)
    tied: dict[object, Any] = {}
    for index, share in borrow.shares.items():
        if isinstance(share, RemoteShare):
            leaf = borrow.leaves[index]
            if (key := (share.memory.address, share.kind, leaf.dtype, leaf.shape)) not in tied:
                tied[key] = await _new_array(borrow, leaf, share.kind)
                await _get(borrow, leaf, share, tied[key])
            values[index] = share.dress(tied[key]) if share.dress else tied[key]
    if rest := [index for index in borrow.leaves if index not in values]:
        values.update(zip(rest, await borrow.ask("read", rest), strict=True))
    return values


async def read_into(borrow: Borrow, mine: dict[int, Any]) -> None:
    at_hand, mapped, to_send = [], False, []
    in_pieces: dict[Device | None, list[int]] = {}
    for index, array in mine.items():
        if index in borrow.shared:
            at_hand.append((array, borrow.shared[index]))
        elif isinstance(share := borrow.shares.get(index), RemoteShare):
            await _get(borrow, borrow.leaves[index], share, array)
        elif not borrow.leaves[index].on_gpu:
            to_send.append(index)
        elif region := await borrow.map_gpu_memory(index, device := device_of(array)):
            at_hand.append((array, region))
            mapped = True
        else:
            in_pieces.setdefault(device, []).append(index)
    if to_send:
        at_hand += zip(map(mine.get, to_send), await borrow.ask("read", to_send), strict=True)
    with borrow.explaining():
        await copy_arrays(borrow.copier, borrow.job(), at_hand)
    for device, indices in in_pieces.items():
        for wanted in borrow.batches(indices):
            await _read_pieces(borrow, wanted, mine, device)
    if mapped or in_pieces:
        borrow.check_lender_lives()


def device_of(array: Any) -> Device | None:
    return devices()[kind.ordinal(array)] if isinstance(kind := kind_of(array), GpuKind) else None


async def _read_pieces(
    borrow: Borrow, wanted: Batch, mine: dict[int, Any], device: Device | None
) -> None:
    regions = await borrow.ask("read_pieces", wanted, device.ordinal if device else None)
    places = [_part(mine[index], piece) for index, piece in wanted]
    await _fill(borrow, places, regions)


async def _get(borrow: Borrow, leaf: Leaf, share: RemoteShare, array: Any) -> None:
    """A get cannot be cancelled, so it is not into `array`, which a cancellation must leave be."""
    device = device_of(array) if share.memory.on_gpu else None
    for piece in leaf.pieces(PIECE if device else _GET):
        block_ref = await borrow.pool.on_device(device, piece.size) if device else None
        buffer = (block_ref or borrow.pool.private(piece.size)).region
        with borrow.explaining():
            await borrow.rma(on_gpu=share.memory.on_gpu).get(share.memory, piece.start, buffer)
        await _fill(borrow, [_part(array, piece)], [buffer])
        del block_ref, buffer


async def _fill(borrow: Borrow, places: list[Any], regions: list[Region]) -> None:
    with borrow.explaining():
        await copy_arrays(borrow.copier, borrow.job(), zip(places, regions, strict=True))


def _part(value: Any, piece: Piece) -> Any:
    """A plain view of it, in which a write counts as one to `value`."""
    kind = kind_of(value)
    assert kind is not None
    array, _ = kind.undress(value)
    if kind is BYTES:
        array = NUMPY.view(array, "uint8", array.shape)
    return cut(array, piece)


async def _new_array(borrow: Borrow, leaf: Leaf, kind: Kind) -> Any:
    assert leaf.shape is not None
    with failing("there is no room for a copy of a lent array"):
        if isinstance(kind, HostKind):
            return kind.view(scratch(borrow.copier, leaf.size).view(), leaf.dtype, leaf.shape)
        assert isinstance(kind, GpuKind)
        return (await borrow.job().new(kind, [(leaf.dtype, leaf.shape)]))[0]
