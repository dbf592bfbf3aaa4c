"""One node's handling of large data. It only wires the parts together."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import anyio

from meshcore._base.config import Bulk
from meshcore._base.errors import ProtocolError
from meshcore._base.loop import logger, start_protected
from meshcore._delivery.bulk import messages
from meshcore._delivery.bulk.arrival import Arrival
from meshcore._delivery.bulk.depot import Depot
from meshcore._delivery.bulk.intake import Intake
from meshcore._delivery.bulk.lines import Line
from meshcore._delivery.bulk.shipping import Shipping
from meshcore._delivery.peer import Peer
from meshcore._delivery.post import Post
from meshcore._memory.fabric import Fabric
from meshcore._memory.gpu import Contexts
from meshcore._memory.parts import Part, Staged, Staging, unload_here
from meshcore._protocol.frames import BULK, Bytes

_LINGER = 1.0


class Freight:
    def __init__(self, post: Post, call_soon: Callable[[Callable[[], object]], None]) -> None:
        self.depot = Depot(post, call_soon)
        self.shipping = Shipping(self.depot)
        self._intakes: dict[Peer, Intake] = {}
        self._lines: dict[Peer, Line] = {}
        post.handlers[BULK] = self._on_message
        start_protected(post.group, self.depot.pool.expire)

    def enable(self, bulk: Bulk) -> None:
        """Start UCX if `bulk` asks for it. In a simulation the link stands for it."""
        depot, post = self.depot, self.depot.post
        if bulk == "ucx" and depot.fabric is None and post.seams.is_real:
            depot.fabric = Fabric(post.tcp_host, in_clear=not post.config.encrypt)
            depot.fabric.on_jam = self._fail_every_line
            start_protected(post.group, depot.fabric.run)

    async def stage(
        self, parts: Sequence[Part | Staged], bulk: Bulk, contexts: Contexts
    ) -> list[Staged]:
        return (await self.stage_each([parts], bulk, contexts))[0]

    async def stage_each(
        self, messages: Sequence[Sequence[Part | Staged]], bulk: Bulk, contexts: Contexts
    ) -> list[list[Staged]]:
        """Copy the parts of several messages, and once only whatever they have in common.

        All are taken as they are now, so the caller must have had no checkpoint since pickling.
        """
        staging = Staging(self.depot.pool, self.depot.mover, contexts, shared=bulk == "auto")
        if len(messages) > 1:
            messages = _stage_what_is_common(staging, messages)
        staged = [staging.add(parts) for parts in messages]
        await staging.finish()
        return staged

    def unload(self, parts: Sequence[Staged], contexts: Contexts) -> list[Any]:
        """What a receiver would have got. It blocks while anything is copied."""
        return unload_here(parts, self.depot.mover, contexts)

    def land(self, peer: Peer, manifest: Bytes, contexts: Contexts) -> Arrival:
        decoded = messages.decode_manifest(manifest)
        fabric = self.depot.fabric
        by_ucx = fabric and any(offer.by_ucx == fabric.reach for offer in decoded.offers)
        line = self._line(peer) if by_ucx else None
        return Arrival(self.depot, self.intake(peer), line, decoded, contexts)

    def intake(self, peer: Peer) -> Intake:
        intake = self._intakes.get(peer) or Intake(self.depot, peer)
        if peer not in self._intakes and peer.fate is None:
            self._intakes[peer] = intake
            peer.on_death.append(lambda peer: self._intakes.pop(peer).close())
        return intake

    async def take_leave(self, grace: float) -> None:
        """See out what is on its way, and give back whatever maps a GPU, ours or a peer's."""
        with anyio.move_on_after(grace):
            await self.shipping.drain()
        self.depot.pool.drop_idle()
        for intake in self._intakes.values():
            intake.close_mappings()
        with anyio.move_on_after(_LINGER):
            await self.shipping.wait_until_closed()
        with anyio.move_on_after(max(grace, _LINGER)):
            await self.depot.mover.aclose()

    def close(self) -> None:
        """Once the node's tasks have ended."""
        if self.depot.fabric is not None:
            self.depot.fabric.close()
        self.depot.mover.close()
        self.depot.pool.close()

    def _fail_every_line(self, why: str) -> None:
        if self._lines:
            logger.warning("%s, so its transfers fail", why)
        for line in self._lines.values():
            line.fail(why)

    def _line(self, peer: Peer) -> Line | None:
        if peer not in self._lines and self.depot.fabric is not None:
            self._lines[peer] = Line(self.depot, self.depot.fabric, peer)
            peer.on_death.append(lambda peer: self._lines.pop(peer).close())
        return self._lines.get(peer)

    def _on_message(self, peer: Peer, head: bytes, body: Bytes) -> None:
        match message := messages.decode(head):
            case messages.Chunk():
                self.intake(peer).on_chunk(message, body)
            case messages.Receipts():
                self.shipping.on_receipts(peer, message)
            case messages.Wanted(id):
                self.shipping.on_wanted(peer, id)
            case messages.Aborted(id, reason):
                self.intake(peer).on_aborted(id, reason)
            case messages.Forget(key):
                self.intake(peer).on_forget(key)
            case _:
                if (line := self._line(peer)) is None:
                    raise ProtocolError("this node does not use UCX")
                line.on_message(message, self.shipping.shipments_to(peer))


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
