"""What the coordinator and the processes that use the weights say to one another."""

from typing import Any

import msgspec

from meshcore import ActorMesh, Loan
from meshcore.weights._layouts import Layout

RELAYS_KEPT = 4  # how many of its latest pulls a process serves


class Address(msgspec.Struct, frozen=True):
    """Of one process's `Member`."""

    node: str
    host: str
    place: str
    member: ActorMesh[Any]


class Retain(msgspec.Struct, frozen=True):
    """Of a rank's snapshots with ids up to `last`, only those in `ids` may still be read.

    As the answer to a rank that is to publish, it also says that the new one's id is `last`.
    """

    rank: int
    last: int
    ids: frozenset[int]


class Repeat(msgspec.Struct, frozen=True):
    """A rank has given its part of that version already, as this snapshot."""

    id: int


class Source(msgspec.Struct, frozen=True):
    """A publisher's snapshot, which has a rank and a loan, or else another process's pull."""

    address: Address
    id: int
    digest: bytes  # of its layout
    rank: int | None = None
    loan: Loan | None = None

    def __str__(self) -> str:
        return f"{'a relay' if self.rank is None else f'rank {self.rank}'} {self.address.place}"


class Lease(msgspec.Struct, frozen=True):
    """The right to read one version, whose snapshots stay as they are until it ends."""

    version: int
    sources: list[Source]  # the best first
    layouts: list[Layout]  # those that the puller did not have
    is_relay: bool  # whether others may be sent to this pull
