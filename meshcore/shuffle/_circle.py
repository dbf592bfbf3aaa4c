"""The ranks of one shuffle: how they find one another, and hear that one has gone.

There is no coordinator. Each rank visits every other for as long as it is in the shuffle, and so
hears of any death. A visit to a lower rank also waits there for a shuffle of that name which has no
partner yet at the visitor's rank. That one offers its seat, and they are partners once the visitor
has answered with its own. So a name can be used again with no count of its uses, which a rank that
failed or was restarted would have got wrong.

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
from meshcore._lowlevel import Signal, pack_error, start_protected
from meshcore._lowlevel.dataflow import Courier, Ref, Sealed, identify, open_tray, visit
from meshcore.shuffle._faults import Fault


class Word(enum.IntEnum):
    """What one rank says to another. A tag is one of these and the speaker's rank."""

    SEAT = 0
    FAULT = 1
    BATCH = 2
    STORED = 3  # a batch, so there is room for another
    COUNT = 4  # of the batches that it has sent, which are all that it will
    DONE = 5  # it has stored all that it was sent, by anyone
    TABLES = 6  # the kinds of its keys, or at the end what its tables were like


class Seat(msgspec.Struct, frozen=True):
    rank: int
    tray: Ref
    partitions: int
    memory_limit: float


class _Lobby:
    """The shuffles that one actor is in."""

    def __init__(self) -> None:
        self.circles: dict[str, Circle] = {}
        self.changed = Signal()


_lobbies: weakref.WeakKeyDictionary[object, _Lobby] = weakref.WeakKeyDictionary()


def _lobby() -> _Lobby:
    return _lobbies.setdefault(current_actor().portal, _Lobby())


class Circle:
    def __init__(self, name: str, partitions: int, memory_limit: float) -> None:
        self.name = name
        self.rank, self.mesh = current_actor().rank, current_actor().mesh
        self.size = len(self.mesh)
        self.tray = open_tray(self._on_slip)
        self.seat = Seat(self.rank, self.tray.ref, partitions, memory_limit)
        self.seats: dict[int, Seat] = {}
        self.couriers: dict[int, Courier] = {}
        self.fault: Fault | None = None
        self.done: set[int] = set()  # the ranks that have all their data
        self.changed = Signal()
        self.on_word: Callable[[int, Word, Sealed], object] = lambda rank, word, sealed: None
        self.on_fault: Callable[[Fault], object] = lambda fault: None

    @contextlib.contextmanager
    def attending(self, group: TaskGroup) -> Iterator[None]:
        """The visits run in `group`, which the caller cancels afterwards."""
        lobby = _lobby()
        if lobby.circles.setdefault(self.name, self) is not self:
            raise UsageError(f"this actor is in a shuffle named {self.name!r} already")
        try:
            self._offer_seat(self.seat)
            lobby.changed.notify()
            for rank in range(self.size):
                if rank != self.rank:
                    start_protected(group, self._attend, rank)
            yield
        finally:
            del lobby.circles[self.name]

    def tell(self, rank: int, word: Word, value: object = None) -> None:
        self.couriers[rank].send(self.tag(word), self.tray.pack(value, "a message"))

    def tag(self, word: Word) -> int:
        return self.rank * len(Word) + word

    def blame(self, rank: int, what: str, error: BaseException | None = None) -> None:
        """Break the shuffle. `what` reads on from that rank's name."""
        if self.fault is None:
            text = f"shuffle {self.name!r} is broken: rank {rank}, {self._who(rank)}, {what}"
            self.fail(Fault(rank, text, None if error is None else pack_error(error)))

    def mourn(self, rank: int, how: str) -> None:
        """As `blame`, for an actor or a process that has ended."""
        self._on_death(rank, f"{self._who(rank)} {how}")

    async def receive_visitor(self, seat: Seat) -> None:
        """Keep that rank's place for it, until it leaves."""
        self._offer_seat(seat)
        try:
            await anyio.sleep_forever()
        finally:
            if seat.rank not in self.seats:  # it had given up already
                del self.couriers[seat.rank]
                _lobby().changed.notify()

    def fail(self, fault: Fault) -> None:
        if self.fault is None and len(self.done) < self.size:
            self.fault = fault
            for rank in self.couriers:
                if rank != self.rank:
                    self.tell(rank, Word.FAULT, fault)
            self.changed.notify()
            self.on_fault(fault)

    def _who(self, rank: int) -> str:
        name, seat = identify(self.mesh[rank])[1], self.seats.get(rank)
        return f"{name} {seat.tray.home.place}" if seat else name

    def _needs(self, rank: int) -> bool:
        return not (rank in self.done and self.rank in self.done)

    async def _attend(self, rank: int) -> None:
        try:
            await visit(self.mesh[rank], _meet, self.name, self.seat)
        except ActorDied as error:
            self._on_death(rank, str(error))

    def _offer_seat(self, to: Seat) -> None:
        self.couriers[to.rank] = self.tray.courier(to.tray, functools.partial(self.mourn, to.rank))
        self.tell(to.rank, Word.SEAT, self.seat)

    def _on_seat(self, seat: Seat) -> None:
        self.seats[seat.rank] = seat
        if seat.rank not in self.couriers:
            self._offer_seat(seat)
            if self.fault is not None:
                self.tell(seat.rank, Word.FAULT, self.fault)
        self.changed.notify()

    def _on_death(self, rank: int, how: str) -> None:
        if self._needs(rank):
            self.fail(
                Fault(rank, f"shuffle {self.name!r} is broken: rank {rank}, {how}", death=how)
            )

    def _on_slip(self, tag: int, sealed: Sealed) -> None:
        rank, word = divmod(tag, len(Word))
        if word == Word.SEAT:
            self._on_seat(self.tray.open(sealed, "a seat"))
        elif word == Word.FAULT:
            self.fail(self.tray.open(sealed, "a fault"))
        elif word == Word.DONE:
            self.done.add(rank)
            self.changed.notify()
        elif self.fault is None:
            self.on_word(rank, Word(word), sealed)


async def _meet(name: str, seat: Seat) -> None:
    """Runs in the actor that is visited, until the visitor leaves."""
    if seat.rank < current_actor().rank:
        await anyio.sleep_forever()
    lobby = _lobby()
    while not (circle := lobby.circles.get(name)) or seat.rank in circle.couriers or circle.fault:
        await lobby.changed.wait()
    await circle.receive_visitor(seat)
