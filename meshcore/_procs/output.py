"""Where a block's output goes: to the owner's streams, and with `log_dir=` to a file a rank."""

import contextlib
import io
import re
from collections.abc import Callable
from pathlib import Path

from meshcore._base.errors import MeshError
from meshcore._procs.outlets import Feed
from meshcore._procs.printing import Printer
from meshcore._transport.platform import Platform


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
