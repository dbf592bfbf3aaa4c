"""A turn: the right to run an actor's code alone, held by something other than a handler."""

from collections.abc import Callable

from meshcore._actors.endpoints import Actor
from meshcore._actors.mailbox import Gate, Mailbox
from meshcore._actors.sender import Sender
from meshcore._base.loop import Signal, native


class Turn:
    """It waits at the serial gate like a letter. Once in, it stays until it is released.

    So its holder pays nothing while no message comes, and `on_wanted` tells it when one does.
    """

    is_ready = True
    sender = None
    order: int

    def __init__(
        self,
        actor: Actor,
        mailbox: Mailbox,
        gate: Gate,
        sender: Sender,
        on_wanted: Callable[[], object],
    ) -> None:
        self.actor = actor
        self.gate = gate
        self.is_held = False
        self._mailbox = mailbox
        self._sender = sender
        self._on_wanted = on_wanted
        self._granted = Signal()
        self._holder: object = None  # these two are tasks
        self._displaced: object = None

    @property
    def is_wanted(self) -> bool:
        return self.is_held and bool(self.gate.waiting)

    async def take(self) -> None:
        """Wait for it, behind whatever is waiting now. If that is cancelled, still `release`."""
        self.release()
        self._holder = native().current_task()
        self._mailbox.number(self)
        self.gate.offer(self)
        while not self.is_held:
            await self._granted.wait()

    def grant(self) -> None:
        self.is_held = True
        self.gate.on_wait = self._on_wanted
        # The holder's waits are now the ones that can be part of a deadlock.
        self._displaced, self._sender.turn = self._sender.turn, self._holder
        self._granted.notify()

    def release(self) -> None:
        if self.is_held:
            self.is_held = False
            self.gate.on_wait = None
            self._sender.turn = self._displaced
            self.gate.add_places()
        else:
            self.gate.withdraw(self)
