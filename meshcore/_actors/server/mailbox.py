"""Which of an actor's messages may start next.

1. Each sender has a queue. Only its first message may start, which is G3.
2. That message needs a place at its `Limiter`. All serial endpoints share one with one place, and
   each concurrent endpoint has its own. At a full limiter, messages wait in the order they came.
3. A message that gets a place is *launched*, and the next from its sender is considered only once
   it has *begun*, since tasks do not run in the order in which they were started.
4. A message whose large data is still on its way is not ready, and holds up only its own queue.
"""

import heapq
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, Protocol


class Limiter:
    __slots__ = ("free", "launch", "on_wait", "waiting")

    def __init__(self, launch: Callable[[Any], object]) -> None:
        self.launch = launch
        self.free = 0  # until the actor is ready
        self.waiting: list[tuple[int, Queued]] = []
        self.on_wait: Callable[[], object] | None = None

    def offer(self, message: "Queued") -> None:
        if self.free:
            self.free -= 1
            self.launch(message)
        else:
            heapq.heappush(self.waiting, (message.order, message))
            if self.on_wait is not None:
                self.on_wait()

    def withdraw(self, message: "Queued") -> bool:
        """Whether it was waiting here."""
        others = [entry for entry in self.waiting if entry[1] is not message]
        was_waiting, self.waiting = len(others) < len(self.waiting), others
        heapq.heapify(others)
        return was_waiting

    def add_places(self, count: int = 1) -> None:
        self.free += count
        while self.free and self.waiting:
            self.free -= 1
            self.launch(heapq.heappop(self.waiting)[1])


class Queued(Protocol):
    limiter: Limiter
    order: int
    is_ready: bool

    @property
    def sender(self) -> Hashable: ...


class Mailbox:
    __slots__ = ("_arrivals", "queues")

    def __init__(self) -> None:
        self.queues: dict[Hashable, deque[Any]] = {}
        self._arrivals = 0

    def put(self, message: Queued, limiter: Limiter, *, urgent: bool = False) -> None:
        """An `urgent` message goes before all that are not."""
        self.number(message)
        if urgent:
            message.order -= 1 << 62
        message.limiter = limiter
        queue = self.queues.get(message.sender)
        if queue is None:
            self.queues[message.sender] = deque((message,))
            self._offer(message)
        else:
            queue.append(message)

    def number(self, message: Queued) -> None:
        message.order = self._arrivals = self._arrivals + 1

    def arrived(self, message: Queued) -> None:
        """It has just become ready."""
        if self.queues[message.sender][0] is message:
            self._offer(message)

    def begin(self, message: Queued) -> None:
        queue = self.queues[message.sender]
        queue.popleft()
        if queue:
            self._offer(queue[0])
        else:
            del self.queues[message.sender]

    def remove(self, message: Queued) -> None:
        """Take out a message that has not begun. One that was launched is left for its task."""
        queue = self.queues[message.sender]
        if queue[0] is not message:
            queue.remove(message)
        elif not message.is_ready or message.limiter.withdraw(message):
            self.begin(message)

    def _offer(self, message: Queued) -> None:
        if message.is_ready:
            message.limiter.offer(message)
