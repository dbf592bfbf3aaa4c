"""For libraries that run inside the user's actors, and pass values straight between them."""

from collections.abc import Callable, Sequence
from typing import Any

from meshcore._actors.context import actor_var, current_actor
from meshcore._actors.meshes import ActorMesh
from meshcore._actors.messages import Ref
from meshcore._actors.portals.base import Cancelled
from meshcore._actors.threads import Job
from meshcore._actors.trays import Courier, Sealed, Tray
from meshcore._actors.turns import Turn
from meshcore._actors.visits import find_endpoint, identify, visit, with_casts_unstarted
from meshcore._actors.wrappers import Packed
from meshcore._base.errors import InvalidValue
from meshcore._codec.values import Parcel
from meshcore._memory.flat import Outline, flatten, is_array, is_on_gpu, rebuild
from meshcore._memory.gpu import Contexts, current_contexts
from meshcore._memory.mover import BLOCKING, Mover
from meshcore._memory.pipes import PipeName, PipeReader, PipeWriter

__all__ = [
    "BLOCKING",
    "Cancelled",
    "Contexts",
    "Courier",
    "Job",
    "Mover",
    "Outline",
    "Packed",
    "Parcel",
    "PipeName",
    "PipeReader",
    "PipeWriter",
    "Ref",
    "Sealed",
    "Tray",
    "Turn",
    "current_contexts",
    "find_endpoint",
    "flatten",
    "identify",
    "is_array",
    "is_current_actor",
    "is_on_gpu",
    "new_turn",
    "open_tray",
    "rebuild",
    "visit",
    "with_casts_unstarted",
]


def new_turn(on_wanted: Callable[[], object]) -> Turn:
    """In the current actor."""
    return current_actor()._runner.handlers.new_turn(on_wanted)


def open_tray(
    on_slip: Callable[[int, Sealed], object], meshes: Sequence[ActorMesh[Any]] = ()
) -> Tray:
    """In the node that has these handles, or else in the current actor's."""
    if not meshes:
        return Tray(current_actor()._runner.exchange, on_slip)
    if any(mesh._bound is not meshes[0]._bound for mesh in meshes):
        raise InvalidValue("these actors belong to different nodes; give their blocks one node=")
    return Tray(meshes[0]._bound, on_slip, meshes[0]._spec.bulk)


def is_current_actor(one: ActorMesh[Any]) -> bool:
    actor = actor_var.get()
    return actor is not None and identify(actor.mesh[actor.rank])[0] == identify(one)[0]
