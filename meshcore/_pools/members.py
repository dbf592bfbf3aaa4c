"""One replica's time in its pool: a task that holds its block open.

- It is *listed*, and so is among the live replicas, from just before its first `on_restart` until
  it is removed or fails for good. A restart does not unlist it, so the others keep their places.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import anyio
import attrs

from meshcore import ActorDied, Failure, Restart, SupervisionError
from meshcore._base.loop import call_either
from meshcore._lowlevel import Deployment, Replica

Policy = Restart | Callable[[Failure], Any] | None


class Owner(Protocol):
    @property
    def listed(self) -> Sequence["Member"]: ...

    def publish(self) -> None: ...

    async def report(self, failure: Failure) -> None:
        """To a function that is the user's `on_failure`."""

    async def meet(self, member: "Member", is_last: bool) -> None: ...


# The member whose `on_restart` the running code is part of.
restarting: ContextVar["Member | None"] = ContextVar("meshcore_restarting", default=None)


class Member:
    def __init__(
        self, owner: Owner, replica: Replica, policy: Policy, after: Sequence[anyio.Event]
    ) -> None:
        """It is listed only `after` those, so that those which start together keep their places."""
        self.placed = anyio.Event()  # it has been listed, or never will be
        self._after = after
        self.replica = replica
        self.is_listed = False
        self.is_leaving = False
        self.has_served = False
        self.steps: float = 0  # of leaving its block
        self.is_in_on_restart = False
        self.error: Exception | None = None  # why it never served
        self.settled = anyio.Event()  # it has served, or never will
        self.ended = anyio.Event()
        self.scope = anyio.CancelScope()
        self._owner = owner
        self._policy = policy
        self._dismissed = anyio.Event()
        own = policy if isinstance(policy, Restart) else Restart()
        self._users_on_restart = own.on_restart
        self._restart = attrs.evolve(own, scope="mesh", on_restart=self._on_restart)

    async def run(self, deployments: Sequence[Deployment]) -> None:
        """It raises what its block does."""
        policy = self._restart if isinstance(self._policy, Restart) else self._policy and self._drop
        with self.scope:
            async with self.replica.open(policy, functools.partial(self._owner.meet, self)):
                self.replica.enrol(deployments)
                self._owner.publish()
                await self.replica.restart(self._restart, self._news("is new"))
                if self.is_listed:
                    self.has_served = True
                    self.settled.set()
                await self._dismissed.wait()

    def unlist(self) -> None:
        self.is_listed, self.is_leaving = False, True
        self._owner.publish()
        self.placed.set()
        if self.is_in_on_restart:
            self.scope.cancel()

    async def remove(self) -> None:
        """Once it is unlisted."""
        await self.replica.drain()
        self.dismiss()
        await self.ended.wait()

    def dismiss(self) -> None:
        self.is_leaving = True
        self._dismissed.set()
        if not self.has_served or self.replica.is_restarting:  # so it has nothing to finish
            self.scope.cancel()

    async def restart(self) -> None:
        await self.replica.drain()
        try:
            if self.is_listed:
                await self.replica.restart(self._restart, self._news("was restarted on request"))
        except ActorDied:  # its block has failed, and will say why
            await self.ended.wait()

    def _news(self, what: str) -> Failure:
        number = self.replica.number
        return Failure(0, None, f"replica {number} {what}", replica=number)

    async def _on_restart(self, failure: Failure) -> None:
        for event in self._after:
            if not event.is_set():
                await event.wait()
        if not self.is_leaving:
            self.is_listed = True
            self._owner.publish()
            self.placed.set()
            self.is_in_on_restart = True
            try:
                await self._call_back(failure)
            except Exception:
                if not self.is_leaving:  # or it was being cancelled, and has lost its place
                    raise
            finally:
                self.is_in_on_restart = False
        if self.is_leaving and self.error is None:  # it has no work, and is not fit to take any
            self.scope.cancel()
            await anyio.sleep_forever()

    async def _call_back(self, failure: Failure) -> None:
        if self._users_on_restart is None or not self.replica.meshes:
            return
        restarting.set(self)
        place = None
        # `models[failure.replica]` must be this one, even if an earlier is dropped meanwhile.
        while not self.is_leaving and place != (place := self._owner.listed.index(self)):
            await call_either(self._users_on_restart, attrs.evolve(failure, replica=place))

    async def _drop(self, failure: Failure) -> None:
        """In place of a function that is the user's `on_failure`."""
        if self.error is not None:
            return  # another of its ranks was first
        self.error = SupervisionError(failure)
        self.unlist()
        self.settled.set()
        if self.has_served:  # or a function that resizes could try the same for ever
            await self._owner.report(failure)
        self.scope.cancel()
