"""Writing to this process's pipes, terminals and sockets, without waiting for whoever reads them.

What fits is written at once, so it keeps its place among the program's own prints. The rest is
held in an `Outlet`, one for each destination, which then has a thread that waits for room. That
thread has the loop do the writing, between two of the program's prints. What outlasts its block
the thread writes itself, and Python's exit waits for it as for any buffered output.
"""

import atexit
import contextlib
import io
import math
import os
import select
import stat
import sys
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any

import anyio

from meshcore._base.loop import Notifier
from meshcore._base.system import register_at_fork
from meshcore._transport.platform import Platform

_TURN = 0.005  # of writing, after which the loop goes on
_FINISH_LINE = 0.02  # how long it waits in the middle of a line, lest a print of its own come there
_AFTER_CTRL_C = 0.25
_PTMX = (5, 2)  # opening it again would make another terminal

NEVER_FULL = -1  # in place of the descriptor of a file, or of what has none


class Piece(ABC):
    """Something to be written. `fd` is where it ends up, or `NEVER_FULL`."""

    feed: "Feed | None" = None

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.on_done: Callable[[Exception | None], object] = lambda error: None

    @abstractmethod
    def write_all(self) -> None:
        """It may block."""

    def write_some(self, until: float) -> bool:
        """There is room for `PIPE_BUF` bytes. Says whether it has all been written."""
        self.write_all()
        return True


class Text(Piece):
    def __init__(self, file: Any, text: str, usual_fd: int) -> None:
        super().__init__(descriptor_of(file, usual_fd))
        self._file = file
        self._text = text
        self._at = 0
        self._unsent = b""

    def write_all(self) -> None:
        print(self._text, end="", file=self._file, flush=True)

    def write_some(self, until: float) -> bool:
        self._file.flush()  # the program's own come first
        with contextlib.ExitStack() as stack:
            if (own := _reopen(self._file, self.fd)) is not None:
                stack.callback(os.close, own)
            while self._unsent or self._at < len(self._text):
                is_in_line = self._unsent or (self._at and self._text[self._at - 1] not in "\r\n")
                left = until + _FINISH_LINE * bool(is_in_line) - time.monotonic()
                if left < 0 or not has_room(self.fd, left if is_in_line else 0):
                    return False
                self._write_lines(own)
        return True

    def _write_lines(self, own: int | None) -> None:
        if not self._unsent:
            lines = self._text[self._at : self._at + select.PIPE_BUF]
            lines = lines if lines.isascii() else lines[: select.PIPE_BUF // 4]
            lines = lines[: lines.rfind("\n") + 1] or lines
            self._at += len(lines)
            if own is None:
                return print(lines, end="", file=self._file, flush=True)
            self._unsent = lines.encode(self._file.encoding, self._file.errors)
        with contextlib.suppress(BlockingIOError):
            self._unsent = self._unsent[os.write(self.fd if own is None else own, self._unsent) :]


def descriptor_of(file: Any, usual_fd: int) -> int:
    """Where `file` writes, if that can be full. A wrapper that will not say has the usual one."""
    try:
        fd = int(file.fileno())
    except (AttributeError, OSError, TypeError, ValueError):
        if isinstance(file, io.StringIO | io.TextIOWrapper):
            return NEVER_FULL
        fd = usual_fd
    with contextlib.suppress(OSError):
        mode = os.fstat(fd).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or os.isatty(fd):
            return fd
    return NEVER_FULL


def _reopen(file: Any, fd: int) -> int | None:
    """A descriptor that never blocks, if one can stand in for `file`. `fd` is others' too.

    Room alone is not enough: another program may take it first, and a terminal's may be one byte.
    """
    if type(file) is not io.TextIOWrapper or "write" in vars(file):
        return None
    is_plain = type(getattr(file.buffer, "raw", file.buffer)) is io.FileIO
    if (
        is_plain
        and "\n".encode(file.encoding) == b"\n"
        and os.fstat(fd).st_rdev != os.makedev(*_PTMX)
    ):
        with contextlib.suppress(OSError):  # a socket, or another user's
            return os.open(f"/proc/self/fd/{fd}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
    return None


def has_room(fd: int, patience: float = 0) -> bool:
    """Or else an error, which writing will raise."""
    poll = select.poll()
    poll.register(fd, select.POLLOUT)
    return bool(poll.poll(None if patience == math.inf else max(patience, 0) * 1000))


class Outlet:
    def __init__(self) -> None:
        self.pieces: deque[Piece] = deque()
        self.loose = 0  # how many of them are no block's
        self._lock = threading.RLock()
        self._has_thread = False

    def put(self, piece: Piece) -> None:
        with self._lock:
            self.pieces.append(piece)
            self.loose += piece.feed is None
            if len(self.pieces) == 1:  # so not from within a write either
                self._write()
            if self.pieces and not self._has_thread:
                thread = threading.Thread(target=self._attend, name="meshcore output", daemon=True)
                try:
                    thread.start()
                    self._has_thread = True
                except RuntimeError:  # there are no threads to be had
                    self.finish(math.inf)

    def finish(self, patience: float) -> None:
        """Write what can be written in that time, and drop the rest."""
        until = time.monotonic() + patience
        with self._lock:
            while self.pieces and (left := until - time.monotonic()) > 0:
                has_room(self.pieces[0].fd, left)
                self._write()
            self.pieces.clear()

    def _write(self) -> None:
        with self._lock:
            until = time.monotonic() + _TURN
            while self.pieces and time.monotonic() < until:
                piece, error = self.pieces[0], None
                try:
                    if not (has_room(piece.fd) and piece.write_some(until)):
                        return
                except Exception as raised:
                    error = raised
                self.pieces.popleft()
                self.loose -= piece.feed is None
                piece.on_done(error)

    def _attend(self) -> None:
        while True:
            with self._lock:
                if not self.pieces:
                    self._has_thread = False
                    return
                piece = self.pieces[0]
            has_room(piece.fd, math.inf)
            if not (piece.feed and piece.feed.run_on_loop(self._write)):
                self._write()


_outlets: weakref.WeakValueDictionary[tuple[int, int], Outlet] = weakref.WeakValueDictionary()
register_at_fork(after_in_child=_outlets.clear)


def outlet_of(fd: int) -> Outlet:
    status = os.fstat(fd)
    return _outlets.setdefault((status.st_dev, status.st_ino), Outlet())


def share_outlet(fd: int, other: int) -> Outlet:
    """For two destinations that stand for each other. It lasts for as long as it is kept."""
    status = os.fstat(other)
    outlet = _outlets[status.st_dev, status.st_ino] = outlet_of(fd)
    return outlet


def put(piece: Piece) -> None:
    """From any thread. It is for the caller to bound what is held."""
    if piece.fd == NEVER_FULL:
        piece.write_all()
        piece.on_done(None)
    else:
        outlet_of(piece.fd).put(piece)


@atexit.register
def _finish() -> None:
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for outlet in list(_outlets.values()):
        outlet.finish(_AFTER_CTRL_C if was_interrupted else math.inf)


class Feed:
    """What one block has to write, from its loop."""

    def __init__(self, platform: Platform, fail: Callable[[Exception], object]) -> None:
        self._platform = platform
        self._fail = fail
        self._thread: int | None = threading.get_ident()  # None once it is closed
        self._held = 0
        self._written = Notifier()
        self._turns = threading.Condition()

    def put(self, piece: Piece, on_written: Callable[[], object]) -> None:
        def on_done(error: Exception | None) -> None:
            if self._thread == threading.get_ident():
                self._held -= 1
                self._written.notify()
                on_written()
                if error is not None:  # a closed pipe, say: the body's own print would raise it too
                    self._fail(error)
            elif self._thread is not None:
                self._platform.threads.call_soon(lambda: on_done(error))

        self._held += 1
        piece.feed, piece.on_done = self, on_done
        if not self._platform.is_real:  # a simulation must not depend on a reader's pace
            piece.fd = NEVER_FULL
        try:
            put(piece)
        except Exception as error:
            on_done(error)

    async def wait_written(self) -> None:
        while self._held:
            await self._written.wait()

    async def serve(self) -> None:
        """Until it is cancelled, which closes this."""
        try:
            await anyio.sleep_forever()
        finally:
            with self._turns:
                self._thread = None
                self._turns.notify_all()

    def run_on_loop(self, fn: Callable[[], object]) -> bool:
        """From another thread. False if this is closed first."""
        has_run = False

        def run() -> None:
            nonlocal has_run
            try:
                fn()
            finally:
                with self._turns:
                    has_run = True
                    self._turns.notify_all()

        with self._turns:
            if self._thread is not None:
                self._platform.threads.call_soon(run)
            self._turns.wait_for(lambda: has_run or self._thread is None)
        return has_run
