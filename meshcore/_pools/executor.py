"""`Executor`: a `concurrent.futures.Executor` on a pool, whose loop is on a thread of its own.

- A future is pending, and so can be cancelled, until a worker is free for it.
- Every future gets an outcome, however the pool ends (G6).
- The thread refers to the `_Manager` alone, so an executor that is dropped is shut down.
"""

import concurrent.futures
import contextlib
import functools
import itertools
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future
from threading import _register_atexit  # type: ignore[attr-defined]
from typing import Any, ParamSpec, TypeVar

import anyio
import msgspec

from meshcore import Actor, Block, endpoint
from meshcore._base.config import as_whole
from meshcore._base.errors import InvalidType, InvalidValue, UsageError, lone, summarize
from meshcore._base.loop import Notifier, threadsafe_scheduler
from meshcore._pools.actors import ActorPool
from meshcore._pools.pool import Pool, leave_output_unlabelled, open_pool

P = ParamSpec("P")
T = TypeVar("T")


class ExecutorShutDown(UsageError, RuntimeError):
    pass


class Executor(concurrent.futures.Executor):
    """Runs functions in worker processes: lambdas and a script's own too, with no `__main__` guard.

    A worker that dies fails only the task that it was running, with `ActorDied`, and is replaced.
    If the pool itself fails, as when `initializer` raises, every task raises `BrokenExecutor`.

    Args:
        max_workers: The default is the number of cores that this process may use.
        initializer: Each worker calls it with `initargs` before its first task.
        pool_arguments: Those of `open_pool`, but for `node`.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        **pool_arguments: Any,
    ) -> None:
        if isinstance(max_workers, int) and max_workers <= 0:
            raise InvalidValue(f"max_workers must be greater than 0, not {max_workers}")
        count = len(os.sched_getaffinity(0)) if max_workers is None else max_workers
        if initializer is not None and not callable(initializer):
            raise InvalidType(f"initializer must be a function, not {initializer!r}")
        if "node" in pool_arguments:
            raise InvalidType("an Executor has a node of its own, and takes no node=")
        self._max_workers = as_whole("max_workers", count, 1)  # Dask reads this
        block = open_pool(self._max_workers, **pool_arguments)
        self._manager = _Manager(block, initializer, tuple(initargs))
        weakref.finalize(self, self._manager.close).atexit = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """It never waits. `fn` and its arguments are pickled when a worker is free for them."""
        self._manager.put(_Task(future := Future[T](), fn, args, kwargs))
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[T]:
        """As the standard one. Each `chunksize` items are one task, and fail together."""
        if as_whole("chunksize", chunksize, 1) == 1:
            return super().map(fn, *iterables, timeout=timeout, **options)
        rows = zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(rows, chunksize)), [])
        results = super().map(functools.partial(_run_chunk, fn), chunks, timeout=timeout, **options)
        return (result for chunk in results for result in chunk)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and end the workers once the rest are done."""
        self._manager.close()
        if cancel_futures:
            self._manager.cancel_pending()
        if wait:
            self._manager.join()

    @property
    def _broken(self) -> bool:
        """The standard ones have this, and their tests read it."""
        return self._manager.failure is not None


def _run_chunk(fn: Callable[..., T], rows: Sequence[Sequence[object]]) -> list[T]:
    return list(itertools.starmap(fn, rows))


class _Task(msgspec.Struct, frozen=True):
    future: Future[Any]
    fn: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]


class _Exit(msgspec.Struct, frozen=True):
    """A task has raised something like `SystemExit`, which is no reason for its worker to end."""

    error: BaseException


class Worker(Actor):
    def __init__(
        self, initializer: Callable[..., object] | None, initargs: Sequence[object]
    ) -> None:
        if initializer is not None:
            initializer(*initargs)

    @endpoint
    def run(self, fn: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        try:
            return fn(*args, **kwargs)
        except (SystemExit, KeyboardInterrupt) as error:
            return _Exit(error)


class _Manager:
    def __init__(
        self, block: Block[Pool, Any], initializer: Callable[..., object] | None, initargs: Any
    ) -> None:
        self.failure: BaseException | None = None
        self._pending: deque[_Task] = deque()
        self._running: set[Future[Any]] = set()
        self._is_closed = False
        self._lock = threading.RLock()  # the collector may close it, on a thread that has this
        self._changed = Notifier()
        self._call_soon: Callable[[Callable[[], object]], None] = lambda callback: None
        self._pid = os.getpid()
        serve = functools.partial(self._serve, block, initializer, initargs)
        # A daemon, so that Ctrl-C can end the wait in `_finish_all`.
        self._thread = threading.Thread(
            target=self._main, args=[serve], name="meshcore executor", daemon=True
        )
        _managers.add(self)
        self._thread.start()

    def put(self, task: _Task) -> None:
        with self._lock:
            if self._pid != os.getpid():
                raise UsageError(
                    "this executor was made before a fork, and is of no use in the child"
                )
            if self.failure is not None:
                raise self._broken()
            if self._is_closed:
                raise ExecutorShutDown("cannot schedule new futures after shutdown")
            self._pending.append(task)
            if len(self._pending) == 1:
                self._call_soon(self._changed.notify)

    def close(self) -> None:
        if self._pid == os.getpid():
            with self._lock:
                self._is_closed = True
                self._call_soon(self._changed.notify)

    def cancel_pending(self) -> None:
        while task := self._take():
            task.future.cancel()
            task.future.set_running_or_notify_cancel()

    def join(self) -> None:
        if self._thread is not threading.current_thread():  # as in a future's callback
            self._thread.join()

    def _take(self) -> _Task | None:
        with self._lock:
            return self._pending.popleft() if self._pending else None

    def _broken(self) -> BrokenExecutor:
        assert self.failure is not None
        error = BrokenExecutor(f"this executor's pool has failed: {summarize(self.failure)}")
        error.__cause__ = self.failure
        return error

    # On its own thread

    def _main(self, serve: Callable[[], Any]) -> None:
        try:
            anyio.run(serve, backend="trio")
        except BaseException as raised:
            failure = lone(raised)
            # As the standard ones do, since there may be no future to tell.
            logging.getLogger("concurrent.futures").critical("an executor failed", exc_info=failure)
            with self._lock:
                self.failure = failure
            while task := self._take():
                if task.future.set_running_or_notify_cancel():
                    self._running.add(task.future)
            while self._running:
                self._running.pop().set_exception(self._broken())

    async def _serve(
        self, block: Block[Pool, Any], initializer: Callable[..., object] | None, initargs: Any
    ) -> None:
        with self._lock:
            self._call_soon = threadsafe_scheduler()
        async with block as pool:
            leave_output_unlabelled(pool)
            workers = await pool.spawn(Worker, initializer, initargs)
            async with anyio.create_task_group() as group:
                for _ in range(len(pool)):
                    group.start_soon(self._feed, workers)

    async def _feed(self, workers: ActorPool[Worker]) -> None:
        while not self._is_closed or self._pending:
            if (task := self._take()) is None:
                await self._changed.wait()
            elif task.future.set_running_or_notify_cancel():
                await self._run(workers, task)
            del task

    async def _run(self, workers: ActorPool[Worker], task: _Task) -> None:
        self._running.add(future := task.future)
        try:
            result = await workers.call_one("run", task.fn, *task.args, **task.kwargs)
        except Exception as error:
            result = _Exit(error)
        self._running.remove(future)
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # its holder has set it
            if isinstance(result, _Exit):
                future.set_exception(result.error)
            else:
                future.set_result(result)


_managers: weakref.WeakSet[_Manager] = weakref.WeakSet()


def _finish_all() -> None:
    for manager in (managers := list(_managers)):
        manager.close()
    for manager in managers:
        manager.join()


_register_atexit(_finish_all)  # before `atexit`, while threads and imports still work
