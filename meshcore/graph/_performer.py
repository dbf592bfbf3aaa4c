"""An actor's visit to a graph: joining it, driving its part, and leaving."""

import contextlib
import functools
import time
from typing import NoReturn

import anyio

from meshcore import ActorDied, TransferError, UsageError, current_actor
from meshcore._lowlevel import Sealed, Signal, Turn, lone, native, new_turn, run_on_own_thread
from meshcore.graph import _torch
from meshcore.graph._mail import HELLO, LEFT, NOTHING, READY, STOP, Mail, Seat
from meshcore.graph._model import CALLER
from meshcore.graph._part import Need, Part, Script, Steps, Wish

_BURST = 0.001  # how long tasks that never wait may keep the loop
_BETTER_NEWS = 1.0  # if a neighbour has died, the caller is about to hear more of how than we know

_using_torch: dict[object, "Performer"] = {}  # by actor


async def perform(script: Script, caller: Seat) -> None:
    """Run until the caller says `STOP`, or cancels this."""
    name, actor, torch_rank = script.names[script.party], current_actor().portal, None
    with contextlib.ExitStack() as stack:
        performer = stack.enter_context(contextlib.closing(Performer(script)))
        if any(edge.is_torch for edge in script.edges):
            torch_rank = _torch.own_rank(name)
            while (other := _using_torch.setdefault(actor, performer)) is not performer:
                if not other.is_leaving:  # each could block it in a transfer that needs the other
                    raise UsageError(f'{name} has transport="torch" edges in another open graph')
                await other.closed.wait()
            stack.callback(_using_torch.pop, actor)
        try:
            await performer.run(caller, torch_rank)
        except BaseExceptionGroup as group:
            raise lone(group) from lone(group).__cause__


class Performer:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._mail = Mail(self._on_value)
        self._turn: Turn = new_turn(self._mail.nudge)
        self._part = Part(script, self._mail.tray, self._turn)
        self._left: set[int] = set()
        self._loss: Exception | None = None
        self._changed = Signal()
        self._is_stopping = False
        self._task = anyio.get_current_task()
        self.closed = anyio.Event()

    @property
    def is_leaving(self) -> bool:
        return self._is_stopping or self._task.has_pending_cancellation()

    async def run(self, caller: Seat, torch_rank: int | None) -> None:
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(self._perform, caller, torch_rank)
                try:
                    await self._wait_for_the_end()
                finally:
                    self._stop()
                group.cancel_scope.cancel()
        finally:
            with anyio.move_on_after(self._mail.tray.config.grace, shield=True):
                await self._settle_with_torch()

    def close(self) -> None:
        self._turn.release()
        self._mail.close()
        self.closed.set()

    async def _wait_for_the_end(self) -> None:
        while not self._is_stopping:
            if self._loss is not None:
                await anyio.sleep(_BETTER_NEWS)
                if not self._is_stopping:
                    raise self._loss
            else:
                await self._changed.wait()

    def _stop(self) -> None:
        self._is_stopping = True
        self._part.cancel()
        self._changed.notify()
        self._mail.nudge()

    async def _perform(self, caller: Seat, torch_rank: int | None) -> None:
        part, tray, me = self._part, self._mail.tray, self._script.party
        self._meet(caller)
        to_caller = part.routes[CALLER].courier
        to_caller.send(HELLO, tray.pack(self._mail.seat(me, torch_rank), "a seat"))
        while HELLO not in part.arrived:
            await self._mail.wait()
        for seat in tray.open(part.arrived.pop(HELLO), "the seats"):
            self._meet(seat)
        for route in part.routes.values():
            await route.courier.connect()
        to_caller.send(READY, NOTHING)
        try:
            await self._drive(part.steps())
        except TransferError as error:
            self._lose(error)

    def _meet(self, seat: Seat) -> None:
        def on_death(how: str) -> None:
            me, other = (self._script.names[party] for party in (self._script.party, seat.party))
            self._lose(ActorDied(f"as {me} sees it, {other} {seat.tray.home.place} {how}"))

        self._part.seats[seat.party] = seat
        self._part.routes[seat.party] = self._mail.route_to(seat, on_death)

    def _lose(self, error: Exception) -> None:
        self._loss = self._loss or error
        self._changed.notify()
        self._mail.nudge()

    def _on_value(self, tag: int, sealed: Sealed) -> None:
        """All but values and acknowledgements come by the tray, and so on the loop."""
        run, edge = divmod(tag, self._script.width)
        if tag == STOP:
            self._stop()
        elif tag == LEFT:
            self._left.add(self._mail.tray.open(sealed, "a party"))
        elif tag >= 0 and edge == self._script.width - 1:
            self._part.cancel(run)
        else:
            self._part.arrived[tag] = sealed

    async def _drive(self, steps: Steps[None]) -> NoReturn:
        while True:
            # Entering a scope costs more than a short task, so one serves until a run is cancelled.
            try:
                with anyio.CancelScope() as self._part.scope:
                    await self._drive_in(self._part.scope, steps)
            except ExceptionGroup:  # a task's nursery raised it beside that cancellation
                if not self._part.scope.cancel_called:
                    raise
            await anyio.lowlevel.checkpoint()

    async def _drive_in(self, scope: anyio.CancelScope, steps: Steps[None]) -> None:
        checkpoint, now, turn = native().checkpoint, time.perf_counter, self._turn
        on_thread = functools.partial(self._drive_on_thread, steps)
        burst_ends = 0.0
        while True:
            wish = next(steps)
            if wish is Need.THREAD:
                wish = await run_on_own_thread(on_thread)
                if wish is Need.MAIL:
                    continue  # it may have come meanwhile
            if not isinstance(wish, Need):
                await wish()
                if scope.cancel_called:
                    return
            elif turn.is_wanted:
                turn.release()
            elif self._mail.can_block and now() > burst_ends:
                await checkpoint()
                burst_ends = now() + _BURST
            else:
                await self._mail.wait()

    def _drive_on_thread(self, steps: Steps[None]) -> Wish:
        """It stays here while it has the turn, since nothing else can want the thread."""
        mail, waiting = self._mail, self._turn.gate
        self._part.is_on_thread = True
        try:
            while (wish := next(steps)) is Need.MAIL and mail.can_block:
                if waiting.waiting or self._is_stopping:
                    break
                mail.block()
            return wish
        finally:
            self._part.is_on_thread = False

    async def _settle_with_torch(self) -> None:
        """A reader that has acknowledged a header is blocked until it gets the tensors (G6)."""
        part, me = self._part, self._script.party
        writers = {edge.writer for edge in self._script.edges if edge.is_torch} - {me}
        for writer in writers & part.routes.keys():
            part.routes[writer].courier.send(LEFT, self._mail.tray.pack(me, "a party"))
        self._turn.release()
        while (offer := part.offer) and not part.routes[offer.reader].courier.is_dead:
            if offer.tag in part.arrived:
                with contextlib.suppress(TransferError):
                    await run_on_own_thread(part.send_offer)
            elif offer.reader in self._left:
                break
            else:
                await self._mail.wait()
