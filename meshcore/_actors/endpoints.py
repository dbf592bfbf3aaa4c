"""`Actor` and `endpoint`: what a user writes.

`endpoint` only leaves a mark on a function. The marks are gathered from the class at each spawn,
and travel in the mesh's spec, so a handle can check a call in a process that lacks the class.
- A marked method is still an ordinary method, to be called, wrapped or overridden.
- Whether an endpoint is async, a generator or concurrent is settled here, and never at a call.
"""

import contextlib
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Final, TypeVar, overload

import msgspec

from meshcore._base.config import check_number
from meshcore._base.errors import Failure, InvalidType, SupervisionError, Undeliverable

F = TypeVar("F", bound=Callable[..., Any])

MARK: Final = "__meshcore_endpoint__"
NAME: Final = "__meshcore_name__"
IN_ACTOR: Final = "_meshcore_run"  # the endpoint by which a library runs its own code
SERIAL: Final = 0
UNLIMITED: Final = 1 << 60


class Actor:
    """The base of every actor class. Methods marked with `endpoint` can be sent messages.

    An actor that is a context manager, async or plain, is entered after `__init__` and exited
    when it stops.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        _find_endpoints(cls)  # for a process that is sent a handle, and spawns nothing

    def handle_undeliverable_message(self, message: Undeliverable) -> Awaitable[None] | None:
        """Called, in its turn, with each of this actor's casts that comes back (G4).

        It may be plain or async. Unless it is overridden, such a cast fails the owner's block.
        """
        raise UnhandledDeadLetter(failure_of(message))

    async def _meshcore_run(self, fn: Callable[..., Awaitable[object]], *args: object) -> object:
        return await fn(*args)


class UnhandledDeadLetter(SupervisionError):
    """An actor has left a cast that came back to the default handler, so no policy applies."""


def failure_of(message: Undeliverable) -> Failure:
    return Failure(message.rank, message.destination, str(message), message.exception)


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
        fn = _function_of(method)
        if not (callable(fn) and hasattr(fn, "__get__") and hasattr(fn, "__dict__")):
            raise InvalidType(f"@endpoint goes on a method, not on {method!r}")
        layers = (fn, inspect.unwrap(fn))  # a plain wrapper may hide what it wraps
        streams = any(
            inspect.isgeneratorfunction(each) or inspect.isasyncgenfunction(each) for each in layers
        )
        is_async = any(map(_is_async, layers))
        if limit != SERIAL and not is_async:
            is_async = any(map(inspect.iscoroutinefunction, _closed_over(fn)))
            if not is_async:
                raise InvalidType(
                    f"{fn.__qualname__} cannot be concurrent: an actor has one thread for its "
                    "plain def endpoints. Make it async def"
                )
        setattr(fn, MARK, (is_async, streams, limit))
        return method

    return mark if method is None else mark(method)


def _is_async(fn: object) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn)


def _function_of(member: Any) -> Any:
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def _closed_over(fn: object) -> list[Any]:
    """The functions behind one that a decorator made without `functools.wraps`."""
    found = [fn]
    for each in found:
        for cell in getattr(each, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # it is empty
                if inspect.isfunction(cell.cell_contents) and cell.cell_contents not in found:
                    found.append(cell.cell_contents)
    return found[1:]


def _find_endpoints(cls: type) -> dict[str, Endpoint]:
    """It leaves on each its name in the class, which a decorator may have hidden."""
    members: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        members.update(vars(base))
    endpoints = {}
    for name, member in members.items():
        fn = _function_of(member)
        if not (callable(fn) and hasattr(type(fn), "__get__") and hasattr(fn, "__dict__")):
            continue
        if not hasattr(fn, MARK):
            hidden = (it for it in _closed_over(fn) if it.__name__ == name and hasattr(it, MARK))
            # A function with the endpoint's own name is no wrapper, but an override.
            if not (inner := next(hidden, None)) or getattr(fn, "__name__", name) == name:
                continue
            is_async, streams, limit = getattr(inner, MARK)
            setattr(fn, MARK, (is_async or _is_async(fn), streams, limit))
        endpoints[name] = Endpoint(*getattr(fn, MARK))
        if NAME not in vars(fn):  # or this is an alias, which does not rename it
            own = getattr(fn, "__name__", None)
            setattr(fn, NAME, own if own in members else name)
    return endpoints


def name_of(method: Any) -> Any:
    """That of an endpoint in its class. Anything else is given back."""
    if not hasattr(method, MARK):
        return method
    return getattr(method, NAME, None) or getattr(method, "__name__", "")


def is_context_manager(cls: type) -> bool:
    return hasattr(cls, "__aenter__") or hasattr(cls, "__enter__")


def endpoints_of(cls: type) -> dict[str, Endpoint]:
    if not (isinstance(cls, type) and issubclass(cls, Actor)):
        raise InvalidType(f"only a subclass of meshcore.Actor can be spawned, not {cls!r}")
    for enter, exit in [("__aenter__", "__aexit__"), ("__enter__", "__exit__")]:
        if hasattr(cls, enter) != hasattr(cls, exit):
            raise InvalidType(f"{cls.__name__} must define both {enter} and {exit}, or neither")
    return _find_endpoints(cls)
