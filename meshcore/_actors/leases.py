"""Counting the send ends of a port, wherever they are.

The port's own node keeps a count for each node that holds send ends. Whoever puts one in a
message adds 1 for the receiver, and the receiver takes 1 off when its `Lease` goes. The two
reports can cross, but the first is always sent before the sender's own lease goes, so the counts
are never all zero while an end exists.
"""

from collections.abc import Callable

from meshcore._actors.messages import Ref


class Lease:
    """One count, given up when the last reference to this object goes, on whichever thread."""

    __slots__ = ("_release", "port")

    def __init__(self, port: Ref, release: Callable[[Ref], None] | None = None) -> None:
        self.port = port
        self._release = release

    def __del__(self) -> None:
        if self._release is not None:
            self._release(self.port)
