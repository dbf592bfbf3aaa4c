"""Deciding what a failure leads to, by the `on_failure=` of whatever failed."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import anyio
import attrs
import msgspec

from meshcore._actors.crew import Crew, Slot, State, forget_older
from meshcore._actors.messages import Failed
from meshcore._actors.policies import Policy, Restart
from meshcore._actors.restarts import Restarter
from meshcore._base.errors import Failure, SupervisionError
from meshcore._base.loop import call_either, logger
from meshcore._delivery.peer import Fate
from meshcore._delivery.roster import Phase

_MOST_DOUBLINGS = 5


class _Case(msgspec.Struct, frozen=True):
    """One failure, and the actors under one policy that it has struck."""

    policy: Policy
    failure: Failure
    proc: int
    slots: Sequence[Slot]
    reason: str  # reads on from an actor's name


class Judge:
    def __init__(
        self,
        crew: Crew,
        policy: Policy,
        fail: Callable[[BaseException], None],
        start_task: Callable[[Callable[[], Coroutine[Any, Any, None]]], None],
    ) -> None:
        self.restarter = Restarter(crew, start_task, self._slot_failed)
        self.closing = False
        self._crew = crew
        self._policy = policy
        self._fail = fail
        self._start_task = start_task
        self._idle_failures: dict[int, deque[float]] = defaultdict(deque)  # with no actor to blame

    def actor_failed(self, report: Failed, error: Exception | None) -> None:
        team = self._crew.teams.get(report.actor)
        slot = team.slots[team.spec.procs[report.rank]] if team else None
        if slot is None or slot.born != report.born:
            logger.info("an actor that was being replaced %s", report.reason)
        elif report.fatal:
            self._fail(SupervisionError(self._describe(slot, report.reason, error)))
        else:
            self._slot_failed(slot, report.reason, error)

    def process_died(self, proc: int, fate: Fate, with_its_host: bool) -> None:
        """The owner gets one `Failure` for each policy that the process's actors are under."""
        reason = fate.reason
        by_policy: dict[int, list[Slot]] = {}
        for slot in self._crew.slots([proc]):
            if slot.is_live:
                by_policy.setdefault(id(slot.team.policy), []).append(slot)
        cases = [
            _Case(slots[0].team.policy, self._describe(slots[0], reason), proc, slots, reason)
            for slots in by_policy.values()
        ]
        if not cases:
            who = f"worker{self._crew.pool.shape.label(proc)}{self._crew.place(proc)}"
            cases = [_Case(self._policy, Failure(proc, None, f"{who} {reason}"), proc, [], reason)]
        self._judge(cases, dead_procs=[proc], can_restart=not with_its_host)

    def _slot_failed(self, slot: Slot, reason: str, error: Exception | None) -> None:
        case = _Case(
            slot.team.policy, self._describe(slot, reason, error), slot.proc, [slot], reason
        )
        self._judge([case], dead_procs=[], can_restart=slot.state is not State.RETIRED)

    def _describe(self, slot: Slot, reason: str, error: Exception | None = None) -> Failure:
        text = f"{slot.label}{self._crew.place(slot.proc)} {reason}"
        return Failure(slot.rank, slot.team.spec.name, text, error)

    def _judge(self, cases: list[_Case], *, dead_procs: list[int], can_restart: bool) -> None:
        to_restart = []
        for case in cases:
            policy, failure = case.policy, case.failure
            if policy is None:
                self._fail(SupervisionError(failure))
            elif not isinstance(policy, Restart):
                self._start_task(functools.partial(call_either, policy, failure))
            elif self.closing and dead_procs:
                logger.warning("as its block was ending, %s", failure.reason)
            elif self.closing or not can_restart:
                self._fail(SupervisionError(failure))
            elif self._count(policy, case) > policy.limit:
                past = f"past the limit of {policy.limit} restarts within {policy.within:g} s"
                error = SupervisionError(attrs.evolve(failure, reason=f"{past}: {failure.reason}"))
                error.__cause__ = failure.exception or SupervisionError(failure)
                self._fail(error)
            else:
                logger.warning("restarting: %s", failure.reason)
                to_restart.append((policy, case))
                continue
            self._give_up(case)
        if to_restart and not self.closing:
            self._restart(to_restart, dead_procs)

    def _give_up(self, case: _Case) -> None:
        slots = [slot for slot in case.slots if slot.is_live]
        for slot in slots:
            slot.state = State.FAILED
        self._crew.announce(slots, Phase.ENDED, case.reason)

    def _count(self, policy: Restart, case: _Case) -> int:
        """Note a failure. How many does the worst of the actors that it struck now have?"""
        for slot in case.slots:
            slot.forget_old_failures()
        if not case.slots:
            forget_older(self._idle_failures[case.proc], policy.within)
        now, records = anyio.current_time(), self._records(case)
        for times in records:
            times.append(now)
        return max(map(len, records))

    def _back_off(self, policy: Restart, case: _Case) -> float:
        """How long to wait. That time does not age the failures, or a limit might never be met."""
        records = self._records(case)
        delay: float = policy.backoff * 2 ** min(max(map(len, records)) - 1, _MOST_DOUBLINGS)
        for times in records:
            for _ in range(len(times)):
                times.append(times.popleft() + delay)
        return delay

    def _records(self, case: _Case) -> list[deque[float]]:
        return [slot.failures for slot in case.slots] or [self._idle_failures[case.proc]]

    def _restart(self, cases: list[tuple[Restart, _Case]], dead_procs: list[int]) -> None:
        slots = dict.fromkeys(slot for _, case in cases for slot in case.slots)
        procs = dict.fromkeys(dead_procs)
        wide = [policy for policy, _ in cases if policy.scope == "mesh"]
        if wide:
            everywhere = range(self._crew.pool.shape.size)
            live = [slot for slot in self._crew.slots(everywhere) if slot.is_live]
            slots |= dict.fromkeys(slot for slot in live if slot.team.policy in wide)
            # A process that holds actors under some other policy stays, and ours are remade in it.
            shared = {slot.proc for slot in live if slot not in slots}
            wanted = everywhere if self._policy in wide else [slot.proc for slot in slots]
            if self._crew.pool.can_replace:
                procs |= dict.fromkeys(proc for proc in wanted if proc not in shared)
        self.restarter.begin(
            slots,
            procs,
            as_a_mesh=bool(wide),
            causes=[(policy, case.failure) for policy, case in cases],
            delay=max(self._back_off(policy, case) for policy, case in cases),
        )
