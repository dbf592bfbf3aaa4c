"""A call whose result is asked for later, if at all, and the `Reply` that stands for it.

It is sent as a cast is, and answered as a call is. No task attends to it meanwhile.
- It ends by itself: the first error cancels the other ranks, whether or not anyone is waiting.
- No failure goes unseen (G9). One that `result` has not raised when the call is let go comes back
  to its sender, as a cast would (G4). So it keeps its payload until then.
- It is let go when its `Reply` is dropped, its mesh's block ends, or its sender stops.
"""

from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Generic, NoReturn, TypeVar

import anyio

from meshcore import blocking  # noqa: F401 - a base class names it
from meshcore._actors.client.calls import Call
from meshcore._actors.client.subcalls import Part, SubCall
from meshcore._actors.model.messages import MeshSpec
from meshcore._actors.wire.guard import LoopGuard
from meshcore._actors.wire.payloads import InboundPayload
from meshcore._base.blocking import Handle, LoopToken
from meshcore._base.errors import ActorDied, UsageError, summarize

T_co = TypeVar("T_co", covariant=True)


class DeferredCall(Call):
    MAY_COME_BACK = True

    __slots__ = (
        "_is_let_go",
        "_maybe_ran",
        "_waiters",
        "is_cancelled",
        "is_concluded",
        "is_unwanted",
    )

    @property
    def spec(self) -> MeshSpec:
        return self.target.spec

    async def send(self) -> None:
        self._maybe_ran = True  # on the rank that failed
        self.is_unwanted = False  # any thread may set this, ahead of `cancel`
        self._waiters = 0
        self._is_let_go = self.is_cancelled = self.is_concluded = False
        await self.checkpoint()
        try:
            await self.hand_over()
        except BaseException:
            if self.id:  # its caller gets no reply to ask, or to cancel
                self.cancel()
            self.report()
            raise

    async def wait(self) -> None:
        """Cancelling this leaves the call alone. If it returns, its caller has seen the outcome."""
        waits = self.client.waits
        wait = waits.watch(self.sender, self)
        self._waiters += 1
        try:
            while not self.is_concluded:
                if error := self.interruption:
                    self.interruption = None
                    raise error
                await self.changed.wait()
            if self.errors:
                await self.before_raising(self.errors)
            self._forget()
        finally:
            self._waiters -= 1
            waits.unwatch(wait)
            self._report_if_unseen()

    def cancel(self) -> None:
        self._forget()
        if not self.is_concluded:
            self.is_cancelled = True
            self._conclude()

    def let_go(self) -> None:
        self._is_let_go = True
        self._report_if_unseen()

    def committed(self, parts: Sequence[Part]) -> None:
        self.sender.note_casts(parts)
        self.sender.deferred[self] = None
        self.changed.notify()

    def answered(self, subcall: SubCall, inbound: InboundPayload) -> None:
        super().answered(subcall, inbound)
        self._note_outcome(subcall)

    def answered_alike(self, indexes: Sequence[range], body: bytes) -> bool:
        is_taken = super().answered_alike(indexes, body)
        self._conclude_if_over()
        return is_taken

    def raised(self, subcall: SubCall, error: Exception) -> None:
        super().raised(subcall, error)
        self._note_outcome(subcall)

    def missed(self, subcall: SubCall, reason: str, *, maybe_ran: bool) -> None:
        if not self.is_concluded:
            self._maybe_ran = maybe_ran
        super().missed(subcall, reason, maybe_ran=maybe_ran)

    def _note_outcome(self, subcall: SubCall) -> None:
        self.sender.casts.pop(subcall, None)
        self.sender.changed.notify()
        self._conclude_if_over()

    def _conclude_if_over(self) -> None:
        if self.is_over() and not self.is_concluded:
            self._conclude()

    def _conclude(self) -> None:
        self.is_concluded = True
        for part in self.parts:
            self.sender.casts.pop(part, None)
        self.sender.changed.notify()
        self.abandon()
        if self.errors or self.is_cancelled:
            self.results = []
            self._report_if_unseen()
        else:
            self._forget()
        self.report(self.errors)

    def _report_if_unseen(self) -> None:
        is_unseen = self in self.sender.deferred and not (self._waiters or self.is_unwanted)
        if self.errors and self._is_let_go and is_unseen:
            del self.sender.deferred[self]  # first, since a block that this fails lets go of all
            ((index, error),) = self.errors.items()
            reason = str(error) if type(error) is ActorDied else summarize(error)
            route = self.target.routes[self.target.ranks[index]]
            self.give_back(route, reason, maybe_ran=self._maybe_ran, error=error)
            self.payloads = []

    def _forget(self) -> None:
        self.sender.deferred.pop(self, None)
        self.payloads = []


class Reply(Handle["blocking.Reply[T_co]"], Generic[T_co]):
    """What `start` and `start_one` give: a call that has been sent, and goes on by itself.

    It belongs to the block of its mesh, which waits for it when it is left normally. If it fails,
    and is dropped or that block ends before `result` has raised the error, then it comes back as an
    `Undeliverable`, as a cast does.
    """

    __slots__ = ("_call", "_error", "_gather", "_guard")

    def __init__(
        self, guard: LoopGuard, call: DeferredCall, gather: Callable[[Call], T_co] | None
    ) -> None:
        """`gather` makes one value of all the ranks'. Without it, there is only one rank."""
        self._guard = guard
        self._call = call
        self._gather = gather
        self._error: tuple[Exception, TracebackType | None] | None = None

    async def result(self) -> T_co:
        """What `call`, or `call_one`, would have given or raised. It may be asked again.

        Cancelling this wait leaves the call running. After `cancel`, it raises `UsageError`.
        """
        call = self._call
        if call.is_concluded:
            await anyio.lowlevel.checkpoint()
        if not (call.is_concluded and self._guard.is_closed):
            self._guard.check_usable()
            await call.wait()
        if call.is_cancelled:
            raise UsageError(f"the call to {call.method} was cancelled, so it has no result")
        if call.errors:
            self._raise()
        return self._gather(call) if self._gather else call.results[0]

    def done(self) -> bool:
        """Whether it has been answered, has failed or was cancelled, so `result` would not wait."""
        return self._call.is_concluded or self._call.is_unwanted

    def cancel(self) -> None:
        """Cancel its handlers, or take it out of their mailboxes. It does not wait for that.

        If it is done, its result stays. Either way, no failure of it will be reported.
        """
        self._call.is_unwanted = True
        if self._guard.is_on_its_loop():
            self._call.cancel()
        else:  # not by a portal, which would refuse the clean-up of a handler that is cancelled
            self._guard.call_soon(self._call.cancel)

    @property
    def _loop(self) -> LoopToken:
        return self._guard.loop

    def _raise(self) -> NoReturn:
        """Always the same error, with a traceback that does not grow."""
        if self._error is None:
            call = self._call
            error = call.call_error(call.errors) if self._gather else call.errors[0]
            self._error = error, error.__traceback__
        raise self._error[0].with_traceback(self._error[1])

    def __repr__(self) -> str:
        call = self._call
        ending = "cancelled" if call.is_cancelled else "failed" if call.errors else "answered"
        state = ending if call.is_concluded else "pending"
        return f"<Reply of {call.spec.name}.{call.method}, {state}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a reply cannot leave its process; send its result, or a port for that")

    def __del__(self) -> None:
        if self._call.payloads:  # it may yet come back
            self._guard.call_soon(self._call.let_go)
