"""One node's handling of large data. It only wires the parts together."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import anyio

from meshcore._base.config import Bulk
from meshcore._base.errors import ProtocolError, TransferError
from meshcore._base.loop import start_protected
from meshcore._delivery.bulk import messages
from meshcore._delivery.bulk.inbound import ArrivingBuffers, InboundBuffers, map_at_once
from meshcore._delivery.bulk.receiver import BulkReceiver
from meshcore._delivery.bulk.resources import BulkResources
from meshcore._delivery.bulk.sender import BulkSender
from meshcore._delivery.bulk.ucx_connection import UcxConnection
from meshcore._delivery.bulk.ucx_rma import UcxRma
from meshcore._delivery.peer import Peer
from meshcore._delivery.remoting import Remoting
from meshcore._memory.ipc import Export
from meshcore._memory.parts import Part, Staged, Staging, stage_at_once
from meshcore._memory.streams import Contexts
from meshcore._memory.unloading import unload_here
from meshcore._protocol.frames import BULK, Bytes

_LINGER = 1.0


class BulkTransport:
    def __init__(
        self, remoting: Remoting, call_soon: Callable[[Callable[[], object]], None]
    ) -> None:
        self.resources = BulkResources(remoting, call_soon)
        self.bulk_sender = BulkSender(self.resources)
        self._receivers: dict[Peer, BulkReceiver] = {}
        self._ucx: dict[tuple[Peer, bool], tuple[UcxConnection, UcxRma]] = {}  # and if on a GPU
        remoting.handlers[BULK] = self._on_message
        start_protected(remoting.group, self.resources.pool.expire)

    def enable(self, bulk: Bulk) -> None:
        """Start UCX if `bulk` asks for it. In a simulation the link stands for it."""
        if bulk == "ucx" and self.resources.remoting.platform.is_real:
            self.resources.start_ucx()

    def move_to(self, tcp_host: str | None) -> None:
        """The node has begun to listen there."""
        for ucx_worker in self.resources.ucx_workers:
            ucx_worker.move_to(tcp_host)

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
        if staging.on_gpus:
            start_protected(resources.remoting.group, self._see_out, staging)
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
        ucx_connection = functools.partial(self._ucx_connection, peer) if by_ucx else None
        return ArrivingBuffers(self.resources, receiver, ucx_connection, decoded, contexts)

    def receiver(self, peer: Peer) -> BulkReceiver:
        receiver = self._receivers.get(peer) or BulkReceiver(self.resources, peer)
        if peer not in self._receivers and peer.down_reason is None:
            self._receivers[peer] = receiver
            peer.on_death.append(lambda peer: self._receivers.pop(peer).close())
        return receiver

    def rma(self, peer: Peer, *, on_gpu: bool) -> UcxRma | None:
        """For a peer on another host, if this node's UCX may go there."""
        ucx_worker = self.resources.ucx_worker
        if ucx_worker is None or ucx_worker.reach != "network" or self.resources.is_near(peer):
            return None
        pair = self._ucx_with(peer, on_gpu)
        return pair[1] if pair else None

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
        for ucx_worker in self.resources.ucx_workers:
            ucx_worker.close()
        self._ucx.clear()
        self.resources.copier.close()
        self.resources.pool.close()

    async def _see_out(self, staging: Staging) -> None:
        try:
            await staging.see_out()
        except TransferError as error:
            for block_ref in staging.on_gpus:
                assert isinstance(block_ref.block, Export)
                self.bulk_sender.abort(block_ref.block, str(error))

    def _ucx_connection(self, peer: Peer, on_gpu: bool) -> UcxConnection | None:
        pair = self._ucx_with(peer, on_gpu)
        return pair[0] if pair else None

    def _ucx_with(self, peer: Peer, on_gpu: bool) -> tuple[UcxConnection, UcxRma] | None:
        resources, key = self.resources, (peer, on_gpu)
        worker = resources.gpu_ucx_worker() if on_gpu else resources.ucx_worker
        if worker and key not in self._ucx and peer.down_reason is None:
            connection = UcxConnection(resources, worker, peer)
            self._ucx[key] = connection, UcxRma(resources, worker, connection, peer)
            peer.on_death.append(lambda _: self._close_ucx(key))
        return self._ucx.get(key)

    def _close_ucx(self, key: tuple[Peer, bool]) -> None:
        for each in self._ucx.pop(key, ()):
            each.close()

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
                if (pair := self._ucx_with(peer, message.on_gpu)) is None:
                    raise ProtocolError("this node does not use UCX")
                connection, rma = pair
                if isinstance(message, messages.RmaMessage):
                    rma.on_message(message)
                else:
                    connection.on_message(message, self.bulk_sender.transfers_to(peer))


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
