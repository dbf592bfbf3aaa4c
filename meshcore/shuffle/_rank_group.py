"""The ranks of one shuffle: how they find one another, and hear that one has gone.

There is no coordinator. Each rank keeps a call open at every other while it is in the shuffle, and
so hears of any death. A call to a lower rank also waits there for a shuffle of that name which has
no partner yet at the caller's rank. That one offers its address, and they are partners once the
caller has answered with its own. So a name can be used again with no count of its uses, which a
rank that failed or was restarted would have got wrong.

The first fault that a rank knows of is passed on to all the others before it leaves, so that they
report that one and not its leaving (G6).
"""

import contextlib
import enum
import functools
import weakref
from collections.abc import Callable, Iterator

import anyio
import msgspec
from anyio.abc import TaskGroup

from meshcore import ActorDied, UsageError, current_actor
from meshcore._base.loop import Notifier, start_protected
from meshcore._lowlevel import (
    InboundPayload,
    InboxSender,
    MeshInfo,
    Ref,
    open_inbox,
    pack_error,
    run_in_actor,
)
from meshcore.shuffle._faults import Fault


class ControlMessage(enum.IntEnum):
    """What one rank says to another. A tag is one of these and the speaker's rank."""

    ADDRESS = 0
    FAULT = 1
    BATCH = 2
    STORED = 3  # a batch, so there is room for another
    COUNT = 4  # of the batches that it has sent, which are all that it will
    DONE = 5  # it has stored all that it was sent, by anyone
    TABLES = 6  # the kinds of its keys, or at the end what its tables were like


class PeerAddress(msgspec.Struct, frozen=True):
    rank: int
    inbox: Ref
    partitions: int
    memory_limit: float


class _GroupRegistry:
    """The shuffles that one actor is in."""

    def __init__(self) -> None:
        self.groups: dict[str, RankGroup] = {}
        self.changed = Notifier()


_registries: weakref.WeakKeyDictionary[object, _GroupRegistry] = weakref.WeakKeyDictionary()


def _registry() -> _GroupRegistry:
    return _registries.setdefault(current_actor().portal, _GroupRegistry())


class RankGroup:
    def __init__(self, name: str, partitions: int, memory_limit: float) -> None:
        self.name = name
        self.rank, self.mesh = current_actor().rank, current_actor().mesh
        self.size = len(self.mesh)
        self.inbox = open_inbox(self._on_push)
        self.address = PeerAddress(self.rank, self.inbox.ref, partitions, memory_limit)
        self.addresses: dict[int, PeerAddress] = {}
        self.inbox_senders: dict[int, InboxSender] = {}
        self.fault: Fault | None = None
        self.done: set[int] = set()  # the ranks that have all their data
        self.changed = Notifier()
        self.on_message: Callable[[int, ControlMessage, InboundPayload], object] = (
            lambda rank, kind, inbound: None
        )
        self.on_fault: Callable[[Fault], object] = lambda fault: None

    @contextlib.contextmanager
    def attending(self, group: TaskGroup) -> Iterator[None]:
        """The calls to the other ranks run in `group`, which the caller cancels afterwards."""
        registry = _registry()
        if registry.groups.setdefault(self.name, self) is not self:
            raise UsageError(f"this actor is in a shuffle named {self.name!r} already")
        try:
            self._offer_address(self.address)
            registry.changed.notify()
            for rank in range(self.size):
                if rank != self.rank:
                    start_protected(group, self._attend, rank)
            yield
        finally:
            del registry.groups[self.name]

    def tell(self, rank: int, kind: ControlMessage, value: object = None) -> None:
        self.inbox_senders[rank].send(self.tag(kind), self.inbox.pack(value, "a message"))

    def tag(self, kind: ControlMessage) -> int:
        return self.rank * len(ControlMessage) + kind

    def blame(self, rank: int, what: str, error: BaseException | None = None) -> None:
        """Break the shuffle. `what` reads on from that rank's name."""
        if self.fault is None:
            text = f"shuffle {self.name!r} is broken: rank {rank}, {self._who(rank)}, {what}"
            self.fail(Fault(rank, text, None if error is None else pack_error(error)))

    def mourn(self, rank: int, how: str) -> None:
        """As `blame`, for an actor or a process that has ended."""
        self._on_death(rank, f"{self._who(rank)} {how}")

    async def admit(self, address: PeerAddress) -> None:
        """Keep that rank's place for it, until it leaves."""
        self._offer_address(address)
        try:
            await anyio.sleep_forever()
        finally:
            if address.rank not in self.addresses:  # it had given up already
                del self.inbox_senders[address.rank]
                _registry().changed.notify()

    def fail(self, fault: Fault) -> None:
        if self.fault is None and len(self.done) < self.size:
            self.fault = fault
            for rank in self.inbox_senders:
                if rank != self.rank:
                    self.tell(rank, ControlMessage.FAULT, fault)
            self.changed.notify()
            self.on_fault(fault)

    def _who(self, rank: int) -> str:
        name, address = MeshInfo(self.mesh).label(rank), self.addresses.get(rank)
        return f"{name} {address.inbox.home.place}" if address else name

    def _needs(self, rank: int) -> bool:
        return not (rank in self.done and self.rank in self.done)

    async def _attend(self, rank: int) -> None:
        try:
            await run_in_actor(self.mesh[rank], _meet, self.name, self.address)
        except ActorDied as error:
            self._on_death(rank, str(error))

    def _offer_address(self, to: PeerAddress) -> None:
        self.inbox_senders[to.rank] = self.inbox.sender_to(
            to.inbox, functools.partial(self.mourn, to.rank)
        )
        self.tell(to.rank, ControlMessage.ADDRESS, self.address)

    def _on_address(self, address: PeerAddress) -> None:
        self.addresses[address.rank] = address
        if address.rank not in self.inbox_senders:
            self._offer_address(address)
            if self.fault is not None:
                self.tell(address.rank, ControlMessage.FAULT, self.fault)
        self.changed.notify()

    def _on_death(self, rank: int, how: str) -> None:
        if self._needs(rank):
            self.fail(
                Fault(rank, f"shuffle {self.name!r} is broken: rank {rank}, {how}", death=how)
            )

    def _on_push(self, tag: int, inbound: InboundPayload) -> None:
        rank, kind = divmod(tag, len(ControlMessage))
        if kind == ControlMessage.ADDRESS:
            self._on_address(self.inbox.open(inbound, "an address"))
        elif kind == ControlMessage.FAULT:
            self.fail(self.inbox.open(inbound, "a fault"))
        elif kind == ControlMessage.DONE:
            self.done.add(rank)
            self.changed.notify()
        elif self.fault is None:
            self.on_message(rank, ControlMessage(kind), inbound)


async def _meet(name: str, address: PeerAddress) -> None:
    """Runs in another rank's actor, until the rank at `address` leaves."""
    if address.rank < current_actor().rank:
        await anyio.sleep_forever()
    registry = _registry()
    while (
        not (rank_group := registry.groups.get(name))
        or address.rank in rank_group.inbox_senders
        or rank_group.fault
    ):
        await registry.changed.wait()
    await rank_group.admit(address)
