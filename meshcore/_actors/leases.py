"""Counting the send ends of a port, wherever they are.

The port's own node keeps a count for each node that holds send ends. Whoever puts one in a
message adds 1 for the receiver, and the receiver takes 1 off when its `Lease` goes. The two
reports can cross, but the first is always sent before the sender's own lease goes, so the counts
are never all zero while an end exists.
"""

import functools
import gc
from collections.abc import Callable

import anyio
from anyio.abc import TaskGroup

from meshcore._actors.messages import Ref
from meshcore._base.loop import start_protected


class Lease:
    """One count, given up when the last reference to this object goes, on whichever thread."""

    __slots__ = ("_release", "port")

    def __init__(self, port: Ref, release: Callable[[Ref], None] | None = None) -> None:
        self.port = port
        self._release = release

    def __del__(self) -> None:
        if self._release is not None:
            self._release(self.port)


class Leases:
    """Those that one node holds."""

    def __init__(
        self,
        group: TaskGroup,
        call_soon: Callable[[Callable[[], object]], None],
        report: Callable[[Ref], None],
    ) -> None:
        self._group = group
        self._call_soon = call_soon
        self._report = report
        self._held = 0
        self._collecting = False

    def take(self, port: Ref) -> Lease:
        self._held += 1
        return Lease(port, self._release_soon)

    def collect_soon(self) -> None:
        """For when a handler has raised or an actor has ended, which tends to leave cycles.

        An idle process never collects them, and a lease in one would keep its port open (G6).
        """
        if self._held and not self._collecting:
            self._collecting = True
            start_protected(self._group, self._collect)

    async def _collect(self) -> None:
        await anyio.sleep(0.1)
        self._collecting = False
        if self._held:
            gc.collect()

    def _release_soon(self, port: Ref) -> None:
        self._call_soon(functools.partial(self._release, port))

    def _release(self, port: Ref) -> None:
        self._held -= 1
        self._report(port)
