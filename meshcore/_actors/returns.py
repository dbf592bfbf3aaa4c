"""Casts that come back to a node's code outside any actor (G4)."""

from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import NoReturn

from meshcore._actors.endpoints import returned_cast_error
from meshcore._actors.routes import Route
from meshcore._base.errors import Undeliverable
from meshcore._base.loop import Signal, call_either

_in_handler: ContextVar[bool] = ContextVar("meshcore_in_return_handler", default=False)


class ReturnDesk:
    """One block's `on_undeliverable`, called with one return at a time."""

    def __init__(
        self,
        handler: Callable[[Undeliverable], object] | None,
        fail: Callable[[BaseException], None],
    ) -> None:
        self.queue: deque[Undeliverable] = deque()
        self.changed = Signal()
        self.is_open = True
        self._handler = handler
        self._fail = fail

    def take(self, message: Undeliverable) -> bool:
        if not self.is_open:
            return False
        if self._handler is None:
            self._fail(returned_cast_error(message))
        else:
            self.queue.append(message)
            self.changed.notify()
        return True

    def close(self) -> None:
        self.is_open = False
        self.changed.notify()

    async def run(self) -> NoReturn:
        _in_handler.set(True)
        while True:
            while not self.queue:
                await self.changed.wait()
            assert self._handler is not None
            try:
                await call_either(self._handler, self.queue[0])
            except Exception as error:
                self._fail(error)
            self.queue.popleft()
            self.changed.notify()

    async def wait_until_handled(self) -> None:
        while self.queue and self.is_open:
            await self.changed.wait()


class Returns:
    """A return goes to the block that owns its destination, or else to the newest block."""

    def __init__(self) -> None:
        self.desks: dict[int, ReturnDesk] = {}  # by the id of the block's keeper

    def take(self, message: Undeliverable, route: Route) -> bool:
        desk = self._desk_of(route) or next(reversed(self.desks.values()), None)
        return desk is not None and desk.take(message)

    def is_ending(self, route: Route) -> bool:
        """Whether that destination's block is this node's own, and has been cut short."""
        desk = self._desk_of(route)
        return desk is not None and not desk.is_open

    def _desk_of(self, route: Route) -> ReturnDesk | None:
        keeper = route.routes.spec.keeper
        return self.desks.get(keeper.id) if keeper else None

    async def wait_until_handled(self) -> None:
        if not _in_handler.get():
            for desk in list(self.desks.values()):
                await desk.wait_until_handled()
