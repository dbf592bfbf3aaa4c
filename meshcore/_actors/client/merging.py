"""Taking the answers to a request that was multicast, which the relays have merged.

- A rank's outcome may come more than once, and only the first counts (G2).
- The question stays open, and so its ranks keep their answers, until every subcall has closed.
"""

from collections.abc import Callable, Iterable, Iterator

from meshcore._actors.client.subcalls import Outstanding, SubCall
from meshcore._actors.model.messages import Message, decode
from meshcore._actors.wire.association import Association
from meshcore._base.ranks import RankSet
from meshcore._protocol.frames import Bytes

Handle = Callable[[Association, Message, Bytes], None]


class Merged:
    """It gives each answer to its rank's subcall, just as if it had come directly."""

    def __init__(self, handle: Handle, subcalls: Iterable[SubCall], *, wants_answers: bool) -> None:
        self.wants_answers = wants_answers
        self.subcalls = {subcall.route.proc: subcall for subcall in subcalls}  # until they close
        self._procs = RankSet.of(self.subcalls)
        self._handle = handle

    @property
    def is_over(self) -> bool:
        return not self.subcalls

    def awaited(self) -> RankSet:
        return self._procs.copy()

    def outstanding(self, procs: RankSet) -> Iterator[Outstanding]:
        for subcall in filter(None, map(self.subcalls.get, procs & self._procs)):
            yield from subcall.outstanding(procs)

    def answered(self, ranks: RankSet, head: bytes, body: bytes) -> None:
        self._answer_each(ranks, decode(head), body)

    def add(self, subcall: SubCall) -> None:
        self.subcalls[subcall.route.proc] = subcall
        self._procs.add(subcall.route.proc)

    def remove(self, subcall: SubCall) -> None:
        self.subcalls.pop(subcall.route.proc, None)
        self._procs.discard(subcall.route.proc)

    def _answer_each(self, procs: RankSet, message: Message, body: bytes) -> None:
        for subcall in map(self.subcalls.get, procs & self._procs):
            if subcall and subcall.association and subcall.is_pending:
                self._handle(subcall.association, message, body)
