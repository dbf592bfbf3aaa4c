"""`Results`: the outcomes of a map's items, put in order and given to its reader.

- Each index is given once, as a result or as an error.
- An error comes after the outcomes of all the items before it, even if results are not in order.
"""

import heapq
import math
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, cast

import anyio

from meshcore import (
    ActorDied,
    SerializationError,
    TransferError,
    UsageError,
    blocking,  # noqa: F401 - a base class names it
)
from meshcore._base.blocking import NOT_READY, Handle, LoopToken
from meshcore._base.loop import Notifier
from meshcore._base.waits import Waiting
from meshcore._lowlevel import Sealer

T = TypeVar("T")

_STRIDE = 32  # a reader that finds its results ready lets other tasks run once in this many
_PAUSE = 200e-6  # or after this long


class Sorter:
    """It takes outcomes in any order. Each is a sealed result, or an exception."""

    def __init__(self, sealer: Sealer, *, ordered: bool) -> None:
        self.due: deque[tuple[int, object]] = deque()
        self.added = 0
        self.is_closed = False
        self.given = 0
        self.wake_at = 0  # the reader calls `on_room` once it has been given that many
        self.ending: BaseException | None = None  # for after `due`
        self.changed = Notifier()
        self.sealer = sealer
        self._ordered = ordered
        self._expected: OrderedDict[int, None] = OrderedDict()
        self._early: list[tuple[int, object]] = []  # a heap
        self._bytes_added = self._bytes_given = 0  # each has only one writer

    @property
    def size(self) -> int:
        """Of the results that it holds."""
        return self._bytes_added - self._bytes_given

    def expect(self, index: int) -> None:
        """For each index in turn, before it is added."""
        self._expected[index] = None

    def add(self, index: int, outcome: object) -> None:
        expected, early = self._expected, self._early
        del expected[index]
        self.added += 1
        if not (is_error := isinstance(outcome, Exception)):
            self._bytes_added += self.sealer.size_of(outcome)
        if self._ordered or is_error:
            heapq.heappush(early, (index, outcome))
        else:
            self.due.append((index, outcome))
        while early and early[0][0] < next(iter(expected), math.inf):
            self.due.append(heapq.heappop(early))

    def give(self) -> tuple[int, object]:
        index, outcome = self.due.popleft()
        self.given += 1
        if not isinstance(outcome, Exception):
            self._bytes_given += self.sealer.size_of(outcome)
        return index, outcome

    def close(self) -> None:
        self.is_closed = True
        self.due.clear()
        self._early.clear()
        self.ending = UsageError("results are read inside the `with` or `async with` of their map")
        self.changed.notify()


class Results(Handle["blocking.Results[T]"], Generic[T]):
    """What `map` gives: an async iterator, or in a plain `with` a plain one.

    An item that has failed raises its error, which names its index. The next read goes on with the
    item after it. Cancelling a read loses nothing.

    Attributes:
        index: That of the item whose result, or error, was the last to be given.
    """

    index: int

    def __init__(
        self,
        sorter: Sorter,
        loop: LoopToken,
        on_room: Callable[[], object],
        describe_wait: Callable[[], Waiting | None],
    ) -> None:
        self.index = -1
        self._sorter = sorter
        self._token = loop
        self._on_room = on_room
        self._describe_wait = describe_wait
        self._clock = sorter.sealer.platform.clock
        self._turn_due = 0.0
        self._has_failed = False  # as a whole
        self._lock = threading.Lock()  # several threads may read, and the loop too

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        sorter = self._sorter
        if not sorter.due or sorter.given % _STRIDE == 0 or self._clock() > self._turn_due:
            await anyio.lowlevel.checkpoint()
            self._turn_due = self._clock() + _PAUSE
        while (value := self._next_nowait()) is NOT_READY:
            if (ending := sorter.ending) is not None:
                if not isinstance(ending, StopAsyncIteration):
                    self.index, self._has_failed = sorter.added, True
                if not sorter.is_closed:
                    sorter.ending = StopAsyncIteration()
                raise ending
            await sorter.changed.wait()
        return cast(T, value)

    def _next_nowait(self) -> Any:
        """Any thread may call it, which spares a blocking reader a trip to the loop."""
        sorter = self._sorter
        with self._lock:
            if not sorter.due:
                return NOT_READY
            index, outcome = sorter.give()
            self.index = index
            if sorter.given == sorter.wake_at:
                sorter.sealer.call_soon(self._on_room)
            try:
                if not isinstance(outcome, Exception):
                    return sorter.sealer.open(outcome, "its result")
            except SerializationError as error:
                outcome = error
        raise _naming(index, outcome)


def goes_on(iterator: object) -> bool:
    """Whether it is a map, and what it has just raised was the error of one item."""
    return isinstance(iterator, Results) and not iterator._has_failed


def _naming(index: int, error: Exception) -> Exception:
    if isinstance(error, StopIteration | StopAsyncIteration):  # which would pass for the end
        cause, error = error, RuntimeError(f"the handler raised {type(error).__name__}")
        error.__cause__ = cause
    if type(error) in (ActorDied, SerializationError, TransferError):
        error.args = (f"item {index} of the map: {error}",)
    else:
        vars(error)["__notes__"] = [
            *getattr(error, "__notes__", ()),
            f"This is item {index} of the map.",
        ]
    return error
