"""Putting a borrower's items into lent arrays.

Host memory is written by the lender, which alone knows whether the loan still stands. GPU memory
that can be mapped is written from here, once the lender has said that it does. Any other is
sent a piece at a time.
"""

from typing import Any

from meshcore._loans.borrower import Borrow
from meshcore._loans.changes import Original
from meshcore._loans.reading import device_of
from meshcore._loans.shares import Landed, RemoteShare
from meshcore._memory.copying import array_like, copy_arrays, failing
from meshcore._memory.flat import flatten, is_on_gpu
from meshcore._memory.kinds import Kind
from meshcore._memory.libraries import kind_of
from meshcore._memory.parts import Part
from meshcore._memory.pieces import cut
from meshcore._memory.regions import Region


async def note_originals(borrow: Borrow, values: dict[int, Any]) -> dict[int, Original]:
    """Of those that are copies."""
    originals = {}
    for index in values.keys() - borrow.shared.keys():
        originals[index] = Original(borrow.copier, borrow.contexts)
        await originals[index].record(values[index])
    return originals


async def write_back(
    borrow: Borrow, originals: dict[int, Original], values: dict[int, Any]
) -> None:
    """Of a copy, only what has changed, so that other borrowers' changes stay."""
    to_send = {at: await original.changes(values[at]) for at, original in originals.items()}
    replaced = {at: values[at] for at, view in borrow.shared.items() if values[at] is not view}
    await _write(borrow, replaced, {at: changes for at, changes in to_send.items() if changes})


async def write_from(borrow: Borrow, mine: dict[int, Any]) -> None:
    landed: dict[int, Any] = {}
    for index, share in borrow.shares.items():
        if isinstance(share, RemoteShare):
            _, items = await flatten(mine[index], borrow.copier, borrow.contexts)
            with borrow.explaining():
                await borrow.rma(on_gpu=False).put(share.memory, Region.of(items))
            landed[index] = Landed(share.memory.id)
    await _write(borrow, {at: array for at, array in mine.items() if at not in landed}, landed)


async def _write(borrow: Borrow, arrays: dict[int, Any], to_send: dict[int, Any]) -> None:
    """It asks the lender even if there is nothing to send, so as to hear of a death (G6)."""
    direct = []
    in_pieces: dict[int, list[int]] = {}
    for index, array in arrays.items():
        if (view := borrow.shared.get(index)) is array:
            continue
        if is_on_gpu(view):
            direct.append((view, array))
        elif region := await borrow.map_gpu_memory(index, device_of(array)):
            direct.append((array_like(region, array), array))
        elif (ordinal := borrow.leaves[index].ordinal) is not None:
            in_pieces.setdefault(ordinal, []).append(index)
        elif is_on_gpu(array):  # the lender may have no GPU for it to arrive on
            to_send[index] = Part.as_region(*_undressed(borrow, array), None)
        else:
            to_send[index] = array
    await borrow.ask("write", to_send, bool(direct))
    with borrow.explaining():
        await copy_arrays(borrow.copier, borrow.job(), direct)
    for ordinal, indices in in_pieces.items():
        await _write_pieces(borrow, {index: arrays[index] for index in indices}, ordinal)


async def _write_pieces(borrow: Borrow, values: dict[int, Any], ordinal: int) -> None:
    plain = {index: _undressed(borrow, value) for index, value in values.items()}
    for batch in borrow.batches(list(plain)):
        parts = []
        for index, piece in batch:
            kind, array = plain[index]
            parts.append(Part.as_region(kind, cut(array, piece), ordinal))
        await borrow.ask("write_pieces", batch, parts)


def _undressed(borrow: Borrow, value: Any) -> tuple[Kind, Any]:
    kind = kind_of(value)
    assert kind is not None
    with failing("the array could not be copied"):
        return kind, borrow.job().undress(kind, value)[0]
