"""Visits: a library's own function, run inside a user's actor as a concurrent call."""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Any

from meshcore._actors.calls import Call
from meshcore._actors.endpoints import VISIT
from meshcore._actors.legs import Leg
from meshcore._actors.meshes import ActorMesh, Method, only_result
from meshcore._base.errors import ActorDied, InvalidType, InvalidValue
from meshcore._base.shape import Shape


class _Visit(Call):
    LOAD = 0  # it is idle for most of a long life

    __slots__ = ()

    def missed(self, leg: Leg, reason: str, *, maybe_ran: bool) -> None:
        self.raised(leg, ActorDied(f"{leg.who} {reason}"))


async def visit(one: ActorMesh[Any], fn: Callable[..., Awaitable[object]], *args: object) -> Any:
    """As `call_one`. The text of an `ActorDied` is just who died, and how."""
    call = _Visit(one._target, VISIT, (fn, *args), {})
    await call.run()
    return only_result(call)


def with_casts_unstarted(actors: Sequence[ActorMesh[Any]]) -> list[ActorMesh[Any]]:
    """Those that may not yet have started all that the current sender has cast to them."""
    casts = actors[0]._bound.current_sender().casts
    if not casts:
        return []
    routes = {leg.channel.route for leg in casts if leg.holds_room}
    return [one for one in actors if one._target.routes[one._target.ranks[0]] in routes]


def identify(one: object) -> tuple[Hashable, str]:
    """What is equal for all handles on one actor, and that actor's name."""
    if not isinstance(one, ActorMesh):
        raise InvalidType(f"expected one actor, such as mesh[0], not {one!r}")
    if len(one) != 1:
        raise InvalidValue(f"expected one actor, such as mesh[0], and this mesh has {len(one)}")
    spec, (rank,) = one._spec, one._selection.ranks
    return (spec.id, rank), spec.name + (Shape(spec.sizes).label(rank) if spec.sizes else "")


def find_endpoint(mesh: ActorMesh[Any], method: Method) -> tuple[str, bool]:
    """The name of an endpoint that is no generator, and whether it is async."""
    name = mesh._name(method)
    return name, mesh._spec.endpoints[name].is_async
