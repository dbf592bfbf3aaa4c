"""`spawn`, as nodes and meshes of processes both offer it."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import attrs

from meshcore._actors.endpoints import Actor
from meshcore._actors.exchange import Exchange
from meshcore._actors.meshes import ActorMesh, ask, target_of
from meshcore._actors.messages import Ref
from meshcore._actors.policies import Policy, check_policy
from meshcore._actors.recipes import Recipe
from meshcore._actors.supervisor import Supervisor
from meshcore._base.errors import InvalidValue, UsageError
from meshcore._base.shape import Selection

A = TypeVar("A", bound=Actor)
P = ParamSpec("P")

MAX_NAME = 200


def check_name(name: object) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable()):
        raise InvalidValue(f"a name is 1 to {MAX_NAME} printable characters, not {name!r:.300}")


@attrs.frozen
class Spawner:
    """What `options` gives: a place to spawn, and the options to spawn with."""

    _exchange: Exchange
    _owner: Supervisor | Ref  # a reference, if this is not the process that holds the block
    _procs: Selection
    _name: str | None = None
    _on_failure: Policy = None

    def __attrs_post_init__(self) -> None:
        if self._name is not None:
            check_name(self._name)
        check_policy(self._on_failure)
        if self._on_failure is not None and isinstance(self._owner, Ref):
            raise UsageError("on_failure= can be given only by the owner of these processes")

    async def spawn(
        self, cls: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs
    ) -> ActorMesh[A]:
        """Make one actor in each process, and return once every constructor has.

        If one raises, the rest are stopped and `CallError` is raised. If this is cancelled, all
        are stopped.
        """
        self._exchange.check_usable()
        actor: Any = cls
        as_owner = isinstance(self._owner, Supervisor)
        recipe = Recipe.write(self._exchange, actor, args, kwargs, as_owner=as_owner)
        del args, kwargs
        if isinstance(self._owner, Supervisor):
            return await self._owner.spawn(recipe, self._procs, self._name, self._on_failure)
        keeper = target_of(self._exchange, self._owner, "the owner")
        mesh: ActorMesh[A] = await ask(keeper, "spawn", recipe, self._procs, self._name)
        return mesh
