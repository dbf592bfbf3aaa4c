"""Making actors and processes again.

A restart announces its actors as down, replaces its processes, makes the actors, runs
`on_restart` and announces them as open. Restarts of different ranks run side by side, since each
may call the other's actors. One that overlaps another cancels it and takes over its work.
"""

from collections.abc import Callable, Collection, Coroutine, Iterable
from typing import Any

import anyio
import msgspec

from meshcore._actors.context import express
from meshcore._actors.crew import Crew, Slot, State, Team
from meshcore._actors.policies import Restart
from meshcore._base.errors import Failure, follows_from_a_death, summarize
from meshcore._base.loop import call_either
from meshcore._codec.values import Loaded
from meshcore._delivery.roster import Phase


class Job(msgspec.Struct, eq=False):
    slots: dict[Slot, None]
    procs: dict[int, None]  # those to replace
    as_a_mesh: bool
    causes: list[tuple[Restart, Failure]]
    finished: list[anyio.Event] = msgspec.field(default_factory=list)
    scope: anyio.CancelScope = msgspec.field(default_factory=anyio.CancelScope)

    def overlaps(self, other: "Job") -> bool:
        return bool(self.slots.keys() & other.slots or self.procs.keys() & other.procs)


class Restarter:
    def __init__(
        self,
        crew: Crew,
        start_task: Callable[[Callable[[], Coroutine[Any, Any, None]]], None],
        on_failure: Callable[[Slot, str, Exception], None],
    ) -> None:
        self._crew = crew
        self._start_task = start_task
        self._on_failure = on_failure
        self._jobs: dict[Job, None] = {}

    def begin(
        self,
        slots: Iterable[Slot],
        procs: Collection[int],
        *,
        as_a_mesh: bool,
        causes: Iterable[tuple[Restart, Failure]] = (),
        delay: float = 0,
    ) -> anyio.Event:
        """The event is set when the restart is over, one way or another."""
        job = Job(dict.fromkeys(slots), dict.fromkeys(procs), as_a_mesh, list(causes))
        job.finished.append(finished := anyio.Event())
        for other in [each for each in self._jobs if each.overlaps(job)]:
            del self._jobs[other]
            other.scope.cancel()
            job.slots |= dict.fromkeys(slot for slot in other.slots if slot.is_live)
            job.procs |= other.procs
            job.as_a_mesh |= other.as_a_mesh
            job.causes[:0] = other.causes
            job.finished += other.finished
        self._jobs[job] = None

        born = self._crew.next_serial()
        for slot in job.slots:
            slot.forget_old_failures()
            slot.state, slot.born = State.RESTARTING, born
        self._crew.announce(job.slots, Phase.DOWN)
        self._crew.pool.retire(job.procs)
        self._start_task(lambda: self._run(job, born, delay))
        return finished

    async def wait_until_idle(self) -> None:
        while self._jobs:
            await next(iter(self._jobs)).finished[0].wait()

    def cancel_all(self, reason: str) -> None:
        for job in list(self._jobs):
            job.scope.cancel()
            self._crew.announce(_pending(job), Phase.ENDED, reason)
            self._end(job)

    async def _run(self, job: Job, born: int, delay: float) -> None:
        with job.scope, express():
            await anyio.lowlevel.checkpoint_if_cancelled()
            if delay:
                await anyio.sleep(delay)
            await self._crew.pool.replace(job.procs, as_a_mesh=job.as_a_mesh)
            job.procs = {}  # a job that takes over need not replace them again
            succeeded = await self._remake(job, born) and await self._call_back(job)
            if job not in self._jobs:
                return
            if succeeded:
                slots = _pending(job)
                for slot in slots:
                    slot.state = State.RUNNING
                self._crew.announce(slots, Phase.OPEN)
            elif slots := _pending(job):  # what failed is not to be restarted, but the rest is
                self.begin(slots, (), as_a_mesh=False)
                return
            self._end(job)

    async def _remake(self, job: Job, born: int) -> bool:
        teams = [team for team in self._crew.teams.values() if _pending(job, team)]
        for team in teams:
            if not await self._order(job, team, "prepare", team.spec, born, self._crew.settings):
                return False
        self._crew.announce(_pending(job), Phase.HELD)
        for team in teams:
            updates = [Loaded(each) for each in team.agreement.updates]
            if not await self._order(job, team, "construct", team.spec.id, team.recipe, updates):
                return False
        return True

    async def _order(self, job: Job, team: Team, method: str, *args: object) -> bool:
        slots = _pending(job, team)
        call = self._crew.order(tuple(slot.proc for slot in slots), method, *args)
        await call.run()
        await anyio.lowlevel.checkpoint_if_cancelled()
        for index, error in list(call.errors.items())[:1]:
            if slots[index].is_live:
                self._on_failure(slots[index], f"could not be restarted: {summarize(error)}", error)
        return not call.errors

    async def _call_back(self, job: Job) -> bool:
        while job.causes:
            policy, failure = job.causes[0]
            try:
                if policy.on_restart is not None:
                    held = [(slot.team.spec.id, slot.proc) for slot in _pending(job)]
                    with self._crew.deadlocks.holding_back(held):
                        await call_either(policy.on_restart, failure)
            except Exception as error:
                slots = [slot for slot in _pending(job) if slot.team.policy is policy]
                if not (slots and follows_from_a_death(error)):
                    raise
                # Some other rank died under it. That is worth another go, within the limit.
                del job.causes[0]
                self._on_failure(slots[0], f"could not be restarted: {summarize(error)}", error)
                return False
            await anyio.lowlevel.checkpoint_if_cancelled()
            del job.causes[0]
        return True

    def _end(self, job: Job) -> None:
        del self._jobs[job]
        for event in job.finished:
            event.set()


def _pending(job: Job, team: Team | None = None) -> list[Slot]:
    slots = (
        job.slots if team is None else (each for each in team.slots.values() if each in job.slots)
    )
    return [slot for slot in slots if slot.state is State.RESTARTING]
