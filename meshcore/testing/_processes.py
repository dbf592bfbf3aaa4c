"""Simulated processes: tasks that run the real agent and the real worker."""

from __future__ import annotations

import contextvars
import itertools
import math
import random
import signal
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import trio

from meshcore._actors.core import NodeCore
from meshcore._actors.platform import platform_var
from meshcore._agent.agent import run_agent
from meshcore._agent.host import Host
from meshcore._agent.introspection.status_table import StatusTable
from meshcore._agent.messages import Boot, decode_boot
from meshcore._agent.output import MemoryPipe
from meshcore._base.errors import lone
from meshcore._base.loop import Notifier
from meshcore._procs.worker import run_worker
from meshcore._transport.keys import Keyring
from meshcore._transport.platform import Platform
from meshcore.abc import Process, ProcessStarter
from meshcore.testing._network import Fabric, SimNetwork
from meshcore.testing._pipes import SimPipes
from meshcore.testing._threads import SimThreads
from meshcore.testing._world import SpinClock, World

process_var: contextvars.ContextVar[SimProcess | None] = contextvars.ContextVar(
    "meshcore_simulated_process", default=None
)


class Machine:
    """All the processes, and the faults that strike them by chance."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.fabric = Fabric(world, self._on_write)
        self.keyring = Keyring(bytes(16), bytes(32))
        self.pipes: dict[int, Any] = {}
        self.pids = itertools.count(1)
        self.living: dict[SimNetwork, SimProcess] = {}
        self.agents: set[str] = set()  # the id of each that there has been
        self.unwinding = 0  # processes whose tasks have not ended
        self.changed = Notifier()
        self.longest_timeout = 30.0
        self.context = contextvars.copy_context()  # what a new process starts with
        self.program = SimProcess(self, None, None)

    def note_timeout(self, seconds: float) -> None:
        """One of the runtime's, which must pass before a program counts as stuck."""
        if math.isfinite(seconds):
            self.longest_timeout = max(self.longest_timeout, seconds)

    def _on_write(self, network: SimNetwork) -> None:
        process = self.living[network]
        if fault := network.strike("partition"):
            self.note_timeout(fault.seconds)
            self.fabric.partition(network.host, fault.seconds)
        if fault := network.strike("pause"):
            self.note_timeout(fault.seconds)
            process.pause(fault.seconds)
        if process.is_worker and process.parent is not None:
            if network.strike("process_death"):
                self.world.soon(process.kill)
            if network.strike("host_death"):
                self.world.soon(process.parent.kill)


def _name(boot: Boot | None) -> str:
    """The same in a run with other faults, as its pid would not be."""
    if boot is None:
        return "the program"
    return f"{'the agent' if boot.agent is None else f'worker {boot.rank}'} on {boot.hostname}"


class SimProcess(Process, ProcessStarter):
    """Killing one cuts it off at once. Its tasks are then cancelled, and unwind unheard."""

    stdout: MemoryPipe
    stderr: MemoryPipe

    def __init__(self, machine: Machine, parent: SimProcess | None, boot: Boot | None) -> None:
        self.pid = next(machine.pids)
        self.stdout, self.stderr = MemoryPipe(), MemoryPipe()
        self.parent = parent
        self.boot = boot
        self.code: int | None = None
        host, hostname = (boot.host, boot.hostname) if boot else ("simulated", "simulated")
        self.network = SimNetwork(machine.fabric, host, _name(boot))
        self.platform = Platform(
            network=self.network,
            starter=self,
            threads=SimThreads(machine.world),
            pipes=SimPipes(self.network, machine.pipes),
            random=random.Random(machine.world.random.getrandbits(64)),
            host=host,
            hostname=hostname,
            pid=self.pid,
            keyring=machine.keyring,
            is_real=False,
            clock=SpinClock(machine.world),
            yield_core=lambda: None,
            stride=machine.world.random.choice([1, 2, 3, 16]),
        )
        self._machine = machine
        self._children: dict[SimProcess, None] = {}
        self._scope = trio.CancelScope()
        self._changed = Notifier()
        self._context = contextvars.Context()
        self._sigterm = trio.Event()
        self._status_table = StatusTable()
        self._host = Host(self.platform, hostname)
        self._on_stop: Callable[[], object] = lambda: None
        machine.living[self.network] = self

    @property
    def is_worker(self) -> bool:
        return self.boot is not None and self.boot.agent is not None

    def enter(self) -> None:
        process_var.set(self)
        platform_var.set(self.platform)

    async def start(self, boot: bytes, env: Mapping[str, str]) -> Process:
        await trio.lowlevel.checkpoint()
        machine, decoded = self._machine, decode_boot(boot)
        machine.note_timeout(max(decoded.config.host_timeout, decoded.config.notice))
        child = SimProcess(machine, self, decoded)
        self._children[child] = None
        machine.agents.add(decoded.leader.id if decoded.leader else decoded.id)
        if self.code is None:
            machine.unwinding += 1
            machine.context.run(machine.world.start, child._run)
        else:
            child.kill()
        return child

    async def wait(self, on_stop: Callable[[], object] = lambda: None) -> int:
        self._on_stop = on_stop
        await trio.lowlevel.checkpoint()
        while self.code is None:
            await self._changed.wait()
        return self.code

    def pause(self, seconds: float) -> None:
        self.network.pause(seconds)
        self._machine.world.soon(self._on_stop)

    def send_signal(self, number: int) -> None:
        if not self.is_worker:
            self._machine.world.soon(lambda: self._give_notice(number))
        elif number == signal.SIGTERM:
            self._sigterm.set()

    async def wait_for_sigterm(self) -> None:
        await self._sigterm.wait()

    def is_stopped(self) -> bool:
        return self.network.is_frozen

    def read_status_table(self, node_id: str) -> bytes:
        return bytes(self._status_table.memory)

    def kill(self) -> None:
        self._end(-signal.SIGKILL)

    def close(self) -> None:
        self.kill()

    async def _run(self) -> None:
        assert self.boot is not None
        self.enter()
        self._context = contextvars.copy_context()
        code = 0
        try:
            with self._scope:
                if self.is_worker:
                    await run_worker(self.boot, self.platform, self._on_open)
                else:
                    await run_agent(self.boot, self.platform, self._host, self.stdout.write)
        except BaseException as raised:
            error = lone(raised)
            if isinstance(error, SystemExit):
                code = error.code if isinstance(error.code, int) else int(error.code is not None)
            elif isinstance(error, trio.Cancelled | KeyboardInterrupt):
                raise
            elif self.code is None:
                code = 1
                self.stderr.write("".join(traceback.format_exception(error)).encode())
        finally:
            self._end(code)
            self._machine.unwinding -= 1
            self._machine.changed.notify()

    def _give_notice(self, number: int) -> None:
        if self.code is None:
            self._context.run(self._host.on_signal, number)

    def _on_open(self, node: NodeCore) -> None:
        def watch_for_hangs(actor: int, seconds: float) -> None:
            self._machine.note_timeout(seconds)
            watch(actor, seconds)

        self._status_table = node.runtime.server.status_table
        watch, node.service.watch_for_hangs = node.service.watch_for_hangs, watch_for_hangs

    def _end(self, code: int) -> None:
        if self.code is not None:
            return
        self.code = code
        self._machine.world.record(b"x", self.pid)
        del self._machine.living[self.network]
        self.network.die()
        self._scope.cancel()
        for child in list(self._children):
            child.kill()
        if self.parent is not None:
            del self.parent._children[self]
        self._changed.notify()
