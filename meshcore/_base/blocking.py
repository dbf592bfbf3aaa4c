"""The blocking form of every handle and every block, written once.

A handle is written in its async form alone. `blocking_class` derives the other: each async method
is run on the handle's loop while the thread waits, and everything else is passed through.
- A blocking handle has no state but the async one, so the two can be mixed freely.
- A handle that a method makes is converted too. A user's value never is, whatever it holds.
- It is pickled as the async one.

`meshcore/blocking.pyi` has the types. `python -m tests.project.stubs` writes it from the classes.
"""

import functools
import inspect
import operator
import types
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
B_co = TypeVar("B_co", covariant=True)

_ENTER = "enter it by `with ... as x:` or `async with ... as x:`, and use x"


class LoopToken(ABC):
    """How any thread reaches one event loop. On that loop, both methods raise `UsageError`."""

    @abstractmethod
    def run(self, fn: Callable[[], Awaitable[T]], instead: str) -> T:
        """`instead` is what async code should have written."""

    @abstractmethod
    def wrap(self, manager: AbstractAsyncContextManager[T]) -> AbstractContextManager[T]: ...


class _OnALoop:
    """A subclass sets `_token`, unless it has `_loop` ask something else."""

    __slots__ = ()

    _token: LoopToken

    @property
    def _loop(self) -> LoopToken:
        return self._token


class Handle(_OnALoop, Generic[B_co]):
    """The base of whatever has async methods for users. `B_co` is its blocking form."""

    __slots__ = ()

    @property
    def blocking(self) -> B_co:
        """The same handle, with methods that block and are not awaited."""
        return blocking_class(type(self))(self)  # type: ignore[arg-type, no-any-return]

    @property
    def aio(self) -> Self:
        """The same handle, with methods that are awaited."""
        return self


class PlainWith(_OnALoop, Generic[B_co]):
    """Lets an async context manager be used in a plain `with`, which gives a `B_co`."""

    _wrappers: tuple[AbstractContextManager[Any], ...] = ()

    def __enter__(self) -> B_co:
        held: AbstractContextManager[Any] = self._loop.wrap(self)  # type: ignore[arg-type]
        value = held.__enter__()
        self._wrappers += (held,)
        return blocking_form(value)  # type: ignore[no-any-return]

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        held, self._wrappers = self._wrappers[-1], self._wrappers[:-1]
        return held.__exit__(kind, error, traceback)


class Block(PlainWith[B_co], Generic[T_co, B_co]):
    """What `open_procs` and its like give. It can be entered once, by either kind of `with`.

    `async with` gives the first of its two types, and a plain `with` the second, which is the
    blocking form of that.
    """

    def __init__(self, manager: AbstractAsyncContextManager[T_co], loop: LoopToken) -> None:
        self._manager = manager
        self._token = loop

    async def __aenter__(self) -> T_co:
        return await self._manager.__aenter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        return await self._manager.__aexit__(kind, error, traceback)

    if not TYPE_CHECKING:  # or a checker would accept these mistakes

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"a block has no attribute {name!r}; {_ENTER}")

        def __iter__(self) -> NoReturn:
            raise TypeError(f"a block cannot be iterated; {_ENTER}")

        __aiter__ = __iter__


class Blocking:
    """The base of the classes that `blocking_class` makes."""

    __slots__ = ("aio",)

    __class_getitem__: Any = classmethod(types.GenericAlias)

    def __init__(self, aio: Any) -> None:
        self.aio = aio

    @property
    def blocking(self) -> Self:
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return blocking_form(getattr(self.aio, name))

    def __dir__(self) -> list[str]:
        return [*{*super().__dir__(), *(name for name in dir(self.aio) if name[0] != "_")}]

    def __eq__(self, other: object) -> bool:
        return bool(self.aio == aio_form(other))

    def __hash__(self) -> int:
        return hash(self.aio)

    def __repr__(self) -> str:
        return f"{self.aio!r}.blocking"

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.aio,), 0)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


def loop_of(handle: _OnALoop) -> LoopToken:
    return handle._loop


def aio_form(value: Any) -> Any:
    """For an argument that may be a handle in either form."""
    return value.aio if isinstance(value, Blocking) else value


def blocking_form(value: Any) -> Any:
    if isinstance(value, tuple) and any(isinstance(each, Handle) for each in value):
        return tuple(map(blocking_form, value))
    return value.blocking if isinstance(value, Handle) else value


_OPERATORS = {"__bool__", "__call__", "__enter__", "__exit__", "__getitem__", "__len__"}


def methods_of(cls: type) -> Iterator[tuple[str, types.FunctionType]]:
    """Those that the blocking form has by the same name."""
    for name, member in inspect.getmembers_static(cls, inspect.isfunction):
        if (name in _OPERATORS or name[0] != "_") and member.__module__.startswith("meshcore"):
            yield name, member


@functools.cache
def blocking_class(cls: Any) -> Any:
    members: dict[str, object] = {name: _derive(method) for name, method in methods_of(cls)}
    if hasattr(cls, "__anext__"):
        members |= {"__iter__": lambda self: self, "__next__": _derive_next(cls)}
    elif hasattr(cls, "__iter__"):
        members["__iter__"] = lambda self: map(blocking_form, self.aio)
    members |= {"__module__": "meshcore.blocking", "__doc__": cls.__doc__, "__slots__": ()}
    return type(cls.__name__, (Blocking,), members)


def _derive(method: Callable[..., Any]) -> Callable[..., Any]:
    convert, name = _converter(method), method.__name__
    instead = "await handle.aio(...)" if name == "__call__" else f"await handle.aio.{name}(...)"

    def passed_through(self: Blocking, /, *args: Any, **kwargs: Any) -> Any:
        return convert(method(self.aio, *args, **kwargs))

    def waited_for(self: Blocking, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(method, self.aio, *args, **kwargs)
        return convert(loop_of(self.aio).run(call, instead))

    is_async = inspect.iscoroutinefunction(method)
    return functools.wraps(method)(waited_for if is_async else passed_through)


_END: Any = object()
# What an iterator's `_next_nowait` gives if it has no item yet. Any thread may call that.
NOT_READY: Any = object()


def _derive_next(cls: Any) -> Callable[[Blocking], Any]:
    convert, next_nowait = _converter(cls.__anext__), getattr(cls, "_next_nowait", None)

    def __next__(self: Blocking) -> Any:
        if next_nowait and (ready := next_nowait(self.aio)) is not NOT_READY:
            return convert(ready)
        take = functools.partial(anext, self.aio, _END)
        item: Any = loop_of(self.aio).run(take, "async for item in handle.aio")
        if item is _END:
            raise StopIteration
        return convert(item)

    return __next__


def _converter(method: Callable[..., Any]) -> Callable[[Any], Any]:
    """A method whose result may be of any type gives a user's value."""
    result = inspect.get_annotations(method, eval_str=True)["return"]
    return (lambda value: value) if result is Any or isinstance(result, TypeVar) else blocking_form
