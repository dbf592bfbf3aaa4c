"""Running a batch of a map's items in a replica, as if each were a call of its own.

- Each item is opened just before it runs, and its result is sealed before the next can change it.
- A batch may end after any item, and its caller sends the rest again. So it stops at an error, at a
  result that only the loop can copy, and when its time is up: slow items are never hoarded.
"""

import contextlib
import contextvars
import inspect
from collections.abc import Sequence
from typing import Any

import msgspec

from meshcore import current_actor
from meshcore._base.loop import has_changed, no_stray_cancellation
from meshcore._lowlevel import Invocation, lead, new_sealer, pack_error
from meshcore._pools.journals import Journal

SECONDS = 0.15  # what a batch is meant to take, so that its own cost is a percent or two
MOST_BYTES = 1 << 20  # of its items, or of its results, before the last


class Outcome(msgspec.Struct, frozen=True):
    results: list[object]  # sealed, of the first items
    error: Any  # of the next, if it ran
    seconds: float


async def run_batch(invocation: Invocation, items: Sequence[object], journal: object) -> Outcome:
    batch, error = _Batch(invocation, items), None
    try:
        with contextlib.ExitStack() as stack, no_stray_cancellation():
            if journal is not None:
                batch.journal = Journal.open(batch.sealer.platform.pipes, journal)
            if batch.journal is not None:
                stack.callback(batch.journal.close)
            await batch.run()
    except Exception as raised:
        error = pack_error(raised)
    invocation.call.items = len(batch.results), error is not None
    return Outcome(batch.results, error, batch.clock() - batch.began)


class _Batch:
    def __init__(self, invocation: Invocation, items: Sequence[object]) -> None:
        self.sealer = new_sealer()
        self.clock = self.sealer.platform.clock
        self.began = self.clock()
        self.results: list[object] = []
        self.journal: Journal | None = None
        self._invocation = invocation
        self._call = invocation.call
        self._items = items
        self._size = 0
        self._unstaged: object = None

    async def run(self) -> None:
        invocation = self._invocation
        if len(current_actor().mesh) > 1:
            self._add(await lead(invocation, self._next()))
        elif invocation.is_async:
            context = contextvars.copy_context()
            while self._add(await invocation.method(self._next())) and not has_changed(context):
                pass
        elif awaitable := await invocation.run_plain(self._run_plain):
            self._add(await awaitable[0])
        if self._unstaged is not None:
            await self.sealer.stage(self._unstaged, "its result")
            self.results.append(self._unstaged)

    def _run_plain(self) -> list[Any]:
        """On the actor's thread. It gives what an async method behind a plain wrapper has given."""
        method = self._invocation.method
        while not inspect.iscoroutine(
            result := contextvars.copy_context().run(method, self._next())
        ):
            if not self._add(result):
                return []
        return [result]

    def _next(self) -> object:
        return self.sealer.open(self._items[len(self.results)], "the item")

    def _add(self, result: object) -> bool:
        """Whether to go on."""
        sealer = self.sealer
        sealed = sealer.seal(result, "its result")
        if sealer.needs_staging(sealed):
            self._unstaged = sealed
            return False
        self.results.append(sealed)
        self._size += sealer.size_of(sealed)
        is_over = self._size > MOST_BYTES or self.clock() - self.began > 1.25 * SECONDS
        if is_over or len(self.results) == len(self._items):
            return False
        if self.journal and not (
            (record := sealer.as_bytes(sealed)) and self.journal.write(record)
        ):
            return False
        # If its actor has failed, the caller may have read the journal already.
        return not self._call.is_settled
