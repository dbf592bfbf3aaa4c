"""Running one actor's handlers, as its mailbox lets them start.

One task runs all the serial handlers, since starting a task costs more than a short call. Each
concurrent handler has a task of its own.
- No handler sees the context variables or the cancellation of the one before it.
- What a call's handler raises goes to its caller. A cast has none, so then the actor fails (G9).
  Under `Restart(on_error=True)` it does both.
- `close` settles every message that is here. Handlers may run on until their cancellation reaches
  them, and after `close` they must leave the mailbox alone.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Hashable
from typing import Protocol

import anyio
from anyio.abc import TaskGroup

from meshcore._actors.endpoints import (
    IN_ACTOR,
    SERIAL,
    UNLIMITED,
    Actor,
    Endpoint,
    UnhandledDeadLetter,
)
from meshcore._actors.model.context import Current, Identity, actor_var, priority
from meshcore._actors.model.messages import (
    CALL,
    CAST,
    RESERVE,
    STREAM,
    MeshSpec,
    Ref,
    Request,
)
from meshcore._actors.model.states import ExitReason
from meshcore._actors.portals.threads import ActorThread
from meshcore._actors.server.calls import ServerCall, is_users
from meshcore._actors.server.invoker import Invoker
from meshcore._actors.server.mailbox import Limiter, Mailbox
from meshcore._actors.server.permits import SerialPermit
from meshcore._actors.server.reporting import HandlerReporter
from meshcore._actors.server.server import Server
from meshcore._actors.server.slots import Slots
from meshcore._actors.server.status import HandlerStatus
from meshcore._agent.introspection.status_table import Slot
from meshcore._base.errors import Undeliverable, summarize
from meshcore._base.loop import (
    Notifier,
    has_changed,
    is_cancelled,
    native,
    split_cancellation,
    start_protected,
    stray_cancellation,
)
from meshcore._transport.turns import Turns

# Handlers that never wait would starve the loop, and a checkpoint after each would halve their
# speed. So there is one after this many, or this many seconds.
_BURST, _BURST_TIME = 64, 0.001
_IN_ACTOR = Endpoint(is_async=True, streams=False, limit=UNLIMITED)


class HandlerOwner(Protocol):
    """The actor."""

    description: str

    def fail(
        self,
        reason: str,
        error: Exception | None,
        *,
        fatal: bool = False,
        is_answered: bool = False,
    ) -> None: ...

    def drop(self, message: Undeliverable) -> None:
        """It came back, and will now never be handled."""

    async def on_backlog(self) -> None:
        """Messages have begun to wait for a serial handler. One of these runs at a time."""


class DeadLetter:
    """A cast that has come back, waiting for its turn."""

    sender = None
    is_ready = True
    limiter: Limiter
    order: int

    def __init__(self, message: Undeliverable) -> None:
        self.message = message


class Handlers:
    _invoker: Invoker
    _group: TaskGroup

    def __init__(
        self, server: Server, spec: MeshSpec, identity: Identity, slot: Slot, owner: HandlerOwner
    ) -> None:
        self.started = 0
        self._server = server
        self._port_refs = server.payloads.port_refs
        self._held = server.holds.current if spec.has_collectives else {}
        self._spec = spec
        self._identity = identity
        self._owner = owner
        self._endpoints = {**spec.endpoints, IN_ACTOR: _IN_ACTOR}
        self._clock = server.counts.clock
        self._reporter = HandlerReporter(server, spec, identity.name)
        self._mailbox = Mailbox()
        self.slots = Slots(self._mailbox)
        self._serial = Limiter(self._launch_serial)
        self._limiters = {
            name: Limiter(self._launch_concurrent)
            for name, endpoint in self._endpoints.items()
            if endpoint.limit != SERIAL
        }
        self._next: ServerCall | DeadLetter | None = None
        self._running: dict[ServerCall | DeadLetter, None] = {}
        self._generators: dict[ServerCall, object] = {}  # the tasks of concurrent streams
        self._status = HandlerStatus(
            server.status_table, spec, identity.name, slot, self._serial, self._running
        )
        self._is_watched = False
        self._launched = Notifier()
        self._drained = Notifier()
        self._is_context_stale = False
        self._draining = False
        self._is_awaited = False  # whether `_drained` is
        self._closed = False

    @property
    def running(self) -> list[ServerCall]:
        return [call for call in list(self._running) if isinstance(call, ServerCall)]

    @property
    def depth(self) -> int:
        """How many messages have yet to start."""
        queues = list(self._mailbox.queues.items())
        return sum(len(queue) for sender, queue in queues if not _is_a_reservation(sender))

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    @property
    def is_quiet(self) -> bool:
        """Whether no user's message is queued or running."""
        return not (self._mailbox.queues or any(map(is_users, self.running)))

    @property
    def dead_letters(self) -> int:
        """How many casts have come back, and are yet to be dealt with."""
        items = itertools.chain(self._running, self._mailbox.queues.get(None, ()))
        return sum(isinstance(item, DeadLetter) for item in items)

    @property
    def casts(self) -> list[ServerCall]:
        """Those that are queued or running, whether or not their senders are alive."""
        calls = itertools.chain(self._running, *self._mailbox.queues.values())
        return [it for it in calls if isinstance(it, ServerCall) and it.request.mode is CAST]

    @property
    def is_crowded(self) -> bool:
        waiting = (message for _, message in self._serial.waiting)
        return not (self._closed or all(map(_is_a_reservation, waiting)))

    def is_handling(self, request: Request | None) -> bool:
        """A task may outlive the handler that started it, and then this is false of its request."""
        return any(call.request is request for call in self.running)

    def is_serial(self, call: ServerCall) -> bool:
        return call.limiter is self._serial

    def accept(self, call: ServerCall) -> None:
        limiter = self._limiters.get(call.request.method, self._serial)
        if call.request.needs_slot:
            return self.slots.admit(call, limiter)
        self._mailbox.put(call, limiter)
        if not self._is_watched and self._serial.waiting:
            self._watch()

    def arrived(self, call: ServerCall) -> None:
        self._mailbox.arrived(call)
        self.slots.arrived(call)

    def take_dead_letter(self, message: Undeliverable) -> None:
        self._mailbox.put(DeadLetter(message), self._serial, urgent=True)

    def new_permit(self, on_wanted: Callable[[], object]) -> SerialPermit:
        actor = self._invoker.actor
        return SerialPermit(actor, self._mailbox, self._serial, self._identity, on_wanted)

    def withdraw(self, call: ServerCall) -> None:
        if call.scope is not None:
            call.scope.cancel()
        else:
            self._mailbox.remove(call)
            self._hold(call, "never started")
            call.done()
            self._drained.notify()

    def blocker(self, sender: Hashable, call: ServerCall | None, queued: int) -> object:
        """As `Recipient.blocker`."""
        queue = self._mailbox.queues.get(call.sender if call else sender)
        serial_task = self._identity.serial_task
        ahead = serial_task if queue and queue[0].limiter is self._serial else None
        if call is None:  # if the counts differ, an ack is on its way and will make room
            return ahead if queue and len(queue) == queued else None
        if call.scope is None:
            return ahead
        return serial_task if call.limiter is self._serial else self._generators.get(call)

    async def wait_until_quiet(self) -> None:
        self._is_awaited = True
        while not self.is_quiet:
            await self._drained.wait()

    def drain(self) -> None:
        """Make `run` return once only streams and concurrent calls are left."""
        self._draining = self._is_awaited = True
        self._drained.notify()

    def close(self, reason: ExitReason) -> None:
        """Give every message that is still here its outcome (G2)."""
        self._closed = True
        queued = [call for queue in self._mailbox.queues.values() for call in queue]
        for call in [*self._running, *queued]:
            if isinstance(call, ServerCall):
                self._hold(call, "did not finish")
                call.refuse(reason.text, reason.retryability, maybe_ran=call.scope is not None)
            elif call not in self._running:
                self._owner.drop(call.message)
        self._mailbox.queues.clear()
        self._running.clear()
        self._drained.notify()

    async def run(self, actor: Actor, thread: ActorThread | None, current: Current) -> None:
        overlaps = len(self._limiters) > 1  # a library's code takes a permit, so overtakes nothing
        self._invoker = Invoker(
            actor,
            thread,
            self._identity,
            self._server.waits,
            self._server.reactor,
            Turns(self._server.reactor.platform),
            native().checkpoint_if_cancelled,
            self._endpoints,
            overlaps,
            self._begin,
        )
        self._current = current
        self._context = contextvars.copy_context()
        try:
            await self._run()
        finally:
            del self._invoker  # contexts that were copied from its tasks may keep us for long

    async def _run(self) -> None:
        async with anyio.create_task_group() as self._group:
            self._serial.add_places()
            for name, limiter in self._limiters.items():
                limiter.add_places(self._endpoints[name].limit)
            self._group.start_soon(self._run_serial)
            while not self._is_drained():
                await self._drained.wait()
            self._group.cancel_scope.cancel()

    async def _run_serial(self) -> None:
        """A task cannot have a new context, so it hands over once a handler has changed its own."""
        self._identity.serial_task, self._is_context_stale = native().current_task(), False
        while not self._is_context_stale:
            # Entering a scope costs as much as the rest of a short call, so one serves for all
            # until a caller cancels.
            with anyio.CancelScope() as scope:
                await self._run_serial_in(scope)
        self._context.run(self._group.start_soon, self._run_serial)

    async def _run_serial_in(self, scope: anyio.CancelScope) -> None:
        burst, burst_ends, was_a_call, now = 0, 0.0, False, self._server.reactor.platform.clock
        while not (scope.cancel_called or self._is_context_stale):
            if self._next is None:
                burst = 0
                if was_a_call:  # casts are better left to gather, and be acknowledged together
                    await self._server.reactor.poll_inline(lambda: self._next)
                while self._next is None:
                    await self._launched.wait()
            elif not burst:
                burst, burst_ends = _BURST, now() + _BURST_TIME
                await anyio.lowlevel.checkpoint()
            call, self._next = self._next, None
            if isinstance(call, ServerCall):
                was_a_call = call.request.mode is CALL
                await self._handle(call, scope)
            else:
                await self._handle_dead_letter(call)
            if burst:
                burst = burst - 1 if now() < burst_ends else 0

    async def _run_concurrent(self, call: ServerCall) -> None:
        waits = self._server.waits
        if call.request.mode is STREAM:
            self._generators[call] = waits.add_holder()
        try:
            with anyio.CancelScope() as scope, self._status.watched(call):
                await self._handle(call, scope)
        finally:
            if call in self._generators:
                waits.remove_holder(self._generators.pop(call))

    def _launch_serial(self, call: ServerCall | DeadLetter | SerialPermit) -> None:
        if isinstance(call, SerialPermit):
            return call.grant()
        self._next = call
        self._launched.notify()

    def _launch_concurrent(self, call: ServerCall) -> None:
        if not self._closed and not self._group.cancel_scope.cancel_called:
            # In the actor's context, not that of whichever task brought the call in.
            self._context.run(self._group.start_soon, self._run_concurrent, call)

    def _watch(self) -> None:
        async def watch() -> None:
            await self._owner.on_backlog()
            self._is_watched = False

        if self._running and not self._group.cancel_scope.cancel_called:
            self._is_watched = True
            self._context.run(start_protected, self._group, watch)

    def _is_drained(self) -> bool:
        return (
            self._draining
            and not self._mailbox.queues
            and all(self._can_be_cut_short(call) for call in self._running)
        )

    def _can_be_cut_short(self, call: ServerCall | DeadLetter) -> bool:
        if isinstance(call, DeadLetter) or call.request.mode is CAST:
            return False
        return call.request.mode is STREAM or call.limiter is not self._serial

    async def _handle(self, call: ServerCall, scope: anyio.CancelScope) -> None:
        if self._closed:
            return await anyio.lowlevel.checkpoint()
        if call.is_settled:  # withdrawn after it was launched
            self._begin(call)
            return self._finish(call)
        self._running[call] = None
        self.started += 1
        call.start(scope)
        self._status.note_start(call)
        base = self._current
        actor_var.set(
            Current(base.identity, base.portal, base.cell, call.request, call.association.peer)
        )
        context = contextvars.copy_context()
        began, has_failed = self._clock(), False
        try:
            if call.request.mode is RESERVE:
                self._begin(call)
                await self.slots.hold(call)
            elif self._held and not await self._may_start(call):
                pass
            elif call.request.priority or call.request.trace:
                right = priority() if call.request.priority else contextlib.nullcontext()
                with right, self._reporter.tracing(call):
                    await self._invoker.invoke(call)
            else:
                await self._invoker.invoke(call)
        except BaseException as raised:
            self._hold(call, "did not finish")
            has_failed = isinstance(raised, Exception)
            if any(isinstance(each, Ref) for each in call.request.attached):
                self._port_refs.collect_soon()
            if not self._absorb(call, raised, scope):
                raise
        finally:
            self._status.note_end(call)
            self._reporter.report(call, self._clock() - began, has_failed)
        if call.limiter is self._serial:
            self._is_context_stale = has_changed(context)
        if not call.is_settled:
            call.done(more_to_come=call.sender in self._mailbox.queues)
        self._finish(call)

    def _hold(self, call: ServerCall, how: str) -> None:
        self._server.holds.add(call, self._owner.description, how)

    async def _may_start(self, call: ServerCall) -> bool:
        if call.limiter is not self._serial and not call.request.is_collective:
            return True
        may_start, who = False, self._owner.description
        try:
            may_start = await self._server.holds.admit(call, who, self._spec.grace)
        finally:
            if not may_start:
                self._begin(call)
        return may_start

    def _absorb(self, call: ServerCall, raised: BaseException, scope: anyio.CancelScope) -> bool:
        """Deal with what a handler raised, unless it is ending the whole actor or process."""
        cancelled, error = split_cancellation(raised)
        if error is None and is_cancelled():
            return scope.cancel_called  # by its caller; otherwise `close` will say why
        if error is None:
            error = stray_cancellation(cancelled)
        if isinstance(error, Exception):
            self._on_error(call, error)
        return isinstance(error, Exception)

    def _on_error(self, call: ServerCall, error: Exception) -> None:
        owner, method = self._owner, call.request.method
        if call.request.mode is not CAST:
            # The owner hears first, so that a call which it makes next waits for the restart.
            if self._spec.fails_on_error and is_users(call) and not self._closed:
                del self._running[call]  # or failing would refuse it
                reason = f"failed: its handler {method} raised {summarize(error)}"
                owner.fail(reason, error, is_answered=True)
            call.raise_(error, owner.description)
        elif not self._closed:
            del self._running[call]  # it was handled, if badly, so it does not go back
            owner.fail(f"failed: its cast handler {method} raised {summarize(error)}", error)

    async def _handle_dead_letter(self, item: DeadLetter) -> None:
        if self._closed:
            return await anyio.lowlevel.checkpoint()
        self._running[item] = None
        self._begin(item)
        actor_var.set(self._current)
        try:
            await self._invoker.give_back(item.message)
        except UnhandledDeadLetter:
            self._owner.fail(f"failed: {item.message}", item.message.exception, fatal=True)
        except Exception as error:
            reason = f"failed: its handle_undeliverable_message raised {summarize(error)}"
            self._owner.fail(reason, error)
        self._is_context_stale = True  # too rare to be worth a look
        self._finish(item)

    def _begin(self, call: ServerCall | DeadLetter) -> None:
        if not self._closed:
            self._mailbox.begin(call)
            if not self._is_watched and self._serial.waiting:
                self._watch()
            if self._is_awaited:
                self._drained.notify()

    def _finish(self, call: ServerCall | DeadLetter) -> None:
        if not self._closed:
            self._running.pop(call, None)
            if isinstance(call, ServerCall) and call.request.is_last_try:
                start_protected(self._group, self.slots.free_once_answered, call)
            else:
                call.limiter.add_places()
            if self._is_awaited:
                self._drained.notify()


def _is_a_reservation(message: object) -> bool:
    return isinstance(message, ServerCall) and message.request.mode is RESERVE
