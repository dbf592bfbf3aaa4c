"""`Actor` and `endpoint`: what a user writes."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Final, TypeVar, overload

import msgspec

from meshcore._base.config import check_number
from meshcore._base.errors import Failure, InvalidType, SupervisionError, Undeliverable

F = TypeVar("F", bound=Callable[..., Any])

MARK: Final = "__meshcore_endpoint__"
VISIT: Final = "_meshcore_visit"
SERIAL: Final = 0
UNLIMITED: Final = 1 << 60


class Actor:
    """The base of every actor class. Methods marked with `endpoint` can be sent messages.

    An actor that defines `__aenter__` and `__aexit__` is entered after `__init__` and exited
    when it stops.
    """

    def handle_undeliverable_message(self, message: Undeliverable) -> Awaitable[None] | None:
        """Called, in its turn, with each of this actor's casts that comes back (G4).

        It may be plain or async. Unless it is overridden, such a cast fails the owner's block.
        """
        raise returned_cast_error(message)

    async def _meshcore_visit(self, fn: Callable[..., Awaitable[object]], *args: object) -> object:
        return await fn(*args)


def returned_cast_error(message: Undeliverable) -> SupervisionError:
    return SupervisionError(Failure(message.rank, message.destination, str(message)))


class Endpoint(msgspec.Struct, frozen=True, array_like=True):
    is_async: bool
    streams: bool
    limit: int  # how many may run at once, beside everything else; or SERIAL


@overload
def endpoint(method: F, /) -> F: ...
@overload
def endpoint(*, concurrent: bool | int = False) -> Callable[[F], F]: ...
def endpoint(method: F | None = None, /, *, concurrent: bool | int = False) -> F | Callable[[F], F]:
    """Mark a method as one that can be sent messages.

    An actor runs one handler at a time. With `concurrent=True`, or a number as a limit, an async
    endpoint overlaps all others. A plain `def` endpoint runs on the actor's own thread. A
    generator, async or plain, is read with `ActorMesh.stream`.
    """
    if isinstance(concurrent, bool):
        limit = UNLIMITED if concurrent else SERIAL
    else:
        check_number("concurrent", concurrent, 1, UNLIMITED, whole=True)
        limit = concurrent

    def mark(method: F) -> F:
        if not inspect.isfunction(method):
            raise InvalidType(f"@endpoint goes on an ordinary method, not on {method!r}")
        layers = (method, inspect.unwrap(method))  # a plain wrapper may hide what it wraps
        is_async = any(
            inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each) for each in layers
        )
        streams = any(
            inspect.isgeneratorfunction(each) or inspect.isasyncgenfunction(each) for each in layers
        )
        if limit != SERIAL and not is_async:
            raise InvalidType(
                f"{method.__qualname__} cannot be concurrent: an actor has one thread for its "
                "plain def endpoints. Make it async def"
            )
        setattr(method, MARK, (is_async, streams, limit))
        return method

    return mark if method is None else mark(method)


def endpoints_of(cls: type) -> dict[str, Endpoint]:
    if not (isinstance(cls, type) and issubclass(cls, Actor)):
        raise InvalidType(f"only a subclass of meshcore.Actor can be spawned, not {cls!r}")
    if hasattr(cls, "__aenter__") != hasattr(cls, "__aexit__"):
        raise InvalidType(f"{cls.__name__} must define both __aenter__ and __aexit__, or neither")
    members: dict[str, object] = {}
    for base in reversed(cls.__mro__):
        members.update(vars(base))
    return {
        name: Endpoint(*getattr(member, MARK))
        for name, member in members.items()
        if inspect.isfunction(member) and hasattr(member, MARK)
    }
