"""What the barrier and the split have in common: an actor that coordinates, and asking it."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import anyio

from meshcore import (
    Actor,
    ActorDied,
    ActorMesh,
    BarrierBroken,
    BarrierTimeout,
    Node,
    ProcMesh,
    SerializationError,
)
from meshcore._base.blocking import aio_form
from meshcore._base.deadline import LAST_WORD, Deadline
from meshcore._base.errors import InvalidType, InvalidValue
from meshcore._lowlevel import ByReference, check_node, resolve_node
from meshcore.sync._epoch_barrier import Abort, EpochBarrier

MAX_PARTIES = 1 << 20


class Coordinator(Actor):
    """It is set up by a call, not by its constructor, so that a restarted one knows it is not."""

    _epoch_barrier: EpochBarrier | None = None

    @property
    def epoch_barrier(self) -> EpochBarrier:
        if self._epoch_barrier is None:
            raise ActorDied("it was restarted, and has lost count")
        return self._epoch_barrier


def check_place(proc: object, node: object) -> ProcMesh | Node | None:
    """Where the arguments say that a coordinator is to run."""
    proc, node = aio_form(proc), check_node(node)
    if proc is None:
        return node
    if not isinstance(proc, ProcMesh):
        raise InvalidType(f"proc must be one process, such as procs[0], not {proc!r}")
    if len(proc) != 1 or node is not None:
        raise InvalidValue("proc must be one process, such as procs[0], and goes without node=")
    return proc


@contextlib.asynccontextmanager
async def open_coordinator(
    cls: type[Coordinator],
    what: str,
    place: ProcMesh | Node | None,
    fn: Callable[[int], object] | None,
    *settings: object,
) -> AsyncIterator[ActorMesh[Any]]:
    """In this process `fn` is the very function, and in another a copy."""
    mesh = await (place or resolve_node(None, what)).spawn(cls)
    try:
        given = fn if isinstance(place, ProcMesh) else ByReference(fn)
        await mesh.call_one("set_up", given, *settings)
        yield mesh
    finally:
        await mesh.aclose()


@contextlib.contextmanager
def needing_the_coordinator() -> Iterator[None]:
    try:
        yield
    except ActorDied as error:
        raise BarrierBroken(f"its coordinator is gone: {error}") from error
    except SerializationError as error:  # nothing else of the user's is in its answers
        raise SerializationError(f"an item of the source could not be sent: {error}") from error


async def meet(coordinator: ActorMesh[Any], rank: int, deadline: Deadline, *args: object) -> Any:
    """The coordinator keeps the time, since only it can say who is missing (G5)."""
    with anyio.CancelScope(deadline=deadline.at + LAST_WORD), needing_the_coordinator():
        outcome = await coordinator.call_one("wait", rank, deadline.timeout, *args)
        if isinstance(outcome, Abort):
            raise outcome.to_error()
        return outcome
    await anyio.lowlevel.checkpoint_if_cancelled()
    raise BarrierTimeout(
        f"the coordinator did not answer rank {rank} within {deadline.timeout:g} s, so the "
        "epoch's outcome is unknown. Is its process busy or stopped?"
    )
