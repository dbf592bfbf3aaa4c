"""A request on its way out, from its pickling to the last of its outcomes.

    __init__   pickles the arguments, and copies their large parts if that needs no waiting
    start      joins the sender's queue, which fixes its place in the order (G3)
    stage      copies any large parts that are left
    commit     is called by the queue, once there is room at every rank (G7)

- `commit` has no checkpoint, so all ranks are sent it or none. Withdrawn before, nothing was sent.
- After it, each rank has a `SubCall`, which ends in exactly one way (G2). Or else it is one of many
  for which a `GroupCall` stands, if the subclass `MAY_GROUP`.

A subclass, such as `Call`, `Cast` or `StreamCall`, decides three things:
- What each outcome means. `CallListener` lists them. They come from the reactor, so they only take
  notes, and notify `changed` if that is news to the task that waits.
- When its caller is done with it. It must then `withdraw` what is left.
- Its `wait_kind`. If any one rank's answer will do, that is `ANY_OF`, or else one stuck rank would
  be taken for a deadlock.
"""

from collections.abc import Awaitable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import anyio

from meshcore._actors.client.client import Target
from meshcore._actors.client.groups import Group, GroupCall
from meshcore._actors.client.holding import Collective
from meshcore._actors.client.merging import Merged
from meshcore._actors.client.reporting import Reporting
from meshcore._actors.client.room import Ahead, describe_wait_for_room, edges_for_room, ranks_ahead
from meshcore._actors.client.routes import Route, SendWindow
from meshcore._actors.client.subcalls import Part, SubCall, describe_subcalls, edges_of
from meshcore._actors.client.transmission import multicast, send_to_each
from meshcore._actors.endpoints import IN_ACTOR
from meshcore._actors.model.context import contexts_var, priority_var
from meshcore._actors.model.counts import RETURNS
from meshcore._actors.model.messages import (
    CALL,
    STREAM,
    Cancel,
    Request,
    name_of_argument,
)
from meshcore._actors.model.waits import Edge, WaitKind
from meshcore._actors.wire.payloads import InboundPayload
from meshcore._base.alike import describe_failures
from meshcore._base.errors import (
    ActorDied,
    CallError,
    SerializationError,
    TransferError,
    Undeliverable,
    summarize,
)
from meshcore._base.loop import Notifier
from meshcore._base.ranks import RankSet
from meshcore._base.waits import Waiting
from meshcore._delivery.relays.node import Dispatch
from meshcore._memory.parts import Staged, share_a_block
from meshcore._protocol.window import Window

NOTHING = object()
MAX_KEYWORDS = 100_000  # characters: they go in a message's head, which has to fit in one frame


class ClientCall(Reporting):
    LOAD: ClassVar[int] = 1
    MAY_COME_BACK: ClassVar[bool] = False  # to its sender, with its arguments (G4)
    MAY_GROUP: ClassVar[bool] = False  # it makes nothing of one rank's plain outcome by itself
    WANTS_ANSWERS: ClassVar[bool] = True  # from relays

    __slots__ = (
        "actor",
        "arity",
        "changed",
        "collective",
        "contexts",
        "dispatch",
        "extent",
        "group",
        "interruption",
        "is_ready",
        "keywords",
        "may_write",
        "merged",
        "own_windows",
        "payloads",
        "queue",
        "size",
        "subcalls",
        "version",
        "windows",
    )

    needs_slot = has_driver = False  # as in `Request`
    actor: int  # these two say whom it meant, as of its commit
    version: int

    def __init__(
        self,
        target: Target,
        method: str,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        firsts: Sequence[object] | None = None,
    ) -> None:
        """With `firsts`, each rank gets its own one of those before the other arguments."""
        self.target = target
        self.client = client = target.client
        self.began, self.span, self.trace = client.counts.clock(), None, None
        self.method = method
        self.sender = sender = client.current_sender()
        self.contexts = contexts_var.get()  # if it is made for a thread, whose GPU is then current
        self.arity = len(args) + (firsts is not None)
        self.keywords = tuple(kwargs)
        if kwargs:
            _check_keywords(method, kwargs)
            args = (*args, *kwargs.values())
        self.is_withdrawn = self.may_write = False
        if firsts is None:
            self.payloads = [payload := client.payloads.pack(args, self._name)]
            self.size, self.is_ready = payload.size, not payload.parts
            if payload.parts and client.payloads.stage_at_once(
                payload, self._name, target.spec.bulk
            ):
                self.is_ready, self.may_write = True, not self.MAY_COME_BACK
        else:
            self.payloads = [client.payloads.pack((first, *args), self._name) for first in firsts]
            self.size = max(payload.size for payload in self.payloads)
            self.is_ready = not any(payload.parts for payload in self.payloads)
        right = priority_var.get()
        self.queue = sender.priority if right and right.is_valid else sender.ordinary
        may_group = target.is_many and self.MAY_GROUP and firsts is None
        self.extent = target.extent() if may_group else None
        self.own_windows: Sequence[SendWindow] = () if self.extent else target.windows(self.queue)
        self.windows: Sequence[Window] = self.own_windows  # those that it waits for
        self.group: Group | None = None  # until it commits
        self.merged: Merged | None = None  # from then until it is over, if it may be relayed
        self.id = 0  # until it commits
        self.subcalls: list[SubCall] = []
        self.collective: Collective | None = None
        self.changed = Notifier()
        self.interruption: Exception | None = None

    @property
    def destination(self) -> Hashable:
        return self.target.routes, self.target.ranks

    def send_as_the_node(self) -> None:
        """For a request that serves all of the node's senders, and must wait behind none."""
        self.sender = self.client.program
        self.queue = self.sender.priority
        self.windows = self.own_windows = self.target.windows(self.queue)

    def checkpoint(self) -> Awaitable[None]:
        """Before `start`. No other task runs while there are arrays that it could change."""
        lowlevel = anyio.lowlevel
        return lowlevel.checkpoint() if self.is_ready else lowlevel.checkpoint_if_cancelled()

    def start(self) -> None:
        """Commit now, or as soon as there is room."""
        if self.client.spans.is_on:
            self.join_trace()
        if self.extent is not None:
            client, routes = self.client, self.target.routes
            self.group = Group.entered(routes, self.queue, self.extent, client.host)
            self.windows = self.group.windows
            client.responses.grouping[routes] = None
        for window in self.own_windows:
            window.route.load += self.LOAD
            if window.route.is_grouped:
                window.route.single_out()
        self.queue.enter(self)

    async def hand_over(self) -> None:
        """Start, and wait until the kernel has it. Then it needs this loop no more (G8)."""
        self.start()
        if not self.id:
            await self._wait_for_room()
        for transfer in self.dispatch.transfers:
            await transfer.wait_until_handed_over()
        for peer in self.dispatch.first_hops:
            if not peer.is_written:
                await peer.wait_written()

    async def stage(self) -> None:
        """There must have been no checkpoint since it was pickled."""
        # A cast may come back, a child's spec is sent again, and a scatter's ranks may share a
        # block. Then the copy is still needed, and no receiver may have it for its own.
        payloads = self.payloads
        is_reused = Staged in [type(part) for each in payloads for part in each.parts]
        contexts, bulk = self.sender.contexts_now, self.target.spec.bulk
        await self.client.payloads.stage(payloads, contexts, self._name, bulk)
        is_shared = len(payloads) > 1 and share_a_block(each.parts for each in payloads)
        self.may_write = not (self.MAY_COME_BACK or is_reused or is_shared)
        self.is_ready = True
        self.queue.resume(self)

    def commit(self) -> None:
        client, routes, group = self.client, self.target.routes, self.group
        self.id = id = client.next_id()
        self.actor, self.version = routes.spec.id, routes.membership.version
        live, dead = [], []
        for index, window in (
            group.take_singles(self.LOAD) if group else enumerate(self.own_windows)
        ):
            if (route := window.route).is_grouped:
                route.single_out()
            association = route.association
            # A death is known a moment before the routes have been told of it.
            if association is None or association.peer.down_reason is not None:
                dead.append(subcall := SubCall(self, index, window, None))
            else:
                live.append(subcall := SubCall(self, index, window, association))
                client.pending[association][id] = subcall
                window.take(self.size)
            self.subcalls.append(subcall)
        if self.target.is_many or not live:
            self._commit_many(live, dead)
        else:
            assert association is not None
            request, payload, bulk = self._request(), self.payloads[0], routes.spec.bulk
            transfers = client.payloads.send(association, request, payload, bulk, self.may_write)
            self.dispatch = Dispatch([association.peer], transfers)
            payload.attachments = ()  # the receiver holds its ports now
            self.committed(live)

    def _commit_many(self, live: list[SubCall], dead: list[SubCall]) -> None:
        if self.target.spec.has_collectives and self._is_collective():
            self.collective = Collective(self.target, self.id)
        group, self.group, responses = self.group, None, self.client.responses
        together = self.merged = responses.expect_from(group, self, live) if group else None
        self.dispatch = self._transmit(live)
        for payload in self.payloads:
            payload.attachments = ()
        self.committed([together] if together else live)
        for subcall in dead:
            route = subcall.route
            death = route.association and route.association.peer.down_reason
            reason = route.down_reason or (death and death.reason) or ""
            self.missed(subcall, reason, maybe_ran=False)
            subcall.close()

    def withdraw(self) -> None:
        """Take back what can be: all of it if it is waiting, or else its pending subcalls."""
        self.is_withdrawn = True
        if not self.id:
            self.queue.leave(self)
            self.payloads = []
            for window in self.own_windows:
                window.route.load -= self.LOAD
            if self.group is not None:
                self.group.leave()
            return
        merged, exit_reason = self.merged, self.sender.exit_reason
        subcalls = list(merged.subcalls.values()) if merged else self.subcalls
        to = {it.route.proc: it.association for it in subcalls if it.association and it.is_pending}
        self.client.payloads.tell(
            self.target.routes.membership if merged else None,
            to,
            Cancel(self.id, exit_reason.text if exit_reason else None),
            others=merged.together if isinstance(merged, GroupCall) else None,
        )
        for subcall in subcalls:
            subcall.deliver_what_is_ready()

    async def _wait_for_room(self) -> None:
        wait = self.client.waits.watch(self.sender, self)
        try:
            if not self.is_ready:
                await self.stage()
                # The turn that `checkpoint` put off. It may have committed, so it must not raise.
                await anyio.lowlevel.cancel_shielded_checkpoint()
            while not self.id:
                await self.changed.wait()
                if self.interruption and not self.id:
                    raise self.interruption
        finally:
            self.client.waits.unwatch(wait)
            if not self.id:
                self.withdraw()

    def _is_collective(self) -> bool:
        """As `server.holds` has it. A driver keeps its ranks in step by itself."""
        is_users = self.method != IN_ACTOR and not self.has_driver
        return is_users and self.target.is_many and self.MODE in (CALL, STREAM)

    def _name(self, index: int | None) -> str:
        endpoint = f"{self.target.spec.name}.{self.method}"
        if index is None:
            return f"the message to {endpoint}"
        index, arity = index - self.has_driver, self.arity - self.has_driver
        return f"{name_of_argument(index, arity, self.keywords)} of {endpoint}"

    def _request(self) -> Request:
        return Request(
            self.id,
            self.actor,
            self.method,
            self.MODE,
            self.arity,
            self.keywords,
            self.sender.id,
            self.sender.name,
            self.version,
            self.queue.priority,
            self.needs_slot,
            self.has_driver,
            self.collective is not None,
            self.trace,
        )

    def _transmit(self, subcalls: list[SubCall]) -> Dispatch:
        target, request, payloads = self.target, self._request(), self.payloads
        if self.merged is None:
            if len(payloads) > 1 or len(subcalls) < 2:
                return send_to_each(target, subcalls, request, payloads, self.may_write)
            if self.MODE is not STREAM and target.is_relayed:
                handle = self.client.responses.handle
                self.merged = Merged(handle, subcalls, wants_answers=self.WANTS_ANSWERS)
        return multicast(target, subcalls, request, payloads[0], self.merged)

    # Outcomes

    def committed(self, parts: Sequence[Part]) -> None:
        """It has been sent, and `parts` stand for the ranks that were alive."""
        self.payloads = []

    def answered(self, subcall: SubCall, inbound: InboundPayload) -> None:
        pass

    def answered_alike(self, indexes: Sequence[range], body: bytes) -> bool:
        return False

    def raised(self, subcall: SubCall, error: Exception) -> None:
        pass

    def finished(self, subcall: SubCall) -> None:
        pass

    def missed(self, subcall: SubCall, reason: str, *, maybe_ran: bool) -> None:
        outcome = "got no answer" if maybe_ran else "did not run"
        error = ActorDied(f"the call to {self.method} {outcome}: {subcall.who} {reason}")
        self.raised(subcall, error)

    def closed(self, subcall: SubCall) -> None:
        if self.collective is not None:
            self.collective.ended(subcall, is_cut_short=subcall.has_failed or self.is_withdrawn)
        if self.merged is not None:
            self.merged.remove(subcall)
            self._close_if_over(self.merged)

    def closed_alike(self, procs: RankSet) -> None:
        assert self.merged is not None
        if self.collective is not None:
            self.collective.ended_alike(procs, is_cut_short=self.is_withdrawn)
        self._close_if_over(self.merged)

    def _close_if_over(self, merged: Merged) -> None:
        if merged.is_over:
            self.merged = None
            self.dispatch.close_question()

    def open(self, subcall: SubCall, inbound: InboundPayload) -> Any:
        """The value of an answer. If it has none, `raised` is told why and this gives `NOTHING`."""
        try:
            return self.client.payloads.open(inbound, 1, subcall.name_result)[0]
        except (SerializationError, TransferError) as error:
            self.raised(subcall, error.with_traceback(None))  # whose frames hold this call
            return NOTHING

    async def before_raising(self, errors: dict[int, Exception]) -> None:
        if self.sender.before_raising and all(type(it) is ActorDied for it in errors.values()):
            await self.sender.before_raising(self.target.spec)

    def call_error(self, errors: dict[int, Exception]) -> CallError:
        ranks = self.target.ranks
        by_rank = {ranks[index]: summarize(error) for index, error in errors.items()}
        text = describe_failures(by_rank, lambda rank: f"on {self.target.spec.label(rank)}")
        return CallError(f"{self.method} failed {text}", errors)

    def give_back(
        self, route: Route, reason: str, *, maybe_ran: bool, error: Exception | None = None
    ) -> None:
        """For one that `MAY_COME_BACK`, and so has kept its payload."""
        client, count = self.client, self.arity + len(self.keywords)
        try:
            values = client.payloads.open_own(
                self.payloads[0], count, self.contexts or self.sender.contexts, self._name
            )
        except (SerializationError, TransferError):
            values = []
        message = Undeliverable(
            sender=f"{self.sender.name} {client.remoting.ref.place}",
            destination=route.spec.name,
            rank=route.rank,
            method=self.method,
            args=tuple(values[self.has_driver : self.arity]),
            kwargs=dict(zip(self.keywords, values[self.arity :], strict=False)),
            reason=reason,
            via=self.dispatch.via(route.proc),
            maybe_ran=maybe_ran,
            exception=error,
        )
        client.counts.count(route.spec.scope, RETURNS)
        self.sender.give_back(message, route)

    # What it waits for

    @property
    def wait_kind(self) -> WaitKind:
        return WaitKind.ALL_OF

    @property
    def parts(self) -> Sequence[Part]:
        return [self.merged] if isinstance(self.merged, GroupCall) else self.subcalls

    def edges(self) -> Iterator[Edge]:
        if self.id:
            return edges_of(self.parts, "answer")
        return edges_for_room(self._ahead(), self.method, self.size)

    def interrupt(self, error: Exception) -> None:
        self.interruption = error
        self.changed.notify()

    def _ahead(self) -> Ahead:
        return ranks_ahead(self.windows[self.queue.position_of(self) :], self.group)

    def _describe_wait(self) -> Waiting | None:
        if self.id:
            return describe_subcalls(self.parts)
        return describe_wait_for_room(self._ahead(), self.method) if self.is_ready else None


def _check_keywords(method: str, keywords: Iterable[str]) -> None:
    if not ((names := " ".join(keywords)).isprintable() and len(names) <= MAX_KEYWORDS):
        raise SerializationError(
            f"the keywords of {method} must be printable, and {MAX_KEYWORDS} characters at most"
        )
