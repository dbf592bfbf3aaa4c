"""A terminal with prompt_toolkit's editing, history and completion.

- prompt_toolkit needs asyncio, so it has a loop on a thread of its own, whichever the session has.
- At a prompt, Ctrl-C is a key like any other. It is a signal only while a statement runs.
"""

import contextlib
import os
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

import anyio
from anyio.abc import TaskStatus
from anyio.from_thread import BlockingPortal, start_blocking_portal
from prompt_toolkit import PromptSession

from meshcore._base.loop import threadsafe_scheduler
from meshcore._cli.repl.prompts import statement_prompt
from meshcore._cli.repl.screen import Screen
from meshcore._procs.console import Terminal


class _Interrupted(Exception):
    """asyncio would end its loop for a `KeyboardInterrupt`."""


class Editor(Terminal):
    def __init__(self, portal: BlockingPortal, screen: Screen, namespace: dict[str, Any]) -> None:
        super().__init__()
        self.hint = "; press Enter to go there"
        self._portal = portal
        self._screen = screen
        self._typed: dict[PromptSession[str], str] = {}  # at a prompt that was cancelled
        with screen.current():
            self._statements, self._lines = statement_prompt(namespace), PromptSession[str]()
        self._statements.interrupt_exception = self._lines.interrupt_exception = _Interrupted

    async def read(self, prompt: str) -> str | None:
        with contextlib.suppress(_Interrupted):
            return await self._ask(self._lines, prompt)
        return None

    async def read_statement(self) -> str | None:
        """`None` at the end of the input. If this is cancelled, the next has what was typed."""
        try:
            text = await self._ask(self._statements, ">>> ")
            return text and textwrap.dedent(text)
        except _Interrupted:
            print("KeyboardInterrupt", file=sys.stderr)
            return ""

    async def _ask(self, session: PromptSession[str], prompt: str) -> str | None:
        """However this ends, the prompt has gone, and the terminal is as it was."""

        async def ask(task_status: TaskStatus[anyio.CancelScope]) -> str | None:
            with contextlib.suppress(EOFError), anyio.CancelScope() as scope:
                task_status.started(scope)
                return await self._screen.prompt(session, prompt, self._typed.pop(session, ""))
            if scope.cancelled_caught:
                self._typed[session] = session.default_buffer.text
            return None

        over, call_soon = anyio.Event(), threadsafe_scheduler()
        sys.stdout.flush()
        with self._screen.redirected():
            asking, scope = self._portal.start_task(ask)
            asking.add_done_callback(lambda _: call_soon(over.set))
            try:
                await over.wait()
            finally:
                self._portal.call(scope.cancel)
                asking.exception()
                self._portal.call(self._screen.show)
        return asking.result()


@contextlib.contextmanager
def open_terminal(namespace: dict[str, Any]) -> Iterator[Terminal]:
    terminal = next(filter(os.isatty, (1, 2)), None)
    if terminal is None or not os.isatty(0):
        yield Terminal()
        return
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open(os.dup(terminal), "w", encoding=sys.stdout.encoding))
        for end in (pipe := os.pipe()):
            stack.callback(os.close, end)
        screen, portal = Screen(file, *pipe), stack.enter_context(start_blocking_portal("asyncio"))
        stack.callback(portal.start_task_soon(screen.run).cancel)
        stack.enter_context(screen.holding_streams())
        yield Editor(portal, screen, namespace)
