"""Everything private to trio that the simulator uses. A canary test fails if any of it moves."""

import contextlib
from collections.abc import Iterator
from typing import NoReturn
from unittest import mock

import trio
import trio.testing
from trio._core import _run


@contextlib.contextmanager
def seeded_scheduling(seed: int) -> Iterator[None]:
    """trio shuffles each batch of runnable tasks. Make it do so the same way each time."""
    shuffler = _run._r
    state = shuffler.getstate()
    shuffler.seed(seed)
    try:
        with mock.patch.object(_run, "_ALLOW_DETERMINISTIC_SCHEDULING", True):
            yield
    finally:
        shuffler.setstate(state)


def deadline_of(task: trio.lowlevel.Task) -> float:
    """`trio.current_effective_deadline()`, for another task."""
    return task._cancel_status.effective_deadline()


def abandon_run(clock: trio.testing.MockClock, error: Exception) -> None:
    """End a run whose tasks ignore cancellation. It raises `TrioInternalError` from `error`."""

    def explode(deadline: float) -> NoReturn:
        raise error

    clock.deadline_to_sleep_time = explode  # type: ignore[method-assign]
