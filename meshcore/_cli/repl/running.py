"""Running statements, and interrupting them."""

import ast
import asyncio
import contextvars
import inspect
import itertools
import linecache
import pdb
import sys
import traceback
from types import FrameType
from typing import Any

import anyio
import trio

from meshcore._actors.model.context import actor_name
from meshcore._agent.introspection.stacks import is_runtime, thread_frames
from meshcore._base.errors import lone
from meshcore._base.loop import caller_frame, is_cancelled, native, threadsafe_scheduler

_FILE = "<stdin "
_in_statement = contextvars.ContextVar("meshcore_in_statement", default=False)


class Interpreter:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._numbers = itertools.count(1)
        self._scope: anyio.CancelScope | None = None
        self._call_soon = threadsafe_scheduler()
        self._is_interrupted = False
        self._loop = native()
        self._task = self._loop.current_task()

    async def run(self, source: str) -> None:
        """Only `SystemExit` and a cancellation from outside get out."""
        name = f"{_FILE}{next(self._numbers)}>"
        linecache.cache[name] = (len(source), None, f"{source}\n".splitlines(True), name)
        token, self._is_interrupted = _in_statement.set(True), False
        try:
            with anyio.CancelScope() as self._scope:
                code = _compile(source, name)
                result = eval(code, self._namespace)
                if code.co_flags & inspect.CO_COROUTINE:
                    await result
            if self._scope.cancelled_caught:
                raise KeyboardInterrupt
        except BaseException as raised:
            if isinstance(error := lone(raised), SystemExit):
                raise error from None
            if isinstance(error, anyio.get_cancelled_exc_class()):
                if is_cancelled():
                    raise error from None
                error = KeyboardInterrupt() if self._is_interrupted else error
            show_error(error)
        finally:
            self._scope = None
            if isinstance(getattr(sys.gettrace(), "__self__", None), pdb.Pdb):
                sys.settrace(None)
            _in_statement.reset(token)

    def on_sigint(self, _: int, frame: FrameType | None) -> None:
        """Cancel the statement. Its own code may never reach an `await`, so break into that."""
        if (scope := self._scope) is None:
            return
        self._is_interrupted = True
        self._call_soon(scope.cancel)
        is_trio = self._loop.name == "trio"
        if _in_statement.get() and not (is_trio and trio.lowlevel.currently_ki_protected()):
            files = [each.f_code.co_filename for each in thread_frames(frame)]
            typed = [at for at, file in enumerate(files) if file.startswith(_FILE)]
            if typed and not any(map(is_runtime, files[typed[-1] :])) and not _is_in_an_actor():
                # One that leaves another of asyncio's tasks would end the loop.
                is_safe = is_trio or self._loop.current_task() is self._task
                raise KeyboardInterrupt if is_safe else asyncio.CancelledError


def set_trace() -> None:
    """For `breakpoint()` in this process. pdb must not take Ctrl-C over, or step into the loop."""
    ours = ["meshcore.*", "trio.*", "anyio.*", "asyncio.*", "outcome.*"]
    pdb.Pdb(skip=ours, nosigint=True).set_trace(caller_frame())


def _is_in_an_actor() -> bool:
    return actor_name(contextvars.copy_context()) is not None


def _compile(source: str, name: str) -> Any:
    """As Python's prompt does, which shows the value of each expression."""
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    tree = compile(source, name, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True)
    return compile(ast.Interactive(tree.body), name, "single", flags, dont_inherit=True)


def show_error(error: BaseException) -> None:
    sys.stdout.flush()
    if isinstance(error, KeyboardInterrupt):
        print("KeyboardInterrupt", file=sys.stderr)
        return
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    report = traceback.TracebackException.from_exception(error)
    pending = [report]
    for each in pending:
        each.stack[:] = [frame for frame in each.stack if not is_runtime(frame.filename)]
        pending += filter(None, [each.__cause__, each.__context__, *(each.exceptions or ())])
    print("".join(report.format()), end="", file=sys.stderr)
