"""Keeping the frames that come by relay in order with those that come directly (G2, G3).

A sender numbers the frames that it multicasts to one mesh, apart from its sessions. So sending one
costs it the same for any number of ranks.

1. A multicast frame tells each rank what comes before it: the `previous` multicast frame that
   included that rank, or else the frame of its session that it comes `after`.
2. The first frame of a session that follows a multicast frame is a `FENCE`, which names that one.
3. The receiver drops a number that it has seen, and holds whatever comes early.
4. So a multicast frame may be sent again, at any time and by any route. That includes the session,
   as a `RELAY` frame, which passes any fence.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence

import msgspec

from meshcore._base.ranks import RankSet
from meshcore._protocol.frames import FENCE, RELAY, Frame
from meshcore._protocol.session import Assembler

ANY_INCARNATION = -1


class Run(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Ranks that are told the same."""

    start: int
    stop: int
    incarnation: int
    previous: int = 0
    after: int = 0
    ack: int = 0  # for their sessions, since the sender may have nothing else to say to them


def clip(runs: Sequence[Run], start: int, stop: int) -> list[Run]:
    """`runs` are in the order of their ranks."""
    first = bisect_right(runs, start, key=lambda run: run.stop)
    some = list(runs[first : bisect_left(runs, stop, key=lambda run: run.start)])
    if some:
        some[0] = msgspec.structs.replace(some[0], start=max(start, some[0].start))
        some[-1] = msgspec.structs.replace(some[-1], stop=min(stop, some[-1].stop))
    return some


def select(runs: Sequence[Run], ranks: RankSet) -> list[Run]:
    return [run for start, stop in ranks.runs() for run in clip(runs, start, stop)]


def fence(number: int) -> bytes:
    return number.to_bytes(8)


class Interleaver:
    """The receiver's end, for one sender. After giving it a frame, `pop` until there is none."""

    __slots__ = ("_assembler", "_by_after", "_by_previous", "_copies", "_direct", "_last", "_seen")

    def __init__(self, seen: int) -> None:
        """The session's frames up to `seen` have been delivered."""
        self._seen = seen
        self._last = 0
        self._direct: deque[Frame] = deque()
        self._copies: deque[Frame] = deque()
        self._by_previous: dict[int, Frame] = {}
        self._by_after: dict[int, Frame] = {}
        self._assembler = Assembler()

    def put_direct(self, message: Frame) -> None:
        self._seen = message.number
        (self._copies if message.protocol_id == RELAY else self._direct).append(message)

    def put_multicast(self, run: Run, frame: Frame) -> None:
        if frame.number > self._last:
            early = self._by_previous if run.previous else self._by_after
            early[run.previous or run.after] = frame

    def pop(self) -> tuple[Frame, bool] | None:
        """The next whole message, and whether it was multicast."""
        if self._copies:
            return self._copies.popleft(), False
        while True:
            if frame := self._pop_multicast():
                if message := self._assembler.add(frame):
                    return message, True
            elif not self._direct:
                return None
            elif self._direct[0].protocol_id != FENCE:
                return self._direct.popleft(), False
            elif int.from_bytes(self._direct[0].head) <= self._last:
                self._direct.popleft()
            else:
                return None

    def _pop_multicast(self) -> Frame | None:
        frame = self._by_previous.pop(self._last, None)
        if frame is None and self._by_after:
            passed = self._direct[0].number - 1 if self._direct else self._seen
            if (after := min(self._by_after)) <= passed:
                frame = self._by_after.pop(after)
        if frame is not None:
            self._last = frame.number
        return frame
