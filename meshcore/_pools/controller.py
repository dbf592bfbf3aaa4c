"""The owner's side of a pool: it adds, removes and restarts replicas, and announces each change.

It runs in the block's service task, which the user's cancellation cannot reach.
- One change is made at a time, so a replica has each class that has been spawned, exactly once.
- A replica that has never served fails only the `resize` that asked for it.
- One whose host has had notice is drained, as long as another is on a better host. As many start
  again if that host is replaced.
- One that has lost its host for good is dropped, as long as another is left. Any other failure that
  its policy does not absorb fails the block (G6).
"""

import contextlib
import contextvars
import itertools
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import anyio
from anyio.abc import TaskGroup

from meshcore import ActorDied, Failure, MeshError, Restart, SupervisionError, UsageError
from meshcore._base.errors import leaves, lone
from meshcore._base.loop import Notifier, call_either, logger, start_protected
from meshcore._base.owner_scope import OwnerScope
from meshcore._base.shape import Shape
from meshcore._base.waits import Awaited, Labelled, Waiting
from meshcore._lowlevel import Deployment, Health, ReplicaHosts, ReplicaSet
from meshcore._pools.members import Member, Policy, restarting

# SIGUSR1 to a whole job need not end it, and leaves nowhere to go. This lets it reach every host.
_WHOLE_JOB = 1.0


class Controller:
    _replicas: TaskGroup
    _changes: TaskGroup

    def __init__(
        self, hosts: ReplicaHosts, block: OwnerScope[None], shape: Shape, span: int, policy: Policy
    ) -> None:
        """Each replica is spread over `span` hosts."""
        self.hosts = hosts
        self.shape = shape
        self.listed: list[Member] = []  # by number
        self._block = block
        self._span = span
        self._policy = policy
        self._members: list[Member] = []  # whose blocks are open
        self._deployments: list[Deployment] = []
        self._wanted: list[int] = []  # by each resize that is not over
        self._turn = anyio.Event()  # is set once the latest change is over
        self._turn.set()
        self._busy_with: list[Member] = []
        self._is_closing = False
        self._reports = 0  # calls of `on_failure` that are running
        self._resizes = 0  # that the user has asked for
        self._changed = Notifier()
        hosts.notices.ranks_on = self._places_on

    @property
    def failure(self) -> Failure | None:
        error = self._block.failure or self.hosts.failure
        return error.failure if isinstance(error, SupervisionError) else None

    async def run(self, size: int) -> None:
        block, self._context = self._block, contextvars.copy_context()
        async with anyio.create_task_group() as self._replicas:
            try:
                with block.gently():
                    async with anyio.create_task_group() as self._changes:
                        await self._resize(size)
                        self.hosts.notices.afterwards = self._evacuate
                        await block.serve(None)
                        await self.hosts.see_started_calls_out()
                        while self._reports:
                            await self._changed.wait()
                        self._dismiss_all()
                        self._changes.cancel_scope.cancel()
                    await self._wait_until_ended()
            except Exception as error:
                block.fail(lone(error))
            self._dismiss_all()
            self._close_deployments()
            for member in self._members:
                member.scope.cancel()
            with block.within(math.inf):
                await self._wait_until_ended()
            for member in self._members:  # after a second Ctrl-C
                member.replica.hurry()

    async def spawn(
        self, cls: object, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> ReplicaSet:
        self._check_usable("spawn")
        deployment = await self.hosts.new_deployment(self.shape.size, cls, args, kwargs)
        scope = anyio.CancelScope()

        async def spawn_everywhere() -> None:
            members = self._busy_with = list(self.listed)
            try:
                with scope:
                    await _on_each(members, lambda member: member.replica.spawn(deployment))
                    if not scope.cancel_called:
                        self._deployments.append(deployment)
                        self.publish()
            finally:
                if deployment not in self._deployments:
                    await _on_each(members, lambda member: member.replica.unspawn(deployment))

        try:
            await self._change("spawn", spawn_everywhere)
        except BaseException:
            scope.cancel()
            if deployment not in self._deployments:
                deployment.close()
            raise
        return deployment.replicas

    async def resize(self, size: int) -> None:
        async def resize() -> None:
            try:
                await self._resize(size)
            finally:
                self._wanted.remove(size)
                self.publish()

        self._check_usable("resize")
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._wanted.append(size)
        self._resizes += 1
        self.publish()
        await self._change("resize", resize)

    async def restart(self) -> None:
        async def restart() -> None:
            for member in list(self.listed):
                self._busy_with = [member]
                if member.is_listed:
                    await member.restart()

        self._check_usable("restart")
        await anyio.lowlevel.checkpoint_if_cancelled()
        await self._change("restart", restart)

    def publish(self) -> None:
        listed = (member for member in self._members if member.is_listed)
        self.listed = sorted(listed, key=lambda member: member.replica.number)
        replicas = [member.replica for member in self.listed]
        new = [it.replica for it in self._members if not (it.is_listed or it.is_leaving)]
        for deployment in self._deployments:
            deployment.publish(replicas, new, any(self._wanted) and not self._is_closing)

    async def report(self, failure: Failure) -> None:
        """In a task that no change waits for, since the function may make one."""

        async def run() -> None:
            try:
                await call_either(on_failure, failure)
            finally:
                self._reports -= 1
                self._changed.notify()

        on_failure: Any = self._policy
        self._reports += 1
        if self._is_over:
            with contextlib.suppress(UsageError, ActorDied):  # it is too late for a resize
                await run()
        else:
            self._context.run(start_protected, self._changes, run)

    async def meet(self, member: Member, is_last: bool) -> None:
        """At the pool's end, its replicas may still use one another until the last step."""
        member.steps += math.inf if is_last else 1
        self._changed.notify()
        while self._is_closing and any(other.steps < member.steps for other in self._members):
            await self._changed.wait()
        if self._is_closing and is_last:
            self._close_deployments()

    @property
    def _is_over(self) -> bool:
        return self._is_closing or self._block.is_aborted

    def _check_usable(self, what: str) -> None:
        self.hosts.check_usable()
        if failure := self.failure:
            raise ActorDied(f"cannot {what} a pool that has failed: {failure.reason}")
        if self._is_over:
            raise UsageError(f"cannot {what}: the block of this pool has ended")
        if (member := restarting.get()) in self._members and member and member.is_in_on_restart:
            raise UsageError(
                f"on_restart cannot {what} its own pool, which may be waiting for it; "
                "have another task do that"
            )

    async def _change(self, what: str, change: Callable[[], Awaitable[None]]) -> None:
        """Make it in its turn, in a task of its own. A failure that nobody waits for is logged."""
        before = self._turn
        over = self._turn = anyio.Event()
        errors: list[BaseException] = [ActorDied(f"the pool's block ended during its {what}")]
        is_awaited = True

        async def run() -> None:
            try:
                await before.wait()
                await change()
                errors.clear()
            except Exception as error:
                errors[0] = leaves(error)[0]
                if not is_awaited:
                    logger.warning("a pool's %s failed, with nobody waiting: %s", what, errors[0])
            finally:
                over.set()

        if self._is_over:
            raise errors[0]
        self._context.run(start_protected, self._changes, run)
        try:
            await Labelled(lambda: self._describe(what)).wait(over.wait())
        finally:
            is_awaited = False
        if errors:
            raise errors.pop()

    def _describe(self, what: str) -> Waiting:
        specs = [spec for it in self._busy_with for spec in it.replica.meshes.values()]
        on = [Awaited(spec.id, rank=rank) for spec in specs for rank in range(len(spec.procs))]
        return Waiting(f"waits for its pool's {what}", on)

    def _places_on(self, host: int) -> tuple[int, ...]:
        return tuple(at for at, it in enumerate(self.listed) if host in it.replica.hosts)

    async def _evacuate(self, host: int) -> None:
        async def drain() -> None:
            health = self.hosts.health_of(host)  # if it is lost by now, its replicas restart
            if any(it.replica.health < health < Health.LOST for it in self.listed):
                drained.extend(self.listed[at] for at in self._places_on(host))
                await self._remove(drained)

        async def regrow() -> None:
            if self._resizes == resizes:
                await self._resize(len(self.listed) + len(drained))

        drained, resizes = list[Member](), self._resizes
        if self.hosts.health_of(host) is Health.WARNED:
            await anyio.sleep(_WHOLE_JOB)
        try:
            await self._change("draining", drain)
            if drained and await self.hosts.leave(host):
                await self._change("regrowth", regrow)
        except MeshError as error:
            if not self._is_over:
                logger.warning("a pool goes on with fewer replicas: %s", error)

    async def _remove(self, members: Sequence[Member]) -> None:
        self._busy_with = list(members)
        for member in members:
            member.unlist()
        await _on_each(members, Member.remove)

    async def _resize(self, size: int) -> None:
        if len(self.listed) >= size:
            return await self._remove(self.listed[size:])
        await self.hosts.count_room()
        taken = {member.replica.number for member in self.listed}
        numbers = (number for number in itertools.count() if number not in taken)
        new = self._busy_with = list[Member]()
        try:
            for number in itertools.islice(numbers, size - len(taken)):
                new.append(self._add(number, new))
        finally:
            for member in new:
                await member.settled.wait()
        for member in new:
            if member.error is not None and not member.has_served:
                raise member.error

    def _add(self, number: int, earlier: Sequence[Member]) -> Member:
        replica = self.hosts.new_replica(number, self.shape, self._span)
        member = Member(self, replica, self._policy, [each.placed for each in earlier])
        self._members.append(member)
        start_protected(self._replicas, self._keep, member, list(self._deployments))
        return member

    async def _keep(self, member: Member, deployments: list[Deployment]) -> None:
        try:
            await member.run(deployments)
        except Exception as error:
            member.error = error
            if member.has_served and not self._can_do_without(member, error):
                self._block.fail(error)
        finally:
            self._members.remove(member)
            member.unlist()
            member.settled.set()
            member.ended.set()
            self._changed.notify()

    def _can_do_without(self, member: Member, error: Exception) -> bool:
        is_lost = isinstance(error, SupervisionError) and member.replica.is_stranded
        if not (is_lost and isinstance(self._policy, Restart)):
            return False
        if member.is_listed and all(it.replica.is_stranded for it in self.listed):
            return False
        logger.warning("a pool goes on without replica %d: %s", member.replica.number, error)
        return True

    def _dismiss_all(self) -> None:
        self._is_closing = True
        for member in self._members:
            member.dismiss()

    def _close_deployments(self) -> None:
        while self._deployments:
            self._deployments.pop().close()

    async def _wait_until_ended(self) -> None:
        while self._members:
            await self._members[0].ended.wait()


async def _on_each(members: Sequence[Member], act: Callable[[Member], Awaitable[None]]) -> None:
    async with anyio.create_task_group() as group:
        for member in members:
            start_protected(group, act, member)
