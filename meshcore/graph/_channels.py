"""How values pass between the parties of an open graph.

Each has an inbox, which can be sent anything from anywhere, and as a rule a pipe. A value of up to
1 MiB on the same host takes the pipe, if there is room, and so meets no event loop on its way. The
two ways keep no order between them, so each value has a tag: its run, and its edge. A reader
acknowledges with the same tag. A run's last tag tells an actor that it is cancelled, or the caller
of an error.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Final

import msgspec

from meshcore import ActorMesh
from meshcore._base.loop import Notifier, native
from meshcore._lowlevel import InboundPayload, InboxSender, Payload, Ref, open_inbox
from meshcore._memory.pipes import PipeReader, PipeWriter

# Tags that belong to no run.
HELLO: Final = -1  # to the caller: an actor's `PeerAddress`. To an actor: those of its neighbours
READY: Final = -2
STOP: Final = -3
LEFT: Final = -4  # from the other end of a torch edge, with its party

NOTHING: Final = Payload(b"")  # in place of the value of a task that did not run
_KEPT = 1088 << 10  # bytes of arrays that stay in a pickle, since up to here a slot is quicker
_SPIN = 100e-6  # how long the loop is kept from other tasks


def news_tag(run: int, width: int) -> int:
    return (run + 1) * width - 1


class PeerAddress(msgspec.Struct, frozen=True):
    """Where a party can be reached."""

    party: int
    inbox: Ref
    pipe: Any  # its name, if there is one
    torch_rank: int | None = None
    torch_world: bytes = b""


class Route:
    """The way to one party. It may be used on the actor's thread too."""

    def __init__(
        self, address: PeerAddress, inbox_sender: InboxSender, pipe: PipeWriter | None
    ) -> None:
        self.address = address
        self.inbox_sender = inbox_sender
        self._pipe = pipe

    def send(self, tag: int, payload: Payload, *, is_only: bool = True) -> None:
        pipe, inbox_sender = self._pipe, self.inbox_sender
        if not (
            pipe and inbox_sender.needs_only_its_body(payload) and pipe.write(tag, payload.body)
        ):
            inbox_sender.send_from_anywhere(tag, payload, is_only=is_only)

    def close(self) -> None:
        if self._pipe is not None:
            self._pipe.close()


class Channels:
    """One party's. `on_value` is called on the loop, or on a thread that is in `block`."""

    def __init__(
        self,
        on_value: Callable[[int, InboundPayload], object],
        actors: Sequence[ActorMesh[Any]] = (),
    ) -> None:
        """`actors` are the caller's handles."""
        self.inbox = open_inbox(self._on_push, actors, keeps=_KEPT)
        self.routes: dict[int, Route] = {}  # by party
        self._on_value = on_value
        self._platform = self.inbox.platform
        self.clock = self._platform.clock
        self.config = self.inbox.config
        self.copier = self.inbox.copier
        self._poll = self.config.poll
        self._checkpoint = native().checkpoint
        self._nudged = Notifier()
        self._pipe: PipeReader | None = None
        with contextlib.suppress(OSError):
            self._pipe = PipeReader(self._platform, on_value)

    @property
    def can_block(self) -> bool:
        return self._pipe is not None

    def address(self, party: int, torch_rank: int | None = None, world: bytes = b"") -> PeerAddress:
        pipe = self._pipe.name if self._pipe else None
        return PeerAddress(party, self.inbox.ref, pipe, torch_rank, world)

    def meet(self, address: PeerAddress, on_death: Callable[[str], object]) -> Route:
        inbox_sender, writer = self.inbox.sender_to(address.inbox, on_death), None
        is_near = address.pipe is not None and inbox_sender.is_near
        if is_near and (pipe := self._platform.pipes.open(address.pipe)):
            writer = PipeWriter(self._platform.pipes, pipe, self._platform.new_id())
        self.routes[address.party] = route = Route(address, inbox_sender, writer)
        return route

    async def wait(self) -> None:
        """Until something may have changed. For one task at a time, and not always a checkpoint."""
        pipe = self._pipe
        if pipe is None:
            return await self._nudged.wait()
        until = self.clock() + self._poll
        while not pipe.spin(min(self._poll, _SPIN)):
            if self.clock() > until:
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
        self.inbox.close()
        for route in self.routes.values():
            route.close()
        if self._pipe is not None:
            self._pipe.close()
        del self._on_value  # a cycle would keep all that its owner holds until a collection

    def _on_push(self, tag: int, inbound: InboundPayload) -> None:
        self._on_value(tag, inbound)
        self.nudge()
