"""How values pass between the parties of an open graph.

Each has a tray, which can be sent anything from anywhere, and as a rule a pipe. A small value on
the same host takes the pipe, if there is room, and so meets no event loop on its way. The two ways
keep no order between them, so each value has a tag: its run, and its edge. A reader acknowledges
with the same tag. A run's last tag tells an actor that it is cancelled, or the caller of an error.
"""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any, Final

import msgspec

from meshcore import ActorMesh
from meshcore._lowlevel import Signal, native
from meshcore._lowlevel.dataflow import (
    Courier,
    Parcel,
    PipeName,
    PipeReader,
    PipeWriter,
    Ref,
    Sealed,
    open_tray,
)

# Tags that belong to no run.
HELLO: Final = -1  # to the caller: an actor's `Seat`. To an actor: those of its neighbours
READY: Final = -2
STOP: Final = -3
LEFT: Final = -4  # from the reader of a torch edge, with its party

NOTHING: Final = Parcel(b"")  # in place of the value of a task that did not run
_SPIN = 100e-6  # how long the loop is kept from other tasks


def news_tag(run: int, width: int) -> int:
    return (run + 1) * width - 1


class Seat(msgspec.Struct, frozen=True):
    """Where a party can be reached."""

    party: int
    tray: Ref
    pipe: PipeName | None
    torch_rank: int | None = None


class Route:
    """The way to one party. It may be used on the actor's thread too."""

    def __init__(self, seat: Seat, courier: Courier, pipe: PipeWriter | None) -> None:
        self.seat = seat
        self.courier = courier
        self._pipe = pipe

    def send(self, tag: int, parcel: Parcel, *, is_only: bool = True) -> None:
        pipe, courier = self._pipe, self.courier
        if not (pipe and courier.needs_only_its_body(parcel) and pipe.write(tag, parcel.body)):
            courier.send_from_anywhere(tag, parcel, is_only=is_only)

    def close(self) -> None:
        if self._pipe is not None:
            self._pipe.close()


class Mail:
    """One party's. `on_value` is called on the loop, or on a thread that is in `block`."""

    def __init__(
        self, on_value: Callable[[int, Sealed], object], actors: Sequence[ActorMesh[Any]] = ()
    ) -> None:
        """`actors` are the caller's handles."""
        self.tray = open_tray(self._on_slip, actors)
        self.routes: dict[int, Route] = {}  # by party
        self._on_value = on_value
        self._seams = self.tray.exchange.post.seams
        self._poll = self.tray.config.poll
        self._checkpoint = native().checkpoint
        self._nudged = Signal()
        self._pipe: PipeReader | None = None
        if self._seams.is_real:
            with contextlib.suppress(OSError):
                self._pipe = PipeReader(on_value)

    @property
    def can_block(self) -> bool:
        return self._pipe is not None

    def seat(self, party: int, torch_rank: int | None = None) -> Seat:
        return Seat(party, self.tray.ref, self._pipe.name if self._pipe else None, torch_rank)

    def meet(self, seat: Seat, on_death: Callable[[str], object]) -> Route:
        courier, writer = self.tray.courier(seat.tray, on_death), None
        if seat.pipe is not None and courier.is_near:
            writer = PipeWriter.open(seat.pipe, self._seams.new_id())
        self.routes[seat.party] = route = Route(seat, courier, writer)
        return route

    async def wait(self) -> None:
        """Until something may have changed. For one task at a time, and not always a checkpoint."""
        pipe = self._pipe
        if pipe is None:
            return await self._nudged.wait()
        until = time.perf_counter() + self._poll
        while not pipe.spin(min(self._poll, _SPIN)):
            if time.perf_counter() > until:
                await pipe.wait()
                break
            await self._checkpoint()
        pipe.read()

    def block(self) -> None:
        """As `wait`, on a thread."""
        assert self._pipe is not None
        if not self._pipe.spin(self._poll):
            self._pipe.block()
        self._pipe.read()

    def nudge(self) -> None:
        (self._nudged.notify if self._pipe is None else self._pipe.nudge)()

    def close(self) -> None:
        self.tray.close()
        for route in self.routes.values():
            route.close()
        if self._pipe is not None:
            self._pipe.close()
        del self._on_value  # a cycle would keep all that its owner holds until a collection

    def _on_slip(self, tag: int, sealed: Sealed) -> None:
        self._on_value(tag, sealed)
        self.nudge()
