"""One node's handling of large data. It only wires the parts together."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import anyio

from meshcore._base.config import Bulk
from meshcore._base.errors import ProtocolError
from meshcore._base.loop import logger, start_protected
from meshcore._delivery.bulk import messages
from meshcore._delivery.bulk.inbound import ArrivingBuffers, InboundBuffers, map_at_once
from meshcore._delivery.bulk.receiver import BulkReceiver
from meshcore._delivery.bulk.resources import BulkResources
from meshcore._delivery.bulk.sender import BulkSender
from meshcore._delivery.bulk.ucx_connection import UcxConnection
from meshcore._delivery.peer import Peer
from meshcore._delivery.remoting import Remoting
from meshcore._memory.gpu import Contexts
from meshcore._memory.parts import Part, Staged, Staging, stage_at_once, unload_here
from meshcore._memory.ucx_worker import UcxWorker
from meshcore._protocol.frames import BULK, Bytes

_LINGER = 1.0


class BulkTransport:
    def __init__(
        self, remoting: Remoting, call_soon: Callable[[Callable[[], object]], None]
    ) -> None:
        self.resources = BulkResources(remoting, call_soon)
        self.bulk_sender = BulkSender(self.resources)
        self._receivers: dict[Peer, BulkReceiver] = {}
        self._ucx_connections: dict[Peer, UcxConnection] = {}
        remoting.handlers[BULK] = self._on_message
        start_protected(remoting.group, self.resources.pool.expire)

    def enable(self, bulk: Bulk) -> None:
        """Start UCX if `bulk` asks for it. In a simulation the link stands for it."""
        resources, remoting = self.resources, self.resources.remoting
        if bulk == "ucx" and resources.ucx_worker is None and remoting.platform.is_real:
            resources.ucx_worker = UcxWorker(
                remoting.tcp_host, in_clear=not remoting.config.encrypt
            )
            resources.ucx_worker.on_jam = self._fail_ucx_connections
            start_protected(remoting.group, resources.ucx_worker.run)

    def stage_at_once(self, parts: Sequence[Part | Staged], bulk: Bulk) -> list[Staged] | None:
        pool = self.resources.pool
        return stage_at_once(parts, pool.shared if bulk == "auto" else pool.private)

    async def stage(
        self, messages: Sequence[Sequence[Part | Staged]], bulk: Bulk, contexts: Contexts
    ) -> list[list[Staged]]:
        """Copy the parts of several messages, and once only whatever they have in common.

        All are taken as they are now, so the caller must have had no checkpoint since pickling.
        """
        resources = self.resources
        staging = Staging(resources.pool, resources.copier, contexts, shared=bulk == "auto")
        if len(messages) > 1:
            messages = _stage_what_is_common(staging, messages)
        staged = [staging.add(parts) for parts in messages]
        await staging.finish()
        return staged

    def unload(self, parts: Sequence[Staged], contexts: Contexts) -> list[Any]:
        """What a receiver would have got. It blocks while anything is copied."""
        return unload_here(parts, self.resources.copier, contexts)

    def receive(self, peer: Peer, manifest: Bytes, contexts: Contexts) -> InboundBuffers:
        decoded, receiver = messages.decode_manifest(manifest), self.receiver(peer)
        decoded.check()
        if buffers := map_at_once(receiver, decoded):
            return buffers
        ucx_worker = self.resources.ucx_worker
        by_ucx = ucx_worker and any(offer.by_ucx == ucx_worker.reach for offer in decoded.offers)
        ucx_connection = self._ucx_connection(peer) if by_ucx else None
        return ArrivingBuffers(self.resources, receiver, ucx_connection, decoded, contexts)

    def receiver(self, peer: Peer) -> BulkReceiver:
        receiver = self._receivers.get(peer) or BulkReceiver(self.resources, peer)
        if peer not in self._receivers and peer.down_reason is None:
            self._receivers[peer] = receiver
            peer.on_death.append(lambda peer: self._receivers.pop(peer).close())
        return receiver

    async def shutdown(self, grace: float) -> None:
        """See out what is on its way, and give back whatever maps a GPU, ours or a peer's."""
        with anyio.move_on_after(grace):
            await self.bulk_sender.drain()
        self.resources.pool.drop_idle()
        for receiver in self._receivers.values():
            receiver.close_mappings()
        with anyio.move_on_after(_LINGER):
            await self.bulk_sender.wait_until_closed()
        with anyio.move_on_after(max(grace, _LINGER)):
            await self.resources.copier.aclose()

    def close(self) -> None:
        """Once the node's tasks have ended."""
        if self.resources.ucx_worker is not None:
            self.resources.ucx_worker.close()
        self.resources.copier.close()
        self.resources.pool.close()

    def _fail_ucx_connections(self, why: str) -> None:
        if self._ucx_connections:
            logger.warning("%s, so its transfers fail", why)
        for ucx_connection in self._ucx_connections.values():
            ucx_connection.fail(why)

    def _ucx_connection(self, peer: Peer) -> UcxConnection | None:
        if peer not in self._ucx_connections and self.resources.ucx_worker is not None:
            self._ucx_connections[peer] = UcxConnection(
                self.resources, self.resources.ucx_worker, peer
            )
            peer.on_death.append(lambda peer: self._ucx_connections.pop(peer).close())
        return self._ucx_connections.get(peer)

    def _on_message(self, peer: Peer, head: bytes, body: Bytes) -> None:
        match message := messages.decode(head):
            case messages.Chunk():
                self.receiver(peer).on_chunk(message, body)
            case messages.Receipts():
                self.bulk_sender.on_receipts(peer, message)
            case messages.Wanted(id):
                self.bulk_sender.on_wanted(peer, id)
            case messages.Aborted(id, reason):
                self.receiver(peer).on_aborted(id, reason)
            case messages.Forget(key):
                self.receiver(peer).on_forget(key)
            case _:
                if (ucx_connection := self._ucx_connection(peer)) is None:
                    raise ProtocolError("this node does not use UCX")
                ucx_connection.on_message(message, self.bulk_sender.transfers_to(peer))


def _stage_what_is_common(
    staging: Staging, messages: Sequence[Sequence[Part | Staged]]
) -> list[list[Part | Staged]]:
    fresh = [
        {part.identity: part for part in parts if isinstance(part, Part)} for parts in messages
    ]
    uses = Counter(identity for parts in fresh for identity in parts)
    common = {key: part for parts in fresh for key, part in parts.items() if uses[key] > 1}
    copies = dict(zip(common, staging.add(list(common.values())), strict=True))
    return [
        [copies.get(part.identity, part) if isinstance(part, Part) else part for part in parts]
        for parts in messages
    ]
