"""`spawn`, as nodes and meshes of processes both offer it.

- The class and its arguments are pickled here, at the call, and so are as the caller sees them.
- In a process other than the block's owner, the supervisor is asked to do the rest. A policy may
  hold a callback, which cannot follow, so only the owner can give one.
"""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import attrs

from meshcore import blocking  # noqa: F401 - a base class names it
from meshcore._actors.client.calls import ask
from meshcore._actors.endpoints import Actor
from meshcore._actors.handles.meshes import ActorMesh
from meshcore._actors.handles.runtime import Runtime
from meshcore._actors.model.messages import Ref
from meshcore._actors.policies import Policy, check_policy
from meshcore._actors.running.child_specs import ChildSpec
from meshcore._actors.supervision.supervisor import Supervisor
from meshcore._base.blocking import Handle, LoopToken
from meshcore._base.errors import InvalidValue, UsageError
from meshcore._base.shape import Selection

A = TypeVar("A", bound=Actor)
P = ParamSpec("P")

MAX_NAME = 200


def check_name(name: object) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable()):
        raise InvalidValue(f"a name is 1 to {MAX_NAME} printable characters, not {name!r:.300}")


@attrs.frozen
class Spawner(Handle["blocking.Spawner"]):
    """What `options` gives: a place to spawn, and the options to spawn with."""

    _runtime: Runtime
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

    @property
    def _loop(self) -> LoopToken:
        return self._runtime.guard.loop

    async def spawn(
        self, cls: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs
    ) -> ActorMesh[A]:
        """Make one actor in each process, and return once every constructor has.

        If one raises, the rest are stopped and `CallError` is raised. If this is cancelled, all
        are stopped.
        """
        self._runtime.guard.check_usable()
        actor: Any = cls
        as_owner = isinstance(self._owner, Supervisor)
        child_spec = ChildSpec.write(self._runtime.payloads, actor, args, kwargs, as_owner=as_owner)
        del args, kwargs
        if isinstance(self._owner, Supervisor):
            return await self._owner.spawn(child_spec, self._procs, self._name, self._on_failure)
        supervisor = self._runtime.client.supervisor(self._owner)
        mesh: ActorMesh[A] = await ask(supervisor, "spawn", child_spec, self._procs, self._name)
        return mesh
