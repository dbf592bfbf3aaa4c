"""Sharing one actor among callers that could go elsewhere, as those of a pool can.

A slot is a free place at a `Limiter`. A request that needs one never waits here, so a slow actor
hoards nothing, and one that dies takes along only what it was running.
1. The request is refused if there is no slot.
2. Its caller may then send a reservation, which has no arguments and does wait its turn. So no
   caller is starved by a quicker one.
3. A reservation holds the slot, and says so by an `Item`. It ends when a request from that node
   takes its place, or it is cancelled, or its lease runs out: its caller may be busy (G8).
4. A last try keeps its slot until its caller has the answer, or for the longest lease. The next
   request may kill this process, and news of a death can overtake what was sent before it.
"""

from collections.abc import Collection

import anyio

from meshcore._actors.model.messages import RESERVE, Item
from meshcore._actors.model.states import Retryability
from meshcore._actors.server.calls import ServerCall
from meshcore._actors.server.mailbox import Limiter, Mailbox
from meshcore._actors.wire.association import Association

_LEASE, _LONGEST_LEASE = 0.05, 3.2


class Slots:
    def __init__(self, mailbox: Mailbox) -> None:
        self.only_for: Collection[str] | None = None  # the ids of nodes, once it is being drained
        self._mailbox = mailbox
        self._held: dict[tuple[Association, Limiter], anyio.CancelScope] = {}
        self._arriving: dict[ServerCall, anyio.CancelScope] = {}
        self._lease = _LEASE

    def admit(self, call: ServerCall, limiter: Limiter) -> None:
        if self.only_for is not None and call.association.ref.id not in self.only_for:
            call.refuse("is being drained", Retryability.NOW)
        elif call.request.mode is RESERVE:
            call.sender = call  # so that it holds up none of its sender's messages
            self._mailbox.put(call, limiter)
        elif self._held and (reservation := self._held.pop((call.association, limiter), None)):
            self._mailbox.put(call, limiter, urgent=True)
            self._lease = max(_LEASE, self._lease / 2**0.125)
            if call.is_ready:
                reservation.cancel()
            else:  # or the slot would go to the next caller while its large data is on its way
                self._arriving[call] = reservation
        elif limiter.free:
            self._mailbox.put(call, limiter)
        else:
            call.refuse("has no free slot", Retryability.NOW)

    def arrived(self, call: ServerCall) -> None:
        if reservation := self._arriving.pop(call, None):
            reservation.cancel()

    async def hold(self, reservation: ServerCall) -> None:
        """In place of a handler."""
        key = reservation.association, reservation.limiter
        reservation.association.send(Item(reservation.request.id))
        with anyio.CancelScope() as scope:
            self._held[key] = scope
            try:
                await anyio.sleep(self._lease)
                # On a slow network, every lease could run out before its request has come.
                self._lease = min(_LONGEST_LEASE, 2 * self._lease)
            finally:
                if self._held.get(key) is scope:
                    del self._held[key]
                elif self._arriving:
                    self._arriving = {
                        at: it for at, it in self._arriving.items() if it is not scope
                    }

    async def free_once_answered(self, last_try: ServerCall) -> None:
        with anyio.move_on_after(_LONGEST_LEASE):
            await last_try.wait_until_answer_is_taken()
        last_try.limiter.add_places()
