"""Sending a block by the link, in chunks that other messages pass between."""

from collections import deque

import anyio

from meshcore._base.errors import TransferError
from meshcore._base.loop import start_protected
from meshcore._delivery.bulk.messages import LINK, Aborted, Chunk, encode, tell
from meshcore._delivery.bulk.resources import BulkResources, HostReader
from meshcore._delivery.bulk.transfers import OutboundTransfer
from meshcore._delivery.relays.node import Dispatch, Multicast
from meshcore._memory.regions import Region
from meshcore._protocol.frames import BULK, MAX_BODY

IN_FLIGHT = 4 << 20  # unacknowledged, so this is the most that another message waits behind
_PER_RELAY = 2  # chunks that may be in flight besides: one coming to it, and one going
_PATIENCE = 0.5  # with one of several receivers, before the others go on without it


async def send_chunks(
    resources: BulkResources,
    region: Region,
    transfers: list[OutboundTransfer],
    multicast: Multicast,
    start: int = 0,
    earlier: "deque[Dispatch] | None" = None,
) -> None:
    """The transfers are of one block. They keep in step, so that relays can carry each chunk."""
    id = transfers[0].id
    window = earlier or deque([Dispatch([])])  # how the latest chunks left
    reader = HostReader(resources, region)
    try:
        for at in range(start, region.size, MAX_BODY):
            chunk = (await reader.read(at, MAX_BODY)).view()
            transfers, slow = await _wait_for_room(transfers, window)
            if slow:  # G8
                rest = resources, region, slow, multicast, at, window.copy()
                start_protected(resources.remoting.group, send_chunks, *rest)
            if not transfers:
                return
            peers = [transfer.peer for transfer in transfers]
            window.append(dispatch := multicast(peers, BULK, encode(Chunk(id, at)), chunk))
            if len(window) > IN_FLIGHT // MAX_BODY + _PER_RELAY * dispatch.longest_chain:
                window.popleft()
            resources.bytes_by_path[LINK] += len(chunk) * len(peers)
    except TransferError as error:
        for transfer in transfers:
            tell(transfer.peer, Aborted(id, str(error)))
    for peer in window[-1].first_hops:
        await peer.wait_written()
    for transfer in transfers:
        transfer.end()


async def _wait_for_room(
    transfers: list[OutboundTransfer], window: deque[Dispatch]
) -> tuple[list[OutboundTransfer], list[OutboundTransfer]]:
    """Those that have room, and those that are too slow to wait for."""

    def has_room(transfer: OutboundTransfer) -> bool:
        peer = transfer.peer
        return peer.session.backlog < IN_FLIGHT and not window[0].is_on_its_way_to(peer)

    async def wait_for_all() -> None:
        for transfer in transfers:
            await transfer.peer.wait_for_backlog(IN_FLIGHT)
            await window[0].wait_until_relayed_to(transfer.peer)

    await anyio.lowlevel.checkpoint()
    # Or a chain of relays would be filled at once, and its end taken to be slow.
    for peer in window[-1].first_hops[:1] if window[-1].relayed else ():
        with anyio.move_on_after(_PATIENCE):
            await peer.wait_for_backlog(IN_FLIGHT)
    while len(transfers) > 1:
        with anyio.move_on_after(_PATIENCE):
            await wait_for_all()
        transfers = [each for each in transfers if not each.is_over]
        if ready := list(filter(has_room, transfers)):
            return ready, [each for each in transfers if not has_room(each)]
    await wait_for_all()
    return [each for each in transfers if not each.is_over], []
