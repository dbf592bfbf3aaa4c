"""The life of one actor: made, entered, serving, stopped or failed, and exited."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import anyio
from anyio.abc import TaskGroup, TaskStatus

from meshcore._actors import messages
from meshcore._actors.contact import Contact
from meshcore._actors.context import ActorContext, actor_var, node_var
from meshcore._actors.endpoints import Actor, is_context_manager
from meshcore._actors.exchange import Exchange
from meshcore._actors.handlers import Handlers
from meshcore._actors.letters import Letter
from meshcore._actors.lifetime import construct, entered
from meshcore._actors.meshes import ActorMesh, ask, target_of
from meshcore._actors.messages import Loss, MeshSpec
from meshcore._actors.pause import TICK, Pause
from meshcore._actors.portals.actors import ActorPortal
from meshcore._actors.routes import Route
from meshcore._actors.sender import Sender
from meshcore._actors.threads import ActorThread
from meshcore._base.errors import ActorDied, Undeliverable, follows_from_a_death, lone, summarize
from meshcore._base.loop import logger, no_stray_cancellation
from meshcore._base.shape import Selection, Shape

if TYPE_CHECKING:
    from meshcore._actors.node import Node


BLOCK_ENDED = "was stopped at the end of its block"


class Runner:
    """Its mailbox exists from the start, so a sibling that is ready sooner can write to it.

    `stop` and `fail` cancel the handlers and then the nursery's tasks. They do not cancel
    `__aexit__`, which has until the grace runs out.
    """

    node: Node
    nursery: TaskGroup
    portal: ActorPortal

    def __init__(self, exchange: Exchange, spec: MeshSpec, rank: int, born: int) -> None:
        self.exchange = exchange
        self.spec = spec
        self.rank = rank
        label = spec.name + (Shape(spec.sizes).label(rank) if spec.sizes else "")
        self.description = f"{label} {exchange.post.ref.place}"
        self.sender = Sender(spec.id, label, exchange.tally, self._take_return)
        self.sender.rank = rank
        self.sender.before_raising = self._wait_if_leaving
        self.startup_error: Exception | None = None
        self.settled = anyio.Event()  # it is serving, or never will
        self.ended = anyio.Event()
        self.slot = exchange.board.add_actor(
            spec.id, rank if spec.keeper else None, spec.name, label
        )
        self._born = born
        self.handlers = Handlers(self)
        self.pause = Pause(self.sender.ordinary, self.handlers, exchange.post.group)
        self.fate: tuple[str, Loss] | None = None
        self._launched = False
        self._abrupt = False
        self._failed = False
        self._is_entered = False  # it is a context manager, and has yet to finish its exit
        self._grace = anyio.CancelScope()
        self._wants_nursery = True
        self._stopping = anyio.Event()
        self._life = anyio.CancelScope()
        self._serving = anyio.CancelScope()
        self._thread: ActorThread | None = None
        exchange.recipients[spec.id] = self

    @functools.cached_property
    def mesh(self) -> ActorMesh[Any]:
        return ActorMesh(self.exchange, self.spec, Selection.whole(Shape(self.spec.sizes)))

    @property
    def thread(self) -> ActorThread:
        if self._thread is None:
            post = self.exchange.post
            self._thread = ActorThread(post.seams.threads, post.pump, self.sender)
        return self._thread

    def accept(self, letter: Letter) -> None:
        if letter.request.version < self._born:
            letter.refuse("was restarted before the message reached it", Loss.UNTIL_RESTART)
        elif self.fate is not None:
            letter.refuse(*self.fate)
        else:
            self.handlers.accept(letter)

    def arrived(self, letter: Letter) -> None:
        self.handlers.arrived(letter)

    def withdraw(self, letter: Letter) -> None:
        self.handlers.withdraw(letter)

    def blocker(self, contact: Contact, probe: messages.Probe) -> object:
        return self.handlers.blocker(contact, probe)

    def launch(self, make: Callable[[], Actor]) -> None:
        """A spawn and a restart that overtook it may both ask, and the first counts."""
        if self.fate is None and not self._launched:
            self._launched = True
            self._make = make  # not an argument, which the task would hold for its whole life
            self.exchange.post.group.start_soon(self._run, name=self.sender.name)

    def stop(self, reason: str, loss: Loss, *, drain: bool) -> None:
        """Refuse new messages. With `drain`, handle those that are queued first."""
        self.fate = self.fate or (reason, loss)
        self.sender.fate = self.fate[0]
        self._stopping.set()
        if drain and self.settled.is_set():
            return self.handlers.drain()
        self._abrupt = True
        self.handlers.close(*self.fate)
        (self._serving if self.settled.is_set() else self._life).cancel()
        if not self._launched and not self.ended.is_set():
            self._end()

    def fail(self, reason: str, error: Exception | None, *, fatal: bool = False) -> None:
        if self._failed or (self._abrupt and error is not None and follows_from_a_death(error)):
            return
        self._failed = True
        # The report goes first, so that the owner knows the cause before its effects (G6).
        if keeper := self.spec.keeper:
            contact = self.exchange.contact(keeper.home)
            reason, body = reason[:10_000], b""
            failed = messages.Failed(keeper.id, self.spec.id, self.rank, self._born, reason, fatal)
            if error is not None:
                failed.attached, body = self.exchange.pack_exception(
                    contact, error, self.description
                )
            contact.send(failed, body)
        elif error is not None:
            raise error  # a system actor's, so a bug: let the node's block raise it (G9)
        self.stop(reason, Loss.UNTIL_RESTART, drain=False)

    def _take_return(self, message: Undeliverable, route: Route) -> bool:
        if self.exchange.returns.is_ending(route):
            return False
        if self.fate is None:
            self.handlers.take_return(message)
            return True
        if self._is_leaving_in_order:
            self.fail(f"failed: as it stopped, {message}", None, fatal=True)
        return False

    @property
    def _is_leaving_in_order(self) -> bool:
        return not self._abrupt and self.fate is not None and self.fate[0] == BLOCK_ENDED

    async def _wait_if_leaving(self, callee: MeshSpec) -> None:
        """One of its tasks is about to hear that an actor has stopped.

        If that was with a block nested in ours, and ours is left next, it is no failure. The task
        then waits to be cancelled, unless a handler seems to be waiting for it.
        """
        ours, theirs, context = self.spec.keeper, callee.keeper, actor_var.get()
        if not (ours and theirs and ours.home.id == theirs.home.id and ours.id != theirs.id):
            return
        if self.fate or not self.settled.is_set() or (context and context._is_in_a_handler):
            return
        owner = target_of(self.exchange, ours, "the owner")
        with contextlib.suppress(ActorDied):
            is_leaving = self.pause.has_begun or await ask(owner, "is_leaving")
            while is_leaving and self.fate is None:
                running = set(self.handlers.running)
                with anyio.move_on_after(self.spec.grace or TICK):
                    await self._stopping.wait()
                if not running.isdisjoint(self.handlers.running):
                    return

    async def _run(self) -> None:
        node = node_var.get()
        assert node is not None
        self.node = node
        actor_var.set(ActorContext(self))
        threads = self.exchange.post.seams.threads
        async with anyio.create_task_group() as group:
            self.portal = ActorPortal(threads, group, self.sender, self._on_task_error)
            group.start_soon(self._enforce_grace)
            try:
                if not all(endpoint.is_async for endpoint in self.spec.endpoints.values()):
                    self._thread = self.thread
                with self._life, no_stray_cancellation():
                    await self._live(group)
                    self._is_entered = False
                    if not (self._abrupt or self.pause.has_begun):  # or its block sees them out
                        await self.sender.wait_for(list(self.sender.casts))
            except Exception as raised:
                self._on_life_error(lone(raised))
            finally:
                self.portal._close()
                self._stopping.set()
                if self._thread is not None:
                    await self._thread.aclose()
                group.cancel_scope.cancel()
        self._end()

    async def _live(self, group: TaskGroup) -> None:
        nursery_ended = anyio.Event()
        await group.start(self._host_nursery, nursery_ended)
        actor = await construct(self._make, self._thread)
        del self._make
        async with entered(actor, self._thread):
            if self._thread is not None:
                self._thread.borrow_context()
            self._is_entered = is_context_manager(type(actor))
            self.settled.set()
            try:
                with self._serving:
                    await self.handlers.run(actor, self._thread)
            finally:
                self._wants_nursery = False
                self.nursery.cancel_scope.cancel()
                self.pause.end()
            if self.fate is not None:
                self.handlers.close(*self.fate)
            await nursery_ended.wait()
            if self._abrupt and self.fate:  # so that blocks of its own are cancelled, not drained
                raise ActorDied(f"{self.description} {self.fate[0]}")
            if self.fate is not None:  # its exit gets a whole grace, however long its handlers took
                self._grace.deadline = anyio.current_time() + self.spec.grace
        if self.fate is None:
            self.fail("failed: a cancel scope that it had entered was cancelled", None)

    async def _host_nursery(self, ended: anyio.Event, *, task_status: TaskStatus[None]) -> None:
        try:
            while self._wants_nursery:  # its own code may cancel it, and will still want one
                async with anyio.create_task_group() as self.nursery:
                    task_status.started()
                    task_status = anyio.TASK_STATUS_IGNORED
                    await anyio.sleep_forever()
        except Exception as error:
            self._on_task_error(error)
        finally:
            ended.set()

    def _on_task_error(self, raised: Exception) -> None:
        error = lone(raised)
        assert isinstance(error, Exception)
        is_ending = self.fate is not None or self.pause.has_begun
        if not self.settled.is_set():
            self._on_life_error(error)
        elif not (is_ending and follows_from_a_death(error)):
            self.fail(f"failed: one of its tasks raised {summarize(error)}", error)

    def _on_life_error(self, error: BaseException) -> None:
        assert isinstance(error, Exception)
        if not self.settled.is_set():
            if self.startup_error is None:
                self.startup_error = error
            self.stop(f"could not be made: {summarize(error)}", Loss.UNTIL_RESTART, drain=False)
        else:
            when = "as it stopped, " if self.fate else ""
            self.fail(f"failed: {when}it raised {summarize(error)}", error)

    async def _enforce_grace(self) -> None:
        try:
            await self._stopping.wait()
            self._grace.deadline = anyio.current_time() + self.spec.grace
            with self._grace:
                await anyio.sleep_forever()
            self._report_overdue()
            self.stop("was stopped", Loss.UNTIL_RESTART, drain=False)
            self._life.cancel()
        finally:  # the node may be going down around us, and must not wait for a stuck thread
            if self._thread is not None:
                self._thread.abandon()

    def _report_overdue(self) -> None:
        """It fails only if that loses work of which nobody else will be told."""
        at_the_end, within = self._is_leaving_in_order, f"within {self.spec.grace:g} s"
        in_a_worker = self.spec.anchor.id != self.exchange.post.ref.id
        if self._is_entered and not self._abrupt:
            self.fail(f"did not finish its exit {within} (Config.grace)", None, fatal=at_the_end)
        elif at_the_end and self.handlers.has_casts:
            self.fail(f"did not handle its last casts {within} (Config.grace)", None, fatal=True)
        # After an error the owner is about to kill this process, and to say so.
        elif not (in_a_worker and self._abrupt and self.fate and self.fate[0] == BLOCK_ENDED):
            logger.warning("%s did not stop %s", self.description, within)

    def _end(self) -> None:
        assert self.fate is not None
        self.handlers.close(*self.fate)
        vars(self).pop("_make", None)
        self.exchange.remove_recipient(self.spec.id, *self.fate)
        self.slot.close()
        self.sender.report_drops()
        self.exchange.leases.collect_soon()
        self.settled.set()
        self.ended.set()
