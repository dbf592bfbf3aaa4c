"""One actor's life in its process: made, entered, serving, stopped or failed, and exited.

`model.states` has the states and their order. This does what each calls for. `stop` and `fail` are
plain functions that anyone may call at any time, and `_run` is the task that lives the life.
- The first reason to stop is the one that every later message is refused with.
- A failure is reported once, and before any message is refused for it, so that the owner knows the
  cause before its effects (G6).
- Stopping cancels the handlers and then the nursery's tasks. It does not cancel `__aexit__`, which
  has until the grace runs out.
- Every message that it has accepted is settled by the time that it has ended (G2).
"""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from meshcore._actors.client.calls import ask
from meshcore._actors.client.routes import Route
from meshcore._actors.endpoints import Actor, endpoints_of, is_context_manager
from meshcore._actors.handles.meshes import ActorMesh, whole_mesh
from meshcore._actors.handles.runtime import Runtime
from meshcore._actors.model.context import Current, actor_var, enclosing_actor, node_var
from meshcore._actors.model.messages import Failed, MeshSpec, Ref, spec_of_one
from meshcore._actors.model.states import (
    Event,
    ExitKind,
    ExitReason,
    Retryability,
    State,
    next_state,
)
from meshcore._actors.portals.actors import ActorPortal, close_portal
from meshcore._actors.portals.threads import ActorThread
from meshcore._actors.running.lifetime import construct, entered
from meshcore._actors.running.pause import TICK, Pause
from meshcore._actors.running.slow_handlers import report_slow_handlers
from meshcore._actors.server.calls import ServerCall
from meshcore._actors.server.handlers import Handlers
from meshcore._actors.server.permits import SerialPermit
from meshcore._base.errors import (
    ActorDied,
    Undeliverable,
    follows_from_a_death,
    lone,
    summarize,
)
from meshcore._base.loop import logger, no_stray_cancellation
from meshcore._codec.values import Payload
from meshcore._memory.streams import Contexts

T = TypeVar("T")

_MAX_REASON = 10_000  # characters: it goes in a message's head
_TURNS_TO_END = 32  # of the event loop: more than an idle actor needs
_OVERDUE = ExitReason(ExitKind.FAILED, "was stopped")


class ActorCell:
    node: Any  # these three are there once it has been launched
    nursery: TaskGroup
    portal: ActorPortal

    def __init__(self, runtime: Runtime, spec: MeshSpec, rank: int, generation: int) -> None:
        remoting, server, label = runtime.remoting, runtime.server, spec.label(rank)
        self.runtime = runtime
        self.spec = spec
        self.name = spec.name
        self.rank = rank
        self.description = f"{label} {remoting.ref.place}"
        self.state = State.NEW
        self.identity = sender = runtime.client.new_sender(spec.id, label, self._take_dead_letter)
        sender.rank, sender.before_raising = rank, self._wait_if_leaving
        self.startup_error: Exception | None = None
        self.started = anyio.Event()  # it is serving, or never will
        self.ended = anyio.Event()
        shown_rank = rank if spec.supervisor else None
        self._slot = server.status_table.add_actor(spec.id, shown_rank, spec.full_name, label)
        self.handlers = handlers = Handlers(server, spec, sender, self._slot, self)
        self.pause = Pause(sender.ordinary, handlers, remoting.group)
        self._remoting = remoting
        self._client = runtime.client
        self._payloads = runtime.payloads
        self._generation = generation
        self._has_exit = False  # it is a context manager
        self._has_failed = False
        self._wants_nursery = True
        self._stopping = anyio.Event()
        self._grace = anyio.CancelScope()
        self._life = anyio.CancelScope()  # around all of its own code but its nursery's
        self._serving = anyio.CancelScope()  # around its handlers
        self._thread: ActorThread | None = None
        server.recipients[spec.id] = self

    @property
    def exit_reason(self) -> ExitReason | None:
        return self.identity.exit_reason

    @functools.cached_property
    def mesh(self) -> ActorMesh[Any]:
        return whole_mesh(self.runtime, self.spec)

    def call_soon(self, callback: Callable[[], object]) -> None:
        self.runtime.guard.call_soon(callback)

    async def run_on_own_thread(self, fn: Callable[[], T]) -> T:
        """It is given one if it has none. Cancelling this waits."""
        return await self._start_thread().run(fn)

    def new_permit(self, on_wanted: Callable[[], object]) -> SerialPermit:
        return self.handlers.new_permit(on_wanted)

    # As a `Recipient`

    @property
    def contexts(self) -> Contexts:
        """The next handler will have these, whatever the running one has made current for now."""
        return self.identity.resting_contexts or self.identity.contexts

    def accept(self, call: ServerCall) -> None:
        if call.request.version < self._generation:
            call.refuse("was restarted before the message reached it", Retryability.AFTER_RESTART)
        elif reason := self.identity.exit_reason:
            call.refuse(reason.text, reason.retryability)
        else:
            self.handlers.accept(call)

    def arrived(self, call: ServerCall) -> None:
        self.handlers.arrived(call)

    def withdraw(self, call: ServerCall) -> None:
        self.handlers.withdraw(call)

    def blocker(self, sender: Hashable, call: ServerCall | None, queued: int) -> object:
        return self.handlers.blocker(sender, call, queued)

    # As a `HandlerOwner`

    def drop(self, message: Undeliverable) -> None:
        self.identity.drop(message)

    async def on_backlog(self) -> None:
        await report_slow_handlers(self._client, self.spec, self.description, self.handlers)

    def fail(
        self,
        reason: str,
        error: Exception | None,
        *,
        fatal: bool = False,
        is_answered: bool = False,
    ) -> None:
        """A `fatal` failure ends its block, whatever `on_failure` says."""
        is_an_echo = self.state.is_aborted and error is not None and follows_from_a_death(error)
        if self._has_failed or is_an_echo:
            return
        self._has_failed, reason = True, reason[:_MAX_REASON]
        if supervisor := self.spec.supervisor:
            payloads, to = self._payloads, self._client.association(supervisor.home)
            who = supervisor.id, self.spec.id, self.rank, self._generation
            report = Failed(*who, reason, fatal, is_answered)
            payload = (
                Payload(b"") if error is None else payloads.pack_error(error, self.description)
            )
            payloads.send(to, report, payload)
        elif error is not None:
            raise error  # a system actor's, so a bug: let the node's block raise it (G9)
        self.stop(ExitReason(ExitKind.FAILED, reason), drain=False)

    # Its life

    def launch(self, make: Callable[[], Actor]) -> None:
        """A spawn and a restart that overtook it may both ask, and the first counts."""
        if self._advance(Event.LAUNCH):
            self._make = make  # not an argument, which the task would hold for its whole life
            self._remoting.group.start_soon(self._run, name=self.identity.name)

    def stop(self, reason: ExitReason, *, drain: bool) -> None:
        """Refuse new messages. With `drain`, handle those that are queued first."""
        self.identity.exit_reason = self.exit_reason or reason
        self._stopping.set()
        was_launched = self.state is not State.NEW
        self._advance(Event.DRAIN if drain else Event.ABORT)
        if not was_launched:  # so no task will end it
            self._end()

    def _advance(self, event: Event) -> bool:
        """Whether the state has changed. However one is reached, its effects follow from here."""
        before, self.state = self.state, next_state(self.state, event)
        if self.state is before:
            return False
        if self.state is State.DRAINING:
            self.handlers.drain()
        elif self.exit_reason is not None:
            self.handlers.close(self.exit_reason)
        if self.state is State.ABORTING:
            self._serving.cancel()
        elif self.state is State.ABORTING_START:
            self._life.cancel()
        return True

    async def _run(self) -> None:
        self.node = node_var.get()
        actor_var.set(current := Current(self.identity, None, self))
        async with anyio.create_task_group() as group:
            threads = self._remoting.platform.threads
            self.portal = ActorPortal(threads, group, self.identity, self._on_task_error)
            current.portal = self.portal
            group.start_soon(self._enforce_grace)
            try:
                if not all(endpoint.is_async for endpoint in self.spec.endpoints.values()):
                    self._start_thread()
                with self._life, no_stray_cancellation():
                    await self._live(group, current)
                    self.identity.let_go()
                    # If it was paused, its block is seeing its casts out.
                    if self._advance(Event.EXITED) and not self.pause.has_begun:
                        await self.identity.wait_for(list(self.identity.casts))
            except Exception as raised:
                self._on_life_error(lone(raised))
            finally:
                close_portal(self.portal)
                self._stopping.set()  # even a `SystemExit` waits only a grace for the thread
                if self._thread is not None:
                    await self._thread.aclose()
                group.cancel_scope.cancel()
        self._advance(Event.FINISHED)
        self._end()

    async def _live(self, group: TaskGroup, current: Current) -> None:
        nursery_opened, nursery_ended = anyio.Event(), anyio.Event()
        # Not `group.start`, which waits for ever if asyncio cancels the task before its first step.
        group.start_soon(self._host_nursery, nursery_opened, nursery_ended)
        await nursery_opened.wait()
        actor = await construct(self._make, self._thread)
        del self._make
        async with entered(actor, self._thread):
            if self._thread is not None:
                self._thread.borrow_context()
            self._has_exit = is_context_manager(type(actor))
            self._advance(Event.ENTERED)
            self.started.set()
            try:
                with self._serving:
                    await self.handlers.run(actor, self._thread, current)
            finally:
                self._wants_nursery = False
                self.nursery.cancel_scope.cancel()
                self.pause.end()
            self._advance(Event.DRAINED)
            await nursery_ended.wait()
            if self.exit_reason is not None:
                if self.state.is_aborted:  # so that blocks of its own are cancelled, not drained
                    raise ActorDied(f"{self.description} {self.exit_reason.text}")
                # Its exit gets a whole grace, however long its handlers took.
                self._grace.deadline = anyio.current_time() + self.spec.grace
        if self.state is State.RUNNING:
            self.fail("failed: a cancel scope that it had entered was cancelled", None)

    async def _host_nursery(self, opened: anyio.Event, ended: anyio.Event) -> None:
        try:
            while self._wants_nursery:  # its own code may cancel it, and will still want one
                async with anyio.create_task_group() as self.nursery:
                    opened.set()
                    await anyio.sleep_forever()
        except Exception as error:
            self._on_task_error(error)
        finally:
            ended.set()

    def _start_thread(self) -> ActorThread:
        if self._thread is None:
            threads = self._remoting.platform.threads
            self._thread = ActorThread(threads, self._remoting.reactor, self.identity)
        return self._thread

    def _on_task_error(self, raised: Exception) -> None:
        error = lone(raised)
        assert isinstance(error, Exception)
        is_ending = self.exit_reason is not None or self.pause.has_begun
        if self.state.is_starting:
            self._on_life_error(error)
        elif not (is_ending and follows_from_a_death(error)):
            self.fail(f"failed: one of its tasks raised {summarize(error)}", error)

    def _on_life_error(self, error: BaseException) -> None:
        assert isinstance(error, Exception)
        if self.state.is_starting:
            if self.startup_error is None:
                self.startup_error = error
            reason = ExitReason(ExitKind.FAILED, f"could not be made: {summarize(error)}")
            self.stop(reason, drain=False)
        else:
            when = "as it stopped, " if self.exit_reason else ""
            self.fail(f"failed: {when}it raised {summarize(error)}", error)

    def _end(self) -> None:
        assert self.exit_reason is not None
        vars(self).pop("_make", None)
        self.runtime.server.remove(self.spec.id, self.exit_reason)
        self._slot.close()
        self.identity.let_go()
        self.identity.report_drops()
        self._payloads.port_refs.collect_soon()
        self.started.set()
        self.ended.set()

    # Losing nothing as it stops

    def prepare_to_stop(self) -> None:
        """Its block is being left. It may be asked again."""
        if not self.state.is_starting:  # a constructor is no task
            self.pause.begin()
            if not (self._has_exit or self.handlers.is_busy):  # those may yet ask for results
                self.identity.let_go()

    @property
    def _ends_with_its_block(self) -> bool:
        return self.exit_reason is not None and self.exit_reason.kind is ExitKind.BLOCK_ENDED

    @property
    def _is_leaving_in_order(self) -> bool:
        return self._ends_with_its_block and not self.state.is_aborted

    def _take_dead_letter(self, message: Undeliverable, route: Route) -> bool:
        if self._client.dead_letters.is_ending(route):
            return False
        if self.exit_reason is None:
            self.handlers.take_dead_letter(message)
            return True
        if self._is_leaving_in_order:  # a block that returns has lost no cast (G2)
            self.fail(f"failed: as it stopped, {message}", message.exception, fatal=True)
        return False

    async def _wait_if_leaving(self, callee: MeshSpec) -> None:
        """One of its tasks is about to hear that an actor has stopped.

        If that was with a block nested in ours, and ours is left next, it is no failure. The task
        then waits to be cancelled, unless a handler seems to be waiting for it.
        """
        ours, theirs, current = self.spec.supervisor, callee.supervisor, actor_var.get()
        if not (ours and theirs and ours.home.id == theirs.home.id and ours.id != theirs.id):
            return
        is_a_handler = current and current.cell.handlers.is_handling(current.request)
        if is_a_handler or self.state is not State.RUNNING:
            return
        supervisor = self._client.supervisor(ours)
        with contextlib.suppress(ActorDied):
            is_leaving = self.pause.has_begun or await ask(supervisor, "is_leaving")
            while is_leaving and self.exit_reason is None:
                running = set(self.handlers.running)
                with anyio.move_on_after(self.spec.grace or TICK):
                    await self._stopping.wait()
                if not running.isdisjoint(self.handlers.running):
                    return

    async def _enforce_grace(self) -> None:
        try:
            await self._stopping.wait()
            self._grace.deadline = anyio.current_time() + self.spec.grace
            with self._grace:
                await anyio.sleep_forever()
            if not (self._has_exit or self.handlers.is_busy):
                # Perhaps only our own steps are left. Each is slow if thousands take it together.
                for _ in range(_TURNS_TO_END):
                    await anyio.lowlevel.checkpoint()
            self._report_overdue()
            self.stop(_OVERDUE, drain=False)
            self._life.cancel()
        finally:  # the node may be going down around us, and must not wait for a stuck thread
            if self._thread is not None:
                self._thread.abandon()

    def _report_overdue(self) -> None:
        """It fails only if that loses work of which nobody else will be told."""
        at_the_end, within = self._is_leaving_in_order, f"within {self.spec.grace:g} s"
        in_a_worker = self.spec.seed_node.id != self.identity.node
        if self._has_exit and self.state in (State.DRAINING, State.EXITING):
            self.fail(f"did not finish its exit {within} (Config.grace)", None, fatal=at_the_end)
        elif at_the_end and (self.handlers.casts or self.handlers.dead_letters):
            self.fail(f"did not handle its last casts {within} (Config.grace)", None, fatal=True)
        # After an error the owner is about to kill this process, and to say so.
        elif not (in_a_worker and self.state.is_aborted and self._ends_with_its_block):
            logger.warning("%s did not stop %s", self.description, within)


def current_cell() -> ActorCell:
    cell: ActorCell = enclosing_actor().cell
    return cell


def start_system_actor(runtime: Runtime, id: int, name: str, actor: Actor) -> ActorCell:
    """One of the runtime's own, which has no supervisor."""
    remoting = runtime.remoting
    spec = spec_of_one(Ref(remoting.ref, id), name, endpoints_of(type(actor)), remoting.config)
    cell = ActorCell(runtime, spec, 0, 0)
    cell.launch(lambda: actor)
    return cell
