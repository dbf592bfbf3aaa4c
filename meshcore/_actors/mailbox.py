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
    __slots__ = ("free", "launch", "waiting")

    def __init__(self, launch: Callable[[Any], object]) -> None:
        self.launch = launch
        self.free = 0  # until the actor is ready
        self.waiting: list[tuple[int, Posted]] = []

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
        self._arrivals += 1
        letter.order = self._arrivals - (1 << 62 if urgent else 0)
        letter.gate = gate
        queue = self.queues.get(letter.sender)
        if queue is None:
            self.queues[letter.sender] = deque((letter,))
            self._offer(letter)
        else:
            queue.append(letter)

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
        elif not letter.is_ready:
            self.begin(letter)
        elif (entry := (letter.order, letter)) in letter.gate.waiting:
            letter.gate.waiting.remove(entry)
            heapq.heapify(letter.gate.waiting)
            self.begin(letter)

    def _offer(self, letter: Posted) -> None:
        gate = letter.gate
        if not letter.is_ready:
            return
        if gate.free:
            gate.free -= 1
            gate.launch(letter)
        else:
            heapq.heappush(gate.waiting, (letter.order, letter))
