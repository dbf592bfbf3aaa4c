"""Back-pressure (G7): when may a sender commit a message?

1. A `Window` counts what one sender has queued for one actor. An empty one admits any size.
2. Sends to the same ranks form a line, and commit in the order in which they joined it.
3. The head of a line visits its windows in turn, waits at any that is full, and commits to all
   of them at once. It reserves nothing on the way, so a slow actor holds up no message that is
   addressed only to others. It does not go back either, so it cannot be starved. The price is
   that a window may be overfilled, by one message for each line that had to wait elsewhere.
4. Nothing commits to a window that is shut, as it is while its actor's address is unknown.
5. A send whose arrays are still being copied is not ready, but has its place in the line (G3).
6. While its sender is paused, a line that could commit is parked instead.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol


class Window:
    __slots__ = ("_max_count", "_max_size", "_waiting", "count", "shut", "size")

    def __init__(self, max_count: int, max_size: int) -> None:
        self._max_count = max_count
        self._max_size = max_size
        self._waiting: deque[_Line] = deque()
        self.count = 0
        self.size = 0
        self.shut = False

    def fits(self, size: int) -> bool:
        return not self.shut and (
            self.count == 0 or (self.count < self._max_count and self.size + size <= self._max_size)
        )

    def take(self, size: int) -> None:
        self.count += 1
        self.size += size

    def release(self, size: int) -> None:
        self.count -= 1
        self.size -= size
        if self._waiting:
            self.wake()

    def wake(self) -> None:
        """Let through the lines that now fit."""
        while self._waiting and self.fits(self._waiting[0].head.size):
            line = self._waiting.popleft()
            line.position += 1
            line.advance()


class Waiter(Protocol):
    @property
    def windows(self) -> Sequence[Window]: ...

    @property
    def size(self) -> int: ...

    @property
    def destination(self) -> Hashable:
        """Equal for sends that have the same windows."""

    @property
    def is_ready(self) -> bool: ...

    def commit(self) -> None: ...


class Admission:
    """The sends of one sender that are waiting for room."""

    __slots__ = ("is_paused", "lines")

    def __init__(self) -> None:
        self.lines: dict[Hashable, _Line] = {}
        self.is_paused: Callable[[], bool] | None = None

    def enter(self, send: Waiter) -> None:
        """Call `send.commit()`, now or when there is room."""
        if not self.lines and send.is_ready and self.is_paused is None:
            for window in send.windows:
                if not window.fits(send.size):
                    break
            else:
                return send.commit()
        if line := self.lines.get(send.destination):
            line.sends[send] = None
            if line.is_parked:
                line.advance()
        else:
            line = self.lines[send.destination] = _Line(self, send)
            line.advance()

    def resume(self, send: Waiter) -> None:
        """It has just become ready."""
        line = self.lines[send.destination]
        if send is line.head:
            line.advance()

    def unpark(self) -> None:
        for line in list(self.lines.values()):
            if line.is_parked:
                line.advance()

    def position_of(self, send: Waiter) -> int:
        """How many of its windows a waiting send has got past."""
        line = self.lines[send.destination]
        return line.position if send is line.head else 0

    def leave(self, send: Waiter) -> None:
        """Give up on a send that has not committed."""
        line = self.lines[send.destination]
        if send is not line.head:
            del line.sends[send]
            return
        window = send.windows[line.position]
        if send.is_ready and not line.is_parked:
            window._waiting.remove(line)
        line.pop()
        line.advance()
        window.wake()


class _Line:
    __slots__ = ("_admission", "is_parked", "position", "sends")

    def __init__(self, admission: Admission, first: Waiter) -> None:
        self._admission = admission
        self.sends: OrderedDict[Waiter, None] = OrderedDict({first: None})
        self.position = 0  # which window the head has reached
        self.is_parked = False

    @property
    def head(self) -> Waiter:
        return next(iter(self.sends))

    def pop(self) -> Waiter:
        send, _ = self.sends.popitem(last=False)
        self.position = 0
        if not self.sends:
            del self._admission.lines[send.destination]
        return send

    def advance(self) -> None:
        self.is_parked = False
        while self.sends and self.head.is_ready:
            windows, size = self.head.windows, self.head.size
            while self.position < len(windows):
                window = windows[self.position]
                if window._waiting or not window.fits(size):
                    window._waiting.append(self)
                    return
                self.position += 1
            if any(window.shut for window in windows):  # shut since the head went by
                self.position = 0
            elif self._admission.is_paused and self._admission.is_paused():
                self.position, self.is_parked = 0, True
                return
            else:
                self.pop().commit()
