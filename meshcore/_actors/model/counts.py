"""The numbers that a node keeps about calls, for `procs.statistics()` and for metrics.

Each belongs to a *scope*, which is the id of the leader of the block that it is about.
- A `Tally` is all that a call touches, and only to add to a list. Any thread may collect those.
- What is collected is `Rows`, which add up. So agents can merge them on their way to the owner.
"""

import itertools
import threading
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Final, TypeAlias

from meshcore._base.loop import Notifier

# In seconds: the upper bound of each bucket but the last.
BOUNDS: Final = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)

CLIENT: Final = "client"  # these two have an endpoint for their label, and a place in a tally
SERVER: Final = "server"
BYTES: Final = "bytes"  # this has a path
RESTARTS: Final = "restarts"
RETURNS: Final = "returns"

SECONDS: Final = len(BOUNDS) + 1  # places, which come after those of the buckets
ERRORS: Final = SECONDS + 1

Key: TypeAlias = tuple[str, str, int]  # a kind, a label and a place
Rows: TypeAlias = Mapping[tuple[str, Key], float]  # by scope too


class Sums(defaultdict[Key, float]):
    """A subclass, so that it can be referred to weakly."""


class Tally:
    """Of one endpoint, on one side. Add to a list, and then `note_change` unless it `is_listed`."""

    __slots__ = ("errors", "is_listed", "name", "seconds")

    def __init__(self, scope: str, side: str, endpoint: str) -> None:
        self.name = scope, side, endpoint
        self.seconds: list[float] = []  # one for each call
        self.errors: list[None] = []
        self.is_listed = False

    def take(self) -> Rows:
        self.is_listed = False  # first, so that what is added meanwhile lists it again
        (scope, side, endpoint), errors, seconds = (
            self.name,
            self.errors[:],
            sorted(self.seconds[:]),
        )
        del self.errors[: len(errors)], self.seconds[: len(seconds)]
        within = [0, *(bisect_right(seconds, bound) for bound in BOUNDS), len(seconds)]
        values = [*(b - a for a, b in itertools.pairwise(within)), sum(seconds), len(errors)]
        return {(scope, (side, endpoint, at)): value for at, value in enumerate(values) if value}


class Counts:
    def __init__(self, clock: Callable[[], float], *, passes_on: bool) -> None:
        """A worker's are passed on to its owner."""
        self.clock = clock
        self.has_news = False
        self.changed = Notifier()
        self.on_collect: Callable[[], Rows] = dict  # for numbers that are kept elsewhere
        self._lock = threading.Lock()
        self._changed: list[Tally] = []
        self._total = Sums(float)
        self._by_scope = weakref.WeakValueDictionary[str, Sums]()
        self._unsent = defaultdict[tuple[str, Key], float](float) if passes_on else None

    def keep(self, scope: str) -> Sums:
        """That scope's are kept apart for as long as this is. Give it to `read`."""
        return self._by_scope.setdefault(scope, Sums(float))

    def read(self, kept: Sums | None = None) -> dict[Key, float]:
        """Those of one scope, or of all. Any thread may ask."""
        with self._lock:
            self._collect()
            return dict(self._total if kept is None else kept)

    def note_change(self, tally: Tally | None = None) -> None:
        if tally is not None:
            tally.is_listed = True
            self._changed.append(tally)
        self.has_news = True
        self.changed.notify()

    def count(self, scope: str, kind: str) -> None:
        self.merge({(scope, (kind, "", 0)): 1})

    def merge(self, rows: Rows) -> None:
        with self._lock:
            self._merge(rows)
        self.note_change()

    def take_news(self) -> Rows:
        """What is yet to be passed on."""
        self.has_news = False
        with self._lock:
            self._collect()
            rows = {} if self._unsent is None else dict(self._unsent)
            if self._unsent:
                self._unsent.clear()
        return rows

    def _collect(self) -> None:
        self._merge(self.on_collect())
        for _ in range(len(self._changed)):
            self._merge(self._changed.pop().take())

    def _merge(self, rows: Rows) -> None:
        for (scope, key), value in rows.items():
            for counter in (self._total, self._by_scope.get(scope)):
                if counter is not None:
                    counter[key] += value
            if self._unsent is not None:
                self._unsent[scope, key] += value
