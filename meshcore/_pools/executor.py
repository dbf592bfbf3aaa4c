"""`Executor`: a `concurrent.futures.Executor` on a pool."""

import concurrent.futures
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from meshcore._base import cgroups
from meshcore._base.config import as_whole
from meshcore._base.errors import InvalidType, InvalidValue
from meshcore._base.system import require_linux
from meshcore._pools.futures import Manager, Task
from meshcore._pools.pool import open_pool

P = ParamSpec("P")
T = TypeVar("T")

_POOL_ARGUMENTS = [
    name for name in inspect.signature(open_pool).parameters if name not in ("replicas", "node")
]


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
        require_linux()
        count = cgroups.cores() if max_workers is None else max_workers
        if initializer is not None and not callable(initializer):
            raise InvalidType(f"initializer must be a function, not {initializer!r}")
        if unknown := sorted(pool_arguments.keys() - _POOL_ARGUMENTS):
            known = ", ".join(_POOL_ARGUMENTS)
            raise InvalidType(f"Executor takes no {unknown[0]}=; for its pool, it takes {known}")
        self._max_workers = as_whole("max_workers", count, 1)  # Dask reads this
        block = open_pool(self._max_workers, **pool_arguments)
        self._manager = Manager(block, self._max_workers, initializer, tuple(initargs))
        weakref.finalize(self, self._manager.close).atexit = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """It never waits. `fn` and its arguments are pickled when a worker is free for them."""
        self._manager.put(Task(future := Future[T](), fn, args, kwargs))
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

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._manager.abort()
        self.shutdown()

    @property
    def _broken(self) -> bool:
        """The standard ones have this, and their tests read it."""
        return self._manager.failure is not None


def _run_chunk(fn: Callable[..., T], rows: Sequence[Sequence[object]]) -> list[T]:
    return [fn(*row) for row in rows]  # not by an iterator, which a `StopIteration` would end
