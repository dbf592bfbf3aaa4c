"""The tasks of an event loop, and where each is suspended.

- Any thread may look. A task that moves on meanwhile gives a stack that is stale, but no error.
"""

import contextvars
import functools
import gc
import inspect
import sys
from collections.abc import Collection, Iterable, Iterator
from types import AsyncGeneratorType, CodeType, CoroutineType, FrameType, GeneratorType
from typing import Any

import msgspec

from meshcore._base.loop import native


class TaskView(msgspec.Struct, frozen=True, gc=False):
    task: Any
    coroutine: Any
    context: contextvars.Context

    @property
    def is_running(self) -> bool:
        return getattr(self.coroutine, "cr_running", False)

    @property
    def frames(self) -> list[FrameType]:
        """Outermost first."""
        return [] if self.is_running else _frames(self.coroutine)

    def awaited(self, frames: Iterable[FrameType]) -> list[object]:
        """Among these are the tasks whose end it waits for. `frames` are its innermost.

        Neither loop has a public way to ask, so this looks where their functions keep them.
        """
        found = [getattr(self.task, "_fut_waiter", None)]
        for frame in frames:
            if holder := _HOLDERS.get(frame.f_code.co_qualname):
                variable, *attributes = holder
                held = functools.reduce(_attribute, attributes, frame.f_locals.get(variable))
                found += held if isinstance(held, Collection) else [held]
        for future in found:
            found += getattr(future, "_children", ())  # of a gather
            found += _shielded_by(future)
        return found


# For each function that waits for tasks: the variable that has them, and any attributes of that.
_HOLDERS = {
    "Nursery._nested_child_finished": ("self", "child_tasks"),
    "TaskGroup.__aexit__": ("self", "_tasks"),  # asyncio's, and anyio's
    "_wait": ("fs",),
    "wait_for": ("fut",),  # which makes no task from Python 3.12 on
}


def _shielded_by(future: object) -> list[object]:
    """What `asyncio.shield` was given, which only the closure of a callback refers to."""
    return [
        inspect.getclosurevars(callback).nonlocals["inner"]
        for callback, _ in getattr(future, "_callbacks", None) or ()
        if getattr(callback, "__qualname__", "") == "shield.<locals>._outer_done_callback"
    ]


def _attribute(holder: object, name: str) -> object:
    return getattr(holder, name, None)


class Tasks:
    """Those of the loop on which this was made."""

    def __init__(self) -> None:
        self._is_trio = native().name == "trio"
        loop = sys.modules[native().name]
        self._root = loop.lowlevel.current_root_task() if self._is_trio else loop.get_running_loop()

    def __iter__(self) -> Iterator[TaskView]:
        return self._of_trio() if self._is_trio else self._of_asyncio()

    def _of_trio(self) -> Iterator[TaskView]:
        tasks = [self._root]
        for task in tasks:
            tasks += [child for nursery in task.child_nurseries for child in nursery.child_tasks]
            yield TaskView(task, task.coro, task.context)

    def _of_asyncio(self) -> Iterator[TaskView]:
        for task in sys.modules["asyncio"].all_tasks(self._root):
            # Task.get_context came with Python 3.12.
            held = gc.get_referents(task) if sys.version_info < (3, 12) else [task.get_context()]
            contexts = (each for each in held if isinstance(each, contextvars.Context))
            yield TaskView(task, task.get_coro(), next(contexts, contextvars.Context()))


class _LazyFrame:
    """Python keeps a frame object once it is asked for one, and many would start a collection."""

    __slots__ = ("_awaited", "_name", "f_code")

    def __init__(self, awaited: Any, code: CodeType, name: str) -> None:
        self.f_code = code
        self._awaited = awaited
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(getattr(self._awaited, self._name), attribute)


def _frames(awaited: Any) -> list[FrameType]:
    frames: list[Any] = []
    while awaited is not None:
        if isinstance(awaited, CoroutineType) and awaited.cr_suspended:
            frames.append(_LazyFrame(awaited, awaited.cr_code, "cr_frame"))
            awaited = awaited.cr_await
        elif isinstance(awaited, AsyncGeneratorType) and awaited.ag_frame:
            frames.append(awaited.ag_frame)
            awaited = awaited.ag_await
        elif isinstance(awaited, GeneratorType) and awaited.gi_suspended:
            frames.append(_LazyFrame(awaited, awaited.gi_code, "gi_frame"))
            awaited = awaited.gi_yieldfrom
        elif type(awaited).__name__ in _WRAPPERS:  # they have no attribute for what they step
            awaited = gc.get_referents(awaited)[0]
        else:
            break
    return frames


_WRAPPERS = {
    "async_generator_asend",
    "async_generator_athrow",
    "anext_awaitable",
    "coroutine_wrapper",
}
