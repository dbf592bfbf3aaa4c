"""`preload=`: modules that are imported once on a host, before its workers are forked.

A worker must be as it would have been had it imported them itself:
- A fork has none of its parent's threads, and no use of CUDA, so a module that starts either is
  refused.
- Libraries size their thread pools and seed their generators as they are imported. Both are done
  again in each worker.
- A worker whose environment differs in a variable that an import has read must import them itself.
"""

import contextlib
import importlib
import os
import random
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import threadpoolctl

from meshcore._agent.interpreter import SHARE, THREADS
from meshcore._agent.introspection.stacks import is_installed, is_users, thread_frames
from meshcore._agent.resources import VISIBLE_DEVICES
from meshcore._base.errors import UsageError, summarize
from meshcore._base.loop import caller_frame
from meshcore._native import cuda

_SURVIVES_A_FORK = {"jemalloc_bg_thd"}  # Arrow's allocator does without it in a child
_THREADS_EXIT = 0.5  # how long those that were on their way out get
_APPLIED_LATER = {THREADS, SHARE, VISIBLE_DEVICES}  # libraries read these, and keep nothing
_ADVICE = "Preload only modules that leave that for later, and do the rest in setup="


class Preloaded:
    def __init__(self, modules: Sequence[str]) -> None:
        """Import them, or raise `UsageError`."""
        with _recording_reads() as self._read, _recording_seeds() as seeds:
            for module in modules:
                _import_before_fork(module)
        self._random = random.getstate() if seeds else None  # Python reseeds it in a fork
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            finalizer.atexit = False  # or one worker's exit would remove a folder of them all
        self._thread_pools = threadpoolctl.ThreadpoolController()
        sys.stdout.flush()  # or each worker would write it again

    def variables_missed(self, env: Mapping[str, str]) -> list[str]:
        return sorted(name for name in self._read.keys() & env if env[name] != self._read[name])

    def adopt(self) -> None:
        """In a worker, once it has its environment."""
        torch: Any = sys.modules.get("torch")
        if (threads := os.environ.get(THREADS, "").strip()).isdecimal() and int(threads):
            for pool in self._thread_pools.lib_controllers:
                if f"{pool.internal_api.upper()}_NUM_THREADS" not in os.environ:
                    pool.set_num_threads(int(threads))
            if torch:
                torch.set_num_threads(int(threads))
        # A seed that a module has chosen stays. torch's own are wider than people's.
        if torch and torch.initial_seed() >= 1 << 32:
            torch.default_generator.seed()
        if (numpys := sys.modules.get("numpy.random")) and _is_unseeded(numpys):
            numpys.seed()
        if self._random is not None:
            random.setstate(self._random)


def _is_unseeded(numpys: Any) -> bool:
    return numpys.get_bit_generator()._seed_seq is not None  # which `seed` clears


def _import_before_fork(module: str) -> None:
    try:
        importlib.import_module(module)
    except BaseException as error:
        raise UsageError(f"cannot preload {module!r}: {summarize(error)}") from error
    if cuda.is_initialised():
        raise UsageError(
            f"cannot preload {module!r}: importing it initialises CUDA, which no fork can use. "
            + _ADVICE
        )
    if _other_threads() and (threads := _threads_left_by_a_fork()):
        raise UsageError(
            f"cannot preload {module!r}: importing it starts threads ({', '.join(threads[:4])}), "
            f"which a fork would lack. {_ADVICE}"
        )


def _threads_left_by_a_fork() -> list[str]:
    """A library that can be forked, as OpenBLAS can, ends its threads beforehand."""
    if threading.active_count() == 1:
        if not (pid := os.fork()):
            os._exit(0)
        os.waitpid(pid, 0)
    give_up = time.monotonic() + _THREADS_EXIT
    while (threads := _other_threads()) and time.monotonic() < give_up:
        time.sleep(0.005)  # nothing announces the end of a native thread
    return threads


def _other_threads() -> list[str]:
    pythons, names = {each.native_id: each.name for each in threading.enumerate()}, []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            name = pythons.get(int(task.name)) or (task / "comm").read_text().strip()
            if int(task.name) != os.getpid() and name not in _SURVIVES_A_FORK:
                names.append(name)
    return names


@contextlib.contextmanager
def _recording_reads() -> Iterator[dict[str, str | None]]:
    """Each variable that Python code looks up, and what it was at the start."""
    before, read, plain = dict(os.environ), dict[str, str | None](), type(os.environ)

    def look_up(self: Any, name: str) -> Any:
        if name not in _APPLIED_LATER or not _is_for_a_library():
            read[name] = before.get(name)
        return plain.__getitem__(self, name)

    os.environ.__class__ = type(plain.__name__, (plain,), {"__getitem__": look_up})
    try:
        yield read
    finally:
        os.environ.__class__ = plain


def _is_for_a_library() -> bool:
    """Whether the nearest code on the stack that is not Python's own is an installed package's."""
    files = [frame.f_code.co_filename for frame in reversed(thread_frames(caller_frame()))]
    return is_installed(next(filter(is_users, files), ""))


@contextlib.contextmanager
def _recording_seeds() -> Iterator[list[object]]:
    def seed(a: Any = None, version: int = 2) -> None:
        seeds[:] = [] if a is None else [a]
        plain(a, version)

    seeds, plain = list[object](), random.seed
    random.seed = seed
    try:
        yield seeds
    finally:
        random.seed = plain
