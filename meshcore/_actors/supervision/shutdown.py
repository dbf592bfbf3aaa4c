"""Leaving a block normally: every cast is handled and every `__aexit__` runs, or it raises.

1. The casts between the block's actors are handled, for as long as there is progress.
2. Idle actors are paused, so that their tasks, which are about to be cancelled, send no more.
3. The meshes that are context managers stop side by side, but for those that a newer one may use.
4. The rest stop, and the processes exit.

A pool's replicas use one another's actors, so they take each step together, and stop one mesh at a
time, newest first.
"""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

import anyio

from meshcore._actors.client.calls import Call, ask
from meshcore._actors.client.client import Client
from meshcore._actors.client.sender import Sender
from meshcore._actors.client.subcalls import Part
from meshcore._actors.model.states import BLOCK_ENDED
from meshcore._actors.policies import Restart
from meshcore._actors.running.draining import Backlog
from meshcore._actors.supervision.children import Child, ChildGroup, Children, ChildState
from meshcore._actors.supervision.restarts import Restarter
from meshcore._actors.wire.association import Association
from meshcore._base.errors import ActorDied, SupervisionError
from meshcore._base.waits import name_ranks

# Each process times its own actors. This is for its word to get here, or for it to exit.
_SLACK = 2.0

# A handler that always casts again makes progress for ever. It takes both of these to call it so.
_MOST_ROUNDS, _MOST_GRACES = 16, 10

# It waits for the other replicas to have taken as many steps, and is told if this is the last.
Meet: TypeAlias = Callable[[bool], Awaitable[None]]


class Shutdown:
    """Its methods raise `SupervisionError` if anything is cut short."""

    def __init__(
        self,
        client: Client,
        children: Children,
        supervisor: int,
        grace: float,
        restarter: Restarter,
    ) -> None:
        self._client = client
        self._children = children
        self._supervisor = supervisor
        self._grace = grace
        self._restarter = restarter
        self._backlogs = dict.fromkeys(children.procs, Backlog())
        self._is_paused = False
        self._round = 0

    async def wait_for_users(self, sender: Sender) -> None:
        """Wait for the casts that `sender` has made to other blocks' actors, if they may use ours.

        Those outlive this block, so it gives up, and says nothing, if they make no progress.
        """
        by_association: dict[Association, list[Part]] = {}
        for cast in sender.casts if self._children.groups else ():
            for each in cast.outstanding(cast.awaited()):
                if each.association is not None:
                    by_association.setdefault(each.association, []).append(cast)
        for association, casts in by_association.items():
            service = self._client.node_service(association.ref)
            for cast in casts:
                with anyio.move_on_after(2 * self._grace), contextlib.suppress(ActorDied):
                    if cast not in sender.casts:
                        continue
                    if await ask(service, "holds_any", list(self._children.groups)):
                        await sender.wait_for([cast])
                        continue
                break

    async def settle(self) -> None:
        """Two looks that find no cast unhandled, and none sent between, mean that none is left."""
        grace, first_round = self._grace, self._round
        began = active = anyio.current_time()
        patience = shortest = min(0.01, grace)
        while self._children.groups and self._backlogs:
            with anyio.CancelScope(deadline=began + grace):
                await self._restarter.wait_until_idle()
            before = self._totals()
            silent = await self._look(patience)
            is_unchanged = self._totals() == before
            backlogs, now = list(self._backlogs.values()), anyio.current_time()
            if not is_unchanged:
                active = now
            is_empty = not any(backlog.unhandled for backlog in backlogs)
            if is_empty:
                for proc in silent:  # `stop` will say so, and need not wait for it twice
                    del self._backlogs[proc]
            is_quiet = is_empty and is_unchanged
            if self._is_paused:
                if is_quiet:
                    return
                if not is_empty and now - active >= 2 * grace:
                    return self._give_up(
                        f"none has been handled for twice {self._describe_grace()}"
                    )
                if self._round - first_round > _MOST_ROUNDS and now - began > _MOST_GRACES * grace:
                    return self._give_up(f"they were still causing more after {now - began:.0f} s")
            self._is_paused |= is_quiet or now - began >= grace
            if all(backlog.is_round_over for backlog in backlogs):
                self._round, patience = self._round + 1, shortest
            else:
                patience = min(2 * patience, max(shortest, grace / 20), 3)

    async def stop(self, meet: Meet | None) -> None:
        groups = self._children.groups.values()
        waiting = [group for group in groups if group.child_spec.outline.is_context_manager]
        while waiting:
            if meet is None:
                used = self._in_use(waiting)
            else:
                await meet(False)
                used = {group.spec.id for group in waiting[:-1]}
            self._is_paused = False  # an exit may leave work for the tasks of the actors it uses
            await self._look(0)
            await self._exit([group for group in waiting if group.spec.id not in used])
            waiting = [group for group in waiting if group.spec.id in used]
            await self.settle()  # what they cast as they stopped may have caused more
        if meet is not None:
            await meet(True)
        if late := await self._terminate():
            who = self._children.describe_worker(late[0])
            others = (
                f" (and {name_ranks(map(self._children.procs.index, late[1:]))})"
                if late[1:]
                else ""
            )
            reason = (
                f"{who}{others} was killed at the end of its block, since its loop was blocked or "
                f"its threads were still running after twice {self._describe_grace()}"
            )
            raise SupervisionError(self._children.failure_of(late[0], reason))

    async def _terminate(self) -> list[int]:
        """List the processes that will not exit. Many on few cores take long, but make progress."""
        children, before = self._children, None
        while True:
            with anyio.move_on_after(self._grace + _SLACK):
                await children.pool.terminate_children(drain=True)
            late = [
                it
                for it in sorted(children.pool.running)
                if not children.has_only_cancelled_calls(it)
            ]
            if not late or late == before:
                return late
            before = late

    async def _look(self, patience: float) -> list[int]:
        """Bring the backlogs up to date, and list the processes that did not answer."""
        procs, silent = tuple(self._backlogs), []
        order = ("settle", self._supervisor, self._round, patience, self._is_paused)
        call = self._children.order(procs, *order)
        await _run_within([call], patience + self._grace + _SLACK)
        for proc, result in zip(procs, call.results, strict=True):
            if result is None:
                silent.append(proc)
            else:
                self._backlogs[proc] = result if isinstance(result, Backlog) else Backlog()
        return silent

    def _totals(self) -> tuple[int, int]:
        backlogs = self._backlogs.values()
        return sum(each.sent for each in backlogs), sum(each.unhandled for each in backlogs)

    def _give_up(self, why: str) -> None:
        for proc, backlog in self._backlogs.items():
            if backlog.example is not None:
                reason = (
                    f"the block ended with casts that were not handled, as {why}; "
                    f"one is that of {backlog.example}"
                )
                raise SupervisionError(self._children.failure_of(proc, reason))

    def _in_use(self, groups: Sequence[ChildGroup]) -> set[int]:
        """Those that a newer one of `groups` may use, however indirectly.

        A mesh may use whatever its processes hold handles, ports or loans of. Each process is
        looked at once, as this is asked again after every exit that another has waited for.
        """
        children = self._children
        proc_of = {member.ref.id: proc for proc, member in children.membership.members.items()}
        unseen, reached, used = dict(self._backlogs), set[int](), set[int]()
        for group in reversed(groups):
            if group.spec.id in reached:
                used.add(group.spec.id)
            frontier = [group]
            while frontier:
                backlogs = [unseen.pop(proc) for proc in frontier.pop().members if proc in unseen]
                held = {id for backlog in backlogs for id in backlog.held}
                if homes := [proc_of.pop(id) for id in held if id in proc_of]:
                    held |= {child.group.spec.id for child in children.in_procs(homes)}
                new = [id for id in held - reached if id in children.groups]
                reached.update(new)
                frontier += [children.groups[id] for id in new]
        return used

    async def _exit(self, groups: list[ChildGroup]) -> None:
        calls: dict[Call, list[Child]] = {}
        for group in groups:
            members = [
                child for child in group.members.values() if child.state is not ChildState.FAILED
            ]
            order = ("stop", group.spec.id, BLOCK_ENDED, True)
            calls[self._children.order(tuple(child.proc for child in members), *order)] = members
        # Their handlers get one grace, and `__aexit__` another.
        await _run_within(list(calls), 2 * self._grace + _SLACK)
        for call, members in calls.items():
            for child, result in zip(members, call.results, strict=True):
                if result is None:
                    self._cut_short(child, f"its loop was blocked for {self._describe_grace()}")
                # Any other policy has been told of a death.
                is_unreported = isinstance(child.group.policy, Restart)
                if (
                    isinstance(result, Exception)
                    and is_unreported
                    and child.state is ChildState.RUNNING
                ):
                    self._cut_short(child, "its process died")

    def _cut_short(self, child: Child, why: str) -> None:
        who = f"{child.label}{self._children.place(child.proc)}"
        reason = f"{who} did not finish its exit at the end of its block, as {why}"
        raise SupervisionError(child.failure(reason))

    def _describe_grace(self) -> str:
        return f"{self._grace:g} s (Config.grace)"


async def _run_within(calls: list[Call], seconds: float) -> None:
    """Each call in turn gets `seconds`. A rank with no answer has `None` for its result."""
    try:
        for call in calls:
            call.start(patient=True)
        with anyio.move_on_after(seconds) as scope:
            for call in calls:
                await call.wait_until_over()
                scope.deadline = anyio.current_time() + seconds
    finally:
        for call in calls:
            call.abandon()
