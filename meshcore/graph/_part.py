"""One actor's part in a graph: its steps, run after run.

The steps are a generator, which runs wherever it is stepped: on the loop, or on the actor's thread.
It yields what it needs, and moves only when it has to. So a chain of plain tasks never meets an
event loop, and a chain of async ones never meets a thread.

1. A result is copied and sent as soon as it exists, before anything can change it. Only the actor's
   very next task gets it uncopied. What is left of a write is to wait until the reader has
   acknowledged all but `capacity` of the values.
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
from meshcore._base.loop import (
    cancellations,
    has_changed,
    is_cancelled,
    split_cancellation,
    stray_cancellation,
)
from meshcore._lowlevel import Cancelled, InboundPayload, Job, Payload, SerialPermit, pack_error
from meshcore._memory.streams import Contexts
from meshcore.graph import _torch
from meshcore.graph._channels import NOTHING, Channels, news_tag
from meshcore.graph._copies import copy_of
from meshcore.graph._model import CALLER, ActorProgram, Edge, Task, Verb
from meshcore.graph._transfers import Transfers
from meshcore.graph._trees import fill


class Need(enum.Enum):
    MESSAGE = enum.auto()
    THREAD = enum.auto()


T = TypeVar("T")
Ts = TypeVarTuple("Ts")
Wish: TypeAlias = Need | Callable[[], Awaitable[object]]  # the latter is awaited on the loop
Steps: TypeAlias = Generator[Wish, None, T]

_SKIPPED: Final[Any] = object()


class Part:
    def __init__(
        self,
        program: ActorProgram,
        channels: Channels,
        arrived: dict[int, InboundPayload],
        permit: SerialPermit,
    ) -> None:
        self.transfers = Transfers(program, channels, arrived)
        self.is_on_thread = False
        self.is_stopped = False
        self.scope = anyio.CancelScope()  # the one that wishes are awaited in
        self._program = program
        self._inbox = channels.inbox
        self._routes = channels.routes
        self._arrived = arrived
        self._permit = permit
        self._done = channels.inbox.pack(None, "None")
        self.has_changed_context = False  # that of the task which drives it
        self._may_block_the_loop = any(
            verb is Verb.COMPUTE and task.is_async for verb, task in program.steps
        )
        tasks = [task.id for verb, task in program.steps if verb is Verb.COMPUTE]
        self._next_task = dict(itertools.pairwise(tasks))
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
            for verb, item in self._program.steps
            if verb is not Verb.WRITE or self._is_acknowledged(item)
        ]
        for run in itertools.count():
            self._run, self._first_tag, self._is_skipping = run, run * self._program.width, False
            self._cancelled.discard(run - 1)
            for action, item in steps:
                yield from action(item)

    def _is_acknowledged(self, edge: Edge) -> bool:
        return edge.capacity < self._program.max_in_flight

    def _read(self, edge: Edge) -> Steps[None]:
        tag, value, room = self._first_tag + edge.id, _SKIPPED, None
        while tag not in self._arrived:
            yield Need.MESSAGE
        if inbound := self._arrived.pop(tag):
            try:
                value = self._inbox.open(inbound, edge.name)
                if edge.is_torch:
                    room = _torch.make_room(value, self._inbox.copier, self._contexts())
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
        payload = _SKIPPED
        for value in inputs:
            self._is_skipping |= value is _SKIPPED
        try:
            if not self._is_skipping:
                payload = yield from self._call(task, inputs)
            del inputs
        except Exception as error:
            yield functools.partial(self._report, error, task.label)
        self._is_skipping = payload is _SKIPPED
        if self._is_skipping:
            payload = self._skip(task)
        for edge in task.outputs:
            if edge.reader != task.party and not edge.is_torch:
                route = self._routes[edge.reader]
                what = payload if edge.carries or self._is_skipping else self._done
                route.send(self._first_tag + edge.id, what, is_only=len(task.outputs) == 1)
                if self._may_block_the_loop and not route.inbox_sender.is_clear:
                    yield self._standing_aside(route.inbox_sender.wait_until_clear)

    def _write(self, edge: Edge) -> Steps[None]:
        if edge.is_torch:
            tag, (header, tensors) = self._first_tag + edge.id, self.values.pop(edge.id)
            yield self._standing_aside(self.transfers.send, tag, edge.reader, header, tensors)
        elif self._run >= edge.capacity:
            tag = self._first_tag - int(edge.capacity) * self._program.width + edge.id
            while self._arrived.pop(tag, None) is None:
                yield Need.MESSAGE

    def _call(self, task: Task, inputs: list[Any]) -> Steps[Any]:
        """It gives the payload for the task's ordinary edges."""
        yield from self._have_permit(on_thread=not task.is_async)
        method = getattr(self._permit.actor, task.method)
        args, kwargs = fill(task.args, inputs), fill(task.kwargs, inputs)
        self._job = self._run, (job := Job())  # first, so that a cancellation finds it or is found
        if self.is_stopped:
            return _SKIPPED
        if self._run in self._cancelled:
            job.cancelled = True
        if task.is_async:
            yield functools.partial(self._await, task, job, method, args, kwargs)
            return _outcome_of(job)
        try:
            result = job.run(method, args, kwargs)
        except cancellations() as error:
            raise stray_cancellation(error) from error
        except Cancelled:
            if self._run in self._cancelled or self.is_stopped:
                return _SKIPPED
            raise RuntimeError(f"a block that {task.label} held open has failed") from None
        payload, large = self._keep(task, result)
        if large:
            yield functools.partial(self._stage, task, job := Job(), large)
            _outcome_of(job)
        return payload

    async def _await(
        self, task: Task, job: Job, method: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        job.result, job.scopes[self.scope] = _SKIPPED, None
        if job.cancelled:
            self.scope.cancel()
        context = contextvars.copy_context()
        try:
            result = await method(*args, **kwargs)
        except BaseException as raised:
            cancelled, job.error = split_cancellation(raised)
            if cancelled is not None and is_cancelled():
                raise cancelled from None
            if job.error is None:
                job.error = stray_cancellation(cancelled)
            return
        finally:
            self.has_changed_context = has_changed(context)
            job.scopes.clear()
        try:  # here, since there may be a checkpoint before the next step
            payload, large = self._keep(task, result)
        except Exception as error:
            job.error = error
            return
        if large:
            with anyio.CancelScope(shield=True):  # the task has ended, even if its run is cancelled
                await self._stage(task, job, large)
        job.result = payload

    def _have_permit(self, *, on_thread: bool) -> Steps[None]:
        if not self._permit.is_held or self._permit.is_wanted:
            yield self._permit.take
        if on_thread and not self.is_on_thread:
            yield Need.THREAD

    def _standing_aside(self, wait: Callable[[*Ts], Awaitable[None]], *args: *Ts) -> Wish:
        """For a wait on another actor, which may in turn be waiting for a handler of ours (G6)."""

        def wish() -> Awaitable[None]:
            self._permit.release()
            return wait(*args)

        return wish

    def _keep(self, task: Task, result: Any) -> tuple[Payload, list[Payload]]:
        """Take what each edge needs of `result`.

        It gives the payload for the ordinary ones, and all the payloads that have yet to be staged.
        """
        payload, payloads, what = NOTHING, [], f"the result of {task.label}"
        for edge in task.outputs:
            if edge.reader == task.party:
                is_next = edge.target == self._next_task[task.id]
                self.values[edge.id] = result if is_next else copy_of(result)
            elif edge.is_torch:
                header, tensors = _torch.take_apart(result, self._inbox.copier, self._contexts())
                payloads.append(self._inbox.pack(header, what))
                self.values[edge.id] = payloads[-1], tensors
            elif edge.carries and payload is NOTHING:
                payloads.append(payload := self._inbox.pack(result, what))
        return payload, [each for each in payloads if each.parts]

    def _contexts(self) -> Contexts:
        """Those of the actor's thread. On that thread, what it last told the loop may be stale."""
        return {} if self.is_on_thread else self._inbox.owner.contexts

    def _skip(self, task: Task) -> Payload:
        """As `_keep`, for a task with no result."""
        for edge in task.outputs:
            if edge.reader == task.party:
                self.values[edge.id] = _SKIPPED
            elif edge.is_torch:
                self.values[edge.id] = NOTHING, None
        return NOTHING

    async def _stage(self, task: Task, job: Job, payloads: list[Payload]) -> None:
        try:
            await self._inbox.stage(payloads, f"the result of {task.label}")
        except TransferError as error:
            job.error = error

    async def _report(self, error: Exception, label: str) -> None:
        payload = self._inbox.pack(pack_error(error, within=f", at {label}"), "an error")
        self._routes[CALLER].send(news_tag(self._run, self._program.width), payload)


def _outcome_of(job: Job) -> Any:
    try:
        if job.error is not None:
            raise job.error
        return job.result
    finally:
        job.result = job.error = None
