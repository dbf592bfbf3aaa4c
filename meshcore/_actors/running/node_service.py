"""The system actor that every node has, through which others start and stop its actors.

Spawning, stopping and lookup are ordinary calls to it, so they need no protocol of their own, and
have the outcomes of any call (G2).
- Its endpoints are all concurrent, so none waits behind another, or behind a user's actor.
- One sender's orders still start in the order in which they were sent (G3). A supervisor counts on
  that: a `stop` that follows a `prepare` finds its actor.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import anyio

from meshcore._actors.endpoints import Actor, endpoint
from meshcore._actors.handles.meshes import ActorMesh
from meshcore._actors.handles.runtime import Runtime
from meshcore._actors.model.context import PROGRAM
from meshcore._actors.model.messages import MeshSpec
from meshcore._actors.model.states import BLOCK_ENDED, ExitKind, ExitReason
from meshcore._actors.running.cell import ActorCell
from meshcore._actors.running.child_specs import ChildSpec
from meshcore._actors.running.draining import Backlog, Drain
from meshcore._actors.running.settings import Settings
from meshcore._base.errors import ActorDied
from meshcore._base.loop import Notifier, call_either
from meshcore._base.waits import Awaited, Labelled, Waiting

_REPLACED = ExitReason(ExitKind.RESTARTING, "is being restarted")


class NameRegistry:
    """The meshes that other programs can look up."""

    def __init__(self) -> None:
        self.meshes: dict[str, ActorMesh[Any] | None] = {}  # None while it is being spawned
        self.changed = Notifier()

    @property
    def names(self) -> list[str]:
        return [name for name, mesh in list(self.meshes.items()) if mesh is not None]


class NodeService(Actor):
    def __init__(self, runtime: Runtime, registry: NameRegistry, rank: int) -> None:
        """`rank` is that of this process, if it is a worker."""
        self.terminated = anyio.Event()
        self.follow: Callable[[Settings], object] = lambda settings: None  # only a worker does
        self.watch_for_hangs: Callable[[int, float], object] = lambda actor, seconds: None
        self._runtime = runtime
        self._recipients = runtime.server.recipients
        self._node = runtime.remoting.ref.id
        self._registry = registry
        self._rank = rank
        self._drains: dict[int, Drain] = {}
        self._preparing: list[int] = []  # the actors whose earlier incarnations have yet to end
        self._prepared = Notifier()

    @property
    def cells(self) -> list[ActorCell]:
        """Those of users' actors. Any thread may ask."""
        cells = (each for each in list(self._recipients.values()) if isinstance(each, ActorCell))
        return [cell for cell in cells if cell.spec.supervisor]

    async def terminate_early(self, reason: str) -> None:
        """Let each actor finish what it has been sent. Its supervisor will count it as failed."""
        while self.cells:
            await _stop_all(self.cells, ExitReason(ExitKind.FAILED, reason), drain=True)
        self.terminated.set()

    @endpoint(concurrent=True)
    async def take_settings(self, settings: Settings | None) -> None:
        if settings is not None:
            self.follow(settings)

    @endpoint(concurrent=True)
    async def set_up(self, setup: Callable[[], object]) -> None:
        await call_either(setup)

    @endpoint(concurrent=True)
    async def prepare(self, spec: MeshSpec, generation: int, settings: Settings | None) -> None:
        """Give an actor its mailbox. Every rank has one before any constructor runs."""
        await self.take_settings(settings)
        if spec.hung_after is not None:
            self.watch_for_hangs(spec.id, spec.hung_after)
        self._preparing.append(spec.id)
        try:
            if isinstance(earlier := self._recipients.get(spec.id), ActorCell):
                await _stop_all([earlier], _REPLACED, drain=False)
            proc = 0 if spec.seed_node.id == self._node else self._rank
            ActorCell(self._runtime, spec, spec.procs.index(proc), generation)
        finally:
            self._preparing.remove(spec.id)
            self._prepared.notify()

    @endpoint(concurrent=True)
    async def construct(self, id: int, spec: ChildSpec, updates: Sequence[object] = ()) -> None:
        """`updates` took effect as they were unpickled."""
        cell = self._recipients.get(id)
        if not isinstance(cell, ActorCell):
            raise ActorDied(f"{spec.outline.class_name} was stopped before it had been made")
        cls, args, kwargs = spec.open(self._runtime.payloads)
        cell.launch(functools.partial(cls, *args, **kwargs))
        del args, kwargs
        on = [Awaited(id, self._node)]
        waiting = Waiting(f"waits for {cell.name} to be made", on, speaks_for_caller=True)
        await Labelled(waiting).wait(cell.started.wait())
        if cell.startup_error is not None:
            raise cell.startup_error

    @endpoint(concurrent=True)
    async def stop(self, id: int, reason: ExitReason, drain: bool) -> bool:
        """It says whether the actor was there."""
        while id in self._preparing:  # or this would find only the incarnation that is leaving
            await self._prepared.wait()
        cell = self._recipients.get(id)
        if isinstance(cell, ActorCell):
            await _stop_all([cell], reason, drain)
        return cell is not None

    @endpoint(concurrent=True)
    async def quiesce(self, siblings: Collection[str]) -> dict[str, int]:
        """Let a replica's actors finish their work, for which its own nodes may need slots.

        It gives how many frames it has sent to each node that has yet to acknowledge some.
        """
        for handlers in (each.handlers for each in self.cells):
            handlers.slots.only_for = siblings
        while cell := next((it for it in self.cells if not it.handlers.is_quiet), None):
            on = [Awaited(cell.spec.id, self._node)]
            text = f"waits for {cell.identity.name} to finish its work"
            waiting = Waiting(text, on, speaks_for_caller=True)
            await Labelled(waiting).wait(cell.handlers.wait_until_quiet())
        peers = self._runtime.remoting.peers
        return {id: peer.session.sent for id, peer in peers.items() if peer.session.unacked}

    @endpoint(concurrent=True)
    async def stop_owned(self, supervisor: int, drain: bool) -> None:
        """Stop one block's actors, in a process that goes on."""
        await _stop_all(self._cells_of(supervisor), BLOCK_ENDED, drain)

    @endpoint(concurrent=True)
    async def terminate_children(self, drain: bool, to_restart: str = "") -> None:
        """Stop every actor. A worker then exits. `to_restart` is the reason, if that is why."""
        reason = ExitReason(ExitKind.RESTARTING, to_restart) if to_restart else BLOCK_ENDED
        await _stop_all(self.cells, reason, drain)
        self.terminated.set()

    @endpoint(concurrent=True)
    async def settle(self, supervisor: int, round: int, patience: float, pause: bool) -> Backlog:
        """Wait a while for the casts of one block's actors, and say how they stand."""
        cells = self._cells_of(supervisor)
        if supervisor not in self._drains:
            self._drains[supervisor] = Drain(self._runtime.arrivals, supervisor, cells)
        for cell in cells:
            if pause:
                cell.prepare_to_stop()
            else:
                cell.pause.loosen()
        return await self._drains[supervisor].wait(cells, round, patience)

    @endpoint(concurrent=True)
    async def holds_any(self, meshes: list[int]) -> bool:
        """Whether this process holds a handle on any of these, or lately did."""
        await anyio.sleep(0.01)  # so that a message which came before this one has been opened
        return any(id in self._runtime.arrivals.meshes for id in meshes)

    @endpoint(concurrent=True)
    async def lookup(self, name: str, wait: bool) -> ActorMesh[Any] | list[str]:
        """The mesh called `name`. If there is none yet, wait for it, or list those there are."""
        registry = self._registry
        while wait and registry.meshes.get(name) is None:
            await registry.changed.wait()
        return registry.meshes.get(name) or registry.names

    @endpoint(concurrent=True)
    async def watch(self, id: int) -> str:
        """Wait for an actor to end, and say how. The node's own code lasts as long as the node."""
        if id == PROGRAM:
            await anyio.sleep_forever()
        if isinstance(cell := self._recipients.get(id), ActorCell):
            await cell.ended.wait()
        return self._runtime.server.exit_reason_of(id).text

    def _cells_of(self, supervisor: int) -> list[ActorCell]:
        return [
            it for it in self.cells if it.spec.supervisor and it.spec.supervisor.id == supervisor
        ]


async def _stop_all(cells: list[ActorCell], reason: ExitReason, drain: bool) -> None:
    for cell in cells:
        cell.stop(reason, drain=drain)
    for cell in cells:
        await cell.ended.wait()
