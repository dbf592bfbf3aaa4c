"""A block's supervisor: it spawns the block's actors, hears of their failures and stops them."""

import contextvars
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import anyio
from anyio.abc import TaskGroup

from meshcore._actors.agreement import Agreement
from meshcore._actors.crew import Crew, Pool, Slot, State, Team
from meshcore._actors.endpoints import Actor, endpoint
from meshcore._actors.exchange import Exchange
from meshcore._actors.failures import Judge
from meshcore._actors.host import Names, start_system_actor
from meshcore._actors.legs import Leg, describe_legs
from meshcore._actors.meshes import ActorMesh
from meshcore._actors.messages import Loss, MeshSpec, Ref
from meshcore._actors.policies import Policy, Restart
from meshcore._actors.recipes import Recipe
from meshcore._actors.returns import ReturnDesk
from meshcore._actors.runner import BLOCK_ENDED
from meshcore._actors.shutdown import Shutdown
from meshcore._base.block import Block
from meshcore._base.config import Config
from meshcore._base.errors import (
    ActorDied,
    CallError,
    InvalidValue,
    SupervisionError,
    Undeliverable,
    UsageError,
    lone,
    summarize,
)
from meshcore._base.loop import Signal, logger, start_protected
from meshcore._base.shape import Selection
from meshcore._delivery.roster import Phase


class Supervisor:
    _group: TaskGroup

    def __init__(
        self,
        exchange: Exchange,
        names: Names,
        pool: Pool,
        block: Block[Any],
        config: Config,
        on_failure: Policy = None,
        on_undeliverable: Callable[[Undeliverable], object] | None = None,
    ) -> None:
        self.id = exchange.post.seams.new_id()
        self._exchange = exchange
        self._names = names
        self._block = block
        self._config = config
        self._policy = on_failure
        self._crew = Crew(exchange, pool, config)
        self.judge = Judge(self._crew, on_failure, self._fail, self._start_task)
        self._desk = ReturnDesk(on_undeliverable, self._fail)
        self._sender = exchange.current_sender()
        self._context = contextvars.copy_context()
        self._tasks = 0
        self._task_ended = Signal()

    @property
    def ref(self) -> Ref:
        return Ref(self._exchange.post.ref, self.id)

    async def run(self, start: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        """Serve the block with what `start` gives, and then stop everything (G1)."""
        exchange, block, grace = self._exchange, self._block, self._config.grace
        keeper = start_system_actor(exchange, self.id, "the owner", _Keeper(self))
        exchange.on_failed[self.id] = self.judge.actor_failed
        exchange.returns.desks[self.id] = self._desk
        exchange.sharing.on_send.append(self._crew.keep_in_agreement)
        try:
            async with anyio.create_task_group() as self._group:
                start_protected(self._group, self._desk.run)
                with block.gently():
                    await block.serve(await start())
                    await self._leave_in_order()
                if block.is_aborted and not exchange.closed:
                    self._close()
                    with block.within(grace):
                        await self._crew.pool.dismiss(drain=False)
                await self._crew.pool.close()
                self._group.cancel_scope.cancel()
        finally:
            self._close()
            exchange.sharing.on_send.remove(self._crew.keep_in_agreement)
            del exchange.on_failed[self.id], exchange.returns.desks[self.id]
            for team in self._crew.teams.values():
                self._forget_name(team)
            keeper.stop("has left its block", Loss.FOR_GOOD, drain=False)

    async def spawn(
        self,
        recipe: Recipe,
        procs: Selection,
        name: str | None,
        policy: Policy,
        *,
        is_relayed: bool = False,
    ) -> ActorMesh[Any]:
        self._crew.note_settings()
        await recipe.stage(self._exchange, self._config.bulk)
        await self._crew.pool.wait_until_started(procs.ranks)
        team = self._enrol(recipe, procs, name, self._policy if policy is None else policy)
        if is_relayed:  # from a worker, whose copy of the script may be older than some ranks'
            for definition in list(self._exchange.codec.definitions.alive.values()):
                if team.agreement.is_changed_by(definition):
                    self._crew.update(team, definition)
        try:
            await self._make(team)
        except BaseException as error:
            del self._crew.teams[team.spec.id]
            self._forget_name(team)
            await self._stop(team, procs.ranks, "could not be made", drain=False, error=error)
            raise
        finally:
            recipe.release_ports()
        mesh: ActorMesh[Any] = ActorMesh(self._exchange, team.spec, Selection.whole(procs.shape))
        if name is not None and team.is_named:
            self._names.meshes[name] = mesh
            self._names.changed.notify()
        return mesh

    async def retire(self, id: int, ranks: Sequence[int], drain: bool) -> None:
        if team := self._crew.teams.get(id):
            procs = tuple(team.spec.procs[rank] for rank in ranks)
            await self._stop(team, procs, "was stopped", drain=drain)
            if all(slot.state is State.RETIRED for slot in team.slots.values()):
                self._crew.teams.pop(id, None)
                self._forget_name(team)

    async def restart(self, procs: Sequence[int]) -> None:
        self._check_open()
        layout, lost = self._crew.hosts.roster.layout, self._crew.hosts.roster.lost_hosts
        for proc in procs:
            if reason := layout and lost.get(layout.host_of(proc)):
                raise ActorDied(
                    f"cannot restart worker{self._crew.pool.shape.label(proc)}: it {reason}"
                )
        slots = [slot for slot in self._crew.slots(procs) if slot.state is not State.RETIRED]
        await self.judge.restarter.begin(slots, procs, as_a_mesh=True).wait()
        self._check_open()

    async def is_leaving(self) -> bool:
        """Whether the body has ended, or does as soon as the blocks that it is leaving have."""
        for block in list(self._exchange.ending_blocks):
            if not (self._block.is_left or block.exited.is_set()):
                await block.exited.wait()
                await anyio.sleep(0.1)  # the body may be on a thread, behind a portal
        return self._block.is_left

    def note_laggard(self, id: int, method: str, text: str) -> None:
        if (team := self._crew.teams.get(id)) and method not in team.laggards:
            team.laggards.add(method)
            logger.warning("%s", text)

    def _check_open(self) -> None:
        if self.judge.closing:
            raise ActorDied("the block that owns these processes has ended")

    def _enrol(self, recipe: Recipe, procs: Selection, name: str | None, policy: Policy) -> Team:
        if self.judge.closing:
            raise UsageError("cannot spawn: the block that this handle belongs to has ended")
        if name is not None:
            if name in self._names.meshes:
                raise InvalidValue(f"this node already has a mesh named {name!r}")
            self._names.meshes[name] = None
        config = self._config
        spec = MeshSpec(
            id=self._exchange.post.seams.new_id(),
            name=name or recipe.outline.class_name,
            anchor=self._crew.pool.anchor,
            sizes=dict(procs.shape) or {"rank": 1},
            procs=procs.ranks,
            endpoints=recipe.outline.endpoints,
            window=config.window,
            window_bytes=config.window_bytes,
            grace=config.grace,
            keeper=self.ref,
            restarts=isinstance(policy, Restart),
            bulk=config.bulk,
        )
        agreement = Agreement(recipe.parcel.definitions)
        team = self._crew.teams[spec.id] = Team(spec, recipe, policy, name is not None, agreement)
        team.slots = {proc: Slot(team, rank, proc) for rank, proc in enumerate(procs.ranks)}
        return team

    async def _make(self, team: Team) -> None:
        spec = team.spec
        for step in (
            ("prepare", spec, 0, self._crew.settings),
            ("construct", spec.id, team.recipe),
        ):
            call = self._crew.order(spec.procs, *step)
            await call.run()
            if call.errors:
                rank, error = next(iter(call.errors.items()))
                label = team.slots[spec.procs[rank]].label
                raise CallError(f"{label} could not be made: {summarize(error)}", call.errors)
        for slot in team.slots.values():
            if slot.state is State.STARTING:
                slot.state = State.RUNNING

    async def _stop(
        self,
        team: Team,
        procs: Sequence[int],
        reason: str,
        *,
        drain: bool,
        error: BaseException | None = None,
    ) -> None:
        slots = [team.slots[proc] for proc in procs]
        for slot in slots:
            slot.state = State.RETIRED
        self._crew.announce(slots, Phase.ENDED, reason)
        if self._exchange.closed:
            return
        call = self._crew.order(procs, "stop", team.spec.id, reason, Loss.FOR_GOOD, drain)
        call.start(patient=True)  # the order stands, however this task is cancelled
        if error is None or isinstance(error, Exception):
            with anyio.move_on_after(self._config.grace * (2 if drain else 1) + 1):
                await call.wait_until_over()

    def _forget_name(self, team: Team) -> None:
        if team.is_named:
            team.is_named = False
            del self._names.meshes[team.spec.name]

    async def _leave_in_order(self) -> None:
        """The block's own casts are waited for however long they take. `Shutdown` does the rest."""
        self._block.describe_leaving = lambda: describe_legs(self._own_casts())
        # As Python exits nobody is watching, so they too must make progress.
        is_patient = not (self._exchange.portal and self._exchange.portal._is_at_exit)
        while is_patient and (casts := self._own_casts()):
            await self._sender.wait_for(casts)
            await self._desk.wait_until_handled()
        await self._desk.wait_until_handled()
        shutdown = Shutdown(
            self._exchange, self._crew, self.id, self._config.grace, self.judge.restarter
        )
        try:
            await shutdown.wait_for_users(self._sender)
            await shutdown.settle()
            self._end_restarts()
            self._exchange.ending_blocks[self._block] = None
            await shutdown.stop()
            await self._desk.wait_until_handled()
        except SupervisionError as error:
            return self._fail(error)
        await self._wait_for_tasks()

    def _own_casts(self) -> list[Leg]:
        return [leg for leg in self._sender.casts if self._is_ours(leg.channel.route.routes.spec)]

    def _is_ours(self, spec: MeshSpec) -> bool:
        """A node's own block answers for every cast that leaves the node's code."""
        return not self._crew.pool.can_replace or bool(spec.keeper and spec.keeper.id == self.id)

    def _end_restarts(self) -> None:
        self.judge.closing = True
        self.judge.restarter.cancel_all(BLOCK_ENDED)

    def _close(self) -> None:
        self._end_restarts()
        self._desk.close()

    def _fail(self, error: BaseException) -> None:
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

        if self._group.cancel_scope.cancel_called:
            logger.warning("a failure came too late for on_failure")
        else:
            self._tasks += 1
            self._context.run(start_protected, self._group, run)

    async def _wait_for_tasks(self) -> None:
        while self._tasks:
            await self._task_ended.wait()


class _Keeper(Actor):
    """The supervisor's face to handles, which may be in other processes."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    @endpoint(concurrent=True)
    async def spawn(self, recipe: Recipe, procs: Selection, name: str | None) -> ActorMesh[Any]:
        return await self._supervisor.spawn(recipe, procs, name, None, is_relayed=True)

    @endpoint(concurrent=True)
    async def retire(self, id: int, ranks: Sequence[int], drain: bool) -> None:
        await self._supervisor.retire(id, ranks, drain)

    @endpoint(concurrent=True)
    async def restart(self, procs: Sequence[int]) -> None:
        await self._supervisor.restart(procs)

    @endpoint(concurrent=True)
    async def is_leaving(self) -> bool:
        return await self._supervisor.is_leaving()

    @endpoint(concurrent=True)
    async def note_laggard(self, id: int, method: str, text: str) -> None:
        self._supervisor.note_laggard(id, method, text)
