"""One run of a simulated program, and the controls that the program has over its world."""

import contextlib
import contextvars
import gc
import logging
import math
from collections.abc import Awaitable, Callable, Iterator
from signal import SIGTERM
from typing import Any, TypeAlias, TypeVar

import trio
import trio.testing

from meshcore import ActorMesh, HostMesh, ProcMesh, UsageError
from meshcore._agent.signals import NOTICES
from meshcore._base.blocking import aio_form
from meshcore._base.config import check_number
from meshcore._base.loop import logger
from meshcore._procs.hosts import agents_of
from meshcore._procs.procs import locate
from meshcore.testing import _stuck, _trio
from meshcore.testing._processes import Machine, SimProcess, process_var
from meshcore.testing._world import World

T = TypeVar("T")
Mesh: TypeAlias = ActorMesh[Any] | ProcMesh | HostMesh

_running: list["Simulation"] = []


class TooLong(Exception):
    """A run was cancelled at `World.most_steps`."""


class Simulation:
    """Causes a fault now. Each method takes a mesh, and acts on all the processes that it is in.

    Those of a `HostMesh` are its agents.
    """

    def __init__(self, world: World, clock: trio.testing.MockClock) -> None:
        self._world = world
        self._clock = clock
        self._machine = Machine(world)
        self._outages_end = 0.0

    def kill(self, mesh: Mesh) -> None:
        """Kill the processes, as SIGKILL would."""
        for process in self._processes(mesh):
            process.kill()

    def kill_host(self, mesh: Mesh) -> None:
        """Kill their agents, and so every worker on those hosts."""
        for agent in self._agents(mesh):
            agent.kill()

    def notice(self, mesh: Mesh, signal: int = SIGTERM) -> None:
        """Warn their hosts, as a scheduler does."""
        if signal not in NOTICES:
            raise UsageError(f"a notice is SIGTERM, SIGUSR1 or SIGUSR2, not {signal!r}")
        for agent in self._agents(mesh):
            agent.send_signal(signal)

    def terminate(self, mesh: Mesh) -> None:
        """Send the processes SIGTERM."""
        for process in self._processes(mesh):
            process.send_signal(SIGTERM)

    def partition(self, mesh: Mesh, seconds: float = math.inf) -> None:
        """Cut their hosts off from all others."""
        self._note_outage(seconds)
        for process in self._processes(mesh):
            self._machine.fabric.partition(process.network.host, seconds)

    def pause(self, mesh: Mesh, seconds: float = math.inf, *, agent: bool = False) -> None:
        """Freeze all that the processes send and receive; or their agents', with `agent`."""
        self._note_outage(seconds)
        for process in self._agents(mesh) if agent else self._processes(mesh):
            process.pause(seconds)

    def reset(self, mesh: Mesh) -> None:
        """Break all their connections."""
        for process in self._processes(mesh):
            for end in list(process.network.ends):
                end.reset()

    def delay(self, mesh: Mesh, seconds: float) -> None:
        """From now on, bytes take this long to get to or from them."""
        check_number("seconds", seconds, 0, 1e6)
        self._machine.note_timeout(seconds)
        for process in self._processes(mesh):
            process.network.latency = seconds

    def split_reads(self, mesh: Mesh, enabled: bool = True) -> None:
        """From now on, each of their reads gets only some of the bytes that are there."""
        for process in self._processes(mesh):
            process.network.splits_reads = enabled

    def _note_outage(self, seconds: float) -> None:
        check_number("seconds", seconds, 0)
        if math.isfinite(seconds):
            self._outages_end = max(self._outages_end, self._world.now() + seconds)

    def _agents(self, mesh: Mesh) -> list[SimProcess]:
        agents = (it.parent if it.is_worker else it for it in self._processes(mesh))
        return list(filter(None, dict.fromkeys(agents)))

    def _processes(self, mesh: Mesh) -> list[SimProcess]:
        if not trio.lowlevel.in_trio_run():
            raise UsageError("from a plain def endpoint, cause faults through the portal")
        if isinstance(mesh := aio_form(mesh), HostMesh):
            ids = agents_of(mesh)
            return [it for it in self._machine.living.values() if it.boot and it.boot.id in ids]
        seed_node, ranks = locate(mesh)
        if seed_node not in self._machine.agents:
            raise UsageError(
                "faults are for the workers of open_procs, not for a node's own actors"
            )
        return [
            process
            for process in self._machine.living.values()
            if (boot := process.boot) and boot.leader and boot.leader.id == seed_node
            if boot.rank in ranks
        ]

    async def _run(self, main: Callable[[], Awaitable[T]]) -> T:
        world, machine = self._world, self._machine
        async with trio.open_nursery() as world.nursery:
            world.start(world.run)
            body, verdicts = trio.CancelScope(), list[_stuck.Stuck]()
            world.start(lambda: self._watch_for_progress(body, verdicts))
            world.on_too_many_steps = body.cancel
            error = None
            try:
                machine.program.enter()
                with body:
                    result = await main()
            except BaseException as raised:
                error = raised
            leaked = len(machine.living) - 1, len(machine.fabric.ends)
            machine.program.kill()
            while machine.unwinding:  # the tasks of killed processes, which need the world
                await machine.changed.wait()
            world.nursery.cancel_scope.cancel()
        if verdicts:
            raise verdicts[0]
        if world.steps >= world.most_steps:
            raise TooLong
        if error is not None:
            raise error
        if any(leaked):
            raise AssertionError(f"G1: {leaked[0]} processes and {leaked[1]} sockets were left")
        return result

    async def _watch_for_progress(
        self, body: trio.CancelScope, verdicts: list[_stuck.Stuck]
    ) -> None:
        """The runtime's timers run for ever, so wait out the longest that could change anything."""

        def quiet() -> float:
            return 4 * self._machine.longest_timeout

        world = self._world
        while True:
            await trio.sleep(quiet())
            await trio.testing.wait_all_tasks_blocked()  # a deadline may have fallen just now
            since = max(world.last_progress, self._outages_end)
            if world.now() - since >= quiet() and not _stuck.has_a_deadline(world):
                verdicts.append(_stuck.describe(world))
                body.cancel()
                if len(verdicts) > 1:
                    _trio.abandon_run(self._clock, verdicts[0])


def current_simulation() -> Simulation:
    """The controls of the simulation that is running. Raises `UsageError` outside one."""
    if not _running:
        raise UsageError("current_simulation() was called outside simulate()")
    return _running[-1]


def run_once(main: Callable[[], Awaitable[T]], world: World, clock: trio.testing.MockClock) -> T:
    if _running:
        raise UsageError("one simulation cannot run inside or beside another")
    simulation = contextvars.Context().run(Simulation, world, clock)

    def run() -> T:
        return trio.run(simulation._run, main, clock=clock, instruments=[world])

    try:
        with _only(simulation), _trio.seeded_scheduling(world.seed):
            return contextvars.Context().run(run)
    except trio.TrioInternalError as error:
        if isinstance(error.__cause__, _stuck.Stuck):
            raise error.__cause__ from None
        raise


@contextlib.contextmanager
def _only(simulation: Simulation) -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()  # the world collects, at moments that depend only on the seed
    logger.addFilter(_is_from_the_living)
    _running.append(simulation)
    try:
        yield
    finally:
        _running.pop()
        logger.removeFilter(_is_from_the_living)
        if collecting:
            gc.enable()


def _is_from_the_living(record: logging.LogRecord) -> bool:
    process = process_var.get()
    return process is None or process.code is None
