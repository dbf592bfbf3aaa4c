"""Where one node's actor messages go out and come in."""

import functools
import itertools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from meshcore._actors import messages
from meshcore._actors.answers import Answers
from meshcore._actors.contact import Contact
from meshcore._actors.context import actor_var
from meshcore._actors.deadlock import Detector
from meshcore._actors.endpoints import Endpoint
from meshcore._actors.leases import Leases
from meshcore._actors.letters import Letter, Recipient
from meshcore._actors.messages import Loss, MeshSpec, Mode, Ref, Request
from meshcore._actors.portals.base import BasePortal, portal_var
from meshcore._actors.returns import Returns
from meshcore._actors.routes import Routes
from meshcore._actors.sender import Sender, Tally
from meshcore._actors.sharing import Sharing
from meshcore._actors.tracing import Tracer
from meshcore._actors.trays import Tray, on_slip
from meshcore._agent.survey.board import Board
from meshcore._base.address import NodeRef
from meshcore._base.block import Block
from meshcore._base.config import Bulk
from meshcore._base.errors import UsageError
from meshcore._base.loop import native
from meshcore._codec.exceptions import pack_exception, unpack_exception
from meshcore._codec.script.definitions import Definitions
from meshcore._codec.values import BadValue, Codec, Parcel
from meshcore._delivery.bulk.freight import Freight
from meshcore._delivery.peer import Fate, Peer
from meshcore._delivery.post import Post
from meshcore._delivery.relay import Dispatch, Relays
from meshcore._delivery.roster import Roster, Rosters
from meshcore._protocol.frames import ACTORS, Bytes

MAX_PORTS = 4096  # they are listed in a message's head, which has to fit in one frame
_REMEMBERED_ENDINGS = 4096
CLOSED = Fate("is out of reach, since the block that this handle belongs to has ended", clean=True)


class Exchange:
    def __init__(self, post: Post) -> None:
        self.post = post
        self.codec = Codec(self, Definitions(post.ref.id))
        self.sharing = Sharing(
            self.codec, lambda: self.contacts, self.call_soon, forgets=post.seams.is_real
        )
        self.rosters = Rosters(post)
        self.returns = Returns()
        self.tally = Tally()
        self.sender = Sender(0, "the program", self.tally, self.returns.take)
        self.leases = Leases(post.group, self.call_soon, self._release)
        self.deadlocks = Detector(self)
        self.recipients: dict[int, Recipient] = {}
        self.all_routes: MutableMapping[tuple[Hashable, int], Routes] = WeakValueDictionary()
        # Those of the handles that have come in messages, while any is held or among the latest.
        self.arrived_specs: MutableMapping[int, MeshSpec] = WeakValueDictionary()
        self._latest_specs: deque[MeshSpec] = deque(maxlen=64)
        self.arrived_homes: set[str] = set()  # the nodes of the ports and loans that have come
        self.ending_blocks: WeakKeyDictionary[Block[Any], None] = WeakKeyDictionary()
        self.trays: dict[int, Tray] = {}
        self.on_failed: dict[int, Callable[[messages.Failed, Exception | None], None]] = {}
        self.on_port_count: dict[int, Callable[[Contact, int], None]] = {}
        self.next_id = itertools.count(1).__next__
        self.checkpoint_if_cancelled = native().checkpoint_if_cancelled
        self.board = Board()
        self.tracer: Tracer | None = None
        self.closed = False
        self.freight = Freight(post, self.call_soon)
        self._answers = Answers(self)
        self._relays = Relays(post)
        self._contacts: dict[Peer, Contact] = {}
        self._endings: dict[int, tuple[str, Loss]] = {}
        self.portal = portal_var.get()
        self._pid = os.getpid()
        self._thread: int | None = threading.get_ident()  # None once it is of no use to any
        _exchanges[self] = None
        self._handlers: dict[type, Callable[..., None]] = {
            messages.Request: self._on_request,
            messages.Reply: self._answers.on_reply,
            messages.Item: self._answers.on_item,
            messages.Raised: self._answers.on_raised,
            messages.Refused: self._answers.on_refused,
            messages.Cancel: self._on_cancel,
            messages.Notices: self._on_notices,
            messages.Define: self.sharing.on_message,
            messages.Forget: self.sharing.on_message,
            messages.Forgotten: self.sharing.on_message,
            messages.Apply: self.sharing.on_message,
            messages.PortCount: self._on_port_count,
            messages.Failed: self._on_failed,
            messages.Probe: self.deadlocks.on_probe,
            messages.Slip: functools.partial(on_slip, self),
            messages.Traced: self._on_traced,
        }
        post.handlers[ACTORS] = self._on_message
        post.watch = self.rosters.watch

    # Going out

    def is_on_its_loop(self) -> bool:
        return self._thread == threading.get_ident()

    def portal_from_here(self) -> BasePortal | None:
        """How the running thread gets to this node's loop, if it must and can."""
        if self._thread in (None, threading.get_ident()):
            return None
        return context.portal if (context := actor_var.get()) else self.portal

    def check_usable(self) -> None:
        if self._thread == threading.get_ident():
            return
        if self._pid != os.getpid():
            raise UsageError("this handle was made before a fork, and is of no use in the child")
        if self.closed:
            raise UsageError("this handle was used after the block that it belongs to had ended")
        raise UsageError(
            "this handle belongs to another thread's event loop; go through the Portal that it "
            "came from, or in a plain def endpoint, current_actor().portal"
        )

    def current_sender(self) -> Sender:
        self.check_usable()
        context = actor_var.get()
        if context is not None and context._runner.exchange is self:
            return context._runner.sender
        return self.sender

    def routes(self, spec: MeshSpec) -> Routes:
        routes = self.all_routes.get((spec.anchor.id, spec.id))
        if routes is None:
            if spec.sizes or spec.keeper:
                roster = self.rosters.follow(spec.anchor)
            else:
                roster = Roster.of_one(self.post, self.post.peer(spec.anchor))
            routes = self.all_routes[spec.anchor.id, spec.id] = Routes(spec, roster, self.contact)
        return routes

    def spec_of_one(self, ref: Ref, name: str, endpoints: dict[str, Endpoint]) -> MeshSpec:
        config = self.post.config
        return MeshSpec(
            ref.id,
            name,
            ref.home,
            {},
            (0,),
            endpoints,
            config.window,
            config.window_bytes,
            math.inf,
        )

    @property
    def contacts(self) -> list[Contact]:
        return list(self._contacts.values())

    def contact(self, ref: NodeRef) -> Contact:
        peer = self.post.peer(ref)
        return self._contacts.get(peer) or self._meet(peer)

    def pack(self, values: Sequence[object], codec: Codec | None = None) -> Parcel:
        """Raises `BadValue`, whose `why` reads on from the name of the value."""
        try:
            parcel = (codec or self.codec).pack(values)
        except BadValue as bad:
            raise BadValue(bad.index, f"cannot be pickled: {bad.why}") from bad.__cause__
        if parcel.size > (limit := self.post.config.max_message_size):
            raise BadValue(
                len(values) - 1,
                f"brings the message to {parcel.size} bytes, past the limit of {limit} "
                "(Config.max_message_size)",
            )
        if len(parcel.attachments) > MAX_PORTS:
            raise BadValue(len(values) - 1, f"brings the message past {MAX_PORTS} ports")
        return parcel

    def pack_exception(
        self, contact: Contact, error: BaseException, where: str
    ) -> tuple[messages.Attached, bytes]:
        parcel = pack_exception(self.codec, error, where, self.post.config.max_message_size)
        return self.prepare(contact, parcel), parcel.body

    def prepare(self, contact: Contact, parcel: Parcel) -> messages.Attached:
        """Send ahead what `contact` needs for `parcel`, and say what is attached to it."""
        if not (parcel.definitions or parcel.attachments):
            return ()
        attached: list[Ref | int] = []
        for lease in parcel.attachments:
            self._count(lease.port, contact.peer.ref, +1)
            attached.append(lease.port)
        for definition in parcel.definitions:
            if contact.shared.lacks(definition):
                self.sharing.define(definition, [contact])
            if definition.id not in attached:
                attached.append(definition.id)
        return attached

    def multicast(
        self,
        roster: Roster,
        contacts: dict[int, Contact],
        request: Request,
        parcel: Parcel,
        bulk: Bulk,
    ) -> Dispatch:
        """Send the same request to the contacts at several ranks, by relay where that helps."""

        def to_some(some: list[Contact], message: messages.Message, body: bytes) -> None:
            chosen = set(some)
            by_rank = {rank: each for rank, each in contacts.items() if each in chosen}
            self._to_all(roster, by_rank, message, body)

        for definition in parcel.definitions:
            self.sharing.define(definition, contacts.values(), to_some)
        if parcel.definitions or parcel.attachments:
            for contact in contacts.values():
                request.attached = self.prepare(contact, parcel)
        if not parcel.parts:
            return self._to_all(roster, contacts, request, parcel.body)
        ranks = {contact.peer: rank for rank, contact in contacts.items()}
        manifest, shipments = self.freight.shipping.ship(
            parcel.body,
            parcel.parts,
            list(ranks),
            bulk=bulk,
            may_write=False,
            multicast=self._relays.multicast(roster, ranks),
        )
        request.bulk = True
        dispatch = self._to_all(roster, contacts, request, manifest)
        dispatch.shipments = shipments
        return dispatch

    def call_soon(self, callback: Callable[[], object]) -> None:
        """It may be called, as a finalizer is, on any thread, in a fork, or after the node's end.

        What an actor's thread asks for here is done before its job is seen to end.
        """
        if self._thread is not None:
            self.post.pump.soon_from_thread(lambda: self.closed or callback())

    def _release(self, port: Ref) -> None:
        self._count(port, self.post.ref, -1)

    def _count(self, port: Ref, holder: NodeRef, change: int) -> None:
        self.contact(port.home).send(messages.PortCount(port.id, holder, change))

    def _to_all(
        self, roster: Roster, contacts: dict[int, Contact], message: messages.Message, body: Bytes
    ) -> Dispatch:
        peers = {rank: contact.peer for rank, contact in contacts.items()}
        return self._relays.send(roster, peers, ACTORS, messages.encode(message), body)

    # Coming in

    def note_arrival(self, spec: MeshSpec) -> MeshSpec:
        """A handle has come. It must hold what this returns."""
        self._latest_specs.append(spec := self.arrived_specs.setdefault(spec.id, spec))
        return spec

    def take(self, contact: Contact, attached: messages.Attached) -> list[object]:
        """What an arriving message must hold until it is opened."""
        return [
            self.sharing.take(contact, each) if isinstance(each, int) else self.leases.take(each)
            for each in attached
        ]

    def remove_recipient(self, id: int, reason: str, loss: Loss) -> None:
        """Later requests for it are refused with `reason`."""
        del self.recipients[id]
        self._endings[id] = (reason, loss)
        if len(self._endings) > _REMEMBERED_ENDINGS:
            del self._endings[next(iter(self._endings))]

    def ending_of(self, id: int) -> tuple[str, Loss]:
        return self._endings.get(id, ("is not there", Loss.UNTIL_RESTART))

    def close(self) -> None:
        """Fail whatever a task outside the block may still be waiting for (G6)."""
        self.closed = True
        self._thread = None
        for peer in list(self.post.peers.values()):
            peer.bury(CLOSED)

    def _meet(self, peer: Peer) -> Contact:
        contact = Contact(peer, self.post.pump)
        if peer.fate is None:
            self._contacts[peer] = contact
            peer.on_death.append(self._on_death)
        return contact

    def _on_message(self, peer: Peer, head: bytes, body: Bytes) -> None:
        message = messages.decode(head)
        self._handlers[type(message)](self._contacts.get(peer) or self._meet(peer), message, body)

    def _on_request(self, contact: Contact, request: Request, body: Bytes) -> None:
        letter = contact.letters[request.id] = Letter(self, contact, request, body)
        recipient = self.recipients.get(request.actor)
        if request.bulk:
            letter.land(recipient)
        if recipient:
            recipient.accept(letter)
        else:
            letter.refuse(*self.ending_of(request.actor))

    def _on_cancel(self, contact: Contact, cancel: messages.Cancel, body: Bytes) -> None:
        if letter := contact.letters.get(cancel.id):
            letter.senders_fate = cancel.fate
            self.recipients[letter.request.actor].withdraw(letter)

    def _on_notices(self, contact: Contact, notices: messages.Notices, body: Bytes) -> None:
        for id in notices.started:
            contact.legs[id].release_room()
        for id in notices.done:
            self._answers.on_done(contact, id)
        for id in notices.taken:
            if letter := contact.letters.get(id):
                letter.item_taken()

    def _on_port_count(self, contact: Contact, count: messages.PortCount, body: Bytes) -> None:
        if handler := self.on_port_count.get(count.port):
            handler(self.contact(count.holder), count.change)

    def _on_failed(self, contact: Contact, failed: messages.Failed, body: Bytes) -> None:
        if handler := self.on_failed.get(failed.keeper):
            _held = self.take(contact, failed.attached)
            handler(failed, unpack_exception(self.codec, body) if body else None)

    def _on_traced(self, contact: Contact, traced: messages.Traced, body: Bytes) -> None:
        if self.tracer is not None:
            self.tracer.sink(body)

    def _on_death(self, peer: Peer) -> None:
        assert peer.fate is not None
        contact = self._contacts.pop(peer)
        self.sharing.on_death(contact)
        legs, contact.legs = contact.legs, {}
        for route in dict.fromkeys(leg.channel.route for leg in legs.values()):
            route.refresh()
        for leg in legs.values():
            leg.cut_off(peer.fate.reason)
        for letter in reversed(_orphans(contact)):  # or withdrawing one would let the next start
            if not letter.answered:
                self.recipients[letter.request.actor].withdraw(letter)


def _orphans(contact: Contact) -> list[Letter]:
    """A dead sender's calls, and its casts from the first whose data it had not finished (G2)."""
    orphans, cut = [], set()
    for letter in contact.letters.values():
        request = letter.request
        if letter.arrival and letter.arrival.needs_sender:
            cut.add((request.sender, request.actor))
        if request.mode is not Mode.CAST or (request.sender, request.actor) in cut:
            orphans.append(letter)
    return orphans


_exchanges: WeakKeyDictionary[Exchange, None] = WeakKeyDictionary()


def _disown_in_child() -> None:
    for exchange in _exchanges:
        exchange._thread = None


os.register_at_fork(after_in_child=_disown_in_child)
