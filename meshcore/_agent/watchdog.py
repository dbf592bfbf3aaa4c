"""`Restart(hung_after=)`, judged from outside the worker, which may hold the GIL or be stopped.

It counts its own looks, so time for which the agent too was stopped does not count.
"""

import math

import anyio

from meshcore._agent.introspection.examining import examine
from meshcore._agent.introspection.reports import ReportRequest
from meshcore._agent.introspection.stacks import add_sources
from meshcore._agent.introspection.status_table import Running, running_in
from meshcore._base.address import NodeRef
from meshcore._base.loop import Notifier
from meshcore._transport.platform import Platform
from meshcore.abc import Process

_LOOKS = 10  # in the shortest limit
_LONGEST_PAUSE = 1.0
_FOR_THE_STACK = ReportRequest(patience=5, with_stacks=True)


class Watchdog:
    """That of one worker."""

    def __init__(self, platform: Platform, limit: float | None) -> None:
        """`limit` is for the process, until it has an actor with one."""
        self._platform = platform
        self._idle_limit = math.inf if limit is None else limit
        self._limits: dict[int, float] = {}  # by actor
        self._added = Notifier()

    def add(self, actor: int, limit: float) -> None:
        self._limits[actor] = limit
        self._added.notify()

    async def wait_until_hung(self, process: Process, ref: NodeRef) -> str:
        """It gives the reason for which the worker is to be killed."""
        ages, stopped_for = dict[Running, float](), 0.0
        while True:
            while (shortest := min(self._limits.values(), default=self._idle_limit)) == math.inf:
                await self._added.wait()
            await anyio.sleep(pause := min(shortest / _LOOKS, _LONGEST_PAUSE))
            # The first look at something only starts its clock.
            if (is_stopped := process.is_stopped()) and stopped_for >= shortest:
                return await self._describe(f"had been stopped for {shortest:g} s", ref, None)
            running = running_in(process.read_status_table(ref.id))
            for each in running:
                if ages.get(each, 0) >= (limit := self._limits.get(each.actor, math.inf)):
                    how = f"had {each.label} in {each.handler} for {limit:g} s"
                    return await self._describe(how + ", and was stopped" * is_stopped, ref, each)
            ages = {each: ages.get(each, 0) + pause for each in running}
            stopped_for = stopped_for + pause if is_stopped else 0

    async def _describe(self, how: str, ref: NodeRef, culprit: Running | None) -> str:
        reason = f"was killed, since it {how} (Restart.hung_after)"
        if not self._platform.is_real:
            return reason
        report = await examine(self._platform.network, ref, _FOR_THE_STACK, is_hung=True)
        activities = [(actor.id, each) for actor in report.actors for each in actor.activities]
        wanted = culprit and (culprit.actor, culprit.handler)
        activities.sort(key=lambda it: ((it[0], it[1].handler) != wanted, -(it[1].age or 0)))
        stack = next((each.stack for _, each in activities if each.stack), [])
        lines = [
            f'\n  File "{frame.file}", line {frame.line}, in {frame.function}'
            + (frame.source and f"\n    {frame.source}")
            for frame in add_sources(stack)
        ]
        return reason + "; its stack, most recent call last:" * bool(lines) + "".join(lines)
