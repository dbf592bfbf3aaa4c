"""An actor's stage of a graph: joining the graph, driving its part, and leaving."""

import contextlib
import functools

import anyio

from meshcore import ActorDied, TransferError, UsageError, current_actor
from meshcore._base.errors import lone
from meshcore._base.loop import Notifier, native
from meshcore._lowlevel import InboundPayload, InboxSender, current_cell
from meshcore.graph import _torch
from meshcore.graph._channels import (
    HELLO,
    LEFT,
    NOTHING,
    READY,
    STOP,
    Channels,
    PeerAddress,
    news_tag,
)
from meshcore.graph._groups import world_id
from meshcore.graph._model import ActorProgram
from meshcore.graph._part import Need, Part, Steps, Wish

_BURST = 0.001  # how long tasks that never wait may keep the loop
_BETTER_NEWS = 1.0  # if a neighbour has died, the caller is about to hear more of how than we know

_using_torch: dict[object, "StageRunner"] = {}  # by its actor's portal


async def run_stage(program: ActorProgram, caller: PeerAddress) -> None:
    """Run until the caller says `STOP`, or cancels this."""
    name, portal, torch_rank = program.names[program.party], current_actor().portal, None
    with contextlib.ExitStack() as stack:
        runner = stack.enter_context(contextlib.closing(StageRunner(program)))
        if any(edge.is_torch for edge in program.edges):
            torch_rank = _torch.own_rank(name)
            while (other := _using_torch.setdefault(portal, runner)) is not runner:
                if not other.is_leaving:  # not every backend can keep two graphs' transfers apart
                    raise UsageError(f'{name} has transport="torch" edges in another open graph')
                await other.closed.wait()
            stack.callback(_using_torch.pop, portal)
        try:
            await runner.run(caller, torch_rank)
        except BaseExceptionGroup as group:
            raise lone(group) from lone(group).__cause__


class StageRunner:
    def __init__(self, program: ActorProgram) -> None:
        self._program = program
        self._channels = Channels(self._on_value)
        self._arrived: dict[int, InboundPayload] = {}
        self._permit = current_cell().new_permit(self._channels.nudge)
        self._part = Part(program, self._channels, self._arrived, self._permit)
        self._loss: Exception | None = None
        self._changed = Notifier()
        self._task = anyio.get_current_task()
        self.closed = anyio.Event()

    @property
    def is_leaving(self) -> bool:
        return self._part.is_stopped or self._task.has_pending_cancellation()

    async def run(self, caller: PeerAddress, torch_rank: int | None) -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(self._run_stage, caller, torch_rank)
            try:
                await self._wait_for_the_end()
            finally:
                self._part.stop()
                self._channels.nudge()
            group.cancel_scope.cancel()

    def close(self) -> None:
        self._part.transfers.leave()
        self._permit.release()
        self._channels.close()
        self.closed.set()
        # A traceback may keep us, in a cycle, and these may be a model's weights.
        for held in (self._program.steps, self._part.values, self._arrived):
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

    async def _run_stage(self, caller: PeerAddress, torch_rank: int | None) -> None:
        channels, inbox = self._channels, self._channels.inbox
        to_caller = self._meet(caller)
        world = b"" if torch_rank is None else await channels.copier.run_blocking(world_id)
        own = channels.address(self._program.party, torch_rank, world)
        to_caller.send(HELLO, inbox.pack(own, "an address"))
        while HELLO not in self._arrived:
            await channels.wait()
        for inbox_sender in [
            self._meet(address) for address in inbox.open(self._arrived.pop(HELLO), "the addresses")
        ]:
            await inbox_sender.connect()
        to_caller.send(READY, NOTHING)
        steps = self._part.steps()
        try:
            while self._loss is None:
                async with anyio.create_task_group() as group:
                    group.start_soon(self._drive, steps)
        finally:
            if not self._part.is_on_thread:  # or that is stuck, and has been abandoned
                steps.close()

    def _meet(self, address: PeerAddress) -> InboxSender:
        me, other = (self._program.names[party] for party in (self._program.party, address.party))

        def on_death(how: str) -> None:
            self._lose(ActorDied(f"as {me} sees it, {other} {address.inbox.home.place} {how}"))
            self._part.transfers.on_gone(address.party)

        return self._channels.meet(address, on_death).inbox_sender

    def _lose(self, error: Exception) -> None:
        if self._loss is None:
            self._loss = error
        self._changed.notify()
        self._channels.nudge()

    def _on_value(self, tag: int, inbound: InboundPayload) -> None:
        """All but values and acknowledgements come by the inbox, and so on the loop."""
        width = self._program.width
        if tag == LEFT:
            self._part.transfers.on_gone(self._channels.inbox.open(inbound, "a party"))
        elif tag >= 0 and tag == news_tag(tag // width, width):
            self._part.cancel(tag // width)
        else:
            self._arrived[tag] = inbound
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
            self._permit.release()

    async def _drive_in(self, scope: anyio.CancelScope, steps: Steps[None]) -> None:
        checkpoint, now, permit = native().checkpoint, self._channels.clock, self._permit
        on_thread = functools.partial(self._drive_on_thread, steps)
        burst_ends = 0.0
        while True:
            wish = next(steps)
            if wish is Need.THREAD:
                wish = await current_cell().run_on_own_thread(on_thread)
                if wish is Need.MESSAGE:
                    continue  # it may have come meanwhile
            if not isinstance(wish, Need):
                await wish()
                if scope.cancel_called or self._part.has_changed_context:
                    return
            elif permit.is_wanted:
                permit.release()
            elif self._channels.can_block and now() > burst_ends:
                await checkpoint()
                burst_ends = now() + _BURST
            else:
                await self._channels.wait()

    def _drive_on_thread(self, steps: Steps[None]) -> Wish:
        """It stays here while it has the permit, since nothing else can want the thread."""
        channels, permit, part = self._channels, self._permit, self._part
        part.is_on_thread = True
        try:
            while (wish := next(steps)) is Need.MESSAGE and channels.can_block:
                if permit.is_wanted or part.is_stopped:
                    break
                channels.block()
            return wish
        finally:
            part.is_on_thread = False
