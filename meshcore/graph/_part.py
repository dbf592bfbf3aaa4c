"""One actor's part in a graph: its steps, run after run.

The steps are a generator, which runs wherever it is stepped: on the loop, or on the actor's thread.
It yields what it needs, and moves only when it has to. So a chain of plain tasks never meets an
event loop, and a chain of async ones never meets a thread.

1. A result is pickled and sent as soon as it exists, before anything can change it. What is left
   of a write is to wait until the reader has acknowledged all but `capacity` of the values.
2. After a task that raised or was cancelled, the actor skips the rest of that run, and so does any
   actor that needs a skipped result. Reads and writes go on, with `NOTHING`, so no run is torn.
3. On a torch edge the header goes first. Its acknowledgement commits both ends to the transfer,
   so neither blocks in torch for a peer that is not about to join it.
"""

import enum
import functools
import itertools
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Final, TypeAlias, TypeVar

import anyio
import msgspec

from meshcore import TransferError
from meshcore._lowlevel import (
    Cancelled,
    Job,
    Parcel,
    Sealed,
    Tray,
    Turn,
    is_cancelled,
    pack_error,
    stray_cancellation,
    summarize,
)
from meshcore.graph import _torch
from meshcore.graph._mail import NOTHING, Route, Seat
from meshcore.graph._model import CALLER, Edge, Step, Task, Verb
from meshcore.graph._nests import fill


class Need(enum.Enum):
    MAIL = enum.auto()
    THREAD = enum.auto()


T = TypeVar("T")
Wish: TypeAlias = Need | Callable[[], Awaitable[object]]  # the latter is awaited on the loop
Steps: TypeAlias = Generator[Wish, None, T]

_SKIPPED: Final[Any] = object()


class Script(msgspec.Struct, frozen=True):
    """What an actor is told of the graph."""

    party: int
    names: dict[int, str]  # its own, and its neighbours'
    steps: list[Step]
    width: int  # how many tags each run has
    max_in_flight: int

    @property
    def edges(self) -> list[Edge]:
        return [edge for verb, edge in self.steps if verb is not Verb.COMPUTE]


class Offer(msgspec.Struct, frozen=True):
    """Tensors whose header has been sent."""

    tag: int
    reader: int
    tensors: list[Any]


class Part:
    def __init__(self, script: Script, tray: Tray, turn: Turn) -> None:
        self.arrived: dict[int, Sealed] = {}
        self.routes: dict[int, Route] = {}
        self.seats: dict[int, Seat] = {}
        self.is_on_thread = False
        self.scope = anyio.CancelScope()  # the one that wishes are awaited in
        self.offer: Offer | None = None
        self._script = script
        self._tray = tray
        self._turn = turn
        self._done = tray.pack(None, "None")
        self._may_block_the_loop = any(
            verb is Verb.COMPUTE and task.is_async for verb, task in script.steps
        )
        self._run = self._first_tag = 0
        self._is_skipping = False
        self._values: dict[int, Any] = {}  # by edge
        self._cancelled: set[int] = set()
        self._job = -1, Job()  # the latest task's, and its run

    def cancel(self, run: int | None = None) -> None:
        """On the loop. With no `run`, it cancels whichever this is."""
        run = self._run if run is None else run
        if run >= self._run:
            self._cancelled.add(run)
        current, job = self._job
        if current == run:
            job.cancel()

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
        for self._run in itertools.count():
            self._first_tag, self._is_skipping = self._run * self._script.width, False
            self._cancelled.discard(self._run - 1)
            for action, item in steps:
                yield from action(item)

    def send_offer(self) -> None:
        """On the thread, once the reader has answered."""
        offer, self.offer = self.offer, None
        assert offer is not None
        if self.arrived.pop(offer.tag):
            self._use_torch(_torch.send, offer.reader, offer.tensors)

    def _is_acknowledged(self, edge: Edge) -> bool:
        return edge.capacity < self._script.max_in_flight

    def _read(self, edge: Edge) -> Steps[None]:
        tag, value = self._first_tag + edge.id, _SKIPPED
        while tag not in self.arrived:
            yield Need.MAIL
        if sealed := self.arrived.pop(tag):
            try:
                value = self._tray.open(sealed, edge.name)
            except Exception as error:
                yield functools.partial(self._report, error)
        if edge.is_torch and value is not _SKIPPED:
            value = yield from self._receive_tensors(tag, edge, value)
        elif self._is_acknowledged(edge):
            self.routes[edge.writer].send(tag, NOTHING)
        self._values[edge.id] = value

    def _compute(self, task: Task) -> Steps[None]:
        inputs = [self._values.pop(edge.id) for edge in task.inputs]
        result = _SKIPPED
        for value in inputs:
            self._is_skipping |= value is _SKIPPED
        try:
            if not self._is_skipping:
                result = yield from self._call(task, inputs)
            del inputs
            parcel = yield from self._keep(task, result)
        except Exception as error:
            yield functools.partial(self._report, error)
            result = _SKIPPED
            parcel = yield from self._keep(task, result)
        self._is_skipping = result is _SKIPPED
        for edge in task.outputs:
            if edge.reader != task.party and not edge.is_torch:
                route = self.routes[edge.reader]
                what = parcel if edge.carries or self._is_skipping else self._done
                route.send(self._first_tag + edge.id, what, is_only=len(task.outputs) == 1)
                if self._may_block_the_loop and not route.courier.is_clear:
                    yield route.courier.wait_until_clear

    def _write(self, edge: Edge) -> Steps[None]:
        if edge.is_torch:
            yield from self._send_tensors(edge)
        elif self._run >= edge.capacity:
            tag = self._first_tag - int(edge.capacity) * self._script.width + edge.id
            while self.arrived.pop(tag, None) is None:
                yield Need.MAIL

    def _call(self, task: Task, inputs: list[Any]) -> Steps[Any]:
        yield from self._have_turn(on_thread=not task.is_async)
        method = getattr(self._turn.actor, task.method)
        args, kwargs = fill(task.args, inputs), fill(task.kwargs, inputs)
        self._job = self._run, (job := Job())
        if self._run in self._cancelled:
            job.cancelled = True
        if task.is_async:
            yield functools.partial(self._await, job, method, args, kwargs)
            result, error, job.result, job.error = job.result, job.error, None, None
            if error is not None:
                raise error
            return result
        try:
            return job.run(method, args, kwargs)
        except Cancelled:
            if self._run not in self._cancelled:  # a block that it held open has failed
                raise RuntimeError(f"{task.label} was cancelled from inside") from None
            return _SKIPPED

    async def _await(self, job: Job, method: Callable[..., Any], args: Any, kwargs: Any) -> None:
        job.result, job.scopes[self.scope] = _SKIPPED, None
        if job.cancelled:
            self.scope.cancel()
        try:
            job.result = await method(*args, **kwargs)
        except Exception as error:
            job.error = error
        except anyio.get_cancelled_exc_class() as error:
            if is_cancelled():
                raise
            job.error = stray_cancellation(error)
        finally:
            job.scopes.clear()

    def _have_turn(self, *, on_thread: bool) -> Steps[None]:
        if not self._turn.is_held or self._turn.gate.waiting:
            yield self._turn.take
        if on_thread and not self.is_on_thread:
            yield Need.THREAD

    def _keep(self, task: Task, result: Any) -> Steps[Parcel]:
        """Take what each edge needs of `result`, and give the parcel for the ordinary ones."""
        parcel = NOTHING
        for edge in task.outputs:
            if edge.reader == task.party:
                self._values[edge.id] = result
            elif result is _SKIPPED:
                if edge.is_torch:
                    self._values[edge.id] = NOTHING, []
            elif edge.is_torch:
                header, tensors = _torch.take_apart(result)
                self._values[edge.id] = (yield from self._pack(header, task)), tensors
            elif edge.carries and parcel is NOTHING:
                parcel = yield from self._pack(result, task)
        return parcel

    def _pack(self, value: object, task: Task) -> Steps[Parcel]:
        parcel = self._tray.pack(value, what := f"the result of {task.label}")
        if parcel.parts:
            failures: list[Exception] = []
            yield functools.partial(self._stage, parcel, what, failures)
            if failures:
                raise failures.pop()
        return parcel

    async def _stage(self, parcel: Parcel, what: str, failures: list[Exception]) -> None:
        try:
            await self._tray.stage(parcel, what)
        except TransferError as error:
            failures.append(error)

    async def _report(self, error: Exception) -> None:
        parcel = self._tray.pack(pack_error(error), "an error")
        self.routes[CALLER].send(self._first_tag + self._script.width - 1, parcel)

    def _send_tensors(self, edge: Edge) -> Steps[None]:
        header, tensors = self._values.pop(edge.id)
        self.offer = Offer(tag := self._first_tag + edge.id, edge.reader, tensors)
        self.routes[edge.reader].send(tag, header)
        while tag not in self.arrived:
            yield Need.MAIL
        yield from self._have_turn(on_thread=True)
        self.send_offer()

    def _receive_tensors(self, tag: int, edge: Edge, header: _torch.Header) -> Steps[Any]:
        yield from self._have_turn(on_thread=True)
        try:
            tensors = _torch.make_room(header)
        except Exception as error:
            yield functools.partial(self._report, error)
            self.routes[edge.writer].send(tag, NOTHING)
            return _SKIPPED
        self.routes[edge.writer].send(tag, self._done)
        return self._use_torch(_torch.receive, edge.writer, header, tensors)

    def _use_torch(self, fn: Callable[..., T], peer: int, *args: object) -> T:
        """A failure leaves the process group in no known state, so it ends the graph."""
        try:
            return fn(*args, self.seats[peer].torch_rank)
        except Exception as error:
            me, other = self._script.names[self._script.party], self._script.names[peer]
            why = f"torch.distributed failed between {me} and {other}: {summarize(error)}"
            raise TransferError(why) from error
