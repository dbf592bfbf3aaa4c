"""The caller's side of an open graph: starting a stage in each actor, and stopping them."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import anyio

from meshcore import ActorDied, SerializationError, UsageError, blocking  # noqa: F401
from meshcore._base.blocking import Handle, LoopToken, loop_of
from meshcore._base.loop import Notifier, start_protected
from meshcore._base.owner_scope import OwnerScope
from meshcore._lowlevel import InboundPayload, MeshInfo, run_in_actor
from meshcore.graph._channels import HELLO, NOTHING, READY, STOP, Channels, PeerAddress
from meshcore.graph._model import CALLER, ActorProgram, Model, Step, Verb
from meshcore.graph._runs import Runs, cannot_run
from meshcore.graph._stage_runner import run_stage

Run = Callable[..., Awaitable[Any]]


class Runner(Handle["blocking.Runner"]):
    """What `Plan.open` gives: `await run(*inputs)` runs the graph once."""

    def __init__(self, run: Run, loop: LoopToken) -> None:
        self._run = run
        self._token = loop

    async def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        return await self._run(*inputs, **named)


@contextlib.asynccontextmanager
async def open_graph(
    model: Model, steps: dict[int, list[Step]], max_in_flight: int
) -> AsyncIterator[Runner]:
    if any(MeshInfo(actor).is_current_actor for actor in model.actors):
        raise UsageError(
            "an actor cannot open a graph that it has tasks in: it would wait for itself"
        )
    block: OwnerScope[Run] = OwnerScope()

    async def serve() -> None:
        await Driver(model, steps, max_in_flight).serve(block)

    async with block.open(serve) as run:
        yield Runner(run, loop_of(model.actors[0]))


class Driver:
    def __init__(self, model: Model, steps: dict[int, list[Step]], max_in_flight: int) -> None:
        self._model = model
        self._programs = [
            _program(model, party, steps[party], max_in_flight)
            for party in range(len(model.actors))
        ]
        self._channels = Channels(self._on_value, model.actors)
        self._runs = Runs(model, self._channels, max_in_flight)
        self._addresses: dict[int, PeerAddress] = {}
        self._ready = 0
        self._running = len(model.actors)
        self._changed = Notifier()

    async def serve(self, block: OwnerScope[Run]) -> None:
        with contextlib.closing(self._channels):
            async with anyio.create_task_group() as group:
                self._stages = group.cancel_scope
                for program in self._programs:
                    start_protected(group, self._run_in_actor, program)
                with anyio.CancelScope(shield=True):
                    with block.gently():
                        await self._live(block)
                    self._runs.end(UsageError(_ENDED if self._runs.is_idle else _CUT_SHORT))
                    group.cancel_scope.cancel()
                    await self._runs.wait_until_nobody_waits()

    async def _live(self, block: OwnerScope[Run]) -> None:
        try:
            await self._wait_until(lambda: len(self._addresses) == len(self._programs))
            self._introduce()
            await self._wait_until(lambda: self._ready == len(self._programs))
        except Exception as error:
            return block.fail(error)
        await block.serve(self._runs.run)
        with anyio.move_on_after(self._channels.config.grace):
            await self._runs.drain(UsageError(_ENDED))
            for route in self._channels.routes.values():
                route.inbox_sender.send(STOP, NOTHING)
            while self._running:
                await self._changed.wait()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while self._runs.ending is None:
            if condition():
                return
            await self._changed.wait()
        raise self._runs.ending

    def _introduce(self) -> None:
        names, addresses = self._model.names, self._addresses
        for edge in [edge for edge in self._model.edges if edge.is_torch]:
            writer, reader = addresses[edge.writer], addresses[edge.reader]
            if writer.torch_world != reader.torch_world:
                why = "are in different process groups"
            elif writer.torch_rank == reader.torch_rank:
                why = f"both have rank {writer.torch_rank}"
            else:
                continue
            raise UsageError(
                f'{edge.name} has transport="torch", but {names[edge.writer]} and '
                f"{names[edge.reader]} {why}; use an ordinary edge"
            )
        for program in self._programs:
            # The call that runs its stage tells of its death.
            route = self._channels.meet(addresses[program.party], _ignore)
            others = [
                addresses[party] for party in program.names if party not in (CALLER, program.party)
            ]
            route.inbox_sender.send(HELLO, self._channels.inbox.pack(others, "the addresses"))

    async def _run_in_actor(self, program: ActorProgram) -> None:
        try:
            await run_in_actor(
                self._model.actors[program.party],
                run_stage,
                program,
                self._channels.address(CALLER),
            )
        except Exception as error:
            self._runs.end(self._explain(error, program))
            self._stages.cancel()
        finally:
            self._running -= 1
            self._changed.notify()

    def _explain(self, error: Exception, program: ActorProgram) -> Exception:
        if isinstance(error, ActorDied):
            return cannot_run(error)
        if not isinstance(error, SerializationError):
            return error
        try:
            for task in [task for verb, task in program.steps if verb is Verb.COMPUTE]:
                self._channels.inbox.pack([task.args, task.kwargs], f"a constant of {task.label}")
        except SerializationError as precise:
            return precise
        blame = SerializationError(f"the constants for {program.names[program.party]}: {error}")
        blame.__cause__ = error
        return blame

    def _on_value(self, tag: int, inbound: InboundPayload) -> None:
        if tag >= 0:
            return self._runs.on_value(tag, inbound)
        if tag == READY:
            self._ready += 1
        else:
            address = self._channels.inbox.open(inbound, "an address")
            self._addresses[address.party] = address
        self._changed.notify()


_ENDED = "this graph's block has ended; open the plan again"
_CUT_SHORT = "this graph's block ended before the run had"


def _ignore(how: str) -> None:
    pass


def _program(model: Model, party: int, steps: list[Step], max_in_flight: int) -> ActorProgram:
    program = ActorProgram(party, {}, steps, model.width, max_in_flight)
    ends = {end for edge in program.edges for end in (edge.writer, edge.reader)}
    program.names.update((each, model.names[each]) for each in sorted({CALLER, party, *ends}))
    return program
