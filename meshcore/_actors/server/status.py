"""Keeping an actor's running handlers in the status table, for `ps` and `hung_after` to read."""

import contextlib
import time
from collections.abc import Collection

from meshcore._actors.model.messages import MeshSpec
from meshcore._actors.server.calls import ServerCall, is_users
from meshcore._actors.server.mailbox import Limiter
from meshcore._agent.introspection.status_table import Slot, StatusTable

_UNWATCHED = contextlib.nullcontext()


class HandlerStatus:
    """The actor's slot shows one handler: the serial one, or else the oldest."""

    def __init__(
        self,
        table: StatusTable,
        spec: MeshSpec,
        name: str,
        slot: Slot,
        serial: Limiter,
        running: Collection[object],
    ) -> None:
        self._table = table
        self._spec = spec
        self._name = name
        self._slot = slot
        self._serial = serial
        self._running = running
        self._shown: ServerCall | None = None

    def note_start(self, call: ServerCall) -> None:
        if call.limiter is self._serial or (self._shown is None and is_users(call)):
            self._shown = call
            self._slot.show(call.began, call.limiter is self._serial, call.request.method)

    def note_end(self, call: ServerCall) -> None:
        if call is self._shown:
            self._shown = other = self._oldest_beside(call) if len(self._running) > 1 else None
            if other is None:
                self._slot.show(0, False, "")
            else:
                self._slot.show(other.began, other.limiter is self._serial, other.request.method)

    def watched(self, call: ServerCall) -> contextlib.AbstractContextManager[object]:
        """`hung_after` must see every concurrent handler, so each has a slot of its own."""
        if self._spec.hung_after is None or not is_users(call):
            return _UNWATCHED
        slot = self._table.add_actor(self._spec.id, None, "", self._name)
        slot.show(time.monotonic(), False, call.request.method)
        return contextlib.closing(slot)

    def _oldest_beside(self, call: ServerCall) -> ServerCall | None:
        others = (
            each for each in self._running if isinstance(each, ServerCall) and each is not call
        )
        return next(filter(is_users, others), None)
