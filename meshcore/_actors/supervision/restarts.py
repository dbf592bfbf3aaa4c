"""Making actors and processes again.

A restart announces its actors as down, replaces its processes, makes the actors, runs
`on_restart` and announces them as open.
- Restarts of different ranks run side by side, since each may call the other's actors.
- One that overlaps another cancels it and takes over its work, so no actor is in two.
- Each actor that was announced as down is announced again, as open or as ended, or its senders
  would wait for ever (G6).
"""

from collections.abc import Callable, Collection, Coroutine, Iterable
from typing import Any

import anyio
import msgspec

from meshcore._actors.model.context import priority
from meshcore._actors.policies import Restart
from meshcore._actors.supervision.children import Child, ChildGroup, Children, ChildState
from meshcore._base.errors import Failure, follows_from_a_death, summarize
from meshcore._base.loop import call_either
from meshcore._codec.values import Loaded
from meshcore._delivery.statuses import Phase

_LONGEST_CAUSE = 500


class _Restart(msgspec.Struct, eq=False):
    members: dict[Child, None]
    procs: dict[int, None]  # those to replace
    causes: list[tuple[Restart, Failure]]
    finished: list[anyio.Event] = msgspec.field(default_factory=list)
    scope: anyio.CancelScope = msgspec.field(default_factory=anyio.CancelScope)

    def overlaps(self, other: "_Restart") -> bool:
        return bool(self.members.keys() & other.members or self.procs.keys() & other.procs)


class Restarter:
    def __init__(
        self,
        children: Children,
        start_task: Callable[[Callable[[], Coroutine[Any, Any, None]]], None],
        on_failure: Callable[[Child, str, Exception], None],
    ) -> None:
        self._children = children
        self._start_task = start_task
        self._on_failure = on_failure
        self._jobs: dict[_Restart, None] = {}

    def begin(
        self,
        members: Iterable[Child],
        procs: Collection[int],
        *,
        causes: Iterable[tuple[Restart, Failure]] = (),
        delay: float = 0,
    ) -> anyio.Event:
        """The event is set when the restart is over, one way or another."""
        job = _Restart(dict.fromkeys(members), dict.fromkeys(procs), list(causes))
        job.finished.append(finished := anyio.Event())
        for other in [each for each in self._jobs if each.overlaps(job)]:
            del self._jobs[other]
            other.scope.cancel()
            job.members |= dict.fromkeys(child for child in other.members if child.is_live)
            job.procs |= other.procs
            job.causes[:0] = other.causes
            job.finished += other.finished
        self._jobs[job] = None

        generation = self._children.next_serial()
        for child in job.members:
            child.forget_old_failures()
            child.state, child.generation = ChildState.RESTARTING, generation
        self._children.announce(job.members, Phase.DOWN)
        self._children.pool.retire(job.procs)
        self._start_task(lambda: self._run(job, generation, delay))
        return finished

    async def wait_until_idle(self) -> None:
        while self._jobs:
            await next(iter(self._jobs)).finished[0].wait()

    def cancel_all(self, reason: str) -> None:
        for job in list(self._jobs):
            job.scope.cancel()
            self._children.announce(_pending(job.members), Phase.ENDED, reason)
            self._end(job)

    async def _run(self, job: _Restart, generation: int, delay: float) -> None:
        with job.scope, priority():
            await anyio.lowlevel.checkpoint_if_cancelled()
            if delay:
                await anyio.sleep(delay)
            await self._children.pool.replace(job.procs, _why(job))
            job.procs = {}  # a job that takes over need not replace them again
            succeeded = await self._remake(job, generation) and await self._call_back(job)
            if job not in self._jobs:
                return
            if succeeded:
                members = _pending(job.members)
                for child in members:
                    child.state = ChildState.RUNNING
                self._children.announce(members, Phase.OPEN)
            elif members := _pending(job.members):
                self.begin(members, ())  # what failed is not to be restarted, but the rest is
                return
            self._end(job)

    async def _remake(self, job: _Restart, generation: int) -> bool:
        by_group: dict[ChildGroup, list[Child]] = {}  # in the order spawned
        for child in sorted(_pending(job.members), key=lambda it: (it.group.spec.number, it.rank)):
            by_group.setdefault(child.group, []).append(child)
        for group, members in by_group.items():
            settings = self._children.settings
            if not await self._order(members, "prepare", group.spec, generation, settings):
                return False
        for child in _pending(job.members):
            child.drained = None
        self._children.announce(_pending(job.members), Phase.HELD)
        for group, members in by_group.items():
            updates = [Loaded(each) for each in group.agreement.updates]
            if not await self._order(
                members, "construct", group.spec.id, group.child_spec, updates
            ):
                return False
        return True

    async def _order(self, members: list[Child], method: str, *args: object) -> bool:
        members = _pending(members)
        call = self._children.order(tuple(child.proc for child in members), method, *args)
        await call.run()
        await anyio.lowlevel.checkpoint_if_cancelled()
        for index, error in list(call.errors.items())[:1]:
            if members[index].is_live:
                self._on_failure(
                    members[index], f"could not be restarted: {summarize(error)}", error
                )
        return not call.errors

    async def _call_back(self, job: _Restart) -> bool:
        while job.causes:
            policy, failure = job.causes[0]
            try:
                if policy.on_restart is not None:
                    held = [(child.group.spec.id, child.proc) for child in _pending(job.members)]
                    with self._children.waits.holding_back(held):
                        await call_either(policy.on_restart, failure)
            except Exception as error:
                members = [child for child in _pending(job.members) if child.group.policy is policy]
                if not (members and follows_from_a_death(error)):
                    raise
                # Some other rank died under it. That is worth another go, within the limit.
                del job.causes[0]
                self._on_failure(members[0], f"could not be restarted: {summarize(error)}", error)
                return False
            await anyio.lowlevel.checkpoint_if_cancelled()
            del job.causes[0]
        return True

    def _end(self, job: _Restart) -> None:
        del self._jobs[job]
        for event in job.finished:
            event.set()


def _pending(members: Iterable[Child]) -> list[Child]:
    return [child for child in members if child.state is ChildState.RESTARTING]


def _why(job: _Restart) -> str:
    """For the calls that it cuts short, whose callers may hear of that before its cause (G6)."""
    cause = job.causes[0][1].reason.partition("\n")[0][:_LONGEST_CAUSE] if job.causes else ""
    return "was stopped, to be restarted" + (cause and f", since {cause}")
