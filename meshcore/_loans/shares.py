"""How a lender tells a borrower where one array is, so that it need not be sent."""

from collections.abc import Sequence
from typing import Any

import msgspec

from meshcore._delivery.bulk.ucx_rma import RemoteMemory
from meshcore._memory.ipc import IpcName
from meshcore._memory.kinds import Dress, GpuKind, HostKind, Kind
from meshcore._memory.mappings import SegmentName


class HostShare(msgspec.Struct, frozen=True):
    """All that it takes to make a view of it in another process on this host."""

    kind: HostKind
    dress: Dress
    name: SegmentName
    start: int
    strides: Sequence[int]


class GpuShare(msgspec.Struct, frozen=True):
    kind: GpuKind
    dress: Dress
    name: IpcName
    start: int
    is_dense: bool
    layout: tuple[Any, Any, Any]  # DLPack's dtype, shape and strides, which pickle quickly so


class RemoteShare(msgspec.Struct, frozen=True):
    """For UCX on another host: the array to get from, or else a buffer to put its items in."""

    kind: Kind
    dress: Dress
    memory: RemoteMemory


class Landed(msgspec.Struct, frozen=True):
    """What is written in place of an array that has been put in such a buffer."""

    id: int


Share = HostShare | GpuShare | RemoteShare
