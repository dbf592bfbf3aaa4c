"""The right to run an actor's code alone, held by something other than a handler, such as a graph.

A permit waits at the serial limiter like a message. Once in, it stays until it is released. So its
holder pays nothing while no message comes, and `on_wanted` tells it when one does.
- While it is held no serial handler runs, and its holder's task counts as that handler.
"""

from collections.abc import Callable

from meshcore._actors.endpoints import Actor
from meshcore._actors.model.context import Identity
from meshcore._actors.server.mailbox import Limiter, Mailbox
from meshcore._base.loop import Notifier, native


class SerialPermit:
    is_ready = True
    sender = None
    order: int

    def __init__(
        self,
        actor: Actor,
        mailbox: Mailbox,
        limiter: Limiter,
        identity: Identity,
        on_wanted: Callable[[], object],
    ) -> None:
        self.actor = actor
        self.limiter = limiter
        self.is_held = False
        self._mailbox = mailbox
        self._identity = identity
        self._on_wanted = on_wanted
        self._granted = Notifier()
        self._holder: object = None  # these two are tasks
        self._displaced: object = None

    @property
    def is_wanted(self) -> bool:
        return self.is_held and bool(self.limiter.waiting)

    async def take(self) -> None:
        """Wait for it, behind whatever is waiting now. If that is cancelled, still `release`."""
        self.release()
        self._holder = native().current_task()
        self._mailbox.number(self)
        self.limiter.offer(self)
        while not self.is_held:
            await self._granted.wait()

    def grant(self) -> None:
        self.is_held = True
        self.limiter.on_wait = self._on_wanted
        # The holder's waits are now the ones that can be part of a deadlock.
        self._displaced, self._identity.serial_task = self._identity.serial_task, self._holder
        self._granted.notify()

    def release(self) -> None:
        if self.is_held:
            self.is_held = False
            self.limiter.on_wait = None
            self._identity.serial_task = self._displaced
            self.limiter.add_places()
        else:
            self.limiter.withdraw(self)
