"""One epoch of a split: who gets which item, and how far the source may run ahead. No I/O.

With `equal`, items are dealt in whole rounds, one to each rank, and a last short one is dropped.
Otherwise they wait in one queue, and a rank takes one only when it wants it. So a rank that leaves
early takes nothing with it.
"""

from collections import deque
from typing import Any


class Assignment:
    def __init__(self, tickets: dict[int, object], prefetch: int, *, equal: bool) -> None:
        self.tickets = dict(tickets)  # of the ranks that have not left
        self.is_over = False  # no more will be put
        self._size = len(tickets)
        self._windows = dict.fromkeys(tickets, prefetch)
        self.is_equal = equal
        self._round: list[Any] = []
        self._common: deque[Any] = deque()
        self._queues = {rank: deque() if equal else self._common for rank in tickets}
        self._last: dict[int, tuple[int, Any]] = {}  # how many each has taken, and the latest
        self._held = dict.fromkeys(tickets, 0)  # sent to each, and not known to have been used

    @property
    def dropped(self) -> int:
        return len(self._round)

    def room(self) -> int:
        """How many items to draw now (G7). Waiting until half is free saves trips to a thread."""
        if not self.tickets:
            return 0
        if self.is_equal:
            return min(map(self._room_at, self.tickets)) * self._size - len(self._round)
        most = sum(self._windows[rank] for rank in self.tickets)
        return most - len(self._common) if len(self._common) <= most // 2 else 0

    def laggards(self) -> list[int]:
        """The ranks that must use some of what they have before more is drawn."""
        return [rank for rank in self.tickets if self.is_equal and self._room_at(rank) <= 0]

    def _room_at(self, rank: int) -> int:
        return self._windows[rank] - self._held[rank] - len(self._queues[rank])

    def put(self, item: Any) -> None:
        if not self.is_equal:
            return self._common.append(item)
        self._round.append(item)
        if len(self._round) == self._size:
            for rank in self.tickets:
                self._queues[rank].append(self._round[rank])
            self._round = []

    def note(self, rank: int, held: int, window: int) -> None:
        """It has `held` items that it has not used, and wants up to `window` drawn for it."""
        self._held[rank], self._windows[rank] = held, window

    def has_more_for(self, rank: int) -> bool:
        return not self.is_over or bool(self._queues[rank])

    def take(self, rank: int) -> list[Any]:
        queue = self._queues[rank]
        items = [queue.popleft() for _ in range(len(queue) if self.is_equal else bool(queue))]
        self._held[rank] += len(items)
        if items and not self.is_equal:
            self._last[rank] = self._last.get(rank, (0,))[0] + 1, items[0]
        return items

    def take_back(self, rank: int, used: int) -> bool:
        """It is leaving, perhaps without the item of a wait that was cancelled."""
        taken, item = self._last.pop(rank, (0, None))
        if taken > used:
            self._common.appendleft(item)
        return taken > used

    def leave(self, rank: int) -> None:
        del self.tickets[rank]
        if self.is_equal or not self.tickets:
            self._queues[rank].clear()

    def abandon(self) -> None:
        self.is_over = True
        self._last.clear()
        for queue in self._queues.values():
            queue.clear()
