"""An actor's visit to a graph: joining it, driving its part, and leaving."""

import contextlib
import functools
import time

import anyio

from meshcore import ActorDied, TransferError, UsageError, current_actor
from meshcore._lowlevel import Signal, lone, native, run_on_own_thread
from meshcore._lowlevel.dataflow import Courier, Sealed, new_turn
from meshcore.graph import _torch
from meshcore.graph._mail import HELLO, LEFT, NOTHING, READY, STOP, Mail, Seat, news_tag
from meshcore.graph._model import Script
from meshcore.graph._part import Need, Part, Steps, Wish

_BURST = 0.001  # how long tasks that never wait may keep the loop
_BETTER_NEWS = 1.0  # if a neighbour has died, the caller is about to hear more of how than we know

_using_torch: dict[object, "Performer"] = {}  # by its actor's portal


async def perform(script: Script, caller: Seat) -> None:
    """Run until the caller says `STOP`, or cancels this."""
    name, portal, torch_rank = script.names[script.party], current_actor().portal, None
    with contextlib.ExitStack() as stack:
        performer = stack.enter_context(contextlib.closing(Performer(script)))
        if any(edge.is_torch for edge in script.edges):
            torch_rank = _torch.own_rank(name)
            while (other := _using_torch.setdefault(portal, performer)) is not performer:
                if not other.is_leaving:  # NCCL could not tell one's transfers from the other's
                    raise UsageError(f'{name} has transport="torch" edges in another open graph')
                await other.closed.wait()
            stack.callback(_using_torch.pop, portal)
        try:
            await performer.run(caller, torch_rank)
        except BaseExceptionGroup as group:
            raise lone(group) from lone(group).__cause__


class Performer:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._mail = Mail(self._on_value)
        self._arrived: dict[int, Sealed] = {}
        self._turn = new_turn(self._mail.nudge)
        self._part = Part(script, self._mail, self._arrived, self._turn)
        self._loss: Exception | None = None
        self._changed = Signal()
        self._task = anyio.get_current_task()
        self.closed = anyio.Event()

    @property
    def is_leaving(self) -> bool:
        return self._part.is_stopped or self._task.has_pending_cancellation()

    async def run(self, caller: Seat, torch_rank: int | None) -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(self._perform, caller, torch_rank)
            try:
                await self._wait_for_the_end()
            finally:
                self._part.stop()
                self._mail.nudge()
            group.cancel_scope.cancel()

    def close(self) -> None:
        self._part.transfers.leave()
        self._turn.release()
        self._mail.close()
        self.closed.set()
        # A traceback may keep us, in a cycle, and these may be a model's weights.
        for held in (self._script.steps, self._part.values, self._arrived):
            held.clear()

    async def _wait_for_the_end(self) -> None:
        while STOP not in self._arrived and self._loss is None:
            await self._changed.wait()
        with anyio.move_on_after(_BETTER_NEWS):
            while STOP not in self._arrived:
                await self._changed.wait()
            return
        assert self._loss is not None
        raise self._loss

    async def _perform(self, caller: Seat, torch_rank: int | None) -> None:
        mail, tray = self._mail, self._mail.tray
        to_caller = self._meet(caller)
        to_caller.send(HELLO, tray.pack(mail.seat(self._script.party, torch_rank), "a seat"))
        while HELLO not in self._arrived:
            await mail.wait()
        for courier in [self._meet(seat) for seat in tray.open(self._arrived.pop(HELLO), "seats")]:
            await courier.connect()
        to_caller.send(READY, NOTHING)
        steps = self._part.steps()
        try:
            while self._loss is None:
                async with anyio.create_task_group() as group:
                    group.start_soon(self._drive, steps)
        finally:
            if not self._part.is_on_thread:  # or that is stuck, and has been abandoned
                steps.close()

    def _meet(self, seat: Seat) -> Courier:
        me, other = (self._script.names[party] for party in (self._script.party, seat.party))

        def on_death(how: str) -> None:
            self._lose(ActorDied(f"as {me} sees it, {other} {seat.tray.home.place} {how}"))

        return self._mail.meet(seat, on_death).courier

    def _lose(self, error: Exception) -> None:
        if self._loss is None:
            self._loss = error
        self._changed.notify()
        self._mail.nudge()

    def _on_value(self, tag: int, sealed: Sealed) -> None:
        """All but values and acknowledgements come by the tray, and so on the loop."""
        width = self._script.width
        if tag == LEFT:
            self._part.transfers.left.add(self._mail.tray.open(sealed, "a party"))
        elif tag >= 0 and tag == news_tag(tag // width, width):
            self._part.cancel(tag // width)
        else:
            self._arrived[tag] = sealed
            if tag == STOP:
                self._changed.notify()

    async def _drive(self, steps: Steps[None]) -> None:
        """It returns when an endpoint has set a context variable, which the next must not see."""
        try:
            while not self._part.has_changed_context:
                # Entering a scope costs more than a short task, so one serves until a run is
                # cancelled.
                with anyio.CancelScope() as self._part.scope:
                    await self._drive_in(self._part.scope, steps)
                await anyio.lowlevel.checkpoint()
        except TransferError as error:
            self._lose(error)
        else:
            self._part.has_changed_context = False
            self._turn.release()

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
                if scope.cancel_called or self._part.has_changed_context:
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
        mail, turn, part = self._mail, self._turn, self._part
        part.is_on_thread = True
        try:
            while (wish := next(steps)) is Need.MAIL and mail.can_block:
                if turn.is_wanted or part.is_stopped:
                    break
                mail.block()
            return wish
        finally:
            part.is_on_thread = False
