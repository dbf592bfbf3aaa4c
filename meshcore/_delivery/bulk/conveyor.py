"""Sending a block by the link, in chunks that other messages pass between."""

import anyio

from meshcore._base.errors import TransferError
from meshcore._base.loop import start_protected
from meshcore._delivery.bulk.depot import Depot
from meshcore._delivery.bulk.messages import LINK, Aborted, Chunk, encode, tell
from meshcore._delivery.bulk.shipment import Shipment
from meshcore._delivery.peer import Peer
from meshcore._delivery.relay import Multicast
from meshcore._memory.regions import Region
from meshcore._protocol.frames import BULK, MAX_BODY, Bytes

IN_FLIGHT = 4 << 20  # unacknowledged, so this is the most that another message waits behind
_PATIENCE = 0.5  # with one of several receivers, before the others go on without it


def each_directly(peers: list[Peer], lane: int, head: bytes, body: Bytes) -> list[Peer]:
    for peer in peers:
        peer.send(lane, head, body)
    return peers


async def convey(
    depot: Depot, region: Region, shipments: list[Shipment], multicast: Multicast, start: int = 0
) -> None:
    """The shipments are of one block. They keep in step, so that relays can carry each chunk."""
    id = shipments[0].id
    first_hops: list[Peer] = []
    try:
        for at in range(start, region.size, MAX_BODY):
            chunk = (await depot.on_host(region.part(at, MAX_BODY))).view()
            shipments, slow = await _wait_for_room(shipments)
            if slow:  # G8
                start_protected(depot.post.group, convey, depot, region, slow, multicast, at)
            if not shipments:
                return
            peers = [shipment.peer for shipment in shipments]
            first_hops = multicast(peers, BULK, encode(Chunk(id, at)), chunk)
            depot.bytes_by_path[LINK] += len(chunk) * len(peers)
    except TransferError as error:
        for shipment in shipments:
            tell(shipment.peer, Aborted(id, str(error)))
    for peer in first_hops:
        await peer.wait_written()
    for shipment in shipments:
        shipment.end()


async def _wait_for_room(shipments: list[Shipment]) -> tuple[list[Shipment], list[Shipment]]:
    """Those that have room, and those that are too slow to wait for."""
    await anyio.lowlevel.checkpoint()
    while len(shipments) > 1:
        with anyio.move_on_after(_PATIENCE):
            for shipment in shipments:
                await shipment.peer.wait_for_backlog(IN_FLIGHT)
        shipments = [each for each in shipments if not each.is_over]
        if ready := [each for each in shipments if each.peer.session.backlog < IN_FLIGHT]:
            return ready, [each for each in shipments if each.peer.session.backlog >= IN_FLIGHT]
    for shipment in shipments:
        await shipment.peer.wait_for_backlog(IN_FLIGHT)
    return [each for each in shipments if not each.is_over], []
