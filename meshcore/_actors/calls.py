"""A send that each rank answers."""

from collections.abc import Sequence
from typing import Any

import anyio

from meshcore._actors.legs import Leg
from meshcore._actors.messages import Mode
from meshcore._actors.sending import NOTHING, Send
from meshcore._delivery.bulk.arrival import Arrival
from meshcore._protocol.frames import Bytes


class Call(Send):
    MODE = Mode.CALL

    __slots__ = ("_missing", "_patient", "errors", "results")

    def start(self, *, patient: bool = False) -> None:
        """A `patient` call waits for every rank. Any other is over at its first error."""
        self._patient = patient
        self._missing = len(self.windows)
        self.results: list[Any] = [None] * self._missing
        self.errors: dict[int, Exception] = {}
        super().start()

    async def run(self, *, patient: bool = False) -> None:
        await self.target.exchange.checkpoint_if_cancelled()
        self.start(patient=patient)
        deadlocks = self.target.exchange.deadlocks
        wait = deadlocks.watch(self.sender, self) if self.sender.turn or deadlocks.holders else None
        try:
            if not self.is_ready:
                await self.stage()
            if self.is_over():
                await anyio.lowlevel.checkpoint()
            await self.target.exchange.post.pump.stand_in(self.is_over)
            while not self.is_over():
                if self.interruption:
                    raise self.interruption
                await self.changed.wait()
        finally:
            if wait:
                deadlocks.unwatch(wait)
            self.abandon()
            if self.began:
                self.trace()
        if self.errors and not patient:
            await self.before_raising(self.errors)

    def abandon(self) -> None:
        """Cancel whatever has not answered."""
        if self._missing:
            self._missing = 0
            self.withdraw()
            self.changed.notify()
        self.legs = []

    async def wait_until_over(self) -> None:
        """For a call that was only started. Cancelling this leaves the call alone."""
        while not self.is_over():
            await self.changed.wait()

    def is_over(self) -> bool:
        return not self._missing or (bool(self.errors) and not self._patient)

    def answered(
        self, leg: Leg, body: Bytes, attachments: Sequence[object], arrival: Arrival | None
    ) -> None:
        if self._missing and (value := self.unpack(leg, body, attachments, arrival)) is not NOTHING:
            self.results[leg.index] = value
            self._missing -= 1
            if not self._missing:
                self.changed.notify()

    def raised(self, leg: Leg, error: Exception) -> None:
        if self._missing:
            self._missing -= 1
            self.results[leg.index] = self.errors[leg.index] = error
            if self.is_over():
                self.changed.notify()
