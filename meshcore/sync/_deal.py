"""One epoch of a split: who gets which item, and how far the source may run ahead. No I/O.

With `equal`, items are dealt in whole rounds, one to each rank, and a last short one is dropped.
Otherwise they wait in one queue, and a rank takes one only when it wants it. So a rank that leaves
early takes nothing with it.
"""

from collections import deque
from typing import Any


class Deal:
    def __init__(self, tickets: dict[int, object], prefetch: int, *, equal: bool) -> None:
        self.tickets = dict(tickets)  # of the ranks that have not left
        self.is_over = False  # no more will be put
        self._size = len(tickets)
        self._prefetch = prefetch
        self._equal = equal
        self._round: list[Any] = []
        self._common: deque[Any] = deque()
        self._queues = {rank: deque() if equal else self._common for rank in tickets}
        self._held = dict.fromkeys(tickets, 0)  # sent to each, and not known to have been used

    @property
    def dropped(self) -> int:
        return len(self._round)

    def room(self) -> int:
        """How many items to draw now (G7). Waiting until half is free saves trips to a thread."""
        if not self.tickets:
            return 0
        if self._equal:
            ahead = max(len(self._queues[rank]) + self._held[rank] for rank in self.tickets)
            return (self._prefetch - ahead) * self._size - len(self._round)
        most = self._prefetch * len(self.tickets)
        return most - len(self._common) if len(self._common) <= most // 2 else 0

    def put(self, item: Any) -> None:
        if not self._equal:
            return self._common.append(item)
        self._round.append(item)
        if len(self._round) == self._size:
            for rank in self.tickets:
                self._queues[rank].append(self._round[rank])
            self._round = []

    def note_held(self, rank: int, count: int) -> None:
        self._held[rank] = count

    def take(self, rank: int) -> list[Any]:
        queue = self._queues[rank]
        items = [queue.popleft() for _ in range(len(queue) if self._equal else bool(queue))]
        self._held[rank] += len(items)
        return items

    def leave(self, rank: int) -> None:
        del self.tickets[rank]
        if self._equal or not self.tickets:
            self._queues[rank].clear()

    def abandon(self) -> None:
        self.is_over = True
        for queue in self._queues.values():
            queue.clear()
