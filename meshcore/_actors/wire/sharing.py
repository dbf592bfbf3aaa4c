"""Which peers have which definitions, so that each is sent once and freed when nothing uses it.

    Define     the sender may name it from now on, and so may the receiver
    Forget     the sender has no more use for it
    Forgotten  the receiver has named it for the last time

- Both ends keep its bytes until `Forgotten`, so a message that crosses a `Forget` can name it.
- A message holds the definitions that it names from its arrival, however long it stays unopened.
- Only the first peer to send a node a definition keeps it alive there. Those peers form a tree, so
  no two keep each other's.
"""

import functools
import gc
import weakref
from collections.abc import Callable, Iterable, Sequence

from meshcore._actors.model import messages
from meshcore._actors.wire.association import Association, SharedDefinitions
from meshcore._actors.wire.dispatcher import Dispatcher
from meshcore._actors.wire.guard import LoopGuard
from meshcore._actors.wire.return_paths import ReturnPath
from meshcore._base.loop import logger
from meshcore._base.ranks import RankSet
from meshcore._codec.script.definitions import Definition
from meshcore._codec.values import BadValue, Codec, Loaded
from meshcore._delivery.peer import DownReason, Peer
from meshcore._delivery.relays.node import Dispatch, Relays
from meshcore._protocol.frames import ACTORS, Bytes

# A class is always in a cycle, and the collector counts objects, not the bytes that they hold.
_COLLECT_AFTER = 16 << 20


class _Forgetting:
    """Takes the answers to a `Forget` that went by the relays."""

    wants_answers = True
    dispatch: Dispatch

    def __init__(self, id: int, to: dict[int, Association]) -> None:
        self._id = id
        self._to = to

    def awaited(self) -> RankSet:
        self._to = {rank: each for rank, each in self._to.items() if not each.peer.down_reason}
        return RankSet.of(self._to)

    def answered(self, ranks: RankSet, head: bytes, body: bytes) -> None:
        for rank in ranks:
            if (association := self._to.pop(rank, None)) and not association.peer.down_reason:
                association.shared.note_forgotten(self._id)
        if not self._to:
            self.dispatch.close_question()


class Sharing:
    def __init__(
        self,
        codec: Codec,
        guard: LoopGuard,
        dispatcher: Dispatcher,
        relays: Relays,
        *,
        forgets: bool,
    ) -> None:
        """A simulation never `forgets`, since its course must not depend on the collector."""
        self.owner: str | None = None  # the id of the node that started this process
        self.on_send: list[Callable[[Definition, list[Association]], object]] = []
        self._codec = codec
        self._table = codec.definitions
        self._dispatcher = dispatcher
        self._relays = relays
        self._call_soon = guard.call_soon
        self._garbage = 0
        self._all: list[Definition] = []
        self._table.on_new = self._watch if forgets else self._all.append
        self._table.on_class = lambda definition: self._may_have_garbage(len(definition.data))
        dispatcher.on(messages.Define, self._on_define)
        dispatcher.on(messages.Forget, self._on_forget)
        dispatcher.on(messages.Forgotten, self._on_forgotten)
        dispatcher.on(messages.Apply, self._on_apply)
        dispatcher.on_peer_down(self._on_peer_down)

    def define(
        self,
        definition: Definition,
        associations: Iterable[Association],
        send: Callable[[list[Association], messages.Define, bytes], object] | None = None,
    ) -> None:
        """See that they have it. `send` is for whoever knows their ranks."""
        if not (lacking := [each for each in associations if each.shared.lacks(definition)]):
            return
        message = messages.Define(definition.id)
        for association in lacking:
            association.shared.sent[definition.id] = definition.data
        (send or self._tell)(lacking, message, definition.data)
        for callback in self.on_send:
            callback(definition, lacking)

    def apply(self, definition: Definition, associations: Sequence[Association]) -> None:
        """Have them bind it as soon as it arrives, and not when some message needs it."""
        payload = self._codec.pack_whole([Loaded(definition)])
        for each in payload.definitions:
            self.define(each, associations)
        apply = messages.Apply([each.id for each in payload.definitions])
        self._tell(associations, apply, payload.body)

    def take(self, association: Association, id: int) -> Definition:
        """One that an arriving message names."""
        definition = self._table.alive.get(id) or self._table.add(association.shared.data_of(id))
        if not definition.overrides and self._may_override(association, definition):
            definition.overrides, definition.is_loaded = True, False
        return definition

    def _on_define(self, association: Association, define: messages.Define, body: Bytes) -> None:
        shared, id = association.shared, define.id
        known = self._table.alive.get(id)
        shared.received[id] = known.data if known else bytes(body)
        if known is None:
            shared.kept[id] = self.take(association, id)
            shared.kept[id].kept = []

    def _on_forget(self, association: Association, forget: messages.Forget, body: Bytes) -> None:
        size = len(association.shared.received.pop(forget.id))
        peer, forgotten = association.peer, messages.Forgotten(forget.id)
        if not peer.multicast_number:
            association.send(forgotten)
        else:
            if (answers := self._relays.answers[peer]).has_any():  # which may name it
                peer.prepare_to_send()
            ReturnPath(answers, peer.multicast_number).end(forgotten)
        if definition := association.shared.kept.pop(forget.id, None):
            had_classes = any(isinstance(each, type) for each in definition.kept or ())
            definition.kept = None
            self._may_have_garbage(size if had_classes else 0)

    def _on_forgotten(
        self, association: Association, forgotten: messages.Forgotten, body: Bytes
    ) -> None:
        association.shared.note_forgotten(forgotten.id)

    def _tell(self, to: Sequence[Association], message: messages.Message, body: Bytes) -> None:
        for membership, peers in self._relays.by_mesh(each.peer for each in to).items():
            self._relays.send(membership, peers, ACTORS, messages.encode(message), body)

    def _on_apply(self, association: Association, apply: messages.Apply, body: Bytes) -> None:
        try:
            self._codec.unpack(body, 1, [self.take(association, id) for id in apply.ids])
        except BadValue as bad:
            logger.error("a change to the script's globals was not taken: %s", bad.why)

    def _on_peer_down(self, association: Association, reason: DownReason) -> None:
        for definition in association.shared.kept.values():
            definition.kept = None
        association.shared = SharedDefinitions()

    def _may_override(self, association: Association, definition: Definition) -> bool:
        """A worker follows its owner, and the script itself. Its peers only fill in gaps."""
        sender, snapshot = association.peer.ref.id, definition.snapshot
        if sender == self.owner:
            return True
        return sender == snapshot.maker and all(len(it.version) == 1 for it in snapshot.entries)

    def _watch(self, definition: Definition) -> None:
        forget = functools.partial(_if_alive, weakref.WeakMethod(self._forget_soon), definition.id)
        weakref.finalize(definition, forget).atexit = False

    def _forget_soon(self, id: int) -> None:
        self._call_soon(functools.partial(self._forget, id))

    def _forget(self, id: int) -> None:
        if id in self._table.alive:  # a message has named it meanwhile
            return
        told: dict[Peer, Association] = {}
        for association in self._dispatcher.associations:
            if data := association.shared.sent.pop(id, None):
                association.shared.forgetting.append((id, data))
                told[association.peer] = association
        head = messages.encode(messages.Forget(id))
        for membership, peers in self._relays.by_mesh(told).items():
            question = _Forgetting(id, {rank: told[peer] for rank, peer in peers.items()})
            question.dispatch = self._relays.send(
                membership, peers, ACTORS, head, b"", question=question
            )

    def _may_have_garbage(self, size: int) -> None:
        self._garbage += size
        if self._garbage >= _COLLECT_AFTER:
            self._garbage = 0
            self._call_soon(gc.collect)


def _if_alive(method: weakref.WeakMethod[Callable[[int], None]], id: int) -> None:
    """A class may outlive the node by far, and must not keep it."""
    if call := method():
        call(id)
