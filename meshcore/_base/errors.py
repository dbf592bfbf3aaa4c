"""Every error that meshcore raises, and the reports that some of them carry."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from meshcore._base.stored import Stored


class MeshError(Exception):
    """The base of every error that meshcore raises."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Exception's own __reduce__ calls the constructor with `args`, which fits no subclass.
        return _rebuild, (type(self), self.args), self.__dict__


def _rebuild(cls: type[MeshError], args: tuple[object, ...]) -> MeshError:
    error = cls.__new__(cls)
    error.args = args
    return error


class UsageError(MeshError):
    """The caller asked for something that cannot be done. Nothing was sent or changed.

    A bad argument is also the `ValueError`, `TypeError` or `IndexError` that Python would raise.
    """


class InvalidValue(UsageError, ValueError):
    pass


class InvalidType(UsageError, TypeError):
    pass


class InvalidIndex(UsageError, IndexError):
    pass


class ConnectTimeout(MeshError, TimeoutError):
    """A connect reached its deadline. The text says what was tried (G5)."""


class AuthenticationError(MeshError):
    """The two ends of a connection do not hold the same key, or ours is unusable (G10)."""


class ProtocolError(MeshError):
    """The peer sent something that this version of meshcore does not speak."""


class SerializationError(MeshError):
    """A value could not be pickled or unpickled, or is too large to send."""


class TransferError(MeshError):
    """Large data could not be moved: memory ran out, or UCX or CUDA reported a failure (G9)."""


class ActorDied(MeshError):
    """The actor that was to answer has stopped or failed, or its process has died."""


class RemoteError(MeshError):
    """Stands for a handler's exception that could not be rebuilt in this process."""

    def __init__(self, message: str, type_name: str) -> None:
        super().__init__(message)
        self.type_name = type_name


class CallError(MeshError):
    """A call on a mesh failed. `errors` maps ranks to exceptions; the first is `__cause__`."""

    def __init__(self, message: str, errors: Mapping[int, Exception]) -> None:
        super().__init__(message)
        self.errors = dict(errors)
        self.__cause__ = next(iter(errors.values()), None)

    def __setstate__(self, state: dict[str, Any] | None) -> None:
        super().__setstate__(state)
        self.__cause__ = next(iter(self.errors.values()), None)


class DeadlockError(MeshError):
    """Waits have formed a cycle. `cycle` has one sentence for each (G6)."""

    def __init__(self, cycle: Sequence[str]) -> None:
        super().__init__("; ".join(cycle))
        self.cycle = tuple(cycle)


class CausedError(MeshError):
    """It takes its `__cause__` along when it is pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild, args, state = super().__reduce__()
        with contextlib.suppress(Exception):  # a cause that cannot be rebuilt stays in the text
            copy.deepcopy(self.__cause__)
            state = {**state, "__cause__": self.__cause__}
        return rebuild, args, state


class BarrierBroken(CausedError):
    """An epoch of a barrier or a split cannot be completed. The text gives the first cause (G6)."""

    __module__ = "meshcore"


class BarrierTimeout(BarrierBroken, TimeoutError):
    """A barrier reached its deadline. `missing` has the absent ranks, if they are known (G5)."""

    __module__ = "meshcore"

    def __init__(self, message: str, missing: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.missing = list(missing)


def barrier_timeout(what: str, size: int, missing: Sequence[int], timeout: float) -> BarrierTimeout:
    shown = ", ".join(map(str, missing[:32]))
    more = f" and {len(missing) - 32} more" if len(missing) > 32 else ""
    count = f"{size - len(missing)} of {size} ranks after {timeout:g} s"
    return BarrierTimeout(f"{what} has {count}; missing: {shown}{more}", missing)


@attrs.frozen(getstate_setstate=False)
class Failure(Stored):
    """Why an actor or a process failed.

    `rank` counts in the mesh as it was spawned. `actor` is that mesh's name, or `None` for a
    process that held no actor. `exception` is `None` unless one was raised. In a pool, `replica`
    says which one it was, and `rank` counts within that.
    """

    rank: int
    actor: str | None
    reason: str
    exception: BaseException | None = None
    replica: int | None = None


@attrs.frozen(getstate_setstate=False)
class Undeliverable(Stored):
    """A cast that one destination did not handle, or may not have (G2, G4).

    `destination` is the name of the mesh, and `rank` counts in it as it was spawned. `via` names
    the relays that the cast was sent through. If the arguments cannot be unpickled even here,
    `args` and `kwargs` are empty.

    A call from `start` comes back so too, if it fails and nobody asks for its result. Only then is
    there an `exception`: that rank's.
    """

    sender: str
    destination: str
    rank: int
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reason: str
    via: tuple[str, ...]
    maybe_ran: bool
    exception: Exception | None = None

    def __str__(self) -> str:
        if self.exception is not None:
            return (
                f"the call of {self.method} from {self.sender} to {self.destination}, "
                f"rank {self.rank}, failed, and nobody asked for its result: {self.reason} "
                "(cancel() a reply that is not wanted)"
            )
        outcome = "may not have been" if self.maybe_ran else "was not"
        return (
            f"the cast of {self.method} from {self.sender} to {self.destination}, "
            f"rank {self.rank}, {outcome} handled: {self.reason}"
        )


class SupervisionError(MeshError):
    """Something that a block owns has failed, so the block was cancelled."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.reason)
        self.failure = failure
        self.__cause__ = failure.exception


def summarize(error: BaseException) -> str:
    """`error` in one short phrase, such as "KeyError: 'k'"."""
    try:
        text = str(error)
    except Exception:
        text = "<its __str__ failed>"
    if len(text) > 2000:
        text = f"{text[:2000]}..."
    # Lone surrogates, as in a file name, would make the phrase unfit to send or print.
    text = text.encode(errors="backslashreplace").decode()
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def follows_from_a_death(error: BaseException) -> bool:
    """Whether `error` only repeats that some actor has died."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(follows_from_a_death, error.exceptions))
    if isinstance(error, CallError):
        return all(map(follows_from_a_death, error.errors.values()))
    return any(isinstance(link, ActorDied) for link in _causes(error))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def leaves(error: BaseException) -> list[BaseException]:
    """What is in `error`, if it is a group, however deeply; or else just it."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in leaves(each)]
    return [error]


def lone(error: BaseException) -> BaseException:
    """`error` without the groups of one that nurseries wrapped it in."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


for _error in [MeshError, *MeshError.__subclasses__()]:
    if _error is not CausedError:
        _error.__module__ = "meshcore"  # as a traceback should name it
