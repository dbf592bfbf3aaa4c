"""A child's output, in whole lines, and the words for how it ended."""

import codecs
import signal
from collections import deque
from collections.abc import Awaitable, Callable

import anyio

from meshcore._base.loop import Notifier, start_protected
from meshcore.abc import Process, Readable

MAX_LINE = 1 << 20
_TAIL_LINES, _TAIL_WIDTH, _TAIL_BYTES = 10, 300, 32 << 10
_CRASH = "Fatal Python error: "


class MemoryPipe(Readable):
    """It holds whatever is written. Writing nothing ends it."""

    def __init__(self) -> None:
        self._pieces: deque[bytes] = deque()
        self._changed = Notifier()

    def write(self, data: bytes) -> None:
        self._pieces.append(data)
        self._changed.notify()

    def receive_nowait(self) -> bytes | None:
        return self._pieces.popleft() if self._pieces else None

    async def wait_readable(self) -> None:
        await (anyio.lowlevel.checkpoint() if self._pieces else self._changed.wait())


class LineReader:
    """Passes on whole lines only. One past `MAX_LINE` is broken, and an unfinished one ended.

    With `shows_redraws`, a line that has a carriage return in it is passed on as it comes. Nothing
    is read until `wait_for_room` returns, so the writer waits too.
    """

    def __init__(
        self,
        pipe: Readable,
        on_lines: Callable[[bytes], object],
        *,
        shows_redraws: bool = False,
        wait_for_room: Callable[[], Awaitable[object]] | None = None,
    ) -> None:
        self._shows_redraws = shows_redraws
        self._wait_for_room = wait_for_room
        self._is_redrawing = False
        self._pipe = pipe
        self._on_lines = on_lines
        self._partial = bytearray()
        self._tail = b""

    @property
    def tail(self) -> str:
        before, crash, after = self._tail.decode(errors="replace").rpartition(_CRASH)
        lines = [line for line in (crash + after).splitlines() if line.strip()]
        # A crash's traceback has the most recent call first.
        lines = lines[:_TAIL_LINES] if crash else lines[-_TAIL_LINES:]
        if crash:
            lines[:0] = before.splitlines()[-3:]
        return "\n".join(line[-_TAIL_WIDTH:] for line in lines)

    async def run(self) -> None:
        while data := await self._pipe.receive():
            self._take(data)
            if self._wait_for_room is not None:
                await self._wait_for_room()

    def finish(self) -> None:
        """Take what is left in the pipe. A grandchild may hold it open, so do not wait."""
        for _ in range(32):
            if not (data := self._pipe.receive_nowait()):
                break
            self._take(data)
        if self._partial or self._is_redrawing:
            self._take(b"\n")

    def _take(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            self._on_lines(bytes(self._partial) + lines + newline)
            self._partial.clear()
            self._is_redrawing = False
        self._partial += rest
        self._is_redrawing |= self._shows_redraws and b"\r" in rest
        if self._is_redrawing:
            _, whole = codecs.utf_8_decode(self._partial, "replace")  # not half of a character
            if whole:
                self._on_lines(bytes(self._partial[:whole]))
                del self._partial[:whole]
        if len(self._partial) >= MAX_LINE:
            self._take(b"\n")


async def watch(
    process: Process,
    stdout: LineReader,
    stderr: LineReader,
    on_stop: Callable[[], object] = lambda: None,
) -> int:
    """Pass on all of a process's output, and then give its exit code."""
    async with anyio.create_task_group() as group:
        start_protected(group, stdout.run)
        start_protected(group, stderr.run)
        code = await process.wait(on_stop)
        group.cancel_scope.cancel()
    stdout.finish()
    stderr.finish()
    return code


def describe_exit(process: Process, code: int, tail: str) -> str:
    """Reads on from the name of a process: "was killed by SIGSEGV; its last output: ..."."""
    if process.verdict:
        how = process.verdict
    elif code >= 0:
        how = f"exited with code {code}"
    else:
        names = {member.value: member.name for member in signal.Signals}
        how = f"was killed by {names.get(-code, f'signal {-code}')}"
    if not tail:
        return how
    gap = "\n    " if "\n" in tail else " "
    return f"{how}; its last output:{gap}{gap.join(tail.splitlines())}"
