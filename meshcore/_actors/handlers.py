"""Running one actor's handlers, as its mailbox lets them start."""

from __future__ import annotations

import contextvars
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

import anyio
from anyio.abc import TaskGroup

from meshcore._actors.contact import Contact
from meshcore._actors.context import ActorContext, actor_var, express
from meshcore._actors.endpoints import SERIAL, UNLIMITED, VISIT, Actor, Endpoint
from meshcore._actors.invoker import Invoker
from meshcore._actors.laggards import watch_for_a_laggard
from meshcore._actors.letters import Letter
from meshcore._actors.mailbox import Gate, Mailbox
from meshcore._actors.messages import Loss, Mode, Probe, Ref
from meshcore._actors.threads import ActorThread
from meshcore._actors.turns import Turn
from meshcore._base.errors import (
    SupervisionError,
    Undeliverable,
    summarize,
)
from meshcore._base.loop import (
    Signal,
    has_changed,
    is_cancelled,
    native,
    split_cancellation,
    start_protected,
    stray_cancellation,
)

if TYPE_CHECKING:
    from meshcore._actors.runner import Runner

# Handlers that never wait would starve the loop, and a checkpoint after each would halve their
# speed. So there is one after this many, or this many seconds.
_BURST, _BURST_TIME = 64, 0.001
_VISIT = Endpoint(is_async=True, streams=False, limit=UNLIMITED)


class Return:
    """A cast that has come back, waiting for its turn."""

    sender = None
    is_ready = True
    gate: Gate
    order: int

    def __init__(self, message: Undeliverable) -> None:
        self.message = message


class Handlers:
    _invoker: Invoker
    _group: TaskGroup

    def __init__(self, runner: Runner) -> None:
        self.started = 0
        self._runner = runner
        self._endpoints = {**runner.spec.endpoints, VISIT: _VISIT}
        self._mailbox = Mailbox()
        self._serial = Gate(self._launch_serial)
        self._gates = {
            name: Gate(self._launch_concurrent)
            for name, endpoint in self._endpoints.items()
            if endpoint.limit != SERIAL
        }
        self._next: Letter | Return | None = None
        self._running: dict[Letter | Return, None] = {}
        self._generators: dict[Letter, object] = {}  # the tasks of concurrent streams
        self._shown: Letter | None = None  # on the board: the serial one, or else the oldest
        self._is_watched = False
        self._launched = Signal()
        self._drained = Signal()
        self._is_context_stale = False
        self._draining = False
        self._closed = False

    @property
    def running(self) -> list[Letter]:
        return [letter for letter in list(self._running) if isinstance(letter, Letter)]

    @property
    def depth(self) -> int:
        """How many messages have yet to start."""
        return sum(map(len, list(self._mailbox.queues.values())))

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    @property
    def returns(self) -> int:
        """How many casts have come back, and are yet to be dealt with."""
        items = itertools.chain(self._running, self._mailbox.queues.get(None, ()))
        return sum(isinstance(item, Return) for item in items)

    @property
    def has_casts(self) -> bool:
        letters = itertools.chain(self._running, *self._mailbox.queues.values())
        return any(isinstance(it, Return) or it.request.mode is Mode.CAST for it in letters)

    @property
    def is_crowded(self) -> bool:
        return bool(self._serial.waiting) and not self._closed

    def is_serial(self, letter: Letter) -> bool:
        return letter.gate is self._serial

    def accept(self, letter: Letter) -> None:
        self._mailbox.put(letter, self._gates.get(letter.request.method, self._serial))
        if not self._is_watched and self._serial.waiting:
            self._watch()

    def arrived(self, letter: Letter) -> None:
        self._mailbox.arrived(letter)

    def take_return(self, message: Undeliverable) -> None:
        self._mailbox.put(Return(message), self._serial, urgent=True)

    def new_turn(self, on_wanted: Callable[[], object]) -> Turn:
        actor, sender = self._invoker.actor, self._runner.sender
        return Turn(actor, self._mailbox, self._serial, sender, on_wanted)

    def withdraw(self, letter: Letter) -> None:
        if letter.scope is not None:
            letter.scope.cancel()
        else:
            self._mailbox.remove(letter)
            letter.done()
            self._drained.notify()

    def blocker(self, contact: Contact, probe: Probe) -> object:
        """The task of the handler that what `probe` is about must wait for, if it is watched."""
        queue, turn = self._mailbox.queues.get((contact, probe.sender)), self._runner.sender.turn
        ahead = turn if queue and queue[0].gate is self._serial else None
        if not probe.request:
            return ahead if queue and len(queue) == probe.count else None
        if (letter := contact.letters.get(probe.request)) is None:
            return None
        if letter.scope is None:
            return ahead
        return turn if letter.gate is self._serial else self._generators.get(letter)

    def drain(self) -> None:
        """Make `run` return once only streams and concurrent calls are left."""
        self._draining = True
        self._drained.notify()

    def close(self, reason: str, loss: Loss) -> None:
        """Give every message that is still here its outcome (G2)."""
        self._closed = True
        queued = [letter for queue in self._mailbox.queues.values() for letter in queue]
        for letter in [*self._running, *queued]:
            if isinstance(letter, Letter):
                letter.refuse(reason, loss, maybe_ran=letter.scope is not None)
            elif letter not in self._running:
                self._runner.sender.drop(letter.message)
        self._mailbox.queues.clear()
        self._running.clear()

    async def run(self, actor: Actor, thread: ActorThread | None) -> None:
        name, sender = self._runner.spec.name, self._runner.sender
        overlaps = len(self._gates) > 1  # a visit takes turns, so it overtakes nothing
        self._invoker = Invoker(actor, thread, name, sender, self._endpoints, overlaps, self._begin)
        self._context = contextvars.copy_context()
        try:
            await self._run()
        finally:
            del self._invoker  # contexts that were copied from its tasks may keep us for long

    async def _run(self) -> None:
        async with anyio.create_task_group() as self._group:
            self._serial.add_places()
            for name, gate in self._gates.items():
                gate.add_places(self._endpoints[name].limit)
            self._group.start_soon(self._run_serial)
            while not self._is_drained():
                await self._drained.wait()
            self._group.cancel_scope.cancel()

    async def _run_serial(self) -> None:
        """A task cannot have a new context, so it hands over once a handler has changed its own."""
        self._runner.sender.turn, self._is_context_stale = native().current_task(), False
        while not self._is_context_stale:
            # Entering a scope costs as much as the rest of a short call, so one serves for all
            # until a caller cancels.
            with anyio.CancelScope() as scope:
                await self._run_serial_in(scope)
        self._context.run(self._group.start_soon, self._run_serial)

    async def _run_serial_in(self, scope: anyio.CancelScope) -> None:
        burst, burst_ends, was_a_call = 0, 0.0, False
        while not (scope.cancel_called or self._is_context_stale):
            if self._next is None:
                burst = 0
                if was_a_call:  # casts are better left to gather, and be acknowledged together
                    await self._runner.exchange.post.pump.stand_in(lambda: self._next)
                while self._next is None:
                    await self._launched.wait()
            elif not burst:
                burst, burst_ends = _BURST, anyio.current_time() + _BURST_TIME
                await anyio.lowlevel.checkpoint()
            letter, self._next = self._next, None
            if isinstance(letter, Letter):
                was_a_call = letter.request.mode is Mode.CALL
                await self._handle(letter, scope)
            else:
                await self._handle_return(letter)
            if burst:
                burst = burst - 1 if anyio.current_time() < burst_ends else 0

    async def _run_concurrent(self, letter: Letter) -> None:
        deadlocks = self._runner.exchange.deadlocks
        if letter.request.mode is Mode.STREAM:
            self._generators[letter] = deadlocks.add_holder()
        try:
            with anyio.CancelScope() as scope:
                await self._handle(letter, scope)
        finally:
            if letter in self._generators:
                deadlocks.remove_holder(self._generators.pop(letter))

    def _launch_serial(self, letter: Letter | Return | Turn) -> None:
        if isinstance(letter, Turn):
            return letter.grant()
        self._next = letter
        self._launched.notify()

    def _launch_concurrent(self, letter: Letter) -> None:
        if not self._closed and not self._group.cancel_scope.cancel_called:
            # In the actor's context, not that of whichever task brought the letter in.
            self._context.run(self._group.start_soon, self._run_concurrent, letter)

    def _watch(self) -> None:
        async def watch() -> None:
            await watch_for_a_laggard(self._runner)
            self._is_watched = False

        if self._running and not self._group.cancel_scope.cancel_called:
            self._is_watched = True
            self._context.run(start_protected, self._group, watch)

    def _show(self, letter: Letter | None) -> None:
        self._shown = letter
        if letter is None:
            self._runner.slot.show(0, False, "")
        else:
            self._runner.slot.show(letter.began, letter.gate is self._serial, letter.request.method)

    def _note_end(self, letter: Letter) -> None:
        runner = self._runner
        if letter is self._shown:
            self._show(self._oldest_beside(letter) if len(self._running) > 1 else None)
        if runner.exchange.tracer is not None and runner.spec.keeper and _is_users(letter):
            runner.exchange.tracer.handled(letter, runner.spec.name, runner.sender.name)

    def _oldest_beside(self, letter: Letter) -> Letter | None:
        others = (each for each in self._running if isinstance(each, Letter) and each is not letter)
        return next(filter(_is_users, others), None)

    def _is_drained(self) -> bool:
        return (
            self._draining
            and not self._mailbox.queues
            and all(self._can_be_cut_short(letter) for letter in self._running)
        )

    def _can_be_cut_short(self, letter: Letter | Return) -> bool:
        if isinstance(letter, Return) or letter.request.mode is Mode.CAST:
            return False
        return letter.request.mode is Mode.STREAM or letter.gate is not self._serial

    async def _handle(self, letter: Letter, scope: anyio.CancelScope) -> None:
        if self._closed:
            return await anyio.lowlevel.checkpoint()
        if letter.answered:  # withdrawn after it was launched
            self._begin(letter)
            return self._finish(letter)
        self._running[letter] = None
        self.started += 1
        letter.start(scope)
        if letter.gate is self._serial or (self._shown is None and _is_users(letter)):
            self._show(letter)
        actor_var.set(ActorContext(self._runner, letter))
        context = contextvars.copy_context()
        try:
            if letter.request.express:
                with express():
                    await self._invoker.invoke(letter)
            else:
                await self._invoker.invoke(letter)
        except BaseException as raised:
            if any(isinstance(each, Ref) for each in letter.request.attached):
                self._runner.exchange.leases.collect_soon()
            if not self._absorb(letter, raised, scope):
                raise
        finally:
            self._note_end(letter)
        if letter.gate is self._serial:
            self._is_context_stale = has_changed(context)
        if not letter.answered:
            letter.done(more_to_come=letter.sender in self._mailbox.queues)
        self._finish(letter)

    def _absorb(self, letter: Letter, raised: BaseException, scope: anyio.CancelScope) -> bool:
        """Deal with what a handler raised, unless it is ending the whole actor or process."""
        cancelled, error = split_cancellation(raised)
        if error is None and is_cancelled():
            return scope.cancel_called  # by its caller; otherwise `close` will say why
        if error is None:
            error = stray_cancellation(cancelled)
        if isinstance(error, Exception):
            self._on_error(letter, error)
        return isinstance(error, Exception)

    def _on_error(self, letter: Letter, error: Exception) -> None:
        runner, method = self._runner, letter.request.method
        if letter.request.mode is not Mode.CAST:
            letter.raise_(error, runner.description)
        elif not self._closed:
            del self._running[letter]  # it was handled, if badly, so it does not go back
            runner.fail(f"failed: its cast handler {method} raised {summarize(error)}", error)

    async def _handle_return(self, item: Return) -> None:
        if self._closed:
            return await anyio.lowlevel.checkpoint()
        runner = self._runner
        self._running[item] = None
        self._begin(item)
        actor_var.set(ActorContext(runner))
        try:
            await self._invoker.give_back(item.message)
        except Exception as error:
            is_the_default = isinstance(error, SupervisionError) and str(error) == str(item.message)
            if is_the_default:
                runner.fail(f"failed: {item.message}", None, fatal=True)
            else:
                reason = f"failed: its handle_undeliverable_message raised {summarize(error)}"
                runner.fail(reason, error)
        self._is_context_stale = True  # too rare to be worth a look
        self._finish(item)

    def _begin(self, letter: Letter | Return) -> None:
        if not self._closed:
            self._mailbox.begin(letter)
            if not self._is_watched and self._serial.waiting:
                self._watch()
            if self._draining:
                self._drained.notify()

    def _finish(self, letter: Letter | Return) -> None:
        if not self._closed:
            self._running.pop(letter, None)
            letter.gate.add_places()
            if self._draining:
                self._drained.notify()


def _is_users(letter: Letter) -> bool:
    return letter.request.method != VISIT
