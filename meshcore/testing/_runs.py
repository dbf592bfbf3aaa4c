"""`simulate`: a run from a seed, and what is told of one that fails."""

import contextlib
import inspect
import io
import logging
import math
import os
import random
import re
import shlex
import sys
import traceback
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, TypeVar, TypeVarTuple

import attrs
import trio.testing

from meshcore import UsageError
from meshcore._base.config import check_number
from meshcore._base.system import require_linux
from meshcore.testing import _shrinking
from meshcore.testing._faults import Fault, FaultPlan, Faults
from meshcore.testing._simulation import run_once
from meshcore.testing._world import World

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

# Steps of tasks, and not seconds, so that a seed shrinks the same way on any machine.
_MOST_STEPS = 1_000_000
_MOST_LISTED = 20
_NEEDS_ASYNCIO = re.compile(
    r"no (running|current) event loop|received unrecognized yield|/asyncio/(locks|queues)\.py"
)
_USE_ANYIO = (
    "This program seems to use asyncio directly, but a simulation runs on trio. Use anyio, which "
    "works on both: anyio.sleep for asyncio.sleep, anyio.create_task_group for gather, TaskGroup "
    "and create_task, anyio.fail_after for timeout and wait_for, and anyio's Event, Lock and "
    "memory object streams for asyncio's Event, Lock and Queue."
)


@attrs.frozen
class Run(Generic[T]):
    """What `simulate` gives.

    Attributes:
        result: What `main` returned, or `None` if it failed.
        seed: The seed that it had.
        fingerprint: Two runs have the same one if they took the very same steps.
        elapsed: How long it took, in virtual seconds.
        faults: Each `Fault` that struck, in order. If the run failed and was shrunk, these are the
            fewest that were found to make it fail. Those that the program caused are left out.
        error: What it raised, with `check=False`.
    """

    result: T
    seed: int
    fingerprint: str
    elapsed: float
    faults: tuple[Fault, ...] = attrs.field(default=(), repr=lambda it: f"<{len(it)} faults>")
    error: BaseException | None = None


def simulate(
    main: Callable[[*Ts], Awaitable[T]],
    *args: *Ts,
    seed: int | None = None,
    faults: Faults | Sequence[Fault] | None = None,
    shrink: bool = True,
    check: bool = True,
) -> Run[T]:
    """Run `main(*args)` with all its processes inside this one, on a virtual clock and network.

    The seed decides the order of tasks and threads, and when `faults` strike. Without one, it is
    `MESHCORE_SEED` or else random. `faults` is either rates, or a list such as `Run.faults`.

    Whatever `main` raises comes out, with notes that give the faults, the seed and the command that
    replays it. With `check=False` it is in `Run.error` instead. A program that can make no more
    progress raises `Stuck`.

    If a run fails after faults have struck, `main` is run again with fewer and fewer of them,
    unless `shrink` is false. The failure that is reported is that of the smallest such run.
    """
    require_linux()
    if not callable(main) or inspect.isclass(main):
        raise UsageError(f"simulate takes an async function, not {main!r}")
    is_a_list = isinstance(faults, list | tuple) and all(isinstance(it, Fault) for it in faults)
    if not (faults is None or is_a_list or isinstance(faults, Faults)):
        raise UsageError(
            f"faults must be a meshcore.testing.Faults, or a list of Fault, not {faults!r:.200}"
        )
    if seed is None:
        seed = seed_from_environment()
    seed = random.SystemRandom().getrandbits(32) if seed is None else seed
    check_number("seed", seed, 0, whole=True)

    runner = _Runner(lambda: main(*args), seed)
    run = runner.run(faults or ())
    if run.error is None:
        return run
    notes = []
    if _NEEDS_ASYNCIO.search("".join(traceback.format_exception(run.error))):
        notes.append(_USE_ANYIO)
    elif run.faults:
        run, heading = runner.shrink(run) if shrink else (run, _count(run.faults))
        notes.append(_list(heading, run.faults))
    assert run.error is not None
    for note in [*notes, _how_to_replay(seed)]:
        run.error.add_note(note)
    if check or not isinstance(run.error, Exception):
        raise run.error
    return run


class _Runner:
    def __init__(self, main: Callable[[], Awaitable[Any]], seed: int) -> None:
        self._main = main
        self._seed = seed
        self._steps = 0

    def run(self, faults: FaultPlan, most_steps: float = math.inf) -> Run[Any]:
        clock = trio.testing.MockClock(autojump_threshold=0)
        world, result, error = World(self._seed, faults, clock), None, None
        world.most_steps = most_steps
        try:
            result = run_once(self._main, world, clock)
        except BaseException as raised:  # such as pytest's own
            if BaseExceptionGroup("", [raised]).subgroup(KeyboardInterrupt):
                raised.add_note(_how_to_replay(self._seed))
                raise
            error = raised
        self._steps += world.steps
        struck = tuple(world.faults.struck)
        return Run(result, self._seed, world.fingerprint, clock.current_time(), struck, error)

    def shrink(self, first: Run[Any]) -> tuple[Run[Any], str]:
        """The smallest run that fails alike, and a sentence about its faults."""
        best, count, kind = first, _count(first.faults), _kind_of(first.error)
        most_steps = 4 * self._steps + 10_000  # with fewer faults, it may never end

        def trial(faults: Sequence[Fault]) -> Sequence[Fault] | None:
            nonlocal best
            if _kind_of((run := self.run(faults, most_steps)).error) != kind:
                return None
            return (best := run).faults

        if self._steps > _MOST_STEPS // 4:
            return first, f"{count}, and the run is too long to shrink"
        with _silence():
            again = self.run(first.faults, most_steps)
            if (again.fingerprint, _kind_of(again.error)) != (first.fingerprint, kind):
                why = "does it keep state between runs, or use a real clock or unseeded random?"
                return first, f"{count}. It was not shrunk, since it did not repeat itself ({why})"
            for _ in _shrinking.shrink(first.faults, trial):
                if self._steps > _MOST_STEPS:
                    return best, f"{count}, and it fails with {len(best.faults)} or perhaps fewer"
        return best, f"{count}, and it fails with {len(best.faults) or 'none'} of them"


def _kind_of(error: BaseException | None) -> Hashable:
    """Its type and the line that raised it. Its text may have pids and times, which vary."""
    if error is None:
        return None
    if isinstance(error, BaseExceptionGroup):
        return frozenset(map(_kind_of, error.exceptions))
    places = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return type(error), *places[-1:]


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    level, nowhere = logging.root.manager.disable, io.StringIO()
    logging.disable()
    try:
        with contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
            yield
    finally:
        logging.disable(level)


def _count(faults: Sequence[Fault]) -> str:
    return f"{len(faults)} fault{'s' * (len(faults) > 1)} struck"


def _list(heading: str, faults: Sequence[Fault]) -> str:
    lines = [f"\n  {fault}" for fault in faults[:_MOST_LISTED]]
    lines += [f"\n  and {len(faults) - _MOST_LISTED} more"] * (len(faults) > _MOST_LISTED)
    return f"{heading}{':' if faults else '.'}{''.join(lines)}"


def seed_from_environment() -> int | None:
    text = os.environ.get("MESHCORE_SEED", "").strip()
    if text and not (text.isascii() and text.isdigit()):
        raise UsageError(f"MESHCORE_SEED must be a whole number, not {text!r}")
    return int(text) if text else None


def _how_to_replay(seed: int) -> str:
    if test := os.environ.get("PYTEST_CURRENT_TEST"):
        command = f"pytest {shlex.quote(test.rpartition(' ')[0])}"
    else:
        command = shlex.join([sys.executable, *sys.orig_argv[1:]])
    return f"Simulated with seed {seed}. To replay it: MESHCORE_SEED={seed} {command}"
