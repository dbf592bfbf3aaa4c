"""Deciding what a failure leads to, by the `on_failure=` of whatever failed.

- Every failure ends in one of three ways: the block raises it, a callback is given it, or a restart
  begins (G6). Once the block is ending, what would have been restarted is only logged, if it is a
  death or an exception that its caller is sent.
- A failure is decided with no checkpoint, so senders learn at once whether to wait or give up.
- The limit counts each actor's own failures, not those of its neighbours. Nor does it count those
  that a pool's request has been told of, or one bad input could end the pool.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import anyio
import attrs
import msgspec

from meshcore._actors.model.messages import Failed
from meshcore._actors.policies import Policy, Restart
from meshcore._actors.supervision.children import Child, Children, ChildState, Death, forget_older
from meshcore._actors.supervision.restarts import Restarter
from meshcore._base.errors import Failure, SupervisionError
from meshcore._base.loop import call_either, logger
from meshcore._base.shape import Selection, Shape
from meshcore._delivery.statuses import Phase

_MOST_DOUBLINGS = 5
_EXCUSE_PATIENCE = 0.5


class _Case(msgspec.Struct, frozen=True):
    """One failure, and the actors under one policy that it has struck."""

    policy: Policy
    failure: Failure
    proc: int
    members: Sequence[Child]
    reason: str  # reads on from an actor's name
    is_answered: bool = False


class SupervisorStrategy:
    def __init__(
        self,
        children: Children,
        policy: Policy,
        fail: Callable[[BaseException], None],
        start_task: Callable[[Callable[[], Coroutine[Any, Any, None]]], None],
    ) -> None:
        self.restarter = Restarter(children, start_task, self._child_failed)
        self.closing = False
        self._excused: set[int | None] = set()  # the generations whose failures are not to count
        self._children = children
        self._policy = policy
        self._fail = fail
        self._start_task = start_task
        self._idle_failures: dict[int, deque[float]] = defaultdict(deque)  # with no actor to blame

    def actor_failed(self, report: Failed, error: Exception | None) -> None:
        group = self._children.groups.get(report.actor)
        child = group.members[group.spec.procs[report.rank]] if group else None
        if child is None or child.generation != report.generation:
            logger.info("an actor that was being replaced %s", report.reason)
        elif report.fatal:
            self._fail(SupervisionError(self._describe(child, report.reason, error)))
        else:
            is_serving = child.state is ChildState.RUNNING
            if report.is_answered and is_serving and child.group.spec.replica is not None:
                self.excuse(child.generation)
            self._child_failed(child, report.reason, error, report.is_answered)

    def process_died(self, proc: int, death: Death) -> None:
        """The owner gets one `Failure` for each policy that the process's actors are under."""
        reason, error = death.reason, death.error
        by_policy: dict[int, list[Child]] = {}
        for child in self._children.in_procs([proc]):
            if child.is_live:
                by_policy.setdefault(id(child.group.policy), []).append(child)
        cases = [
            _Case(
                members[0].group.policy,
                self._describe(members[0], reason, error),
                proc,
                members,
                reason,
            )
            for members in by_policy.values()
        ]
        if not cases:
            who = self._children.describe_worker(proc)
            failure = self._children.failure_of(proc, f"{who} {reason}", error)
            cases = [_Case(self._policy, failure, proc, [], reason)]
        self._judge(cases, dead_procs=[proc], can_restart=not death.is_final)

    def excuse(self, generation: int) -> None:
        self._excused.add(generation)

    def _child_failed(
        self, child: Child, reason: str, error: Exception | None, is_answered: bool = False
    ) -> None:
        failure = self._describe(child, reason, error)
        case = _Case(child.group.policy, failure, child.proc, [child], reason, is_answered)
        self._judge([case], dead_procs=[], can_restart=child.state is not ChildState.RETIRED)

    def _describe(self, child: Child, reason: str, error: Exception | None = None) -> Failure:
        return child.failure(f"{child.label}{self._children.place(child.proc)} {reason}", error)

    def _judge(self, cases: list[_Case], *, dead_procs: list[int], can_restart: bool) -> None:
        to_restart = []
        for case in cases:
            policy, failure = case.policy, case.failure
            if policy is None:
                self._fail(SupervisionError(failure))
            elif not isinstance(policy, Restart):
                self._start_task(functools.partial(call_either, policy, failure))
            elif self.closing and (dead_procs or case.is_answered):
                logger.warning("as its block was ending, %s", failure.reason)
            elif self.closing or not can_restart:
                self._fail(SupervisionError(failure))
            elif (excess := self._count(policy, case) - policy.limit) > self._may_be_excused(case):
                self._fail(_past_the_limit(policy, failure))
            else:
                if excess > 0:
                    error, generation = _past_the_limit(policy, failure), case.members[0].generation
                    self._start_task(functools.partial(self._unless_excused, generation, error))
                logger.warning("restarting: %s", failure.reason)
                self._children.count_restart()
                to_restart.append((policy, case))
                continue
            self._give_up(case)
        if to_restart and not self.closing:
            self._restart(to_restart, dead_procs)

    def _may_be_excused(self, case: _Case) -> bool:
        is_serving = any(child.state is ChildState.RUNNING for child in case.members)
        return is_serving and case.failure.replica is not None

    async def _unless_excused(self, generation: int, error: SupervisionError) -> None:
        """The caller hears of a death only after this has."""
        await anyio.sleep(_EXCUSE_PATIENCE)
        if generation not in self._excused:
            self._fail(error)

    def _give_up(self, case: _Case) -> None:
        members = [child for child in case.members if child.is_live]
        for child in members:
            child.state = ChildState.FAILED
        self._children.announce(members, Phase.ENDED, case.reason)

    def _count(self, policy: Restart, case: _Case) -> int:
        """Note a failure. How many does the worst of the actors that it struck now have?"""
        for child in case.members:
            child.forget_old_failures()
            if child.failures and child.last_failed in self._excused:
                child.failures.pop()
            child.last_failed = child.generation
        if case.members and self._excused:
            self._excused &= {
                child.last_failed for child in self._children.in_procs(self._children.procs)
            }
        elif not case.members:
            forget_older(self._idle_failures[case.proc], policy.within)
        now, records = anyio.current_time(), self._records(case)
        for times in records:
            times.append(now)
        return max(map(len, records))

    def _back_off(self, policy: Restart, case: _Case) -> float:
        """How long to wait. That time does not age the failures, or a limit might never be met."""
        records = self._records(case)
        count = max(map(len, records))
        delay: float = policy.backoff * 2 ** min(count - 1, _MOST_DOUBLINGS)
        if count > policy.limit:  # so it does not serve, or fail again, until that is decided
            delay = max(delay, _EXCUSE_PATIENCE)
        for times in records:
            for _ in range(len(times)):
                times.append(times.popleft() + delay)
        return delay

    def _records(self, case: _Case) -> list[deque[float]]:
        return [child.failures for child in case.members] or [self._idle_failures[case.proc]]

    def _restart(self, cases: list[tuple[Restart, _Case]], dead_procs: list[int]) -> None:
        members = dict.fromkeys(child for _, case in cases for child in case.members)
        procs = dict.fromkeys(dead_procs)
        wanted: dict[int, None] = {}
        for policy, case in cases:
            if reach := self._reach(policy, case):
                within = self._children.in_procs(reach)
                members |= {it: None for it in within if it.is_live and it.group.policy is policy}
                is_the_blocks = policy is self._policy
                wanted |= dict.fromkeys(reach if is_the_blocks else (it.proc for it in members))
        # A process that holds actors under some other policy stays, and ours are remade in it.
        others = (it for it in self._children.in_procs(wanted) if it.is_live and it not in members)
        shared = {child.proc for child in others}
        if self._children.pool.can_replace:
            procs |= dict.fromkeys(proc for proc in wanted if proc not in shared)
        self.restarter.begin(
            members,
            procs,
            causes=[(policy, case.failure) for policy, case in cases],
            delay=max(self._back_off(policy, case) for policy, case in cases),
        )

    def _reach(self, policy: Restart, case: _Case) -> Sequence[int]:
        """The processes that restart together, or none if only what failed does."""
        pool, scope = self._children.pool, policy.scope
        is_for_collectives = pool.has_collectives and (policy.on_error or policy.hung_after)
        if scope == "mesh" or (scope == "rank" and is_for_collectives):
            return pool.procs
        if scope == "rank":
            return ()
        for spec in (child.group.spec for child in case.members if policy is not self._policy):
            if scope in spec.sizes:
                return Selection(Shape(spec.sizes), spec.procs).beside(case.proc, scope)
        return Selection(pool.shape, pool.procs).beside(case.proc, scope)


def _past_the_limit(policy: Restart, failure: Failure) -> SupervisionError:
    past = f"past the limit of {policy.limit} restarts within {policy.within:g} s"
    error = SupervisionError(attrs.evolve(failure, reason=f"{past}: {failure.reason}"))
    error.__cause__ = failure.exception or SupervisionError(failure)
    return error
