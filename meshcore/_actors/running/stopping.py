"""Stopping a process's actors, however many there are.

Thousands that began to drain at once would take each step together, and so each would spend its
grace on the others' work. They refuse messages at once, and then begin a few at a time.
"""

from collections import deque
from collections.abc import Sequence

import anyio
from anyio.abc import TaskGroup

from meshcore._actors.model.states import ExitReason
from meshcore._actors.running.cell import ActorCell
from meshcore._base.loop import start_protected

_DRAINS_PER_TURN = 32  # of the event loop


class Stopper:
    def __init__(self, group: TaskGroup) -> None:
        self._group = group
        self._waiting: deque[tuple[ActorCell, ExitReason]] = deque()

    async def stop(self, cells: Sequence[ActorCell], reason: ExitReason, *, drain: bool) -> None:
        """They stop even if this is cancelled."""
        for cell in cells:
            if drain:
                self._drain_soon(cell, reason)
            else:
                cell.stop(reason, drain=False)
        for cell in cells:
            await cell.ended.wait()

    def _drain_soon(self, cell: ActorCell, reason: ExitReason) -> None:
        cell.refuse_messages(reason)
        if not self._waiting:
            start_protected(self._group, self._begin_drains)
        self._waiting.append((cell, reason))

    async def _begin_drains(self) -> None:
        while True:
            for _ in range(_DRAINS_PER_TURN):
                cell, reason = self._waiting.popleft()
                cell.stop(reason, drain=True)
                if not self._waiting:
                    return
            await anyio.lowlevel.checkpoint()
