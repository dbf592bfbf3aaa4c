"""Waiting for the output and the statistics that a block's agents have so far.

Output comes straight from each agent, so an answer that comes by the tree may overtake it. Such an
answer says how much there is to wait for.
"""

import itertools
from collections.abc import Sequence

import anyio

from meshcore._agent.messages import Flushed, FlushTree, tell
from meshcore._base.loop import Notifier
from meshcore._base.ranks import RankSet
from meshcore._procs.remote_agent import RemoteAgent
from meshcore._protocol.castplan import Layout, plan

_SILENCE = 1.0  # after which an agent is no longer waited for
_RELAYS_SILENCE = 0.25  # and after which those below a relay are asked directly


class Flushes:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._answers: dict[int, list[Flushed]] = {}  # for those that are under way
        self._answered = Notifier()

    async def run(self, hosts: Sequence[RemoteAgent], layout: Layout) -> None:
        """It goes on for as long as something keeps coming, even if it is cancelled."""
        left = RankSet.of(at for at, agent in enumerate(hosts) if agent.is_up)
        outputs = await self._ask_tree(hosts, layout, left) if len(hosts) > layout.fanout else {}
        numbers = {hosts[at]: hosts[at].ask_to_flush() for at in left}
        for at, agent in enumerate(hosts):
            number, count = numbers.get(agent, 0), outputs.get(at, 0)
            while agent.is_up and (agent.flushed < number or agent.outputs < count):
                if not await _is_notified(agent.changed, _SILENCE):
                    return

    def on_answer(self, answer: Flushed) -> None:
        if answer.number in self._answers:
            self._answers[answer.number].append(answer)
            self._answered.notify()

    async def _ask_tree(
        self, hosts: Sequence[RemoteAgent], layout: Layout, left: RankSet
    ) -> dict[int, int]:
        """It takes those that answer out of `left`, and gives their counts of output."""
        number, outputs = next(self._numbers), dict[int, int]()
        answers = self._answers[number] = []
        lost = RankSet.of(range(len(hosts))) - left
        for at in plan(layout, RankSet.of(range(layout.size)), lost).entries:
            tell(hosts[at].peer, FlushTree(number))
        try:
            while left and await _is_notified(self._answered, _RELAYS_SILENCE):
                while answers:
                    left -= RankSet((answer := answers.pop()).hosts)
                    outputs |= answer.outputs
        finally:
            del self._answers[number]
        return outputs


async def _is_notified(notifier: Notifier, seconds: float) -> bool:
    with anyio.move_on_after(seconds, shield=True) as silence:
        await notifier.wait()
    return not silence.cancelled_caught
