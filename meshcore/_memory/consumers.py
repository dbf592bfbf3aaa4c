"""Where arrays that arrive on a GPU will be used.

They are allocated on a stream that the user never has, so no queued work can still be using their
memory, and filling them waits for nothing. In return, that memory must not be reused until the
user's streams are past the point at which each was dropped (G11).
"""

import functools

from meshcore._memory.copier import Copier, Disposal
from meshcore._memory.pins import pin
from meshcore._native.cuda import Device, Stream


class Consumer:
    def __init__(
        self, copier: Copier, device: Device, streams: list[Stream], owner: object
    ) -> None:
        """`owner` keeps the streams from being destroyed."""
        self.device = device
        self.streams = streams
        self._copier = copier
        self._owner = owner

    def keep(self, memory: object) -> object:
        """An owner for an array, in a library that has no `record_stream` as torch has."""
        return Disposal(self._copier, functools.partial(self._see_out, memory))

    def _see_out(self, memory: object) -> None:
        for stream in self.streams:
            if stream.is_capturing():  # the graph may use it whenever it is replayed
                return pin(memory)
            stream.record().synchronize()
