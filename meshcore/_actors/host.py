"""The system actor that every node has, through which others start and stop its actors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Final

import anyio

from meshcore._actors.draining import Backlog, Drain
from meshcore._actors.endpoints import Actor, endpoint, endpoints_of
from meshcore._actors.exchange import Exchange
from meshcore._actors.meshes import ActorMesh
from meshcore._actors.messages import Loss, MeshSpec, Ref
from meshcore._actors.recipes import Recipe
from meshcore._actors.runner import BLOCK_ENDED, Runner
from meshcore._actors.settings import Settings
from meshcore._base.errors import ActorDied
from meshcore._base.loop import Signal
from meshcore._base.waits import Awaited, Labelled, Waiting

HOST: Final = 1


def start_system_actor(exchange: Exchange, id: int, name: str, actor: Actor) -> Runner:
    spec = exchange.spec_of_one(Ref(exchange.post.ref, id), name, endpoints_of(type(actor)))
    runner = Runner(exchange, spec, 0, 0)
    runner.launch(lambda: actor)
    return runner


class Names:
    """The meshes that other programs can look up."""

    def __init__(self) -> None:
        self.meshes: dict[str, ActorMesh[Any] | None] = {}  # None while it is being spawned
        self.changed = Signal()


class Host(Actor):
    def __init__(self, exchange: Exchange, names: Names, rank: int) -> None:
        """`rank` is that of this process, if it is a worker."""
        self.dismissed = anyio.Event()
        self._exchange = exchange
        self._names = names
        self._rank = rank
        self._drains: dict[int, Drain] = {}
        self.follow: Callable[[Settings], object] = lambda settings: None  # only a worker does

    @property
    def runners(self) -> list[Runner]:
        recipients = self._exchange.recipients.values()
        return [each for each in recipients if isinstance(each, Runner) and each.spec.keeper]

    @endpoint(concurrent=True)
    async def prepare(self, spec: MeshSpec, born: int, settings: Settings | None) -> None:
        """Give an actor its mailbox. Every rank has one before any constructor runs."""
        if settings is not None:
            self.follow(settings)
        await self.stop(spec.id, "is being restarted", Loss.UNTIL_RESTART, drain=False)
        proc = 0 if spec.anchor.id == self._exchange.post.ref.id else self._rank
        Runner(self._exchange, spec, spec.procs.index(proc), born)

    @endpoint(concurrent=True)
    async def construct(self, id: int, recipe: Recipe, updates: Sequence[object] = ()) -> None:
        """`updates` took effect as they were unpickled."""
        runner = self._exchange.recipients.get(id)
        if not isinstance(runner, Runner):
            raise ActorDied(f"{recipe.outline.class_name} was stopped before it had been made")
        cls, args, kwargs = recipe.open(self._exchange)
        runner.launch(functools.partial(cls, *args, **kwargs))
        del args, kwargs
        on = [Awaited(id, self._exchange.post.ref.id)]
        waiting = Waiting(f"waits for {runner.spec.name} to be made", on, speaks_for_caller=True)
        await Labelled(waiting).wait(runner.settled.wait())
        if runner.startup_error is not None:
            raise runner.startup_error

    @endpoint(concurrent=True)
    async def stop(self, id: int, reason: str, loss: Loss, drain: bool) -> bool:
        """It says whether the actor was there."""
        runner = self._exchange.recipients.get(id)
        if isinstance(runner, Runner):
            runner.stop(reason, loss, drain=drain)
            await runner.ended.wait()
        return runner is not None

    @endpoint(concurrent=True)
    async def stop_owned(self, keeper: int, drain: bool) -> None:
        """Stop one block's actors, in a process that goes on."""
        await _stop_all(self._runners_of(keeper), BLOCK_ENDED, Loss.FOR_GOOD, drain)

    @endpoint(concurrent=True)
    async def settle(self, keeper: int, round: int, patience: float, pause: bool) -> Backlog:
        """Wait a while for the casts of one block's actors, and say how they stand."""
        runners = self._runners_of(keeper)
        if keeper not in self._drains:
            self._drains[keeper] = Drain(self._exchange, keeper, runners)
        for runner in runners:
            if not pause:
                runner.pause.loosen()
            elif runner.settled.is_set():  # a constructor is no task
                runner.pause.begin()
        return await self._drains[keeper].wait(runners, round, patience)

    @endpoint(concurrent=True)
    async def holds_any(self, meshes: list[int]) -> bool:
        """Whether this process holds a handle on any of these, or lately did."""
        await anyio.sleep(0.01)  # so that a message which came before this one has been opened
        return any(id in self._exchange.arrived_specs for id in meshes)

    @endpoint(concurrent=True)
    async def dismiss(self, drain: bool, to_restart: bool = False) -> None:
        """Stop every actor. A worker then exits."""
        reason = "was stopped, to be restarted" if to_restart else BLOCK_ENDED
        loss = Loss.UNTIL_RESTART if to_restart else Loss.FOR_GOOD
        await _stop_all(self.runners, reason, loss, drain)
        self.dismissed.set()

    @endpoint(concurrent=True)
    async def lookup(self, name: str, wait: bool) -> ActorMesh[Any] | list[str]:
        """The mesh called `name`. If there is none yet, wait for it, or list those there are."""
        meshes = self._names.meshes
        while wait and meshes.get(name) is None:
            await self._names.changed.wait()
        return meshes.get(name) or [each for each, mesh in meshes.items() if mesh is not None]

    @endpoint(concurrent=True)
    async def watch(self, id: int) -> str:
        """Wait for an actor to end, and say how. The node's own code lasts as long as the node."""
        if id == self._exchange.sender.id:
            await anyio.sleep_forever()
        if isinstance(runner := self._exchange.recipients.get(id), Runner):
            await runner.ended.wait()
        return self._exchange.ending_of(id)[0]

    def _runners_of(self, keeper: int) -> list[Runner]:
        return [each for each in self.runners if each.spec.keeper and each.spec.keeper.id == keeper]


async def _stop_all(runners: list[Runner], reason: str, loss: Loss, drain: bool) -> None:
    for runner in runners:
        runner.stop(reason, loss, drain=drain)
    for runner in runners:
        await runner.ended.wait()
