"""An agent's part in a flush of every host, which goes down the tree and is merged on the way up.

It waits for no child, since one may be lost. The owner asks directly any that it does not hear of.
"""

from collections.abc import Callable

import anyio

from meshcore._agent.counting import Counting
from meshcore._agent.messages import Flushed, FlushTree, tell
from meshcore._base.loop import start_protected
from meshcore._base.ranks import RankSet
from meshcore._delivery.peer import Peer
from meshcore._delivery.remoting import Remoting
from meshcore._protocol.castplan import Position

_GATHERING = 0.01


class Flushing:
    def __init__(
        self, remoting: Remoting, counting: Counting, count_outputs: Callable[[], int]
    ) -> None:
        self.position: Position | None = None
        self._remoting = remoting
        self._counting = counting
        self._count_outputs = count_outputs
        self._above: Peer | None = None  # which asked last
        self._gathered: dict[int, tuple[RankSet, dict[int, int]]] = {}  # by the flush's number

    def on_request(self, sender: Peer, request: FlushTree) -> None:
        if (position := self.position) is None:  # it has yet to be registered
            return
        self._above = sender
        for child in position.children:
            tell(self._remoting.peer(child.agent), request)
        outputs = {position.host: count} if (count := self._count_outputs()) else {}
        self.on_answer(Flushed(request.number, RankSet.of([position.host]).bounds, outputs))

    def on_answer(self, answer: Flushed) -> None:
        if not self._gathered:
            start_protected(self._remoting.group, self._pass_up)
        hosts, outputs = self._gathered.setdefault(answer.number, (RankSet(), {}))
        hosts |= RankSet(answer.hosts)
        outputs |= answer.outputs

    async def _pass_up(self) -> None:
        assert self.position is not None and self._above is not None
        if self.position.children:
            await anyio.sleep(_GATHERING)
        self._counting.flush(self._above)  # which has the statistics of those that have answered
        gathered, self._gathered = self._gathered, {}
        for number, (hosts, outputs) in gathered.items():
            tell(self._above, Flushed(number, hosts.bounds, outputs))
