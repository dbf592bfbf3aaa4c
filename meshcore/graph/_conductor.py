"""The caller's side of an open graph: seating the actors, and seeing them out."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import anyio

from meshcore import ActorDied, SerializationError, UsageError
from meshcore._lowlevel import Block, Signal, start_protected
from meshcore._lowlevel.dataflow import Sealed, is_current_actor, visit
from meshcore.graph._mail import HELLO, NOTHING, READY, STOP, Mail, Seat
from meshcore.graph._model import CALLER, Model, Script, Step, Verb
from meshcore.graph._performer import perform
from meshcore.graph._runs import Runs, cannot_run

Run = Callable[..., Awaitable[Any]]


@contextlib.asynccontextmanager
async def open_graph(
    model: Model, steps: dict[int, list[Step]], max_in_flight: int
) -> AsyncIterator[Run]:
    if any(map(is_current_actor, model.actors)):
        raise UsageError(
            "an actor cannot open a graph that it has tasks in: it would wait for itself"
        )
    block: Block[Run] = Block()

    async def serve() -> None:
        await Conductor(model, steps, max_in_flight).serve(block)

    async with block.open(serve) as run:
        yield run


class Conductor:
    def __init__(self, model: Model, steps: dict[int, list[Step]], max_in_flight: int) -> None:
        self._model = model
        self._scripts = [
            _script(model, party, steps[party], max_in_flight) for party in range(len(model.actors))
        ]
        self._mail = Mail(self._on_value, model.actors)
        self._runs = Runs(model, self._mail, max_in_flight)
        self._seats: dict[int, Seat] = {}
        self._ready = 0
        self._performing = len(model.actors)
        self._changed = Signal()

    async def serve(self, block: Block[Run]) -> None:
        with contextlib.closing(self._mail):
            async with anyio.create_task_group() as group:
                self._visits = group.cancel_scope
                for script in self._scripts:
                    start_protected(group, self._visit, script)
                with anyio.CancelScope(shield=True):
                    with block.gently():
                        await self._live(block)
                    self._runs.end(UsageError(_ENDED if self._runs.is_idle else _CUT_SHORT))
                    group.cancel_scope.cancel()
                    await self._runs.wait_until_nobody_waits()

    async def _live(self, block: Block[Run]) -> None:
        try:
            await self._wait_until(lambda: len(self._seats) == len(self._scripts))
            self._introduce()
            await self._wait_until(lambda: self._ready == len(self._scripts))
        except Exception as error:
            return block.fail(error)
        await block.serve(self._runs.run)
        with anyio.move_on_after(self._mail.tray.config.grace):
            await self._runs.drain(UsageError(_ENDED))
            for route in self._mail.routes.values():
                route.courier.send(STOP, NOTHING)
            while self._performing:
                await self._changed.wait()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while self._runs.ending is None:
            if condition():
                return
            await self._changed.wait()
        raise self._runs.ending

    def _introduce(self) -> None:
        names, seats = self._model.names, self._seats
        for edge in self._model.edges:
            if (
                edge.is_torch
                and (rank := seats[edge.writer].torch_rank) == seats[edge.reader].torch_rank
            ):
                raise UsageError(
                    f'{edge.name} has transport="torch", but {names[edge.writer]} and '
                    f"{names[edge.reader]} both have rank {rank}; use an ordinary edge"
                )
        for script in self._scripts:
            # Its visit tells of its death.
            route = self._mail.meet(seats[script.party], _ignore)
            others = [seats[party] for party in script.names if party not in (CALLER, script.party)]
            route.courier.send(HELLO, self._mail.tray.pack(others, "the seats"))

    async def _visit(self, script: Script) -> None:
        try:
            await visit(self._model.actors[script.party], perform, script, self._mail.seat(CALLER))
        except Exception as error:
            self._runs.end(self._explain(error, script))
            self._visits.cancel()
        finally:
            self._performing -= 1
            self._changed.notify()

    def _explain(self, error: Exception, script: Script) -> Exception:
        if isinstance(error, ActorDied):
            return cannot_run(error)
        if not isinstance(error, SerializationError):
            return error
        try:
            for task in [task for verb, task in script.steps if verb is Verb.COMPUTE]:
                self._mail.tray.pack([task.args, task.kwargs], f"a constant of {task.label}")
        except SerializationError as precise:
            return precise
        blame = SerializationError(f"the constants for {script.names[script.party]}: {error}")
        blame.__cause__ = error
        return blame

    def _on_value(self, tag: int, sealed: Sealed) -> None:
        if tag >= 0:
            return self._runs.on_value(tag, sealed)
        if tag == READY:
            self._ready += 1
        else:
            seat = self._mail.tray.open(sealed, "a seat")
            self._seats[seat.party] = seat
        self._changed.notify()


_ENDED = "this graph's block has ended; open the plan again"
_CUT_SHORT = "this graph's block ended before the run had"


def _ignore(how: str) -> None:
    pass


def _script(model: Model, party: int, steps: list[Step], max_in_flight: int) -> Script:
    script = Script(party, {}, steps, model.width, max_in_flight)
    ends = {end for edge in script.edges for end in (edge.writer, edge.reader)}
    script.names.update((each, model.names[each]) for each in sorted({CALLER, party, *ends}))
    return script
