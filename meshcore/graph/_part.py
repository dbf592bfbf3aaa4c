"""One actor's part in a graph: its steps, run after run.

The steps are a generator, which runs wherever it is stepped: on the loop, or on the actor's thread.
It yields what it needs, and moves only when it has to. So a chain of plain tasks never meets an
event loop, and a chain of async ones never meets a thread.

1. A result is pickled and sent as soon as it exists, before anything can change it. What is left
   of a write is to wait until the reader has acknowledged all but `capacity` of the values.
2. After a task that raised or was cancelled, the actor skips the rest of that run, and so does any
   actor that needs a skipped result. Reads and writes go on, with `NOTHING`, so no run is torn.
"""

import contextvars
import enum
import functools
import itertools
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Final, TypeAlias, TypeVar, TypeVarTuple

import anyio

from meshcore import TransferError
from meshcore._lowlevel import (
    cancellations,
    has_changed,
    is_cancelled,
    pack_error,
    split_cancellation,
    stray_cancellation,
)
from meshcore._lowlevel.dataflow import Cancelled, Job, Parcel, Sealed, Turn
from meshcore.graph import _torch
from meshcore.graph._mail import NOTHING, Mail, news_tag
from meshcore.graph._model import CALLER, Edge, Script, Task, Verb
from meshcore.graph._nests import fill
from meshcore.graph._transfers import Transfers


class Need(enum.Enum):
    MAIL = enum.auto()
    THREAD = enum.auto()


T = TypeVar("T")
Ts = TypeVarTuple("Ts")
Wish: TypeAlias = Need | Callable[[], Awaitable[object]]  # the latter is awaited on the loop
Steps: TypeAlias = Generator[Wish, None, T]

_SKIPPED: Final[Any] = object()


class Part:
    def __init__(self, script: Script, mail: Mail, arrived: dict[int, Sealed], turn: Turn) -> None:
        self.transfers = Transfers(script, mail, arrived)
        self.is_on_thread = False
        self.is_stopped = False
        self.scope = anyio.CancelScope()  # the one that wishes are awaited in
        self._script = script
        self._tray = mail.tray
        self._routes = mail.routes
        self._arrived = arrived
        self._turn = turn
        self._done = mail.tray.pack(None, "None")
        self.has_changed_context = False  # that of the task which drives it
        self._may_block_the_loop = any(
            verb is Verb.COMPUTE and task.is_async for verb, task in script.steps
        )
        self._run = self._first_tag = 0
        self._is_skipping = False
        self.values: dict[int, Any] = {}  # by edge
        self._cancelled: set[int] = set()
        self._job = -1, Job()  # the latest task's, and its run

    def cancel(self, run: int) -> None:
        """On the loop, as is `stop`."""
        if run >= self._run:
            self._cancelled.add(run)
        current, job = self._job
        if current == run:
            job.cancel()

    def stop(self) -> None:
        """Cancel the task that is running, and start no other."""
        self.is_stopped = True
        self._job[1].cancel()

    def steps(self) -> Steps[None]:
        actions: dict[Verb, Callable[[Any], Steps[None]]] = {
            Verb.READ: self._read,
            Verb.COMPUTE: self._compute,
            Verb.WRITE: self._write,
        }
        steps = [
            (actions[verb], item)
            for verb, item in self._script.steps
            if verb is not Verb.WRITE or self._is_acknowledged(item)
        ]
        for run in itertools.count():
            self._run, self._first_tag, self._is_skipping = run, run * self._script.width, False
            self._cancelled.discard(run - 1)
            for action, item in steps:
                yield from action(item)

    def _is_acknowledged(self, edge: Edge) -> bool:
        return edge.capacity < self._script.max_in_flight

    def _read(self, edge: Edge) -> Steps[None]:
        tag, value, room = self._first_tag + edge.id, _SKIPPED, None
        while tag not in self._arrived:
            yield Need.MAIL
        if sealed := self._arrived.pop(tag):
            try:
                value = self._tray.open(sealed, edge.name)
                if edge.is_torch:
                    room = _torch.make_room(value, self._tray.sender.contexts)
            except Exception as error:
                value = _SKIPPED
                yield functools.partial(self._report, error, edge.name)
        if room is not None:
            yield self._standing_aside(self.transfers.receive, tag, edge.writer, room)
            value = _torch.put_together(value, room)
        elif self._is_acknowledged(edge):
            self._routes[edge.writer].send(tag, NOTHING)
        self.values[edge.id] = value

    def _compute(self, task: Task) -> Steps[None]:
        inputs = [self.values.pop(edge.id) for edge in task.inputs]
        result = _SKIPPED
        for value in inputs:
            self._is_skipping |= value is _SKIPPED
        try:
            if not self._is_skipping:
                result = yield from self._call(task, inputs)
            del inputs
            parcel = yield from self._keep(task, result)
        except Exception as error:
            yield functools.partial(self._report, error, task.label)
            result = _SKIPPED
            parcel = yield from self._keep(task, result)
        self._is_skipping = result is _SKIPPED
        for edge in task.outputs:
            if edge.reader != task.party and not edge.is_torch:
                route = self._routes[edge.reader]
                what = parcel if edge.carries or self._is_skipping else self._done
                route.send(self._first_tag + edge.id, what, is_only=len(task.outputs) == 1)
                if self._may_block_the_loop and not route.courier.is_clear:
                    yield self._standing_aside(route.courier.wait_until_clear)

    def _write(self, edge: Edge) -> Steps[None]:
        if edge.is_torch:
            tag, (header, cargo) = self._first_tag + edge.id, self.values.pop(edge.id)
            yield self._standing_aside(self.transfers.send, tag, edge.reader, header, cargo)
        elif self._run >= edge.capacity:
            tag = self._first_tag - int(edge.capacity) * self._script.width + edge.id
            while self._arrived.pop(tag, None) is None:
                yield Need.MAIL

    def _call(self, task: Task, inputs: list[Any]) -> Steps[Any]:
        yield from self._have_turn(on_thread=not task.is_async)
        method = getattr(self._turn.actor, task.method)
        args, kwargs = fill(task.args, inputs), fill(task.kwargs, inputs)
        self._job = self._run, (job := Job())  # first, so that a cancellation finds it or is found
        if self.is_stopped:
            return _SKIPPED
        if self._run in self._cancelled:
            job.cancelled = True
        if task.is_async:
            yield functools.partial(self._await, job, method, args, kwargs)
            return _outcome_of(job)
        try:
            return job.run(method, args, kwargs)
        except cancellations() as error:
            raise stray_cancellation(error) from error
        except Cancelled:
            if self._run in self._cancelled or self.is_stopped:
                return _SKIPPED
            raise RuntimeError(f"a block that {task.label} held open has failed") from None

    async def _await(self, job: Job, method: Callable[..., Any], args: Any, kwargs: Any) -> None:
        job.result, job.scopes[self.scope] = _SKIPPED, None
        if job.cancelled:
            self.scope.cancel()
        context = contextvars.copy_context()
        try:
            job.result = await method(*args, **kwargs)
        except BaseException as raised:
            cancelled, job.error = split_cancellation(raised)
            if cancelled is not None and is_cancelled():
                raise cancelled from None
            if job.error is None:
                job.error = stray_cancellation(cancelled)
        finally:
            self.has_changed_context = has_changed(context)
            job.scopes.clear()

    def _have_turn(self, *, on_thread: bool) -> Steps[None]:
        if not self._turn.is_held or self._turn.is_wanted:
            yield self._turn.take
        if on_thread and not self.is_on_thread:
            yield Need.THREAD

    def _standing_aside(self, wait: Callable[[*Ts], Awaitable[None]], *args: *Ts) -> Wish:
        """For a wait on another actor, which may in turn be waiting for a handler of ours (G6)."""

        def wish() -> Awaitable[None]:
            self._turn.release()
            return wait(*args)

        return wish

    def _keep(self, task: Task, result: Any) -> Steps[Parcel]:
        """Take what each edge needs of `result`, and give the parcel for the ordinary ones."""
        parcel = NOTHING
        for edge in task.outputs:
            if edge.reader == task.party:
                self.values[edge.id] = result
            elif result is _SKIPPED:
                if edge.is_torch:
                    self.values[edge.id] = NOTHING, None
            elif edge.is_torch:
                header, cargo = _torch.take_apart(result)
                self.values[edge.id] = (yield from self._pack(header, task)), cargo
            elif edge.carries and parcel is NOTHING:
                parcel = yield from self._pack(result, task)
        return parcel

    def _pack(self, value: object, task: Task) -> Steps[Parcel]:
        parcel = self._tray.pack(value, what := f"the result of {task.label}")
        if parcel.parts:
            yield functools.partial(self._stage, job := Job(), parcel, what)
            _outcome_of(job)
        return parcel

    async def _stage(self, job: Job, parcel: Parcel, what: str) -> None:
        try:
            await self._tray.stage(parcel, what)
        except TransferError as error:
            job.error = error

    async def _report(self, error: Exception, label: str) -> None:
        parcel = self._tray.pack(pack_error(error, within=f", at {label}"), "an error")
        self._routes[CALLER].send(news_tag(self._run, self._script.width), parcel)


def _outcome_of(job: Job) -> Any:
    try:
        if job.error is not None:
            raise job.error
        return job.result
    finally:
        job.result = job.error = None
