"""A request that each rank answers once.

- It is over when every rank has answered, or at the first error unless it is patient.
- However its caller leaves, the ranks that have not answered are cancelled, and the caller does
  not wait for that (G5). Their late results are dropped unopened.
- Only a group waits a moment first, for as long as more errors keep coming, so as to list them.
"""

from collections.abc import Sequence
from typing import Any

import anyio

from meshcore._actors.client.client import Target
from meshcore._actors.client.sending import NOTHING, ClientCall
from meshcore._actors.client.subcalls import SubCall
from meshcore._actors.model.messages import CALL
from meshcore._actors.wire.payloads import InboundPayload
from meshcore._base.errors import SerializationError

_IMMUTABLE = (type(None), bool, int, float, str, bytes)  # so that many ranks can share one
_STRAGGLING = 0.1  # between the errors of a group


class Call(ClientCall):
    MODE = CALL
    MAY_GROUP = IS_REPORTED = True

    __slots__ = ("_missing", "_patient", "errors", "results")

    def start(self, *, patient: bool = False) -> None:
        """A `patient` call waits for every rank. Any other is over at its first error."""
        self._patient = patient
        self._missing = len(self.target.ranks)
        self.results: list[Any] = [None] * self._missing
        self.errors: dict[int, Exception] = {}
        super().start()

    async def run(self, *, patient: bool = False) -> None:
        await self.client.checkpoint_if_cancelled()
        self.start(patient=patient)
        await self.finish()

    async def finish(self) -> None:
        """For one that has been started. However this ends, the call is then over."""
        client = self.client
        waits = client.waits
        wait = waits.watch(self.sender, self) if self.sender.serial_task or waits.holders else None
        try:
            if not self.is_ready:
                await self.stage()
            if self.is_over():  # a loop of calls to the dead must not starve the other tasks
                await anyio.lowlevel.checkpoint()
            await client.reactor.poll_inline(self.is_over)
            while not self.is_over():
                if self.interruption:
                    raise self.interruption
                await self.changed.wait()
            if self.extent and self._missing:
                await self._gather_errors()
        finally:
            if wait:
                waits.unwatch(wait)
            self.abandon()
            self.report(self.errors)
        if self.errors and not self._patient:
            await self.before_raising(self.errors)

    def abandon(self) -> None:
        """Cancel whatever has not answered."""
        if self._missing:
            self._missing = 0
            if not self.is_withdrawn:
                self.withdraw()
            self.changed.notify()
        self.subcalls = []  # they refer to this, and a cycle would keep the results

    async def wait_until_over(self) -> None:
        """For a call that was only started. Cancelling this leaves the call alone."""
        while not self.is_over():
            await self.changed.wait()

    def is_over(self) -> bool:
        return not self._missing or (bool(self.errors) and not self._patient)

    def answered(self, subcall: SubCall, inbound: InboundPayload) -> None:
        if (
            not self.is_withdrawn
            and self._missing
            and (value := self.open(subcall, inbound)) is not NOTHING
        ):
            self.results[subcall.index] = value
            self._missing -= 1
            if not self._missing:
                self.changed.notify()

    def answered_alike(self, indexes: Sequence[range], body: bytes) -> bool:
        if self.is_withdrawn:
            return True
        try:
            values = self._unpickle(body, sum(map(len, indexes)))
        except SerializationError:  # which each rank's subcall will put in its own words
            return False
        self._missing -= len(values)
        for some in reversed(indexes):
            self.results[some.start : some.stop] = values[-len(some) :]
            del values[-len(some) :]
        if not self._missing:
            self.changed.notify()
        return True

    def raised(self, subcall: SubCall, error: Exception) -> None:
        if self._missing:
            self._missing -= 1
            self.results[subcall.index] = self.errors[subcall.index] = error
            if self.is_over():
                self.changed.notify()

    def only_result(self) -> Any:
        """That of a call to one rank, which then keeps nothing of it."""
        if not self.errors:
            return self.results.pop()
        try:
            raise self.errors.pop(0)
        finally:
            self.results.clear()

    def _unpickle(self, body: bytes, count: int) -> list[Any]:
        unpickle = self.client.payloads.open
        if type((values := unpickle(body, 1, ""))[0]) in _IMMUTABLE:
            return values * count
        return values + [unpickle(body, 1, "")[0] for _ in range(count - 1)]

    async def _gather_errors(self) -> None:
        self.withdraw()
        count = 0
        while self.merged and count < len(self.errors):
            count = len(self.errors)
            with anyio.move_on_after(_STRAGGLING):
                while self.merged:
                    await self.changed.wait()


async def ask(target: Target, method: str, *args: object) -> Any:
    """`call_one`, without its checks."""
    call = Call(target, method, args, {})
    await call.run()
    return call.only_result()
