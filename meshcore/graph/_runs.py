"""The runs of an open graph, as their callers see them.

A run is numbered and all its inputs are sent with no checkpoint, so the actors get all of it or
none. It keeps its place among those in flight until it has passed through, waited for or not.

There is no task for reading the channels, which would add two turns of the loop to every run.
Whoever has waited longest reads them for all.
"""

import copy
from collections import OrderedDict, deque
from typing import Any

import anyio

from meshcore import ActorDied
from meshcore._base.errors import InvalidType
from meshcore._base.loop import Notifier, logger, native
from meshcore._base.waits import Waiting
from meshcore._lowlevel import InboundPayload, MeshInfo, Payload, run_in_actor
from meshcore._memory.parts import share_a_block
from meshcore.graph._channels import NOTHING, Channels, news_tag
from meshcore.graph._copies import copy_of
from meshcore.graph._model import CALLER, Edge, Model


def cannot_run(death: ActorDied) -> ActorDied:
    return ActorDied(f"the graph cannot run: {death}")


def _share_memory(payloads: dict[int, Payload]) -> bool:
    """They do if one array is in several inputs."""
    return len(payloads) > 1 and share_a_block(each.parts for each in payloads.values())


class _Run:
    __slots__ = ("changed", "error", "is_over", "missing", "number", "outputs", "payloads")

    def __init__(self, payloads: dict[int, Payload], missing: int) -> None:
        self.payloads = payloads  # by input
        self.number = -1
        self.missing = missing
        self.outputs: dict[int, InboundPayload] = {}  # by edge
        self.error: InboundPayload | None = None
        self.is_over = False
        self.changed = Notifier()


class Runs:
    def __init__(self, model: Model, channels: Channels, limit: int) -> None:
        self.ending: Exception | None = None
        self._refusal: Exception | None = None
        self._model = model
        self._channels = channels
        self._inbox = channels.inbox
        self._routes = channels.routes
        self._limit = limit
        self._checkpoint = native().checkpoint
        self._width = model.width
        self._feeds = [e for e in model.edges if e.writer == CALLER and e.reader != CALLER]
        self._results = [e for e in model.edges if e.reader == CALLER and e.writer != CALLER]
        self._echoes = [edge for edge in model.outputs if edge.writer == CALLER]
        sources = [edge.source for edge in self._feeds if edge.carries]
        self._used = {source: f"input {source} of the graph" for source in sorted(sources)}
        self._is_each_used_once = len(sources) == len(self._used)
        self._start = self._inbox.pack(None, "None")
        self._count = 0
        self._queued: OrderedDict[_Run, None] = OrderedDict()
        self._flying: dict[int, _Run] = {}
        self._waited_for: dict[int, _Run] = {}
        self._waiters: OrderedDict[_Run, None] = OrderedDict()
        self._failed: deque[int] = deque(maxlen=4 * limit)  # the latest runs that have
        self._drainer = _Run({}, 0)
        self._all_gone = Notifier()

    @property
    def is_idle(self) -> bool:
        return not self._flying

    async def run(self, /, *inputs: object, **named: object) -> Any:
        """Run the graph once. See `Plan.open`."""
        if len(inputs) != self._model.inputs or named:
            given = f"keywords such as {next(iter(named))}=" if named else len(inputs)
            wanted = f"{self._model.inputs} positional input{'s' * (self._model.inputs != 1)}"
            raise InvalidType(f"this graph takes {wanted}, not {given}")
        self._check_open()
        await anyio.lowlevel.checkpoint_if_cancelled()
        behind = MeshInfo.with_unstarted_casts(self._model.actors)
        payloads = {at: self._inbox.pack(inputs[at], what) for at, what in self._used.items()}
        echoes = {edge.id: copy_of(inputs[edge.source]) for edge in self._echoes}
        if large := [at for at, payload in payloads.items() if payload.parts]:
            what = " or ".join(self._used[at] for at in large)
            await self._inbox.stage([payloads[at] for at in large], what)
        for actor in behind:  # G3
            await self._follow_casts(actor)
        self._check_open()

        run = _Run(payloads, len(self._results))
        del payloads
        self._queued[run] = None
        self._launch()
        try:
            await self._wait_for(run)
        finally:
            self._let_go(run)
        if run.error is not None:
            raise self._inbox.open(run.error, "an error").unpack()
        if not run.is_over:
            raise self._again(self.ending)
        outputs = [self._output(edge, run, echoes) for edge in self._model.outputs]
        return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None

    def on_value(self, tag: int, inbound: InboundPayload) -> None:
        number, edge = divmod(tag, self._width)
        waited = self._waited_for.get(number)
        if tag == news_tag(number, self._width):
            self._on_error(number, inbound)
        elif run := self._flying.get(number):
            run.missing -= 1
            if waited is not None:
                run.outputs[edge] = inbound
            if not run.missing:
                self._land(run)

    async def drain(self, refusal: Exception) -> None:
        """Take no more runs, and wait for those that there are."""
        self._refusal = refusal
        self._drainer.is_over = self.is_idle
        await self._wait_for(self._drainer)

    def end(self, error: Exception) -> None:
        """Every run raises this, from now on. The first cause wins (G6)."""
        if self.ending is None:
            self.ending = error
            self._queued.clear()
            self._channels.nudge()  # each waiter wakes the next

    async def wait_until_nobody_waits(self) -> None:
        while self._waiters:
            await self._all_gone.wait()

    def _describe_wait(self) -> Waiting:
        if not self._flying:
            return Waiting("waits to start a run of a graph")
        number, run = next(iter(self._flying.items()))
        lacking = [f" lacks {edge.name}" for edge in self._results if edge.id not in run.outputs]
        actors = [each for one in self._model.actors for each in MeshInfo(one).awaited([0])]
        return Waiting(f"waits for a graph, whose run {number}{[*lacking, ' goes on'][0]}", actors)

    def _on_error(self, number: int, inbound: InboundPayload) -> None:
        """A run has one error, as a call to a mesh does."""
        if number in self._failed:
            return
        self._failed.append(number)
        if run := self._waited_for.get(number):
            run.error, run.is_over = inbound, True
            run.changed.notify()
        else:
            error = self._inbox.open(inbound, "an error").unpack()
            logger.warning("a run of a graph failed after it had been cancelled", exc_info=error)

    def _check_open(self) -> None:
        if self.ending or self._refusal:
            raise self._again(self.ending or self._refusal)

    def _again(self, error: Exception | None) -> Exception:
        """A copy, since each task that raises an exception writes its traceback into it."""
        assert error is not None
        return copy.copy(error)

    async def _follow_casts(self, actor: Any) -> None:
        try:
            await run_in_actor(actor, anyio.lowlevel.checkpoint)
        except ActorDied as error:
            raise cannot_run(error) from None

    def _launch(self) -> None:
        while self._queued and len(self._flying) < self._limit:
            run, _ = self._queued.popitem(last=False)
            run.number, self._count = self._count, self._count + 1
            self._flying[run.number] = self._waited_for[run.number] = run
            first_tag, payloads, run.payloads = run.number * self._width, run.payloads, {}
            is_only = self._is_each_used_once and not _share_memory(payloads)
            for edge in self._feeds:
                payload = payloads[edge.source] if edge.carries else self._start
                route = self._routes[edge.reader]
                route.send(first_tag + edge.id, payload, is_only=is_only)

    def _land(self, run: _Run) -> None:
        del self._flying[run.number]
        if all(run.outputs.values()):  # or else an error is on its way
            run.is_over = True
            run.changed.notify()
        self._launch()
        if self._refusal and not self._flying:
            self._drainer.is_over = True
            self._drainer.changed.notify()

    async def _wait_for(self, run: _Run) -> None:
        waiters = self._waiters
        waiters[run] = None
        try:
            await self._checkpoint()
            while not run.is_over and self.ending is None:
                await (self._channels.wait() if next(iter(waiters)) is run else run.changed.wait())
        finally:
            del waiters[run]
            (next(iter(waiters)).changed if waiters else self._all_gone).notify()

    def _let_go(self, run: _Run) -> None:
        if run.number < 0:
            self._queued.pop(run, None)
            return
        del self._waited_for[run.number]
        if run.missing and self.ending is None:
            run.outputs.clear()
            for route in self._routes.values():
                route.inbox_sender.send(news_tag(run.number, self._width), NOTHING)

    def _output(self, edge: Edge, run: _Run, echoes: dict[int, object]) -> Any:
        if edge.writer == CALLER:
            return echoes[edge.id]
        return self._inbox.open(run.outputs.pop(edge.id), edge.name)
