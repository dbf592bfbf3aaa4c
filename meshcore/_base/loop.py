"""The few things that meshcore needs from an event loop and that anyio does not give."""

import contextlib
import contextvars
import functools
import logging
import math
import operator
import sys
from collections.abc import Awaitable, Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple, TypeVarTuple

import anyio
import sniffio
from anyio.abc import TaskGroup

Ts = TypeVarTuple("Ts")

TASK_PREFIX = "meshcore: "

logger = logging.getLogger("meshcore")


class Native(NamedTuple):
    """A loop's own primitives, for the hot path. anyio's wrappers cost several times as much."""

    name: str
    new_event: Callable[[], Any]
    checkpoint: Callable[[], Awaitable[None]]
    checkpoint_if_cancelled: Callable[[], Awaitable[None]]
    current_task: Callable[[], object]


@functools.cache
def _native(name: str) -> Native:
    loop = sys.modules[name]  # importing the other one would slow every program's start
    if name == "trio":
        low = loop.lowlevel
        return Native(
            name, loop.Event, low.checkpoint, low.checkpoint_if_cancelled, low.current_task
        )
    checkpoint = functools.partial(loop.sleep, 0)
    if_cancelled = anyio.lowlevel.checkpoint_if_cancelled  # only anyio knows of its own scopes
    return Native(name, loop.Event, checkpoint, if_cancelled, loop.current_task)


def native() -> Native:
    return _native(sniffio.current_async_library())


class Notifier:
    """Wakes whoever waits for some state to change. Notifying nobody costs nothing.

    It remembers nothing, so wait in a loop: `while not ready: await signal.wait()`.
    """

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event: Any = None

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    def wait(self) -> Awaitable[None]:
        if self._event is None:
            self._event = native().new_event()
        return self._event.wait()  # type: ignore[no-any-return]


async def call_either(fn: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """Call a function that may be plain or async."""
    with no_stray_cancellation():
        result = fn(*args, **kwargs)
        return await result if isinstance(result, Awaitable) else result


@contextlib.contextmanager
def no_stray_cancellation() -> Iterator[None]:
    """Goes around the user's code, so that a `CancelledError` from nowhere is an error (G9).

    Under asyncio, awaiting a cancelled task raises one, which would end our task group in silence.
    So may a loop of the code's own, whichever library ours is.
    """
    try:
        yield
    except cancellations() as error:
        if isinstance(error, anyio.get_cancelled_exc_class()) and is_cancelled():
            raise
        raise stray_cancellation(error) from error


def cancellations() -> tuple[type[BaseException], ...]:
    """What each library of event loops that has been imported cancels with."""
    names = [("asyncio", "CancelledError"), ("trio", "Cancelled")]
    return tuple(filter(None, (getattr(sys.modules.get(loop), name, None) for loop, name in names)))


def stray_cancellation(cause: BaseException | None) -> RuntimeError:
    error = RuntimeError("CancelledError was raised, but nobody cancelled it")
    error.__cause__ = cause
    return error


def split_cancellation(error: BaseException) -> tuple[BaseException | None, BaseException | None]:
    """The part of `error` that is a cancellation, and the rest."""
    cancelled = cancellations()
    if isinstance(error, BaseExceptionGroup) and not isinstance(error, Exception):
        return error.split(cancelled)
    return (error, None) if isinstance(error, cancelled) else (None, error)


async def sleep_awake(seconds: float, steps: int) -> None:
    """Sleep, counting next to none of any time for which this loop was blocked or stopped (G8)."""
    for _ in range(steps):
        await anyio.sleep(seconds / steps)


def is_cancelled() -> bool:
    """Whether this task has been cancelled, by a scope around it or by asyncio itself."""
    task: Any = native().current_task()
    by_asyncio = native().name == "asyncio" and task.cancelling()
    return bool(by_asyncio) or anyio.current_effective_deadline() == -math.inf


def has_changed(before: contextvars.Context) -> bool:
    """Whether this task has set a variable since it took that copy of its context."""
    now = contextvars.copy_context()
    return len(now) != len(before) or any(map(operator.is_not, now.values(), before.values()))


def name_the_loop() -> None:
    """Let anyio work in this context even from an asyncio callback, where there is no task."""
    if native().name == "asyncio":
        sniffio.current_async_library_cvar.set("asyncio")


def threadsafe_scheduler() -> Callable[[Callable[[], object]], None]:
    """A function that any thread or finalizer may use to run a callback on this loop.

    It never blocks, and does nothing once the loop has ended.
    """
    schedule: Callable[[Callable[[], object]], object]
    if native().name == "trio":
        schedule = sys.modules["trio"].lowlevel.current_trio_token().run_sync_soon
    else:
        context = contextvars.copy_context()
        context.run(name_the_loop)
        loop = sys.modules["asyncio"].get_running_loop()
        schedule = functools.partial(loop.call_soon_threadsafe, context=context)

    def call_soon(callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):
            schedule(callback)

    return call_soon


def loop_clock() -> Callable[[], float]:
    """This loop's `current_time`, for any thread."""
    loop = sys.modules[native().name]
    clock: Callable[[], float] = (
        loop.lowlevel.current_clock().current_time
        if native().name == "trio"
        else loop.get_running_loop().time
    )
    return clock


def protect(fn: Callable[..., object]) -> None:
    """trio raises `KeyboardInterrupt` in whatever code is running, unless that is protected."""
    if trio := sys.modules.get("trio"):  # importing it would slow asyncio programs down
        trio.lowlevel.enable_ki_protection(fn)


def start_protected(group: TaskGroup, fn: Callable[[*Ts], Awaitable[object]], *args: *Ts) -> None:
    """Start a task that Ctrl-C passes over, so that it is still there for the clean-up (G1)."""
    protect(_protected)
    group.start_soon(_protected, fn, args, name=f"{TASK_PREFIX}{fn.__qualname__}")


def start_on_asyncio(fn: Callable[[*Ts], Awaitable[object]], *args: *Ts) -> Any:
    """As `start_protected`, in no group. The caller answers for the task, which this gives."""
    name = f"{TASK_PREFIX}{fn.__qualname__}"
    return sys.modules["asyncio"].create_task(_protected(fn, args), name=name)


async def _protected(fn: Callable[..., Awaitable[object]], args: tuple[object, ...]) -> None:
    await fn(*args)


def caller_frame() -> FrameType:
    """That of whatever called the function which calls this."""
    return sys._getframe(2)


def is_background(frame: FrameType) -> bool:
    """Whether it is the root of a task from `start_protected`."""
    return frame.f_code.co_name == _protected.__name__ and frame.f_globals is globals()
