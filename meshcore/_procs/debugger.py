"""`breakpoint()` in a worker: pdb, on its owner's terminal.

pdb blocks the thread that it is on, which may be the loop's. So it reaches the owner through a node
of its own, on a portal.
"""

import contextlib
import io
import pdb
import threading
from collections.abc import AsyncIterator
from types import FrameType
from typing import Any

import attrs

from meshcore._actors.core import open_hidden_node
from meshcore._actors.model.context import actor_var
from meshcore._actors.portals.standalone import Portal
from meshcore._agent.introspection.stacks import is_users, thread_frames
from meshcore._agent.messages import Boot
from meshcore._base.errors import ActorDied
from meshcore._procs.console import RemoteConsole

_current = threading.local()


def set_trace(boot: Boot, backend: Any, frame: FrameType, header: str | None) -> None:
    if earlier := getattr(_current, "debugger", None):  # it has stepped onto another breakpoint
        debugger = earlier
    else:
        actor = actor_var.get()
        who = actor.cell.description if actor else f"worker {boot.rank}"
        debugger = _Debugger(_Line(boot, backend, who), frame)
    if header is not None:
        debugger.message(header)
    debugger.set_trace(frame)


class _Line(io.TextIOBase):
    """pdb's stdin and stdout. It has the terminal from its first `readline` until `hang_up`."""

    def __init__(self, boot: Boot, backend: Any, who: str) -> None:
        self._boot = boot
        self._backend = backend
        self._who = who
        self._output = ""
        self._portal: Portal | None = None

    def write(self, text: str) -> int:
        self._output += text
        return len(text)

    def readline(self, size: int | None = -1, /) -> str:  # type: ignore[override]
        output, newline, prompt = self._output.rpartition("\n")
        self._output, line = "", None
        with contextlib.suppress(ActorDied):
            if self._portal is None:
                self._portal = Portal(backend=self._backend)
                self._console = self._portal.enter(self._call_up())
            line = self._portal.run(self._console.converse, output + newline, prompt)
        if line is None:  # a batch job, say, should not fail over a breakpoint
            self._output = "\npdb's input has ended, so the handler goes on\n"
            return "continue\n"
        return f"{line}\n"

    def hang_up(self) -> None:
        if self._portal is not None:
            portal, self._portal = self._portal, None
            with portal, contextlib.suppress(ActorDied, AttributeError):
                portal.run(self._console.converse, self._output, None)
        self._output = ""

    @contextlib.asynccontextmanager
    async def _call_up(self) -> AsyncIterator[RemoteConsole]:
        boot = self._boot
        async with open_hidden_node(boot.keyring, attrs.evolve(boot.config, trace=None)) as node:
            console = RemoteConsole(node.runtime.client, boot.owner)
            async with console.turn(self._who) as granted:
                await anext(granted)
                yield console


class _Debugger(pdb.Pdb):
    """It keeps the terminal while it steps, which ends with the handler at the latest."""

    def __init__(self, line: _Line, frame: FrameType) -> None:
        super().__init__(stdin=line, stdout=line, nosigint=True)  # type: ignore[arg-type]
        self._line = line
        self._is_leaving = False
        self._runtime = _caller_of_handler(frame)
        _current.debugger = self

    def stop_here(self, frame: FrameType) -> bool:
        return is_users(frame.f_code.co_filename) and super().stop_here(frame)

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        if frame is self._runtime and event in ("line", "exception"):  # not on each `await`
            self.set_continue()
            return self._leave()
        return super().trace_dispatch(frame, event, arg)

    def set_continue(self) -> None:
        self._is_leaving = True
        super().set_continue()

    def set_quit(self) -> None:
        self._is_leaving = True
        super().set_quit()

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        self._is_leaving = False
        try:
            super().interaction(frame, traceback)
        except BaseException:
            self._is_leaving = True
            raise
        finally:
            if self._is_leaving:
                self._leave()

    def get_stack(self, f: FrameType | None, t: Any) -> tuple[list[tuple[FrameType, int]], int]:
        stack, index = super().get_stack(f, t)
        frames = [frame for frame, _ in stack]
        start = frames.index(self._runtime) + 1 if self._runtime in frames[:index] else 0
        return stack[start:], index - start

    def _leave(self) -> None:
        _current.debugger = None
        self._line.hang_up()


def _caller_of_handler(frame: FrameType) -> FrameType | None:
    users = (each for each in thread_frames(frame) if is_users(each.f_code.co_filename))
    return next(users, frame).f_back
