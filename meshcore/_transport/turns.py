"""When an operation that has no need to wait may do without a turn of the loop.

A turn costs as much as the rest of a cast, or of reading a stream's item. But other tasks must run,
and so must the reactor.
- In an unbroken run of operations, each of the first `stride` takes a turn, and then one in that
  many. So a task that works between them takes one every time.
- One that skips its turn still checks for cancellation.
"""

from meshcore._transport.platform import Platform

_PAUSE = 200e-6  # between two operations, that ends a run of them


class Turns:
    __slots__ = ("_clock", "_latest", "_streak", "_stride")

    def __init__(self, platform: Platform) -> None:
        self._clock, self._stride = platform.clock, platform.stride
        self._streak, self._latest = 0, 0.0

    def may_skip(self) -> bool:
        now, stride = self._clock(), self._stride
        self._streak = self._streak + 1 if now - self._latest < _PAUSE else 0
        self._latest = now
        return self._streak > stride and self._streak % stride != 0
