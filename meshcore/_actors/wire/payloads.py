"""The one way in which values go into a message, and come out of it.

    payload = payloads.pack(values, what)               pickles them, and checks the limits
    await payloads.stage([payload], ...)                copies its large parts, if it has any
    payloads.send(to, head, payload, ...)               or `multicast`

    inbound = payloads.receive(source, head, body, ...)     as the message arrives
    values = payloads.open(inbound, count, what)            once it is ready; or else `discard`

- There must be no checkpoint between `pack` and `stage`, so that what arrives is what was there at
  the call (G11). `stage` is the only step that waits.
- `send` has no checkpoint and does not raise, so a message is sent whole or not at all (G2).
- Definitions and port counts go ahead of the message that needs them, in the same session.
- `receive` is called for every message, even one that nobody wants: its ports have been counted
  for this node, and its sender keeps its large data until it hears.
- A small message arrives as its bare bytes, since a wrapper would show in the time of every call.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import msgspec

from meshcore._actors.model.context import working_contexts
from meshcore._actors.model.messages import Attachments, Message, Ref, WithPayload, encode
from meshcore._actors.wire.association import Association
from meshcore._actors.wire.dispatcher import Dispatcher
from meshcore._actors.wire.guard import LoopGuard
from meshcore._actors.wire.port_refs import PortRef, PortRefs
from meshcore._actors.wire.return_paths import ReturnPath
from meshcore._actors.wire.sharing import Sharing
from meshcore._base.config import Bulk
from meshcore._base.errors import SerializationError, TransferError
from meshcore._base.ranks import RankSet
from meshcore._codec.exceptions import pack_exception, unpack_exception
from meshcore._codec.script.definitions import Definitions
from meshcore._codec.values import BadValue, Codec, Payload
from meshcore._delivery.bulk.inbound import InboundBuffers
from meshcore._delivery.bulk.transfers import OutboundTransfer
from meshcore._delivery.bulk.transport import BulkTransport
from meshcore._delivery.membership import Membership
from meshcore._delivery.relays.answers import MAX_ANSWER
from meshcore._delivery.relays.multicaster import Question
from meshcore._delivery.relays.node import Dispatch, Relays
from meshcore._delivery.remoting import Remoting
from meshcore._memory.streams import Contexts, catch_up
from meshcore._protocol.frames import ACTORS, Bytes

MAX_PORTS = 4096  # they are listed in a message's head, which has to fit in one frame

# What an error calls the value at an index, or with `None`, the whole payload.
Name: TypeAlias = str | Callable[[int | None], str]


class Bundle(msgspec.Struct, frozen=True):
    """A pickle that has come with ports, definitions or large data, which it keeps alive."""

    body: Bytes
    held: Sequence[object]
    buffers: InboundBuffers | None


InboundPayload: TypeAlias = Bytes | Bundle


def pending_buffers(inbound: InboundPayload) -> InboundBuffers | None:
    """Its large data, if that is still on its way. It cannot be opened until that is ready."""
    if type(inbound) is Bundle and inbound.buffers and not inbound.buffers.is_ready:
        return inbound.buffers
    return None


def is_bare(payload: Payload) -> bool:
    """Whether nothing has to be done for each receiver."""
    return not (payload.parts or payload.definitions or payload.attachments)


def discard(inbound: InboundPayload) -> None:
    """Cancel the transfer of its large data. Its ports go with the last reference to it."""
    if type(inbound) is Bundle and inbound.buffers:
        inbound.buffers.cancel()


class Payloads:
    """`pack` and `open` may be used on another thread, if that brings a `codec` of its own."""

    def __init__(self, remoting: Remoting, guard: LoopGuard, dispatcher: Dispatcher) -> None:
        self.codec = Codec(Definitions(remoting.ref.id))
        self.relays = Relays(remoting)
        self.sharing = Sharing(
            self.codec, guard, dispatcher, self.relays, forgets=remoting.platform.is_real
        )
        self.port_refs = PortRefs(remoting, guard, dispatcher)
        self.bulk_transport = BulkTransport(remoting, guard.call_soon)
        self._bulk_sender = self.bulk_transport.bulk_sender
        self._config = remoting.config
        self._place = remoting.ref.place

    # Going out

    def pack(self, values: Sequence[object], what: Name, codec: Codec | None = None) -> Payload:
        """Raises `SerializationError`."""
        try:
            if contexts := working_contexts():
                _catch_up(contexts)
            payload = (codec or self.codec).pack(values)
        except BadValue as bad:
            why = f"{_name(what, bad.index)} cannot be pickled: {bad.why}"
            raise SerializationError(why) from bad.__cause__
        if payload.size > (limit := self._config.max_message_size):
            raise SerializationError(
                f"{_name(what, len(values) - 1)} brings the message to {payload.size} bytes, "
                f"past the limit of {limit} (Config.max_message_size)"
            )
        if len(payload.attachments) > MAX_PORTS:
            raise SerializationError(
                f"{_name(what, len(values) - 1)} brings the message past {MAX_PORTS} ports"
            )
        return payload

    def pack_error(self, error: BaseException, where: str, limit: int | None = None) -> Payload:
        """It never fails, and has no large parts."""
        _catch_up(working_contexts() or {})
        return pack_exception(self.codec, error, where, limit or self._config.max_message_size)

    def stage_at_once(self, payload: Payload, what: Name, bulk: Bulk = "auto") -> bool:
        """As `stage`, if that would not wait. It says whether it did."""
        try:
            parts = self.bulk_transport.stage_at_once(payload.parts, self.bulk_or_default(bulk))
        except TransferError as error:
            raise _not_sent(what, error) from error.__cause__
        payload.parts = parts or payload.parts
        return parts is not None

    async def stage(
        self, payloads: Sequence[Payload], contexts: Contexts, what: Name, bulk: Bulk = "auto"
    ) -> None:
        """They share one copy of whatever they have in common. Raises `TransferError`."""
        if len(payloads) == 1 and self.stage_at_once(payloads[0], what, bulk):
            return
        parts = [payload.parts for payload in payloads]
        try:
            staged = await self.bulk_transport.stage(parts, self.bulk_or_default(bulk), contexts)
        except TransferError as error:
            raise _not_sent(what, error) from error.__cause__
        for payload, some in zip(payloads, staged, strict=True):
            payload.parts = some

    def send(
        self,
        to: Association,
        head: WithPayload,
        payload: Payload,
        bulk: Bulk = "auto",
        may_write: bool = True,
    ) -> Sequence[OutboundTransfer]:
        """`may_write` says that nothing else will read the staged copy, so `to` can have it.

        It gives the transfers of the large parts. `head` can be used again.
        """
        if payload.definitions or payload.attachments or head.attached:
            head.attached = self._send_ahead(to, payload)
        head.bulk = bool(payload.parts)
        if not head.bulk:
            to.peer.send(ACTORS, encode(head), payload.body)
            return ()
        manifest, offers = self._bulk_sender.describe(
            payload.body, payload.parts, self.bulk_or_default(bulk), may_write=may_write
        )
        to.peer.send(ACTORS, encode(head), manifest)
        return self._bulk_sender.begin(offers, [to.peer])

    def answer(
        self, to: Association, path: ReturnPath, head: WithPayload, payload: Payload
    ) -> None:
        """As `send`, for the outcome of a request that was multicast."""
        if payload.parts or len(payload.body) > MAX_ANSWER:
            self.send(to, head, payload)
            return path.end()
        head.attached = self._send_ahead(to, payload)
        path.end(head, payload.body)

    def multicast(
        self,
        membership: Membership,
        to: Mapping[int, Association],
        head: WithPayload,
        payload: Payload,
        bulk: Bulk,
        question: Question | None,
        others: RankSet | None = None,
    ) -> Dispatch:
        """As `send`, to the processes at several ranks, by relay where that helps.

        Only a payload that `is_bare` can go to `others`, whose associations are not looked at.
        """

        def define(some: Iterable[Association], message: Message, body: Bytes) -> None:
            chosen = set(some)
            self.tell(membership, {at: it for at, it in to.items() if it in chosen}, message, body)

        for definition in payload.definitions:
            self.sharing.define(definition, to.values(), define)
        if payload.definitions or payload.attachments:
            for association in to.values():
                head.attached = self._send_ahead(association, payload)
        peers, body = {rank: each.peer for rank, each in to.items()}, payload.body
        head.bulk = bool(payload.parts)
        if head.bulk:
            body, offers = self._bulk_sender.describe(
                body, payload.parts, self.bulk_or_default(bulk), may_write=False
            )
        dispatch = self.relays.send(
            membership, peers, ACTORS, encode(head), body, others=others, question=question
        )
        if head.bulk:
            ranks = {peer: rank for rank, peer in peers.items()}
            by_relay = self.relays.multicast(membership, ranks)
            dispatch.transfers = self._bulk_sender.begin(offers, list(ranks), by_relay)
        return dispatch

    def tell(
        self,
        membership: Membership | None,
        to: Mapping[int, Association],
        message: Message,
        body: Bytes = b"",
        others: RankSet | None = None,
    ) -> None:
        """As `multicast`, for a message with no values and no answer."""
        peers = {rank: each.peer for rank, each in to.items()}
        self.relays.send(membership, peers, ACTORS, encode(message), body, others=others)

    def bulk_or_default(self, bulk: Bulk) -> Bulk:
        """A mesh's setting overrides the node's own, unless it is "auto"."""
        return self._config.bulk if bulk == "auto" else bulk

    def _send_ahead(self, to: Association, payload: Payload) -> Attachments:
        attached: list[Ref | int] = []
        for port_ref in payload.attachments:
            self.port_refs.report(port_ref.port, to.ref, +1)
            attached.append(port_ref.port)
        for definition in payload.definitions:
            if to.shared.lacks(definition):
                self.sharing.define(definition, [to])
            if definition.id not in attached:
                attached.append(definition.id)
        return attached

    # Coming in

    def receive(
        self, source: Association, head: WithPayload, body: Bytes, contexts: Contexts
    ) -> InboundPayload:
        """`contexts` say on which GPU arrays are to arrive."""
        if not (head.attached or head.bulk):
            return body
        held = [
            self.sharing.take(source, each) if isinstance(each, int) else self.port_refs.take(each)
            for each in head.attached
        ]
        if not head.bulk:
            return Bundle(body, held, None)
        buffers = self.bulk_transport.receive(source.peer, body, contexts)
        return Bundle(buffers.body, held, buffers)

    def open(
        self, inbound: InboundPayload, count: int, what: Name, codec: Codec | None = None
    ) -> list[Any]:
        """Once only. Raises `SerializationError` or `TransferError`."""
        if not isinstance(inbound, Bundle):
            try:
                return (codec or self.codec).unpack(inbound, count)
            except BadValue as bad:
                raise _unpickling_error(what, bad) from bad.__cause__
        try:
            buffers = inbound.buffers.take() if inbound.buffers else ()
        except TransferError as error:
            failure = str(error)  # not the error, whose frames would hold the payload
        else:
            return self.unpack(inbound.body, inbound.held, buffers, count, what, codec)
        _release_ports(inbound.held)
        raise TransferError(f"{_name(what, None)} did not arrive {self._place}: {failure}")

    def open_error(self, inbound: InboundPayload) -> Exception:
        """It never fails: an exception that cannot be rebuilt becomes a `RemoteError`."""
        return unpack_exception(
            self.codec, inbound.body if isinstance(inbound, Bundle) else inbound
        )

    def open_own(self, payload: Payload, count: int, contexts: Contexts, what: Name) -> list[Any]:
        """What a receiver would have got of a staged payload. It blocks while it copies."""
        buffers = payload.parts and self.bulk_transport.unload(payload.parts, contexts)
        return self.unpack(payload.body, (), buffers, count, what)

    def unpack(
        self,
        body: Bytes,
        held: Sequence[object],
        buffers: Sequence[Any],
        count: int,
        what: Name,
        codec: Codec | None = None,
    ) -> list[Any]:
        """For a payload whose large parts are here, as when it came inside another."""
        try:
            return (codec or self.codec).unpack(body, count, held, buffers)
        except BadValue as bad:
            _release_ports(held)
            raise _unpickling_error(what, bad) from bad.__cause__


def _catch_up(contexts: Contexts) -> None:
    """Pickling may read a GPU. If that has failed, only a value which does must fail too."""
    with contextlib.suppress(TransferError):
        catch_up(contexts)


def _name(what: Name, index: int | None) -> str:
    return what if isinstance(what, str) else what(index)


def _not_sent(what: Name, error: TransferError) -> TransferError:
    return TransferError(f"{_name(what, None)} was not sent: {error}")


def _release_ports(held: Sequence[object]) -> None:
    """An error's frames may keep the payload that failed, and must not keep its ports open (G6)."""
    for each in held:
        if isinstance(each, PortRef):
            each.release()


def _unpickling_error(what: Name, bad: BadValue) -> SerializationError:
    return SerializationError(f"{_name(what, bad.index)} cannot be unpickled: {bad.why}")
