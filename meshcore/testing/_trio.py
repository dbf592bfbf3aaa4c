"""Everything private to trio that the simulator uses. A canary test fails if any of it moves."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import trio
import trio._core._run
import trio.testing


@contextlib.contextmanager
def seeded_scheduling(seed: int) -> Iterator[None]:
    """trio shuffles each batch of runnable tasks. Make it do so the same way each time."""
    run: Any = trio._core._run
    flag, state = run._ALLOW_DETERMINISTIC_SCHEDULING, run._r.getstate()
    run._ALLOW_DETERMINISTIC_SCHEDULING = True
    run._r.seed(seed)
    try:
        yield
    finally:
        run._ALLOW_DETERMINISTIC_SCHEDULING = flag
        run._r.setstate(state)


def deadline_of(task: trio.lowlevel.Task) -> float:
    """`trio.current_effective_deadline()`, for another task."""
    return task._cancel_status.effective_deadline()


def abandon_run(clock: trio.testing.MockClock, error: Exception) -> None:
    """End a run whose tasks ignore cancellation. It raises `TrioInternalError` from `error`."""

    def explode(deadline: float) -> NoReturn:
        raise error

    clock.deadline_to_sleep_time = explode  # type: ignore[method-assign]
