"""An actor's own thread, on which its blocking code runs.

The loop hands it one `Job` at a time, and waits. A thread cannot be interrupted, so cancelling a
job cancels only what that has asked of the loop, and then still waits for it.
- All of an actor's plain code runs on this one thread, as thread-locals and CUDA need.
- Only `abandon` gives a job up. That is the end of the grace, and nothing runs here afterwards.
- A job keeps no result or exception once it is over, so an idle thread pins nothing.
"""

import contextvars
import functools
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import anyio
import sniffio

from meshcore._actors.model.context import CARRIED, Identity
from meshcore._base.loop import Notifier, cancellations, stray_cancellation, threadsafe_scheduler
from meshcore._memory.streams import current_contexts
from meshcore._transport.reactor import Reactor
from meshcore.abc import Handoff, ThreadRunner

T = TypeVar("T")


class _Daemon(threading.Thread):
    """A daemon, so that one which is stuck for good cannot keep its process alive.

    A thread is by default what its parent says that it is. This one denies it, so that those which
    an actor starts are waited for, as they would be in a script.
    """

    _is_running = False

    @property
    def daemon(self) -> bool:  # type: ignore[override]
        return not (self._is_running and self is threading.current_thread())

    def run(self) -> None:
        self._is_running = True
        super().run()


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

        thread = _Daemon(target=run, name=name, daemon=True)
        thread.start()

    def handoff(self) -> Handoff:
        return queue.SimpleQueue()

    def now(self) -> float:
        return time.monotonic()

    def call_soon(self, callback: Callable[[], object]) -> None:
        self._call_soon(callback)


class Job:
    """One stretch of blocking code, and the cancel scopes of what it has asked of the loop."""

    __slots__ = ("cancelled", "done", "error", "failed_blocks", "result", "scopes")

    def __init__(self) -> None:
        self.done = False
        self.result: Any = None
        self.error: BaseException | None = None
        self.cancelled = False
        self.failed_blocks: set[object] = set()  # it is as if cancelled, until it has left these
        self.scopes: dict[anyio.CancelScope, None] = {}

    @property
    def is_stopped(self) -> bool:
        return self.cancelled or bool(self.failed_blocks)

    def cancel(self) -> None:
        self.cancelled = True
        self._cancel_scopes()

    def fail_block(self, block: object) -> None:
        self.failed_blocks.add(block)
        self._cancel_scopes()

    def run(self, fn: Callable[..., T], args: Sequence[object], kwargs: Mapping[str, object]) -> T:
        """On the actor's thread, within a longer job but with a cancellation of its own."""
        context = contextvars.copy_context()
        context.run(job_var.set, self)
        try:
            return context.run(fn, *args, **kwargs)
        finally:
            self.done = True

    def _cancel_scopes(self) -> None:
        for scope in list(self.scopes):
            scope.cancel()


job_var: ContextVar[Job | None] = ContextVar("meshcore_job", default=None)

_NOT_SHARED = (job_var, sniffio.current_async_library_cvar)  # between the loop and a thread
_own = threading.local()


def own_thread() -> "ActorThread | None":
    """The one that is running, if it is an actor's."""
    return getattr(_own, "thread", None)


def thread_context() -> contextvars.Context:
    """A copy of this task's context, for a thread."""
    context = contextvars.copy_context()
    if sniffio.current_async_library_cvar.get():
        context.run(sniffio.current_async_library_cvar.set, None)
    return context


def _copy_into_current(context: contextvars.Context) -> None:
    for var, value in context.items():
        if var not in _NOT_SHARED:
            var.set(value)


class ActorThread:
    def __init__(self, threads: ThreadRunner, reactor: Reactor, identity: Identity) -> None:
        self.now = threads.now
        self._reactor = reactor
        self._call_soon = reactor.soon_from_thread
        self._identity = identity
        self._inbox = threads.handoff()
        self._changed = Notifier()
        self._exited = False
        self._abandoned = False
        self.ident: int | None = None
        self._context = thread_context()  # the actor's own
        self._is_busy = False
        self._becoming_idle = threading.Lock()
        threads.start(self._work, identity.name, self._on_exit)

    def lend_context(self) -> None:
        """Set in this task what the thread's jobs have set in the actor's context."""
        _copy_into_current(self._context)

    def borrow_context(self) -> None:
        """The other way, while the thread is idle."""
        self._context.run(_copy_into_current, contextvars.copy_context())

    def while_busy(self, act: Callable[[int], object]) -> bool:
        """Call `act` with the thread's identifier if it is in a job, which cannot end meanwhile."""
        with self._becoming_idle:
            if self._is_busy and self.ident is not None:
                act(self.ident)
            return self._is_busy

    async def run(
        self,
        fn: Callable[[], T],
        context: contextvars.Context | None = None,
        on_begin: Callable[[], object] | None = None,
    ) -> T:
        """Run `fn` there. A thread cannot be interrupted, so when cancelled this still waits.

        `context` is a handler's. The default is the actor's, which lasts from one job to the next.
        """
        job, carried = Job(), [(var, var.get()) for var in CARRIED] if context is None else ()
        self._inbox.put((self._context if context is None else context, job, fn, on_begin, carried))
        del fn
        try:
            await self._reactor.poll_inline(lambda: job.done)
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
            # Nothing cancels a thread, so that came from a loop of the job's own.
            raise stray_cancellation(error) if isinstance(error, cancellations()) else error
        finally:
            del error

    async def run_to_the_end(self, fn: Callable[[], object], context: contextvars.Context) -> None:
        """For clean-up, which may use the portal even though its handler was cancelled."""
        with anyio.CancelScope(shield=True):
            await self.run(fn, context)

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
        self.ident, _own.thread = threading.get_ident(), self
        while item := self._inbox.get():
            context, job = item[:2]
            context.run(self._do, *item[1:])
            del item, context
            self._call_soon(functools.partial(self._finish, job))

    def _do(
        self,
        job: Job,
        fn: Callable[[], object],
        on_begin: Callable[[], object] | None,
        carried: Sequence[tuple[ContextVar[Any], object]],
    ) -> None:
        for var, value in carried:
            var.set(value)
        job_var.set(job)
        if on_begin is not None:
            self._call_soon(on_begin)
        try:
            try:
                self._is_busy = True
                job.result = fn()
            finally:
                with self._becoming_idle:
                    self._is_busy = False
                self._identity.contexts = self._identity.resting_contexts = current_contexts()
        except BaseException as error:  # or a signal handler's, at any point in the above
            job.error, self._is_busy = error, False

    def _finish(self, job: Job) -> None:
        job.done = True
        self._changed.notify()

    def _on_exit(self) -> None:
        self._exited = True
        self._changed.notify()
