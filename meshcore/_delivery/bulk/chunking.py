"""Sending a block by the link, in chunks that other messages pass between."""

import anyio

from meshcore._base.errors import TransferError
from meshcore._base.loop import start_protected
from meshcore._delivery.bulk.messages import LINK, Aborted, Chunk, encode, tell
from meshcore._delivery.bulk.resources import BulkResources, HostReader
from meshcore._delivery.bulk.transfers import OutboundTransfer
from meshcore._delivery.peer import Peer
from meshcore._delivery.relay import Multicast
from meshcore._memory.regions import Region
from meshcore._protocol.frames import BULK, MAX_BODY, Bytes

IN_FLIGHT = 4 << 20  # unacknowledged, so this is the most that another message waits behind
_PATIENCE = 0.5  # with one of several receivers, before the others go on without it


def each_directly(peers: list[Peer], protocol_id: int, head: bytes, body: Bytes) -> list[Peer]:
    for peer in peers:
        peer.send(protocol_id, head, body)
    return peers


async def send_chunks(
    resources: BulkResources,
    region: Region,
    transfers: list[OutboundTransfer],
    multicast: Multicast,
    start: int = 0,
) -> None:
    """The transfers are of one block. They keep in step, so that relays can carry each chunk."""
    id = transfers[0].id
    first_hops: list[Peer] = []
    reader = HostReader(resources, region)
    try:
        for at in range(start, region.size, MAX_BODY):
            chunk = (await reader.read(at, MAX_BODY)).view()
            transfers, slow = await _wait_for_room(transfers)
            if slow:  # G8
                start_protected(
                    resources.remoting.group, send_chunks, resources, region, slow, multicast, at
                )
            if not transfers:
                return
            peers = [transfer.peer for transfer in transfers]
            first_hops = multicast(peers, BULK, encode(Chunk(id, at)), chunk)
            resources.bytes_by_path[LINK] += len(chunk) * len(peers)
    except TransferError as error:
        for transfer in transfers:
            tell(transfer.peer, Aborted(id, str(error)))
    for peer in first_hops:
        await peer.wait_written()
    for transfer in transfers:
        transfer.end()


async def _wait_for_room(
    transfers: list[OutboundTransfer],
) -> tuple[list[OutboundTransfer], list[OutboundTransfer]]:
    """Those that have room, and those that are too slow to wait for."""
    await anyio.lowlevel.checkpoint()
    while len(transfers) > 1:
        with anyio.move_on_after(_PATIENCE):
            for transfer in transfers:
                await transfer.peer.wait_for_backlog(IN_FLIGHT)
        transfers = [each for each in transfers if not each.is_over]
        if ready := [each for each in transfers if each.peer.session.backlog < IN_FLIGHT]:
            return ready, [each for each in transfers if each.peer.session.backlog >= IN_FLIGHT]
    for transfer in transfers:
        await transfer.peer.wait_for_backlog(IN_FLIGHT)
    return [each for each in transfers if not each.is_over], []
