"""Inboxes: tagged values from node to node, with no mailbox, order, window or reply.

They are for a library that has bounds and acknowledgements of its own, such as a graph.
- A value arrives once, unless either node dies or the inbox has closed. One with large data may be
  overtaken.
- It is unpickled when its receiver chooses, on whichever thread. So each inbox has its own codec.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from meshcore._actors.model.context import Identity
from meshcore._actors.model.messages import Push, Ref
from meshcore._actors.wire.association import Association
from meshcore._actors.wire.dispatcher import Dispatcher
from meshcore._actors.wire.guard import LoopGuard
from meshcore._actors.wire.payloads import InboundPayload, Payloads, discard, pending_buffers
from meshcore._base.config import Bulk
from meshcore._codec.extraction import LARGE
from meshcore._codec.script.definitions import Definition
from meshcore._codec.values import Payload
from meshcore._delivery.bulk.inbound import InboundBuffers
from meshcore._delivery.bulk.transfers import OutboundTransfer
from meshcore._delivery.peer import Peer
from meshcore._delivery.remoting import Remoting
from meshcore._memory.parts import HostForm, Staged
from meshcore._protocol.frames import PING, Bytes

OnPush: TypeAlias = Callable[[int, InboundPayload], object]


class Inboxes:
    """Those that are open in one node."""

    def __init__(
        self, remoting: Remoting, guard: LoopGuard, dispatcher: Dispatcher, payloads: Payloads
    ) -> None:
        self.remoting = remoting
        self.guard = guard
        self.dispatcher = dispatcher
        self.payloads = payloads
        self.by_id: dict[int, Inbox] = {}
        dispatcher.on(Push, self._on_push)

    def _on_push(self, association: Association, push: Push, body: Bytes) -> None:
        if inbox := self.by_id.get(push.inbox):
            inbox.take(
                push.tag, self.payloads.receive(association, push, body, inbox.owner.contexts)
            )
        else:
            discard(self.payloads.receive(association, push, body, {}))


class Inbox:
    """`pack` and `open` may be used on any one thread at a time, and the rest on the loop."""

    def __init__(
        self, inboxes: Inboxes, owner: Identity, on_push: OnPush, bulk: Bulk, keeps: int
    ) -> None:
        remoting, payloads = inboxes.remoting, inboxes.payloads
        resources = payloads.bulk_transport.resources
        self.owner = owner
        self.ref = Ref(remoting.ref, remoting.platform.new_id())
        self.config = remoting.config
        self.platform = remoting.platform
        self.bulk = payloads.bulk_or_default(bulk)
        self.copier = resources.copier
        self.check_usable = inboxes.guard.check_usable
        self._inboxes = inboxes
        self._payloads = payloads
        self._pool = resources.pool
        self._on_push = on_push
        self._codec = payloads.codec.clone(keeps if self.bulk == "auto" else LARGE)
        self._arriving: set[InboundBuffers] = set()
        self._senders: list[InboxSender] = []
        inboxes.by_id[self.ref.id] = self

    def pack(self, value: object, what: str) -> Payload:
        """If it has `parts`, it must be staged before `value` can change."""
        return self._payloads.pack((value,), what, self._codec)

    async def stage(self, payloads: Sequence[Payload], what: str) -> None:
        """All as they are now. They share one copy of whatever they have in common."""
        await self._payloads.stage(payloads, self.owner.contexts_now, what, self.bulk)

    def allocate(self, size: int) -> tuple[Staged, memoryview]:
        """Something to pack that needs no staging, and its bytes. It arrives as a `memoryview`."""
        block_ref = (self._pool.shared if self.bulk == "auto" else self._pool.private)(size)
        return Staged(block_ref, 0, size, HostForm.VIEW), block_ref.region.view()

    def open(self, inbound: InboundPayload, what: str) -> Any:
        return self._payloads.open(inbound, 1, what, self._codec)[0]

    def sender_to(self, to: Ref, on_death: Callable[[str], object]) -> "InboxSender":
        """`on_death` is told how that node ended, in words that read on from its name."""
        self._senders.append(sender := InboxSender(self._inboxes, self.bulk, to, on_death))
        return sender

    def close(self) -> None:
        del self._inboxes.by_id[self.ref.id]
        while self._arriving:
            self._arriving.pop().cancel()
        while self._senders:
            self._senders.pop().close()
        del self._on_push  # a cycle would keep all that its owner holds until a collection

    def take(self, tag: int, inbound: InboundPayload) -> None:
        if (buffers := pending_buffers(inbound)) is None:
            self._on_push(tag, inbound)
        else:
            self._arriving.add(buffers)
            buffers.on_ready = functools.partial(self._on_arrival, tag, inbound, buffers)

    def _on_arrival(self, tag: int, inbound: InboundPayload, buffers: InboundBuffers) -> None:
        self._arriving.remove(buffers)
        self._on_push(tag, inbound)


class InboxSender:
    """The way from one inbox to another."""

    def __init__(
        self, inboxes: Inboxes, bulk: Bulk, to: Ref, on_death: Callable[[str], object]
    ) -> None:
        self._guard = inboxes.guard
        self._payloads = payloads = inboxes.payloads
        self._bulk = bulk
        self._to = to.id
        self._association = inboxes.dispatcher.association(to.home)
        self._peer = peer = self._association.peer
        self._on_death = on_death
        self._transfers: list[OutboundTransfer] = []
        self._defined: dict[Definition, int] = {}  # and the frame after each
        self.is_near = payloads.bulk_transport.resources.is_near(peer)
        if peer.down_reason is None:
            peer.on_death.append(self._note_death)
        else:
            self._note_death(peer)

    @property
    def is_dead(self) -> bool:
        return self._peer.down_reason is not None

    async def connect(self) -> None:
        """Return once there is a link to that node, or it is dead."""
        await self._peer.wait_linked()

    def send(self, tag: int, payload: Payload, *, is_only: bool = True) -> None:
        """It never waits. `is_only` says that nobody else is sent this payload."""
        head = Push(self._to, tag)
        if transfers := self._payloads.send(self._association, head, payload, self._bulk, is_only):
            self._transfers = list(transfers)
        if new := [each for each in payload.definitions if each not in self._defined]:
            self._defined.update(dict.fromkeys(new, self._peer.session.sent))
            self._peer.signal(PING)  # its acknowledgement will show that they have arrived

    def send_from_anywhere(self, tag: int, payload: Payload, *, is_only: bool = True) -> None:
        if self._guard.is_on_its_loop():
            return self.send(tag, payload, is_only=is_only)
        self._guard.call_soon(functools.partial(self.send, tag, payload, is_only=is_only))

    def needs_only_its_body(self, payload: Payload) -> bool:
        """Whether that node could open `payload.body`, were it to get there by some other way."""
        if payload.parts or payload.attachments:
            return False
        return not payload.definitions or all(
            self._defined.get(each, math.inf) <= self._peer.session.acked
            for each in payload.definitions
        )

    @property
    def is_clear(self) -> bool:
        """Whether what was last sent will arrive even if this loop now blocks."""
        return not self._transfers and self._peer.is_written

    async def wait_until_clear(self) -> None:
        while self._transfers:
            await self._transfers.pop().wait_until_handed_over()
        await self._peer.wait_written()

    def close(self) -> None:
        if self._peer.down_reason is None:
            self._peer.on_death.remove(self._note_death)
        self._on_death = lambda how: None

    def _note_death(self, peer: Peer) -> None:
        assert peer.down_reason is not None
        self._on_death(peer.down_reason.reason)
