"""Doing slow things to memory without stalling the loop."""

import ctypes
import functools
import os
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sized
from contextlib import suppress
from typing import Any, TypeVar

import anyio
import outcome

from meshcore._base.errors import TransferError, summarize
from meshcore._base.loop import Notifier, logger
from meshcore._memory.regions import Region
from meshcore.abc import ThreadRunner

T = TypeVar("T")

SLICE = 1 << 20  # about 2 ms to copy into pages that were never touched, and 0.1 ms otherwise
_TURN_SECONDS, _TURN_BYTES = 0.001, 16 << 20
_EAGER_SECONDS, _LONGEST_NAP = 0.001, 0.02  # a loop cannot sleep for less than the first


class Copier:
    """This one just blocks. Its coroutines never suspend, so `finish` can run them."""

    def begin(self) -> None:
        """A new job gets a turn of its own, so that a small one is done with no checkpoint."""

    async def pace(self, size: int) -> None:
        """Call this before each copy of up to a `SLICE` of host memory."""

    def copy_now(self, to: Region, source: Region) -> None:
        """Between host memory, with no checkpoint."""
        ctypes.memmove(to.address, source.address, source.size)

    async def run_blocking(self, fn: Callable[[], T]) -> T:
        return fn()

    async def run_to_the_end(self, fn: Callable[[], object]) -> None:
        fn()

    async def poll(self, is_done: Callable[[], bool], *, to_the_end: bool = False) -> None:
        """Wait for a GPU, which has no way to wake a loop. With `to_the_end`, even if cancelled."""
        while not is_done():
            time.sleep(50e-6)  # noqa: ASYNC251 - this copier blocks

    async def reclaim(self) -> None:
        """Free the GPU memory that is being kept for reuse, or that queued work still holds."""

    def dispose(self, free: Callable[[], object]) -> None:
        """Have `free` called, which may be slow. Safe from a finalizer, on any thread."""
        try:
            free()
        except TransferError as error:
            logger.warning("GPU memory could not be given back: %s", summarize(error))


BLOCKING = Copier()


class BlockingCopier(Copier):
    """It blocks too, but what may have to wait for a GPU before it is freed is left to another."""

    def __init__(self, other: Copier) -> None:
        self._other = other

    def dispose(self, free: Callable[[], object]) -> None:
        self._other.dispose(free)


class Disposal:
    """Has `free` called by `Copier.dispose` once nothing refers to this."""

    def __init__(self, copier: Copier, free: Callable[[], object]) -> None:
        self._copier = copier
        self._free = free
        self._pid = os.getpid()

    def __del__(self) -> None:
        if self._pid == os.getpid():  # a fork has no CUDA
            self._copier.dispose(vars(self).pop("_free"))


def finish(work: Coroutine[Any, Any, T]) -> T:
    """Run something that was given `BLOCKING` as its copier."""
    try:
        work.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    raise AssertionError("it waited")


class LoopCopier(Copier):
    """Copies in slices between turns of the loop, and blocks only on short-lived threads."""

    def __init__(self, threads: ThreadRunner) -> None:
        self.on_reclaim: Callable[[], Awaitable[None]] = BLOCKING.reclaim
        self._threads = threads
        self._turn = anyio.Lock()
        self._copied = 0
        self._began = 0.0
        self._running = 0
        self._changed = Notifier()
        self._garbage: deque[Callable[[], object]] = deque()
        self._pid: int | None = os.getpid()  # None once closed

    async def pace(self, size: int) -> None:
        now = anyio.current_time()
        if self._copied >= SLICE and (
            self._copied >= _TURN_BYTES or now - self._began > _TURN_SECONDS
        ):
            async with self._turn:  # so one copy goes on in each turn, however many there are
                self._copied, self._began = 0, anyio.current_time()
        self._copied += size

    def begin(self) -> None:
        self._copied, self._began = 0, anyio.current_time()

    async def run_blocking(self, fn: Callable[[], T]) -> T:
        """If this is cancelled the thread runs on, holding all that `fn` refers to (G11)."""
        outcomes = self._launch(fn)
        await self._wait_for(outcomes)
        return outcomes.pop().unwrap()

    async def run_to_the_end(self, fn: Callable[[], object]) -> None:
        """For something that writes where the caller may look once it has been cancelled."""
        outcomes = self._launch(fn)
        try:
            await self._wait_for(outcomes)
        finally:
            await self._see_out(outcomes)
        outcomes.pop().unwrap()

    async def poll(self, is_done: Callable[[], bool], *, to_the_end: bool = False) -> None:
        began = time.monotonic()
        try:
            while not is_done():
                await _pause(time.monotonic() - began)
        except anyio.get_cancelled_exc_class():
            while to_the_end and not is_done():  # asyncio's own cancellation goes through a shield
                with anyio.CancelScope(shield=True), suppress(anyio.get_cancelled_exc_class()):
                    await _pause(time.monotonic() - began)
            raise

    async def reclaim(self) -> None:
        await self.on_reclaim()

    def copy_now(self, to: Region, source: Region) -> None:
        """One core cannot use all of memory's bandwidth, so a thread works from the other end."""
        starts, in_a_slice = deque(range(0, source.size, SLICE)), threading.Lock()

        def copy_slice(start: int) -> None:
            size = min(SLICE, source.size - start)
            ctypes.memmove(to.address + start, source.address + start, size)  # without the GIL

        def help() -> None:
            with suppress(IndexError):
                while True:
                    with in_a_slice:
                        copy_slice(starts.pop())

        with suppress(RuntimeError):  # no thread can be had
            self._start(help)
        try:
            with suppress(IndexError):
                while True:
                    copy_slice(starts.popleft())
        finally:
            starts.clear()
            with in_a_slice:  # a thread that has yet to start will find nothing to do
                to = source = None  # type: ignore[assignment]

    async def _wait_for(self, outcomes: Sized) -> None:
        while not outcomes:
            await self._changed.wait()

    async def _see_out(self, outcomes: Sized) -> None:
        while not outcomes:  # asyncio's own cancellation goes through a shield
            with anyio.CancelScope(shield=True), suppress(anyio.get_cancelled_exc_class()):
                await self._changed.wait()

    def dispose(self, free: Callable[[], object]) -> None:
        self._garbage.append(free)
        if self._pid == os.getpid():
            self._threads.call_soon(self._collect_soon)
        else:
            self._collect()

    async def aclose(self) -> None:
        """Free what is waiting to be, and see the threads out. None is started to free any more."""
        self._collect_soon()
        self._pid = None
        while self._running:
            await self._changed.wait()

    def close(self) -> None:
        """From now on, whoever lets go of something frees it."""
        self._pid = None
        self._collect()

    def _launch(self, fn: Callable[[], T]) -> list[outcome.Outcome[T]]:
        outcomes: list[outcome.Outcome[T]] = []
        self._start(lambda: outcomes.append(outcome.capture(fn)))
        return outcomes

    def _start(self, work: Callable[[], object]) -> None:
        box = [work]  # emptied by the thread, so that what `work` holds goes as soon as it ends
        self._threads.start(lambda: box.pop()(), "meshcore memory", self._on_exit)
        self._running += 1

    def _on_exit(self) -> None:
        self._running -= 1
        self._changed.notify()

    def _collect_soon(self) -> None:
        if self._garbage and self._pid is not None:
            jobs = deque(self._garbage.popleft() for _ in range(len(self._garbage)))
            try:
                self._start(functools.partial(_free_all, jobs))
            except RuntimeError:  # no thread can be had, and this is a callback of the loop's (G9)
                _free_all(jobs)

    def _collect(self) -> None:
        _free_all(self._garbage)


async def _pause(waited: float) -> None:
    """So that a wait is over at once if it is short, and otherwise a little late."""
    await anyio.sleep(0 if waited < _EAGER_SECONDS else min(waited / 16, _LONGEST_NAP))


def _free_all(garbage: deque[Callable[[], object]]) -> None:
    while True:
        try:
            BLOCKING.dispose(garbage.popleft())
        except IndexError:
            return
