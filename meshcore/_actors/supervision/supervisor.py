"""A block's supervisor: it spawns the block's actors, hears of their failures and stops them.

It runs in the block's service task, which the user's cancellation cannot reach. Handles in any
process ask things of it through its system actor, so whoever spawns, the actors belong here.
- `run` returns only when no actor of the block is left (G1).
- A spawn gives every rank or none: one that fails or is cancelled stops those it has made.
- Once it is closing, nothing is spawned or restarted.
"""

import contextvars
from collections.abc import Callable, Coroutine, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import anyio
from anyio.abc import TaskGroup

from meshcore._actors.client.calls import Call
from meshcore._actors.client.dead_letters import DeadLetterQueue
from meshcore._actors.client.subcalls import Part, describe_subcalls
from meshcore._actors.endpoints import Actor, endpoint
from meshcore._actors.handles.meshes import ActorMesh
from meshcore._actors.handles.runtime import Runtime
from meshcore._actors.handles.views import MeshView
from meshcore._actors.model.messages import Failed, MeshSpec, Ref
from meshcore._actors.model.states import BLOCK_ENDED, ExitKind, ExitReason
from meshcore._actors.policies import Policy, Restart, check_scope
from meshcore._actors.portals.standalone import is_exiting
from meshcore._actors.running.cell import start_system_actor
from meshcore._actors.running.child_specs import ChildSpec
from meshcore._actors.running.node_service import NameRegistry
from meshcore._actors.supervision.agreement import Agreement
from meshcore._actors.supervision.children import Child, ChildGroup, Children, ChildState, Pool
from meshcore._actors.supervision.shutdown import Meet, Shutdown
from meshcore._actors.supervision.strategy import SupervisorStrategy
from meshcore._actors.wire.association import Association
from meshcore._base.alike import FailedAlike, describe_failures
from meshcore._base.config import Config
from meshcore._base.errors import (
    ActorDied,
    CallError,
    Failure,
    InvalidValue,
    SupervisionError,
    Undeliverable,
    UsageError,
    lone,
    summarize,
)
from meshcore._base.loop import Notifier, logger, start_protected
from meshcore._base.owner_scope import OwnerScope
from meshcore._base.shape import Selection
from meshcore._delivery.statuses import Phase
from meshcore._protocol.frames import Bytes


class Supervisors:
    """What the supervisors of one node share."""

    def __init__(self, runtime: Runtime, registry: NameRegistry) -> None:
        self.runtime = runtime
        self.registry = registry
        self.strategies: dict[int, SupervisorStrategy] = {}  # by the supervisor's id
        self.ending_blocks: WeakKeyDictionary[OwnerScope[Any], None] = WeakKeyDictionary()
        runtime.dispatcher.on(Failed, self._on_failed)

    def _on_failed(self, association: Association, failed: Failed, body: Bytes) -> None:
        payloads = self.runtime.payloads
        inbound = payloads.receive(association, failed, body, {})
        if strategy := self.strategies.get(failed.supervisor):
            strategy.actor_failed(failed, payloads.open_error(inbound) if body else None)


class Supervisor:
    _task_group: TaskGroup

    def __init__(
        self,
        supervisors: Supervisors,
        pool: Pool,
        block: OwnerScope[Any],
        config: Config,
        on_failure: Policy = None,
        on_undeliverable: Callable[[Undeliverable], object] | None = None,
    ) -> None:
        self._runtime = runtime = supervisors.runtime
        self._loop = runtime.guard.loop
        self._new_id = runtime.remoting.platform.new_id
        self.id = self._new_id()
        self._supervisors = supervisors
        self._registry = supervisors.registry
        self._block = block
        self._config = config
        self._policy = on_failure
        self.children = Children(runtime.client, pool, config)
        self.strategy = SupervisorStrategy(self.children, on_failure, self._fail, self._start_task)
        self._dead_letters = DeadLetterQueue(on_undeliverable, self._fail)
        self._sender = runtime.client.current_sender()
        self._context = contextvars.copy_context()
        self.meet: Meet | None = None  # if it is a replica's
        self._alike = FailedAlike()
        self._unwaited: list[Call] = []  # orders to stop
        self._tasks = 0
        self._task_ended = Notifier()

    @property
    def ref(self) -> Ref:
        return Ref(self._runtime.remoting.ref, self.id)

    async def run(self, start: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        """Serve the block with what `start` gives, and then stop everything (G1)."""
        runtime, block, grace = self._runtime, self._block, self._config.grace
        service = start_system_actor(runtime, self.id, "the owner", SupervisorService(self))
        strategies, queues = self._supervisors.strategies, runtime.client.dead_letters.queues
        strategies[self.id], queues[self.id] = self.strategy, self._dead_letters
        sharing = runtime.payloads.sharing
        sharing.on_send.append(self.children.keep_in_agreement)
        try:
            async with anyio.create_task_group() as self._task_group:
                start_protected(self._task_group, self._dead_letters.run)
                with block.gently():
                    await block.serve(await start())
                    await self._leave_in_order()
                if block.is_aborted and not runtime.guard.is_closed:
                    self._close()
                    with block.within(grace):
                        await self.children.pool.terminate_children(drain=False)
                await self.children.pool.close()
                self._task_group.cancel_scope.cancel()
        finally:
            self._close()
            self._alike.reword(block.failure)
            sharing.on_send.remove(self.children.keep_in_agreement)
            del strategies[self.id], queues[self.id]
            for group in self.children.groups.values():
                self._forget_name(group)
            service.stop(ExitReason(ExitKind.CLOSED, "has left its block"), drain=False)

    async def spawn(
        self,
        child_spec: ChildSpec,
        procs: Selection,
        name: str | None,
        policy: Policy,
        *,
        is_relayed: bool = False,
    ) -> ActorMesh[Any]:
        pool = self.children.pool
        check_scope(policy, [*procs.shape, *pool.shape])
        if isinstance(policy, Restart) and policy.hung_after and not pool.can_replace:
            raise InvalidValue("hung_after kills a process, so it is only for workers' actors")
        self.children.note_settings()
        payloads, sender = self._runtime.payloads, self._runtime.client.current_sender()
        await child_spec.stage(payloads, sender.contexts_now, self._config.bulk)
        await pool.wait_until_started(procs.ranks)
        group = self._register(child_spec, procs, name, self._policy if policy is None else policy)
        if is_relayed:  # from a worker, whose copy of the script may be older than some ranks'
            definitions = payloads.codec.definitions
            for definition in list(definitions.alive.values()):
                if group.agreement.is_changed_by(definition):
                    self.children.update(group, definition)
        try:
            await self._make(group)
        except BaseException as error:
            del self.children.groups[group.spec.id]
            self._forget_name(group)
            await self._stop(group, procs.ranks, "could not be made", drain=False, error=error)
            raise
        finally:
            child_spec.release_ports()
        mesh: ActorMesh[Any] = ActorMesh(
            MeshView(self._runtime, group.spec, Selection.whole(procs.shape))
        )
        if name is not None and group.is_named:
            self._registry.meshes[name] = mesh
            self._registry.changed.notify()
        return mesh

    async def retire(self, id: int, ranks: Sequence[int], drain: bool) -> None:
        if group := self.children.groups.get(id):
            procs = tuple(group.spec.procs[rank] for rank in ranks)
            await self._stop(group, procs, "was stopped", drain=drain)
            if group.is_retired:
                self.children.groups.pop(id, None)
                self._forget_name(group)

    def spec_for(
        self,
        child_spec: ChildSpec,
        procs: Selection,
        name: str | None,
        policy: Policy,
        number: int = 0,
    ) -> MeshSpec:
        config, pool = self._config, self.children.pool
        restart = policy if isinstance(policy, Restart) else None
        return MeshSpec(
            id=self._new_id(),
            name=name or child_spec.outline.class_name,
            seed_node=pool.seed_node,
            sizes=dict(procs.shape) or {"rank": 1},
            procs=procs.ranks,
            endpoints=child_spec.outline.endpoints,
            window=config.window,
            window_bytes=config.window_bytes,
            grace=config.grace,
            supervisor=self.ref,
            restarts=restart is not None,
            bulk=config.bulk,
            replica=pool.replica,
            block=pool.name,
            fails_on_error=restart is not None and restart.on_error,
            hung_after=restart.hung_after if restart else None,
            has_collectives=pool.has_collectives,
            scope=pool.seed_node.id,
            number=number,
        )

    def enrol(self, child_spec: ChildSpec) -> MeshSpec:
        """Add a mesh on all the processes, whose actors the next `restart` makes."""
        self.children.note_settings()
        pool = self.children.pool
        return self._register(
            child_spec, Selection(pool.shape, pool.procs), None, self._policy
        ).spec

    async def restart(
        self, procs: Sequence[int], causes: Sequence[tuple[Restart, Failure]] = ()
    ) -> None:
        self._check_open()
        for proc, reason in (await self.children.pool.find_hosts(procs)).items():
            raise ActorDied(f"cannot restart {self.children.describe_worker(proc)}: it {reason}")
        self._check_open()
        members = [
            child
            for child in self.children.in_procs(procs)
            if child.state is not ChildState.RETIRED
        ]
        await self.strategy.restarter.begin(members, procs, causes=causes).wait()
        self._check_open()

    async def is_leaving(self) -> bool:
        """Whether the body has ended, or does as soon as the blocks that it is leaving have."""
        for block in list(self._supervisors.ending_blocks):
            if not (self._block.is_left or block.exited.is_set()):
                await block.exited.wait()
                await anyio.sleep(0.1)  # the body may be on a thread, behind a portal
        return self._block.is_left

    def note_slow_handler(self, id: int, method: str, text: str) -> None:
        if (group := self.children.groups.get(id)) and method not in group.slow_handlers:
            group.slow_handlers.add(method)
            logger.warning("%s", text)

    def _check_open(self) -> None:
        if self.strategy.closing:
            raise ActorDied("the block that owns these processes has ended")

    def _register(
        self, child_spec: ChildSpec, procs: Selection, name: str | None, policy: Policy
    ) -> ChildGroup:
        if self.strategy.closing:
            raise UsageError("cannot spawn: the block that this handle belongs to has ended")
        if name is not None:
            if name in self._registry.meshes:
                raise InvalidValue(f"this node already has a mesh named {name!r}")
            self._registry.meshes[name] = None
        number = self.children.membership.next_mesh_number()
        spec = self.spec_for(child_spec, procs, name, policy, number)
        agreement = Agreement(child_spec.payload.definitions)
        group = self.children.groups[spec.id] = ChildGroup(
            spec, child_spec, policy, name is not None, agreement
        )
        group.members = {proc: Child(group, rank, proc) for rank, proc in enumerate(procs.ranks)}
        return group

    async def _make(self, group: ChildGroup) -> None:
        spec = group.spec
        for step in (
            ("prepare", spec, 0, self.children.settings),
            ("construct", spec.id, group.child_spec),
        ):
            call = self.children.order(spec.procs, *step)
            await call.run()
            if call.errors:
                texts = {rank: summarize(error) for rank, error in call.errors.items()}
                text = describe_failures(texts, lambda it: f"{spec.label(it)} could not be made")
                raise CallError(text, call.errors)
        for child in group.members.values():
            if child.state is ChildState.STARTING:
                child.state = ChildState.RUNNING

    async def _stop(
        self,
        group: ChildGroup,
        procs: Sequence[int],
        reason: str,
        *,
        drain: bool,
        error: BaseException | None = None,
    ) -> None:
        members = [group.members[proc] for proc in procs]
        for child in members:
            child.state = ChildState.RETIRED
        self.children.announce(members, Phase.ENDED, reason)
        if group.is_retired:
            self.children.note_end(group)
        if self._runtime.guard.is_closed:
            return
        exit_reason = ExitReason(ExitKind.CLOSED, reason)
        call = self.children.order(procs, "stop", group.spec.id, exit_reason, drain)
        call.start(patient=True)  # the order stands, however this task is cancelled
        if error is None or isinstance(error, Exception):
            with anyio.move_on_after(self._config.grace * (2 if drain else 1) + 1):
                await call.wait_until_over()
        else:
            self._unwaited = [*(it for it in self._unwaited if not it.is_over()), call]

    async def wait_for_cancelled_spawns(self) -> None:
        """Until what they had made has stopped."""
        with anyio.move_on_after(self._config.grace + 1):
            while self._unwaited:
                await self._unwaited.pop().wait_until_over()

    def _forget_name(self, group: ChildGroup) -> None:
        if group.is_named:
            group.is_named = False
            del self._registry.meshes[group.spec.name]

    async def see_casts_out(self) -> None:
        """The block's own casts are waited for however long they take."""
        self._block.describe_leaving = lambda: describe_subcalls(self._own_casts())
        # As Python exits nobody is watching, so they too must make progress.
        portal = self._loop.portal
        is_patient = not (portal and is_exiting(portal))
        while True:
            self._sender.let_go(self._is_ours)
            await self._dead_letters.wait_until_handled()
            self._sender.let_go(self._is_ours)  # of any calls that their handler has started
            if not (is_patient and (casts := self._own_casts())):
                break
            await self._sender.wait_for(casts)

    async def _leave_in_order(self) -> None:
        await self.see_casts_out()
        shutdown = Shutdown(
            self._runtime.client,
            self.children,
            self.id,
            self._config.grace,
            self.strategy.restarter,
        )
        try:
            await shutdown.wait_for_users(self._sender)
            await shutdown.settle()
            self._end_restarts()
            self._supervisors.ending_blocks[self._block] = None
            await shutdown.stop(self.meet)
            await self._dead_letters.wait_until_handled()
        except SupervisionError as error:
            return self._fail(error)
        await self._wait_for_tasks()

    def _own_casts(self) -> list[Part]:
        return [cast for cast in self._sender.casts if self._is_ours(cast.routes.spec)]

    def _is_ours(self, spec: MeshSpec) -> bool:
        """A node's own block answers for every cast that leaves the node's code."""
        return not self.children.pool.can_replace or bool(
            spec.supervisor and spec.supervisor.id == self.id
        )

    def _end_restarts(self) -> None:
        self.strategy.closing = True
        self.strategy.restarter.cancel_all(BLOCK_ENDED.text)

    def _close(self) -> None:
        self._end_restarts()
        self._dead_letters.close()
        # Their failures are logged now. Later they would be taken for another block's.
        self._sender.let_go(self._is_ours)

    def _fail(self, error: BaseException) -> None:
        if not self._alike.adds_to(self._block.failure, error):
            self._block.fail(error)
        self._close()

    def _start_task(self, fn: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run one of the owner's callbacks, or a restart, as if in the body of the block."""

        async def run() -> None:
            try:
                await fn()
            except Exception as error:
                self._fail(lone(error))
            finally:
                self._tasks -= 1
                self._task_ended.notify()

        if self._task_group.cancel_scope.cancel_called:
            logger.warning("a failure came too late for on_failure")
        else:
            self._tasks += 1
            self._context.run(start_protected, self._task_group, run)

    async def _wait_for_tasks(self) -> None:
        while self._tasks:
            await self._task_ended.wait()


class SupervisorService(Actor):
    """The supervisor's face to handles, which may be in other processes."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    @endpoint(concurrent=True)
    async def spawn(
        self, child_spec: ChildSpec, procs: Selection, name: str | None
    ) -> ActorMesh[Any]:
        return await self._supervisor.spawn(child_spec, procs, name, None, is_relayed=True)

    @endpoint(concurrent=True)
    async def retire(self, id: int, ranks: Sequence[int], drain: bool) -> None:
        await self._supervisor.retire(id, ranks, drain)

    @endpoint(concurrent=True)
    async def restart(self, procs: Sequence[int]) -> None:
        await self._supervisor.restart(procs)

    @endpoint(concurrent=True)
    async def excuse(self, generation: int) -> None:
        self._supervisor.strategy.excuse(generation)

    @endpoint(concurrent=True)
    async def is_leaving(self) -> bool:
        return await self._supervisor.is_leaving()

    @endpoint(concurrent=True)
    async def note_slow_handler(self, id: int, method: str, text: str) -> None:
        self._supervisor.note_slow_handler(id, method, text)
