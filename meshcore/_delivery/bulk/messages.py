"""What two nodes say about large data."""

from typing import Final

import msgspec

from meshcore._base.errors import ProtocolError
from meshcore._delivery.peer import Peer
from meshcore._memory.ipc import IpcName
from meshcore._memory.mappings import SegmentName
from meshcore._memory.parts import Form
from meshcore._memory.ucx_worker import Reach
from meshcore._protocol.frames import BULK, Bytes

SHM: Final = "shm"
CUDA_IPC: Final = "cuda_ipc"
UCX: Final = "ucx"
LINK: Final = "link"


class Offer(msgspec.Struct, array_like=True):
    """One block. With `may_write` the receiver is the only one who will ever look at it."""

    id: int
    size: int
    name: SegmentName | IpcName | None
    by_ucx: Reach | None
    may_write: bool
    from_gpu: bool  # its sender's UCX could be given the GPU pointer

    def path(self, *, is_near: bool) -> str:
        """Both ends work this out alike, so that one manifest can go to all."""
        if self.by_ucx == "network" or (self.by_ucx and is_near):
            return UCX
        if self.name is None or not is_near:
            return LINK
        return SHM if isinstance(self.name, SegmentName) else CUDA_IPC


class Place(msgspec.Struct, array_like=True):
    """Where one part is."""

    offer: int  # an index
    start: int
    size: int
    form: Form


class Manifest(msgspec.Struct, array_like=True):
    body: bytes
    offers: list[Offer]
    places: list[Place]

    def check(self) -> None:
        offers = self.offers
        for place in self.places:
            end = offers[place.offer].size if 0 <= place.offer < len(offers) else -1
            if not 0 <= place.start <= place.start + place.size <= end:
                raise ProtocolError("a manifest has a part outside its blocks")


class _Message(msgspec.Struct, array_like=True):
    pass


# From the sender


class Chunk(_Message, tag=0):
    id: int
    start: int


class Aborted(_Message, tag=1):
    id: int
    reason: str


class Forget(_Message, tag=2):
    """No later message will name this memory, so its mapping need not be kept."""

    key: bytes


# From the receiver


class Receipts(_Message, tag=3):
    mapped: list[int] = []
    released: list[int] = []  # it has no more use for these, or for the rest of their bytes
    spoiled: list[int] = []  # nor for these, but a fork of it may have
    closed: list[bytes] = []  # the key of each `Forget`, once any GPU mapping of it is closed


class Wanted(_Message, tag=4):
    """It cannot take the block by the path on offer, so that is to go by the link."""

    id: int


# For UCX; see ucx_connection.py


class _UcxMessage(_Message):
    on_gpu: bool  # which of their two workers it is about; either both ends use CUDA or neither
    generation: int


class Hello(_UcxMessage, tag=5):
    version: str
    address: bytes


class Ready(_UcxMessage, tag=6):
    id: int
    tag: int


class Sent(_UcxMessage, tag=7):
    id: int
    chunks: int
    failure: str


class Broken(_UcxMessage, tag=8):
    reason: str


# For its gets and puts; see ucx_rma.py


class Revoke(_Message, tag=9):
    on_gpu: bool
    id: int


class Revoked(_Message, tag=10):
    on_gpu: bool
    id: int


class Accessed(_Message, tag=11):
    """So that the target can count the bytes too."""

    on_gpu: bool
    size: int


UcxMessage = Hello | Ready | Sent | Broken
RmaMessage = Revoke | Revoked | Accessed
Message = Chunk | Aborted | Forget | Receipts | Wanted | UcxMessage | RmaMessage

encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Message).decode
decode_manifest = msgspec.msgpack.Decoder(Manifest).decode


def tell(peer: Peer, message: Message, body: Bytes = b"") -> None:
    peer.send(BULK, encode(message), body)
