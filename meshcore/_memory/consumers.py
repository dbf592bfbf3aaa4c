"""Where arrays that arrive on a GPU will be used.

They are allocated on a stream that the user never has, so no queued work can still be using their
memory, and filling them waits for nothing. In return, that memory must not be reused until the
user's streams are past the point at which each was dropped (G11).
"""

import functools
import os
import threading
from collections import deque

from meshcore._memory.copier import Copier
from meshcore._memory.regions import Finalizer
from meshcore._native.cuda import Device, Stream

_dropped: deque[tuple["Consumer", object]] = deque()
_postponed: list[tuple["Consumer", object]] = []  # until after a capture
_releasing = threading.Lock()  # so one thread waits for them all, however many are dropped


class Consumer:
    def __init__(
        self, copier: Copier, device: Device, streams: list[Stream], owner: object
    ) -> None:
        """`owner` keeps the streams from being destroyed."""
        self.device = device
        self.streams = streams
        self._copier = copier
        self._owner = owner
        self._pid = os.getpid()

    def keep(self, memory: object) -> object:
        """An owner for an array, in a library that has no `record_stream` as torch has."""
        return Finalizer(functools.partial(self._on_dropped, [memory]))

    def _on_dropped(self, box: list[object]) -> None:
        _dropped.append((self, box.pop()))  # which is then the only reference
        if self._pid == os.getpid() and _releasing.acquire(blocking=False):  # a fork has no CUDA
            self._copier.dispose(_release_all)


def all_are_released() -> bool:
    return not _releasing.locked()


def _release_all() -> None:
    while True:
        try:
            _release([_dropped.popleft() for _ in range(len(_dropped))])
        finally:
            _releasing.release()
        if not _dropped or not _releasing.acquire(blocking=False):
            return


def _release(batch: list[tuple[Consumer, object]]) -> None:
    batch += _postponed
    _postponed.clear()
    streams = {(it.device, it.handle): it for each, _ in batch for it in each.streams}
    if any(stream.is_capturing() for stream in streams.values()):
        return _postponed.extend(batch)
    for event in [stream.record() for stream in streams.values()]:
        event.synchronize()
