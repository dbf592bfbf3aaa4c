"""Leaving a block normally: every cast is handled and every `__aexit__` runs, or it raises.

1. The casts between the block's actors are handled, for as long as there is progress.
2. Idle actors are paused, so that their tasks, which are about to be cancelled, send no more.
3. The meshes that are context managers stop side by side, but for those that a newer one may use.
4. The rest stop, and the processes exit.
"""

import contextlib
from collections.abc import Sequence

import anyio

from meshcore._actors.calls import Call
from meshcore._actors.contact import Contact
from meshcore._actors.crew import Crew, Slot, State, Team
from meshcore._actors.draining import Backlog
from meshcore._actors.exchange import Exchange
from meshcore._actors.host import HOST
from meshcore._actors.legs import Leg
from meshcore._actors.meshes import ask, target_of
from meshcore._actors.messages import Loss, Ref
from meshcore._actors.policies import Restart
from meshcore._actors.restarts import Restarter
from meshcore._actors.runner import BLOCK_ENDED
from meshcore._actors.sender import Sender
from meshcore._base.errors import ActorDied, Failure, SupervisionError
from meshcore._base.waits import name_ranks

# Each process times its own actors. This is for its word to get here, or for it to exit.
_SLACK = 2.0

# A handler that always casts again makes progress for ever. It takes both of these to call it so.
_MOST_ROUNDS, _MOST_GRACES = 16, 10


class Shutdown:
    """Its methods raise `SupervisionError` if anything is cut short."""

    def __init__(
        self, exchange: Exchange, crew: Crew, keeper: int, grace: float, restarter: Restarter
    ) -> None:
        self._exchange = exchange
        self._crew = crew
        self._keeper = keeper
        self._grace = grace
        self._restarter = restarter
        self._backlogs = dict.fromkeys(range(crew.pool.shape.size), Backlog())
        self._is_paused = False
        self._round = 0

    async def wait_for_users(self, sender: Sender) -> None:
        """Wait for the casts that `sender` has made to other blocks' actors, if they may use ours.

        Those outlive this block, so it gives up, and says nothing, if they make no progress.
        """
        by_contact: dict[Contact, list[Leg]] = {}
        for leg in sender.casts if self._crew.teams else ():
            if leg.contact is not None:
                by_contact.setdefault(leg.contact, []).append(leg)
        for contact, legs in by_contact.items():
            host = target_of(self._exchange, Ref(contact.peer.ref, HOST), "the node")
            for leg in legs:
                with anyio.move_on_after(2 * self._grace), contextlib.suppress(ActorDied):
                    if leg not in sender.casts:
                        continue
                    if await ask(host, "holds_any", list(self._crew.teams)):
                        await sender.wait_for([leg])
                        continue
                break

    async def settle(self) -> None:
        """Two looks that find no cast unhandled, and none sent between, mean that none is left."""
        grace, first_round = self._grace, self._round
        began = active = anyio.current_time()
        patience = shortest = min(0.01, grace)
        while self._crew.teams and self._backlogs:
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

    async def stop(self) -> None:
        teams = list(self._crew.teams.values())
        waiting = [team for team in teams if team.recipe.outline.is_context_manager]
        while waiting:
            used = {id for team in waiting for id in self._older_in_reach(team, teams)}
            self._is_paused = False  # an exit may leave work for the tasks of the actors it uses
            await self._look(0)
            await self._exit([team for team in waiting if team.spec.id not in used])
            waiting = [team for team in waiting if team.spec.id in used]
            await self.settle()  # what they cast as they stopped may have caused more
        if late := await self._dismiss():
            who = f"worker{self._crew.pool.shape.label(late[0])}{self._crew.place(late[0])}"
            others = f" (and {name_ranks(late[1:])})" if late[1:] else ""
            reason = (
                f"{who}{others} was killed at the end of its block, since its loop was blocked or "
                f"its threads were still running after twice {self._describe_grace()}"
            )
            raise SupervisionError(Failure(late[0], None, reason))

    async def _dismiss(self) -> list[int]:
        """List the processes that will not exit. Many on few cores take long, but make progress."""
        crew, before = self._crew, None
        while True:
            with anyio.move_on_after(self._grace + _SLACK):
                await crew.pool.dismiss(drain=True)
            late = [it for it in sorted(crew.pool.running) if not crew.has_only_cancelled_calls(it)]
            if not late or late == before:
                return late
            before = late

    async def _look(self, patience: float) -> list[int]:
        """Bring the backlogs up to date, and list the processes that did not answer."""
        procs, silent = tuple(self._backlogs), []
        order = ("settle", self._keeper, self._round, patience, self._is_paused)
        call = self._crew.order(procs, *order)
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
                raise SupervisionError(Failure(proc, None, reason))

    def _older_in_reach(self, team: Team, teams: Sequence[Team]) -> set[int]:
        """Those that its processes hold handles, ports or loans of, however indirectly."""
        by_id, frontier = {each.spec.id: each for each in teams}, [team]
        members = self._crew.hosts.roster.members
        reached: set[int] = set()
        while frontier:
            backlogs = (self._backlogs.get(proc, Backlog()) for proc in frontier.pop().slots)
            held = {each for backlog in backlogs for each in backlog.held}
            procs = [proc for proc, member in members.items() if member.ref.id in held]
            new = (
                held & by_id.keys() | {it.team.spec.id for it in self._crew.slots(procs)}
            ) - reached
            reached |= new
            frontier += [by_id[id] for id in new]
        return reached & {each.spec.id for each in teams[: teams.index(team)]}

    async def _exit(self, teams: list[Team]) -> None:
        calls: dict[Call, list[Slot]] = {}
        for team in teams:
            slots = [slot for slot in team.slots.values() if slot.state is not State.FAILED]
            order = ("stop", team.spec.id, BLOCK_ENDED, Loss.FOR_GOOD, True)
            calls[self._crew.order(tuple(slot.proc for slot in slots), *order)] = slots
        # Their handlers get one grace, and `__aexit__` another.
        await _run_within(list(calls), 2 * self._grace + _SLACK)
        for call, slots in calls.items():
            for slot, result in zip(slots, call.results, strict=True):
                if result is None:
                    self._cut_short(slot, f"its loop was blocked for {self._describe_grace()}")
                # Any other policy has been told of a death.
                is_unreported = isinstance(slot.team.policy, Restart)
                if isinstance(result, Exception) and is_unreported and slot.state is State.RUNNING:
                    self._cut_short(slot, "its process died")

    def _cut_short(self, slot: Slot, why: str) -> None:
        who = f"{slot.label}{self._crew.place(slot.proc)}"
        reason = f"{who} did not finish its exit at the end of its block, as {why}"
        raise SupervisionError(Failure(slot.rank, slot.team.spec.name, reason))

    def _describe_grace(self) -> str:
        return f"{self._grace:g} s (Config.grace)"


async def _run_within(calls: list[Call], seconds: float) -> None:
    """A rank that has not answered by then has `None` for its result."""
    try:
        for call in calls:
            call.start(patient=True)
        with anyio.move_on_after(seconds):
            for call in calls:
                await call.wait_until_over()
    finally:
        for call in calls:
            call.abandon()
