"""Where a block's output goes: to the owner's streams, and with `log_dir=` to a file a rank."""

import contextlib
import io
import re
from collections.abc import Callable
from pathlib import Path

from meshcore._agent.messages import Printed, tell
from meshcore._base.errors import MeshError
from meshcore._delivery.peer import Peer
from meshcore._procs.outlets import Feed
from meshcore._procs.printing import Printer
from meshcore._transport.platform import Platform

_PRINTED_AT_ONCE = 64 << 10


class OutputWindow:
    """The owner's end of the limit on one stream of one agent's (G7)."""

    def __init__(self, agent: Peer, is_stderr: bool, size: int) -> None:
        self._agent = agent
        self._is_stderr = is_stderr
        self._room = self._spare = size  # as the agent reckons it; and what `widen` has to give
        self._printed = 0  # which the agent has yet to hear

    def note_received(self, cost: int) -> None:
        self._room -= cost

    def note_printed(self, cost: int) -> None:
        self._printed += cost
        if self._printed >= _PRINTED_AT_ONCE:
            self._give(self._printed)
            self._printed = 0

    def widen(self) -> None:
        """Double it, but only once it is full. So most hosts cost no message."""
        if self._room < 0 < self._spare:
            self._give(self._spare)
            self._spare = 0

    def _give(self, cost: int) -> None:
        self._room += cost
        tell(self._agent, Printed(self._is_stderr, cost))


class Output:
    def __init__(
        self,
        platform: Platform,
        name: str,
        folder: Path | None,
        fail: Callable[[Exception], object],
    ) -> None:
        self.feed = Feed(platform, fail)
        self.is_labelled = True
        self._name = name
        self._folder = folder
        self._fail = fail
        self._printers = Printer("stdout"), Printer("stderr")
        self._paths: dict[int, Path] = {}
        self._files: dict[int, io.BufferedWriter] = {}

    def add_rank(self, proc: int, rank: int, replica: int | None) -> None:
        if self._folder is not None:
            stem = re.sub(r"[^\w-]", "_", self._name or "worker")
            place = rank if replica is None else f"replica{replica}-{rank}"
            self._paths[proc] = self._folder / f"{stem}-{place}.log"

    def remove_rank(self, proc: int) -> None:
        self._paths.pop(proc, None)
        if file := self._files.pop(proc, None):
            with contextlib.suppress(OSError):  # which writing has reported
                file.close()

    def close(self) -> None:
        for proc in list(self._paths):
            self.remove_rank(proc)

    def from_agent(self, is_stderr: bool, lines: bytes) -> None:
        self.feed.put(self._printers[is_stderr].render("[agent]", lines), lambda: None)

    def from_worker(
        self, proc: int, label: str, is_stderr: bool, lines: bytes, then: Callable[[], None]
    ) -> None:
        if proc in self._paths:
            self._log(proc, lines)
        prefix = self._name + label if self.is_labelled else ""
        self.feed.put(self._printers[is_stderr].render(prefix, lines), then)

    def _log(self, proc: int, lines: bytes) -> None:
        path = self._paths[proc]
        try:
            if proc not in self._files:
                self._files[proc] = path.open("ab")
            self._files[proc].write(lines)
            self._files[proc].flush()
        except OSError as error:
            self.remove_rank(proc)
            self._fail(MeshError(f"cannot write the log {path}: {error.strerror}"))
