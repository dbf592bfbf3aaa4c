"""Reading parts of lent buffers in place, for a library that lays out what is in them."""

import contextlib
from collections.abc import AsyncIterator

from meshcore._loans.borrower import Borrow, Use
from meshcore._loans.loan import Loan, borrow_of
from meshcore._loans.shares import RemoteShare
from meshcore._memory.gpu import region_of
from meshcore._memory.libraries import kind_of
from meshcore._memory.regions import Region
from meshcore._native.cuda import Device


class Buffers:
    """An open borrow of a list of flat arrays. Each method gives `None` if that way is closed."""

    def __init__(self, borrow: Borrow) -> None:
        self._borrow = borrow
        self.check_lender_lives = borrow.check_lender_lives

    async def map(self, index: int, device: Device | None) -> Region | None:
        """The lender's own memory. What is on a GPU is mapped only for `device` to read."""
        if (array := self._borrow.shared.get(index)) is None:
            return await self._borrow.map_gpu_memory(index, device) if device else None
        kind = kind_of(array)
        assert kind is not None
        region = region_of(kind, array)
        return region if region.device in (None, device) else None

    async def get(self, index: int, start: int, size: int) -> Region | None:
        """A copy of those bytes, by UCX's get."""
        borrow = self._borrow
        if not isinstance(share := borrow.shares.get(index), RemoteShare):
            return None
        buffer = borrow.pool.private(size).region
        with borrow.explaining():
            await borrow.rma(on_gpu=False).get(share.memory, start, buffer)
        return buffer


@contextlib.asynccontextmanager
async def open_buffers(loan: Loan) -> AsyncIterator[Buffers]:
    """It holds no cancel scope, so any task may leave it."""
    borrow = borrow_of(loan, Use.READ_INTO)
    async with borrow.open() if borrow.may_skip_messages else contextlib.nullcontext():
        yield Buffers(borrow)
