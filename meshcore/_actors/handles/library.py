"""What a library can do with a user's handle, beyond its public methods. `_lowlevel` offers these.

- A library's code runs in an actor as a concurrent call, so it hears of that actor's death as any
  caller does, and is cancelled with its caller. It takes a `SerialPermit` to touch the actor.
- Nothing here gives a library the node's `Runtime`.
"""

import contextvars
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from typing import Any, Self

from meshcore._actors.client.calls import Call
from meshcore._actors.client.client import Target
from meshcore._actors.client.subcalls import SubCall, first_at_each_rank
from meshcore._actors.endpoints import IN_ACTOR
from meshcore._actors.handles.meshes import ActorMesh, view_of
from meshcore._actors.handles.views import Method
from meshcore._actors.model.context import actor_var
from meshcore._actors.wire.payloads import InboundPayload
from meshcore._base.errors import ActorDied, InvalidType, InvalidValue
from meshcore._base.waits import Awaited


class MeshInfo:
    def __init__(self, mesh: ActorMesh[Any]) -> None:
        self._view = view_of(mesh)

    @classmethod
    def of_one(cls, one: object) -> Self:
        """For what a user has given as one actor."""
        if not isinstance(one, ActorMesh):
            raise InvalidType(f"expected one actor, such as mesh[0], not {one!r}")
        if len(one) != 1:
            raise InvalidValue(f"expected one actor, such as mesh[0], and this mesh has {len(one)}")
        return cls(one)

    def key(self, rank: int = 0) -> Hashable:
        """It is equal for all handles on that actor."""
        return self._view.spec.id, self._view.selection.ranks[rank]

    def label(self, rank: int = 0) -> str:
        return self._view.spec.label(self._view.selection.ranks[rank])

    @property
    def is_current_actor(self) -> bool:
        current = actor_var.get()
        return current is not None and (current.identity.id, current.cell.rank) == self.key()

    def endpoint(self, method: Method) -> tuple[str, bool]:
        """The name of an endpoint that is no generator, and whether it is async."""
        name = self._view.endpoint_name(method)
        return name, self._view.spec.endpoints[name].is_async

    def awaited(self, ranks: Iterable[int]) -> list[Awaited]:
        """Some of its ranks, for a `Waiting`."""
        spec, selection = self._view.spec, self._view.selection
        return [Awaited(spec.id, rank=selection.ranks[rank]) for rank in ranks]

    def awaited_at(self, node: str) -> Awaited:
        """The same for a system actor, which has no rank."""
        return Awaited(self._view.spec.id, node)

    @staticmethod
    def with_unstarted_casts(actors: Sequence[ActorMesh[Any]]) -> list[ActorMesh[Any]]:
        """Those that may not yet have started all that the current sender has cast to them."""
        casts = view_of(actors[0]).runtime.client.current_sender().casts
        if not casts:
            return []
        routes = {each.route for each in first_at_each_rank(reversed(casts)) if each.is_queued}
        targets = ((one, view_of(one).target) for one in actors)
        return [one for one, target in targets if target.routes[target.ranks[0]] in routes]


class TerseCall(Call):
    """The text of its `ActorDied` is just who died, and how."""

    __slots__ = ()

    def missed(self, subcall: SubCall, reason: str, *, maybe_ran: bool) -> None:
        self.raised(subcall, ActorDied(f"{subcall.who} {reason}"))


class _InActor(TerseCall):
    LOAD = 0  # it is idle for most of a long life

    __slots__ = ()


async def run_in_actor(
    one: ActorMesh[Any], fn: Callable[..., Awaitable[object]], *args: object
) -> Any:
    """As `call_one`. The text of an `ActorDied` is just who died, and how."""
    call = _InActor(view_of(one).target, IN_ACTOR, (fn, *args), {})
    await call.run()
    return call.only_result()


class _WithCallback(Call):
    IS_REPORTED = False

    __slots__ = ("on_result",)

    def __init__(self, target: Target, method: str, args: Sequence[object]) -> None:
        super().__init__(target, method, args, {})
        self.on_result: Callable[[Any], object] | None = None

    def answered(self, subcall: SubCall, inbound: InboundPayload) -> None:
        super().answered(subcall, inbound)
        if self.on_result and not (self.is_withdrawn or self.errors):
            self.on_result(self.results[0])


class StartedCall:
    """A call, with small arguments, to a mesh of one. It goes on whether or not anyone waits.

    `on_result` is called as a result arrives, in a copy of this context. It must not raise.
    """

    def __init__(
        self,
        mesh: ActorMesh[Any],
        method: str,
        *args: object,
        on_result: Callable[[Any], object] | None = None,
    ) -> None:
        self._call = _WithCallback(view_of(mesh).target, method, args)
        if on_result is not None:
            context = contextvars.copy_context()
            self._call.on_result = lambda result: context.run(on_result, result)
        self._call.start()
        self.wait = self._call.wait_until_over
        self.cancel = self._call.abandon

    @property
    def is_over(self) -> bool:
        return self._call.is_over()

    def result(self) -> Any:
        """Once it is over, and only once."""
        self._call.abandon()
        return self._call.only_result()
