"""What an owner may ask to happen when something fails. `supervision.strategy` carries it out.

- A policy is checked where it is given, so that a mistake in it does not wait for a failure.
- Policies are compared by identity: the actors under one `Restart` object restart as one mesh.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import attrs

from meshcore._base.config import check_number
from meshcore._base.errors import Failure, InvalidType, InvalidValue
from meshcore._base.stored import Stored

_SHORTEST_HANG = 0.1


def check_callback(name: str, value: object, expected: str = "a function") -> None:
    if value is not None and (not callable(value) or inspect.isclass(value)):
        raise InvalidType(f"{name} must be {expected}, not {value!r}")


@attrs.frozen(eq=False, getstate_setstate=False)
class Restart(Stored):
    """An `on_failure=` that makes failed actors again from the same arguments.

    Handles stay valid. Calls in flight raise `ActorDied`, and are never replayed. Messages sent
    in the meantime wait.

    Attributes:
        limit: How often one actor may be restarted `within` that many seconds. One failure more,
            or the loss of a host that cannot be replaced, raises `SupervisionError`. Failures to
            start all count, however far apart.
        scope: "rank" restarts the rank that failed, and "mesh" every rank, in fresh processes.
            The name of a dimension does that for the ranks with the same coordinate in it.
        on_restart: Called with the `Failure`, plain or async, before waiting messages go on. It
            may call the new actors.
        backoff: Seconds to wait before a restart. That doubles with each failure that counts
            towards the limit, up to 32 times as long.
        on_error: Whether a handler's exception is a failure too. Its caller still hears of it.
        hung_after: Seconds after which a handler that is still running, or a process that is still
            stopped, is a failure. That process is killed, and the `Failure` has its stack.

    The last two are for ranks that wait for one another. So with either, under `torch_env()`, the
    scope "rank" means the mesh.
    """

    limit: int = 3
    within: float = 60
    scope: str = "rank"
    on_restart: Callable[[Failure], Any] | None = None
    backoff: float = 0
    on_error: bool = False
    hung_after: float | None = None

    def __attrs_post_init__(self) -> None:
        check_number("limit", self.limit, 0, whole=True)
        check_number("within", self.within, 0)
        check_number("backoff", self.backoff, 0)
        check_callback("on_restart", self.on_restart)
        if not (isinstance(self.scope, str) and self.scope.isidentifier()):
            raise InvalidValue(f'scope must be "rank", "mesh" or a dimension, not {self.scope!r}')
        if not isinstance(self.on_error, bool):
            raise InvalidType(f"on_error must be True or False, not {self.on_error!r}")
        if self.hung_after is not None:
            check_number("hung_after", self.hung_after, _SHORTEST_HANG)


Policy: TypeAlias = Restart | Callable[[Failure], Any] | None


def check_policy(policy: object) -> None:
    if not isinstance(policy, Restart):
        check_callback("on_failure", policy, "a function or a Restart()")


def check_scope(policy: Policy, dimensions: Iterable[str]) -> None:
    known = list(dict.fromkeys(["rank", "mesh", *dimensions]))
    if isinstance(policy, Restart) and policy.scope not in known:
        raise InvalidValue(f"scope must be one of {', '.join(known)} here, not {policy.scope!r}")
