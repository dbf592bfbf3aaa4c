"""The thread behind an `Executor`: it holds a pool open, and gives each future its outcome.

- A future is pending, and so can be cancelled, until a worker is free for it.
- Every future gets an outcome, however the pool ends (G6).
- Nothing here refers to the executor, so one that is dropped can be shut down.
"""

import concurrent.futures
import contextlib
import logging
import multiprocessing
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Future
from threading import _register_atexit  # type: ignore[attr-defined]
from typing import Any

import anyio
import msgspec

from meshcore import Actor, Block, UsageError, endpoint
from meshcore._base.errors import lone, summarize
from meshcore._base.loop import Notifier, threadsafe_scheduler
from meshcore._lowlevel import carry_trace
from meshcore._pools.actors import ActorPool
from meshcore._pools.pool import Pool, leave_output_unlabelled

Initializer = Callable[..., object] | None


class Task(msgspec.Struct, frozen=True):
    future: Future[Any]
    fn: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    adopt_trace: Callable[[], None] = msgspec.field(default_factory=carry_trace)


class _Raised(msgspec.Struct, frozen=True):
    """What a task has raised, if that would end an actor or could not pass through a coroutine."""

    error: BaseException


class Worker(Actor):
    def __init__(self, initializer: Initializer, initargs: Sequence[object], key: bytes) -> None:
        multiprocessing.current_process().authkey = key  # or a `Manager`'s proxies are refused
        if initializer is not None:
            initializer(*initargs)

    @endpoint
    def run(self, fn: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        try:
            return fn(*args, **kwargs)
        except BaseException as error:
            if isinstance(error, Exception) and not isinstance(error, StopIteration):
                raise
            return _Raised(error)


class Manager:
    def __init__(
        self, block: Block[Pool, Any], size: int, initializer: Initializer, initargs: Any
    ) -> None:
        self.failure: BaseException | None = None
        self._size = size
        self._pending: deque[Task] = deque()
        self._due: deque[Task] = deque()  # they count as running, and the loop has yet to take them
        self._running: set[Future[Any]] = set()
        self._is_closed = self._is_aborted = False
        self._lock = threading.RLock()  # the collector may close it, on a thread that has this
        self._changed = Notifier()
        self._call_soon: Callable[[Callable[[], object]], None] = lambda callback: None
        self._pid = os.getpid()
        self._ended = threading.Event()
        # A daemon, so that Ctrl-C can end the wait in `_finish_all`.
        self._thread: threading.Thread | None = threading.Thread(
            target=self._main,
            args=(block, initializer, initargs),
            name="meshcore executor",
            daemon=True,
        )
        _managers.add(self)
        self._thread.start()

    def put(self, task: Task) -> None:
        if self._pid != os.getpid():
            raise UsageError("this executor was made before a fork, and is of no use in the child")
        with self._lock:
            if self.failure is not None:
                raise self._broken()
            if self._is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._pending.append(task)
            if self._promote():
                self._call_soon(self._changed.notify)

    def close(self) -> None:
        if self._pid == os.getpid():
            with self._lock:
                self._is_closed = True
                self._call_soon(self._changed.notify)

    def cancel_pending(self) -> None:
        with self._lock:
            pending, self._pending = self._pending, deque()
        for task in pending:
            task.future.cancel()
            task.future.set_running_or_notify_cancel()

    def abort(self) -> None:
        """For Ctrl-C, which does not reach the workers by itself."""
        self._is_aborted = True
        self.close()
        self.cancel_pending()

    def join(self) -> None:
        thread = self._thread
        if thread in (None, threading.current_thread()) or self._pid != os.getpid():
            return  # as in a future's callback
        assert thread is not None
        try:
            self._ended.wait()
        except KeyboardInterrupt:
            self.abort()
            raise
        thread.join()
        self._thread = None

    def _promote(self) -> bool:
        """With the lock. Whether a worker was free for the next task."""
        while self._pending and len(self._running) < self._size:
            if (task := self._pending.popleft()).future.set_running_or_notify_cancel():
                self._running.add(task.future)
                self._due.append(task)
                return True
        return False

    def _broken(self) -> BrokenExecutor:
        assert self.failure is not None
        error = BrokenExecutor(f"this executor has ended: {summarize(self.failure)}")
        error.__cause__ = self.failure
        return error

    # On its own thread

    def _main(self, *args: Any) -> None:
        try:
            anyio.run(self._serve, *args, backend="trio")
            failure = KeyboardInterrupt() if self._is_aborted else None
        except BaseException as raised:
            failure = lone(raised)  # type: ignore[assignment]
            # As the standard ones do, since there may be no future to tell.
            logging.getLogger("concurrent.futures").critical("an executor failed", exc_info=failure)
        try:
            with self._lock:
                self.failure, self._size = failure, sys.maxsize
                while self._promote():
                    pass
            self._due.clear()
            while self._running:
                _settle(self._running.pop(), _Raised(self._broken()))
        finally:
            self._ended.set()

    async def _serve(self, block: Block[Pool, Any], initializer: Initializer, args: Any) -> None:
        with self._lock:
            self._call_soon = threadsafe_scheduler()
        async with anyio.create_task_group() as whole:
            whole.start_soon(self._cancel_if_aborted, whole.cancel_scope)
            async with block as pool:
                leave_output_unlabelled(pool)
                key = bytes(multiprocessing.current_process().authkey)
                workers = await pool.spawn(Worker, initializer, args, key)
                async with anyio.create_task_group() as group:
                    while self._running or not self._is_closed:
                        while self._due:
                            group.start_soon(self._keep_running, workers, [self._due.popleft()])
                        await self._changed.wait()
            whole.cancel_scope.cancel()

    async def _cancel_if_aborted(self, scope: anyio.CancelScope) -> None:
        while not self._is_aborted:
            await self._changed.wait()
        scope.cancel()

    async def _keep_running(self, workers: ActorPool[Worker], tasks: list[Task]) -> None:
        """The list is emptied, so that no task's arguments outlast it."""
        while tasks:
            await self._run(workers, tasks.pop())
            tasks += [self._due.popleft()] if self._due else []
        self._changed.notify()

    async def _run(self, workers: ActorPool[Worker], task: Task) -> None:
        task.adopt_trace()
        try:
            result = await workers.call_one("run", task.fn, *task.args, **task.kwargs)
        except Exception as error:
            result = _Raised(error)
        with self._lock:
            self._running.remove(task.future)
            self._promote()
        _settle(task.future, result)


def _settle(future: Future[Any], result: object) -> None:
    with contextlib.suppress(concurrent.futures.InvalidStateError):  # its holder has set it
        if isinstance(result, _Raised):
            future.set_exception(result.error)
        else:
            future.set_result(result)


_managers: weakref.WeakSet[Manager] = weakref.WeakSet()


def _finish_all() -> None:
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for manager in (managers := list(_managers)):
        if was_interrupted and not hasattr(sys, "ps1"):
            manager.abort()
        manager.close()
    for manager in managers:
        manager.join()


_register_atexit(_finish_all)  # before `atexit`, while threads and imports still work
