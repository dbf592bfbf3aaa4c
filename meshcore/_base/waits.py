"""How a task says what it waits for. Any of meshcore's objects may have a `_describe_wait`."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from types import FrameType

import msgspec


class Awaited(msgspec.Struct, frozen=True):
    """An actor, by its node or by its rank. Actor 0 is a node's code outside any actor."""

    actor: int
    node: str | None = None
    rank: int | None = None
    request: int = 0  # of the waiter's, if it is that very message that has to be handled


class Waiting(msgspec.Struct, frozen=True):
    text: str  # reads on from the waiter's name, and begins with "waits"
    on: Sequence[Awaited] = ()
    speaks_for_caller: bool = False  # a library's handler says it, of whoever called that


class Labelled:
    """For a wait that no object of its own stands for."""

    def __init__(self, waiting: Waiting | Callable[[], Waiting]) -> None:
        self._describe_wait = waiting if callable(waiting) else lambda: waiting

    async def wait(self, awaitable: Awaitable[object]) -> None:
        await awaitable


def find_wait(frames: Iterable[FrameType]) -> Waiting | None:
    """What the first of these suspended frames that can say so waits for."""
    for frame in frames:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and frame.f_globals.get("__name__", "").startswith("meshcore."):
            describe = getattr(frame.f_locals.get("self"), "_describe_wait", None)
            if waiting := describe and describe():
                return waiting  # type: ignore[no-any-return]
    return None


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3", or "ranks 0 to 2, 5"."""
    runs: list[list[int]] = []
    for rank in (ordered := sorted(set(ranks))):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    names = [
        str(first) if first == last else f"{first}{', ' if last == first + 1 else ' to '}{last}"
        for first, last in runs[:8]
    ]
    more = sum(last - first + 1 for first, last in runs[8:])
    return f"rank{'s' * (len(ordered) != 1)} {', '.join(names)}{f' and {more} more' * bool(more)}"
