"""One block on its way from one node to another, as each of them sees it."""

from collections.abc import Callable

from meshcore._base.loop import Notifier
from meshcore._delivery.bulk.messages import SHM, Offer
from meshcore._delivery.peer import Peer
from meshcore._memory.pool import BlockRef
from meshcore._memory.regions import Region


class OutboundTransfer:
    """The sender's record, which keeps the block from being reused (G11)."""

    __slots__ = (
        "_on_end",
        "block_ref",
        "changed",
        "id",
        "is_mapped",
        "is_over",
        "path",
        "peer",
        "will_be_mapped",
    )

    def __init__(
        self,
        id: int,
        block_ref: BlockRef,
        peer: Peer,
        path: str,
        on_end: Callable[["OutboundTransfer"], object],
    ) -> None:
        self.id = id
        self.block_ref = block_ref
        self.peer = peer
        self.path = path
        self.is_mapped = False
        self.will_be_mapped = False  # going by how the last one to this peer fared
        self.is_over = False
        self.changed = Notifier()
        self._on_end = on_end

    @property
    def needs_sender(self) -> bool:
        """Whether its death now could lose the data. GPU memory is mapped before it is written."""
        return not (self.is_over or (self.is_mapped and self.path == SHM))

    def end(self) -> None:
        if not self.is_over:
            self.is_over = True
            self.changed.notify()
            self._on_end(self)
            del self.block_ref

    async def wait_until_handed_over(self) -> None:
        """Wait until the sender has nothing left to do for it."""
        while not (self.is_over or self.is_mapped or self.will_be_mapped):
            await self.changed.wait()


class InboundTransfer:
    """The receiver's. It ends with all of `region`, or with a `failure`."""

    __slots__ = ("changed", "failure", "is_by_link", "missing", "offer", "region")

    def __init__(self, offer: Offer, changed: Notifier) -> None:
        self.offer = offer
        self.changed = changed
        self.region: Region | None = None
        self.missing = offer.size
        self.is_by_link = False  # whatever was offered
        self.failure = ""

    @property
    def is_over(self) -> bool:
        return not self.missing or bool(self.failure)

    def fail(self, reason: str) -> None:
        if not self.is_over:
            self.failure = reason
            self.region = None
            self.changed.notify()

    def complete(self, region: Region) -> None:
        self.region = region
        self.add(region.size)

    def add(self, size: int) -> None:
        self.missing -= size
        if not self.missing:
            self.changed.notify()
