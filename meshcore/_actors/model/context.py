"""Where the running code is: in which node, in which actor, and for which message.

Every part reads these variables, so they name no type from a later part. What they hold of those
is opaque here, and has its type again in `running` and above.
- An actor is in `actor_var` in all its tasks, on its own thread, and in what its portal runs.
- Code outside any actor has `None` there, even in a node that an actor has opened.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Final

import msgspec

from meshcore._actors.model.messages import Request
from meshcore._actors.model.states import ExitReason
from meshcore._base.errors import UsageError
from meshcore._delivery.peer import Peer
from meshcore._memory.streams import Contexts

PROGRAM: Final = 0  # the id of a node's code outside any actor

# A `NodeCore`. Handles use only its `runtime`.
node_var: ContextVar[Any] = ContextVar("meshcore_node", default=None)

# Those that are open and have set `node_var`: the task that entered each, and its node.
asyncio_blocks: list[tuple[Any, Any]] = []


class Identity:
    """An actor, or all of a node's code that is outside any actor."""

    def __init__(self, node: str, id: int, name: str) -> None:
        self.node = node
        self.id = id
        self.name = name
        self.exit_reason: ExitReason | None = None  # set once, when an actor begins to stop
        self.serial_task: object = None  # the task for which its queued serial handlers wait
        self.contexts: Contexts = {}  # the current GPU and stream of an actor's own thread
        self.resting_contexts: Contexts = {}  # those, leaving out its blocking calls

    @property
    def contexts_now(self) -> Contexts:
        """Those of the thread that the running code works for."""
        return contexts_var.get() or self.contexts


class Current(msgspec.Struct, eq=False):
    """One is made for each message, so it is as cheap as can be."""

    identity: Identity
    portal: Any  # `None` only while that is being made
    cell: Any
    request: Request | None = None  # the one that is being handled
    peer: Peer | None = None  # that sent it
    public: Any = None  # what `current_actor` gives, once it has been asked


actor_var: ContextVar[Current | None] = ContextVar("meshcore_actor", default=None)

# The standalone portal whose own loop this is, if there is one.
portal_var: ContextVar[Any] = ContextVar("meshcore_portal", default=None)


class Priority:
    """While `is_valid`, sends from this context pass where a restart holds other messages back.

    It follows calls from actor to actor, or `on_restart` could wait for a call that waits for it.
    It expires, so that a task which inherited the context does not keep the right.
    """

    is_valid = True


priority_var: ContextVar[Priority | None] = ContextVar("meshcore_priority", default=None)

# The current GPU and stream of a thread that is using a portal, and is not the actor's own.
contexts_var: ContextVar[Contexts | None] = ContextVar("meshcore_gpu_contexts", default=None)

# What goes along when work passes between the loop and a thread.
CARRIED: tuple[ContextVar[Any], ...] = (node_var, actor_var, priority_var, contexts_var)


def working_contexts() -> Contexts | None:
    """As `Identity.contexts_now`, for whoever is running."""
    current = actor_var.get()
    return contexts_var.get() or (current.identity.contexts if current else None)


def enclosing_node(what: str) -> Any:
    """`what` is the function or the handle that needs it."""
    if (node := node_var.get() or _node_left_open()) is None:
        raise UsageError(
            f"{what} needs a node: use it inside open_procs() or open_node(), or pass node="
        )
    return node


def _node_left_open() -> Any:
    """A notebook runs each cell in a task of its own, whose context the next cell does not get."""
    blocks = reversed(list(asyncio_blocks))
    ours = (node for task, node in blocks if task.done() and node.runtime.guard.is_on_its_loop())
    return next(ours, None)


def enclosing_actor() -> Current:
    if (current := actor_var.get()) is None:
        raise UsageError("current_actor() was called outside any actor")
    return current


def actor_name(context: contextvars.Context) -> str | None:
    """The actor that a task with this context belongs to."""
    current = context.get(actor_var)
    return current.identity.name if current else None


@contextlib.contextmanager
def priority() -> Iterator[None]:
    right = Priority()
    token = priority_var.set(right)
    try:
        yield
    finally:
        right.is_valid = False
        priority_var.reset(token)
