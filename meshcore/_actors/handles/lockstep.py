"""One request on every rank of a replica, whose ranks may meet in collectives.

Callers send only to rank 0, which *leads*: it holds its slot, and has the others *follow*.
- Every rank starts the same requests in the same order, however many callers there are.
- No rank starts the next until all have finished this one, so a caller's cancellation cuts none
  short. A stream stops only where all ranks have yielded as often.
- If one rank raises and the others have not finished within the grace, they are taken to be waiting
  for it, and the replica fails (G6).
"""

import contextlib
import math
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

import anyio

from meshcore._actors.client.balancing import excuse
from meshcore._actors.client.calls import Call
from meshcore._actors.client.subcalls import Part, SubCall
from meshcore._actors.handles.meshes import view_of
from meshcore._actors.model.context import enclosing_actor
from meshcore._actors.model.messages import STREAM
from meshcore._actors.model.states import Retryability
from meshcore._actors.server.invoker import Invocation
from meshcore._actors.wire.payloads import InboundPayload
from meshcore._base.errors import summarize

_CATCH_UP = 1.0  # how long a stream whose reader has left waits for the others to yield


async def lead(invocation: Invocation, /, *args: object, **kwargs: object) -> Any:
    async with _Followers(invocation, (_follow, *args), kwargs).alongside():
        return await invocation.run(*args, **kwargs)


async def lead_stream(invocation: Invocation, /, *args: object, **kwargs: object) -> None:
    followers = _StreamFollowers(invocation, (_follow_stream, *args), kwargs)
    async with followers.alongside():
        with followers.stepping():
            await invocation.stream(followers.after_item, *args, **kwargs)


async def _follow(invocation: Invocation, /, *args: object, **kwargs: object) -> None:
    await invocation.run(*args, **kwargs)


async def _follow_stream(invocation: Invocation, /, *args: object, **kwargs: object) -> None:
    invocation.call.window.most_unread = 1
    await invocation.stream(lambda item: invocation.send_item(None), *args, **kwargs)


class _Followers(Call):
    """The call to the other ranks."""

    has_driver = True
    MAY_GROUP = IS_REPORTED = False

    def __init__(
        self, invocation: Invocation, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        self._invocation = invocation
        self._cell = enclosing_actor().cell
        self._first_error: Exception | None = None
        target = view_of(self._cell.mesh[1:]).target
        super().__init__(target, invocation.call.request.method, args, kwargs)

    @contextlib.asynccontextmanager
    async def alongside(self) -> AsyncIterator[None]:
        """The body is rank 0's own part. It raises the first error of any rank."""
        self._invocation.callers_scope()
        try:
            await self.hand_over()
            async with anyio.create_task_group() as group:
                group.start_soon(self._fail_if_stuck)
                try:
                    yield
                except Exception as error:
                    self._note(error)
                await self.wait_until_over()
                group.cancel_scope.cancel()
        finally:
            self.abandon()
        if self._first_error is not None:
            raise self._first_error

    def start(self, *, patient: bool = True) -> None:
        super().start(patient=patient)

    def committed(self, parts: Sequence[Part]) -> None:
        super().committed(parts)
        self.changed.notify()

    def raised(self, subcall: SubCall, error: Exception) -> None:
        super().raised(subcall, error)
        self._note(error)

    def missed(self, subcall: SubCall, reason: str, *, maybe_ran: bool) -> None:
        """The caller must hear of the death, and not of what it has made rank 0 raise."""
        lost = f"has lost {subcall.who}, which {reason}"
        self._invocation.call.refuse(lost, Retryability.NOW, maybe_ran=True)
        super().missed(subcall, reason, maybe_ran=maybe_ran)

    def _note(self, error: Exception) -> None:
        if self._first_error is None:
            self._first_error = error
        self.changed.notify()

    async def _fail_if_stuck(self) -> None:
        while (error := self._first_error) is None:
            await self.changed.wait()
        await anyio.sleep(grace := self.target.spec.grace)
        self._invocation.call.raise_(error, self._cell.description)
        excuse(self.client, self.target.spec, self.own_windows[0].route.generation)
        reason = (
            f"failed: one rank of its replica raised {summarize(error)} in {self.method}, and "
            f"another had not finished {grace:g} s later (Config.grace)"
        )
        self._cell.fail(reason, error)


class _Stopped(Exception):
    pass


class _StreamFollowers(_Followers):
    """Each waits at every item, until rank 0 has gone past as many."""

    MODE = STREAM

    def start(self, *, patient: bool = True) -> None:
        self._yielded: dict[SubCall, int] = {}  # of those that are running
        self._paused: dict[SubCall, None] = {}
        self._passed: float = 0
        self._patience = _CATCH_UP
        super().start()

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        try:
            yield
        except _Stopped:
            self.abandon()
        finally:
            self._go_past(math.inf)

    async def after_item(self, item: object) -> None:
        with self._invocation.callers_scope() as scope:
            await self._invocation.send_item(item)
        if scope.cancel_called:
            with anyio.move_on_after(self._patience):
                while not self._are_level():
                    await self.changed.wait()
            if self._are_level():
                raise _Stopped
            self._patience = 0  # they do not yield as rank 0 does, so all run on to the end
        self._go_past(self._passed + 1)

    def committed(self, parts: Sequence[Part]) -> None:
        super().committed(parts)
        self._yielded = {subcall: 0 for subcall in self.subcalls if subcall.is_pending}

    def answered(self, subcall: SubCall, inbound: InboundPayload) -> None:
        self._yielded[subcall] += 1
        self._paused[subcall] = None
        self._go_past(self._passed)
        self.changed.notify()

    def finished(self, subcall: SubCall) -> None:
        self._missing = max(0, self._missing - 1)

    def closed(self, subcall: SubCall) -> None:
        super().closed(subcall)
        self._yielded.pop(subcall, None)
        self._paused.pop(subcall, None)
        self.changed.notify()

    def _are_level(self) -> bool:
        return all(count > self._passed for count in self._yielded.values())

    def _go_past(self, count: float) -> None:
        self._passed = count
        for subcall in [it for it in self._paused if self._yielded[it] <= count]:
            del self._paused[subcall]
            if subcall.association is not None and not self.is_withdrawn:
                subcall.association.note_taken(self.id)
