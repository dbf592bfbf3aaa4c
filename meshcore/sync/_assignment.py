"""One epoch of a split: who gets which item, and how far the source may run ahead. No I/O.

With `equal`, items are dealt in whole rounds, one to each rank, and a last short one is dropped.

Otherwise they wait in one queue, and a rank takes from that only when it has nothing left. A quick
rank takes several, and all but the first of those are *spares*.
- What a rank has not used goes back to the front of the queue when it leaves or is recalled.
- Nobody is told of the end while another has spares, since those may yet come back.
- A rank takes well under its share of the queue. So ranks that go in step, as they do when they
  average gradients, have used their spares before any finds the queue empty and has to wait.
"""

import itertools
from collections import deque
from typing import Any


class Alone:
    """An item that shares no message with others from the common queue."""


class Assignment:
    def __init__(self, tickets: dict[int, object], prefetch: int, *, equal: bool) -> None:
        self.tickets = dict(tickets)  # of the ranks that have not left
        self.is_over = False  # no more will be put
        self.spares: dict[int, int] = {}  # how many, for each rank that may still have some
        self._size = len(tickets)
        self._windows = dict.fromkeys(tickets, prefetch)
        self.is_equal = equal
        self._round: list[Any] = []
        self._common: deque[Any] = deque()
        self._queues = {rank: deque() if equal else self._common for rank in tickets}
        self._taken = dict.fromkeys(tickets, 0)  # from the common queue, and not given back
        self._last_take: dict[int, list[Any]] = {}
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
        drawn = len(self._common) + sum(self.spares.values())
        return most - drawn if len(self._common) <= most // 2 else 0

    def laggards(self) -> list[int]:
        """The ranks that must use some of what they have before there is more for the others."""
        if not self.is_equal:
            return sorted(self.spares)
        return [rank for rank in self.tickets if self._room_at(rank) <= 0]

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
        return not self.is_over or bool(self._queues[rank] or self.spares)

    def take(self, rank: int, most: int) -> list[Any]:
        """`most` is for the common queue."""
        queue = self._queues[rank]
        if not queue or rank not in self.tickets:  # a pull can be woken just as its rank leaves
            return []
        items = [queue.popleft() for _ in range(len(queue) if self.is_equal else self._share(most))]
        self._held[rank] += len(items)
        if not self.is_equal:
            self._taken[rank] += len(items)
            self._last_take[rank] = items
            if len(items) > 1:
                self.spares[rank] = len(items) - 1
        return items

    def _share(self, most: int) -> int:
        ahead = itertools.islice(
            self._common, min(most, len(self._common) // 2 // len(self.tickets))
        )
        return len(list(itertools.takewhile(lambda item: not isinstance(item, Alone), ahead))) or 1

    def take_back(self, rank: int, used: int) -> bool:
        """It has used that many in all. The rest go back: true if that is all of its last take."""
        self.spares.pop(rank, None)
        items = self._last_take.pop(rank, [])
        used_before = self._taken[rank] - len(items)
        unused, self._taken[rank] = items[max(used - used_before, 0) :], used
        self._common.extendleft(reversed(unused))
        return 0 < len(unused) == len(items)

    def leave(self, rank: int) -> None:
        del self.tickets[rank]
        self.spares.pop(rank, None)
        if self.is_equal or not self.tickets:
            self._queues[rank].clear()

    def abandon(self) -> None:
        self.is_over = True
        self.spares.clear()
        self._last_take.clear()
        for queue in self._queues.values():
            queue.clear()
