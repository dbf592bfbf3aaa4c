"""Casts that come back to a node's code outside any actor (G4).

Each open block has a queue, and a task that calls its `on_undeliverable`. A block with no handler
fails at its first dead letter.
- A dead letter stays in its queue until its handler has returned, so `flush` waits for that too.
- The handler's own `flush` does not, or it would wait for itself.
"""

from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import NoReturn

from meshcore._actors.client.routes import Route
from meshcore._actors.endpoints import failure_of
from meshcore._base.errors import SupervisionError, Undeliverable
from meshcore._base.loop import Notifier, call_either

_in_handler: ContextVar[bool] = ContextVar("meshcore_in_dead_letter_handler", default=False)


class DeadLetterQueue:
    """One block's `on_undeliverable`, called with one dead letter at a time."""

    def __init__(
        self,
        handler: Callable[[Undeliverable], object] | None,
        fail: Callable[[BaseException], None],
    ) -> None:
        self._messages: deque[Undeliverable] = deque()
        self.changed = Notifier()
        self.is_open = True
        self._handler = handler
        self._fail = fail

    def take(self, message: Undeliverable) -> bool:
        if not self.is_open:
            return False
        if self._handler is None:
            self._fail(SupervisionError(failure_of(message)))
        else:
            self._messages.append(message)
            self.changed.notify()
        return True

    def close(self) -> None:
        self.is_open = False
        self.changed.notify()

    async def run(self) -> NoReturn:
        _in_handler.set(True)
        while True:
            while not self._messages:
                await self.changed.wait()
            assert self._handler is not None
            try:
                await call_either(self._handler, self._messages[0])
            except Exception as error:
                self._fail(error)
            self._messages.popleft()
            self.changed.notify()

    async def wait_until_handled(self) -> None:
        while self._messages and self.is_open:
            await self.changed.wait()


class DeadLetters:
    """A dead letter goes to the block that owns its destination, or else to the newest block."""

    def __init__(self) -> None:
        self.queues: dict[int, DeadLetterQueue] = {}  # by the id of the block's supervisor

    def take(self, message: Undeliverable, route: Route) -> bool:
        queue = self._queue_of(route) or next(reversed(self.queues.values()), None)
        return queue is not None and queue.take(message)

    def is_ending(self, route: Route) -> bool:
        """Whether that destination's block is this node's own, and has been cut short."""
        queue = self._queue_of(route)
        return queue is not None and not queue.is_open

    def _queue_of(self, route: Route) -> DeadLetterQueue | None:
        supervisor = route.spec.supervisor
        return self.queues.get(supervisor.id) if supervisor else None

    async def wait_until_handled(self) -> None:
        if not _in_handler.get():
            for queue in list(self.queues.values()):
                await queue.wait_until_handled()
