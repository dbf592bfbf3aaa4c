"""An actor's own thread, on which its blocking code runs."""

import contextvars
import functools
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import anyio

from meshcore._actors.context import CARRIED
from meshcore._actors.sender import Sender
from meshcore._base.loop import Signal, threadsafe_scheduler
from meshcore._memory.gpu import current_contexts
from meshcore._transport.pump import Pump
from meshcore.abc import Handoff, ThreadRunner

T = TypeVar("T")


class RealThreads(ThreadRunner):
    def __init__(self) -> None:
        self._call_soon = threadsafe_scheduler()

    def start(self, fn: Callable[[], object], name: str, on_exit: Callable[[], object]) -> None:
        def run() -> None:
            try:
                fn()
            finally:
                self._call_soon(join)

        def join() -> None:
            thread.join()  # it has only to return
            on_exit()

        # A daemon, so that one which is stuck for good cannot keep its process alive.
        thread = threading.Thread(target=run, name=name, daemon=True)
        thread.start()

    def handoff(self) -> Handoff:
        return queue.SimpleQueue()

    def call_soon(self, callback: Callable[[], object]) -> None:
        self._call_soon(callback)


class Job:
    """One stretch of blocking code, and the cancel scopes of what it has asked of the loop."""

    __slots__ = ("cancelled", "done", "error", "result", "scopes")

    def __init__(self) -> None:
        self.done = False
        self.result: Any = None
        self.error: BaseException | None = None
        self.cancelled = False
        self.scopes: dict[anyio.CancelScope, None] = {}

    def cancel(self) -> None:
        self.cancelled = True
        for scope in list(self.scopes):
            scope.cancel()

    def run(self, fn: Callable[..., T], args: Sequence[object], kwargs: Mapping[str, object]) -> T:
        """On the actor's thread, within a longer job but with a cancellation of its own."""
        token = job_var.set(self)
        try:
            return fn(*args, **kwargs)
        finally:
            self.done = True
            job_var.reset(token)


job_var: ContextVar[Job | None] = ContextVar("meshcore_job", default=None)


class ActorThread:
    def __init__(self, threads: ThreadRunner, pump: Pump, sender: Sender) -> None:
        self._pump = pump
        self._call_soon = pump.soon_from_thread
        self._sender = sender
        self._inbox = threads.handoff()
        self._changed = Signal()
        self._exited = False
        self._abandoned = False
        self.ident: int | None = None
        # A context of its own, which lasts from one job to the next as thread-locals do.
        work = functools.partial(contextvars.Context().run, self._work)
        threads.start(work, sender.name, self._on_exit)

    async def run(self, fn: Callable[[], T], on_begin: Callable[[], object] | None = None) -> T:
        """Run `fn` there. A thread cannot be interrupted, so when cancelled this still waits."""
        job = Job()
        self._inbox.put((job, fn, on_begin, [var.get() for var in CARRIED]))
        del fn
        try:
            await self._pump.stand_in(lambda: job.done)
            await self._wait_for(job)
        except anyio.get_cancelled_exc_class():
            job.cancel()
            with anyio.CancelScope(shield=True):
                await self._wait_for(job)
            raise
        finally:
            result, error, job.result, job.error = job.result, job.error, None, None
        if error is None:
            return result  # type: ignore[no-any-return]
        try:
            raise error
        finally:
            del error

    async def run_to_the_end(self, fn: Callable[[], object]) -> None:
        """For clean-up, which may use the portal even though its handler was cancelled."""
        with anyio.CancelScope(shield=True):
            await self.run(fn)

    async def _wait_for(self, job: Job) -> None:
        while not job.done and not self._abandoned:
            await self._changed.wait()

    def abandon(self) -> None:
        """Wait no longer for whatever it is running."""
        self._abandoned = True
        self._changed.notify()

    async def aclose(self) -> None:
        self._inbox.put(None)
        with anyio.CancelScope(shield=True):
            while not self._exited and not self._abandoned:
                await self._changed.wait()

    def _work(self) -> None:
        self.ident = threading.get_ident()
        while order := self._inbox.get():
            job, fn, on_begin, values = order
            for var, value in zip(CARRIED, values, strict=True):
                var.set(value)
            job_var.set(job)
            if on_begin is not None:
                self._call_soon(on_begin)
            try:
                job.result = fn()
                self._sender.contexts = current_contexts()
            except BaseException as error:
                job.error = error
            del order, fn
            self._call_soon(functools.partial(self._finish, job))

    def _finish(self, job: Job) -> None:
        job.done = True
        self._changed.notify()

    def _on_exit(self) -> None:
        self._exited = True
        self._changed.notify()
