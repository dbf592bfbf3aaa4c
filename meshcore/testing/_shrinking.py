"""Finding the fewest of a run's faults that still make it fail, by delta debugging."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from meshcore.testing._faults import Fault

# It runs the program with only those faults. If that fails as before, it gives those that struck.
Trial: TypeAlias = Callable[[Sequence[Fault]], Sequence[Fault] | None]


def shrink(faults: Sequence[Fault], trial: Trial) -> Iterator[None]:
    """It yields before each trial, so that the caller may stop. The last that failed is smallest.

    If it is run to its end, no one fault can be left out of that.
    """
    tried: set[tuple[Fault, ...]] = set()
    while True:
        for fewer in _subsets(faults):
            if fewer not in tried:
                tried.add(fewer)
                yield
                if (struck := trial(fewer)) is not None:
                    faults = struck
                    break
        else:
            return


def _subsets(faults: Sequence[Fault]) -> Iterator[tuple[Fault, ...]]:
    """The boldest first: none, then all but one kind, and then all but ever shorter runs."""
    if faults:
        yield ()
    for kind in dict.fromkeys(fault.kind for fault in faults):
        yield tuple(fault for fault in faults if fault.kind != kind)
    size = len(faults)
    while size > 1:
        size = (size + 1) // 2
        for start in reversed(range(0, len(faults), size)):
            yield (*faults[:start], *faults[start + size :])
