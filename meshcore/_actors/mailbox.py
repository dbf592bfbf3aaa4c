"""Which of an actor's messages may start next.

1. Each sender has a queue. Only its first letter may start, which is G3.
2. That letter needs a place at its `Gate`. All serial endpoints share a gate with one place, and
   each concurrent endpoint has its own. At a full gate, letters wait in the order they came.
3. A letter that gets a place is *launched*, and the next from its sender is considered only once
   it has *begun*, since tasks do not run in the order in which they were started.
4. A letter whose large data is still on its way is not ready, and holds up only its own queue.
"""

import heapq
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, Protocol


class Gate:
    __slots__ = ("free", "launch", "on_wait", "waiting")

    def __init__(self, launch: Callable[[Any], object]) -> None:
        self.launch = launch
        self.free = 0  # until the actor is ready
        self.waiting: list[tuple[int, Posted]] = []
        self.on_wait: Callable[[], object] | None = None

    def offer(self, letter: "Posted") -> None:
        if self.free:
            self.free -= 1
            self.launch(letter)
        else:
            heapq.heappush(self.waiting, (letter.order, letter))
            if self.on_wait is not None:
                self.on_wait()

    def withdraw(self, letter: "Posted") -> bool:
        """Whether it was waiting here."""
        others = [entry for entry in self.waiting if entry[1] is not letter]
        was_waiting, self.waiting = len(others) < len(self.waiting), others
        heapq.heapify(others)
        return was_waiting

    def add_places(self, count: int = 1) -> None:
        self.free += count
        while self.free and self.waiting:
            self.free -= 1
            self.launch(heapq.heappop(self.waiting)[1])


class Posted(Protocol):
    gate: Gate
    order: int
    is_ready: bool

    @property
    def sender(self) -> Hashable: ...


class Mailbox:
    __slots__ = ("_arrivals", "queues")

    def __init__(self) -> None:
        self.queues: dict[Hashable, deque[Any]] = {}
        self._arrivals = 0

    def put(self, letter: Posted, gate: Gate, *, urgent: bool = False) -> None:
        """An `urgent` letter goes before all that are not."""
        self.number(letter)
        if urgent:
            letter.order -= 1 << 62
        letter.gate = gate
        queue = self.queues.get(letter.sender)
        if queue is None:
            self.queues[letter.sender] = deque((letter,))
            self._offer(letter)
        else:
            queue.append(letter)

    def number(self, letter: Posted) -> None:
        letter.order = self._arrivals = self._arrivals + 1

    def arrived(self, letter: Posted) -> None:
        """It has just become ready."""
        if self.queues[letter.sender][0] is letter:
            self._offer(letter)

    def begin(self, letter: Posted) -> None:
        queue = self.queues[letter.sender]
        queue.popleft()
        if queue:
            self._offer(queue[0])
        else:
            del self.queues[letter.sender]

    def remove(self, letter: Posted) -> None:
        """Take out a letter that has not begun. One that was launched is left for its task."""
        queue = self.queues[letter.sender]
        if queue[0] is not letter:
            queue.remove(letter)
        elif not letter.is_ready or letter.gate.withdraw(letter):
            self.begin(letter)

    def _offer(self, letter: Posted) -> None:
        if letter.is_ready:
            letter.gate.offer(letter)
