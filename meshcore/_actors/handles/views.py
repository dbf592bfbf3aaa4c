"""What an `ActorMesh` is inside: a mesh's spec, some of its ranks, and the node that reaches them.

The rest of the core works with this, so that the public class has no name but those for users.
- It holds no address of an actor, only the seed node's, so it stays valid across restarts.
- Making, slicing and pickling one touch no node, so any thread may. `target` is for the loop.
"""

from collections.abc import Callable
from typing import Any

from meshcore._actors.client.client import Client, Target
from meshcore._actors.endpoints import name_of
from meshcore._actors.handles.runtime import (
    Runtime,
    arriving_runtime,
    enclosing_runtime,
    loop_of_runtime,
)
from meshcore._actors.model.messages import MeshSpec
from meshcore._base.blocking import LoopToken
from meshcore._base.errors import InvalidType, InvalidValue
from meshcore._base.shape import Selection

Method = Callable[..., Any] | str


class MeshView:
    __slots__ = ("_runtime", "_target", "selection", "spec")

    def __init__(self, runtime: Runtime | None, spec: MeshSpec, selection: Selection) -> None:
        self.spec = spec
        self.selection = selection
        self._runtime = runtime
        self._target: Target | None = None

    @property
    def runtime(self) -> Runtime:
        if self._runtime is None:
            self._runtime = enclosing_runtime("an unpickled handle")
        return self._runtime

    @property
    def loop(self) -> LoopToken:
        return loop_of_runtime(self._runtime)

    @property
    def target(self) -> Target:
        if self._target is None:
            self.runtime.guard.check_usable()
            self._target = self._find_target(self.runtime.client)
        return self._target

    def only_target(self, what: str) -> Target:
        if (count := len(self.selection.ranks)) != 1:
            raise InvalidValue(
                f"{what} is for a mesh of one, and this has {count} ranks; "
                "pick one with mesh[rank] or mesh.choose()"
            )
        return self._target or self.target

    def select(self, selection: Selection) -> "MeshView":
        return MeshView(self._runtime, self.spec, selection)

    def endpoint_name(self, method: Method, *, streams: bool = False) -> str:
        name = name_of(method)
        endpoint = self.spec.endpoints.get(name) if isinstance(name, str) else None
        if endpoint is None:
            known = ", ".join(sorted(self.spec.endpoints)) or "none"
            shown = getattr(method, "__qualname__", None) or repr(method)
            raise InvalidValue(
                f"{shown} is not an endpoint of {self.spec.name}, which has: {known}"
            )
        if endpoint.streams != streams:
            use = (
                "a generator: use stream" if endpoint.streams else "no generator: use call or cast"
            )
            raise InvalidType(f"{self.spec.name}.{name} is {use}")
        return name  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        return arrive, (type(self), self.spec, self.selection)

    def _find_target(self, client: Client) -> Target:
        return Target(client, client.routes(self.spec), self.selection.ranks)


def arrive(cls: type[MeshView], spec: MeshSpec, *rest: Any) -> MeshView:
    if runtime := arriving_runtime():
        spec = runtime.arrivals.note(spec)
    return cls(runtime, spec, *rest)
