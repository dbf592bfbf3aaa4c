"""Holding back the sends of an actor's tasks, which are about to be cancelled.

Otherwise a task that casts in a loop would keep its block from ever going quiet.
- A send that is held and then cancelled has sent nothing, so nothing is lost (G2).
- Nothing is held while a handler runs, since that may be waiting for one of the tasks.
"""

import anyio
from anyio.abc import TaskGroup

from meshcore._actors.client.routes import SendQueue
from meshcore._actors.server.handlers import Handlers
from meshcore._base.loop import start_protected

TICK = 0.05


class Pause:
    def __init__(self, queue: SendQueue, handlers: Handlers, group: TaskGroup) -> None:
        self._queue = queue
        self._handlers = handlers
        self._group = group
        self._started: int | None = None  # how many handlers had, when it was loosened
        self._is_ticking = False
        self._is_over = False

    @property
    def has_begun(self) -> bool:
        return self._queue.is_paused is not None

    def begin(self) -> None:
        self._queue.is_paused, self._started = self._holds, None

    def loosen(self) -> None:
        """Until the next `begin`, any handler that starts lifts it: it may leave the tasks work."""
        if self._started is None:
            self._started = self._handlers.started

    def end(self) -> None:
        """The tasks have been cancelled."""
        self._is_over = True

    def _holds(self) -> bool:
        is_lifted = self._started not in (None, self._handlers.started)
        if self._is_over or is_lifted or self._handlers.is_busy:
            return False
        if not self._is_ticking:
            self._is_ticking = True
            start_protected(self._group, self._look_again)
        return True

    async def _look_again(self) -> None:
        await anyio.sleep(TICK)
        if self._is_over:  # only a shielded send is to go on, so let the others be withdrawn
            await anyio.sleep(TICK)
        self._is_ticking = False
        self._queue.unpark()
