"""`ActorMesh`: the handle through which actors are sent messages."""

import itertools
from collections.abc import (
    AsyncIterator,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Set,
    Sized,
)
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import anyio

from meshcore._actors.calls import Call
from meshcore._actors.casts import Cast, Flush
from meshcore._actors.context import node_var
from meshcore._actors.endpoints import name_of
from meshcore._actors.exchange import Exchange
from meshcore._actors.grid import HandleGrid, ValueMesh
from meshcore._actors.messages import MeshSpec, Ref
from meshcore._actors.sending import Target
from meshcore._actors.streams import Stream, StreamSend
from meshcore._base.errors import ActorDied, InvalidType, InvalidValue, UsageError
from meshcore._base.shape import Selection
from meshcore._codec.values import current_unpacking

if TYPE_CHECKING:
    from meshcore._actors.node import Node

A = TypeVar("A", covariant=True)
P = ParamSpec("P")
R = TypeVar("R")
V = TypeVar("V")

Coro = Coroutine[Any, Any, R]
Method = Callable[..., Any] | str


def arriving_exchange() -> Exchange | None:
    """The exchange that a handle being unpickled should use, if it is in a message."""
    unpacking = current_unpacking()
    return unpacking.receiver if unpacking else None


def enclosing_exchange(what: str) -> Exchange:
    return enclosing_node(what)._exchange


def enclosing_node(what: str) -> "Node":
    node = node_var.get()
    if node is None:
        raise UsageError(
            f"{what} needs a node: use it inside open_procs() or open_node(), or pass node="
        )
    return node


def target_of(exchange: Exchange, ref: Ref, name: str) -> Target:
    """A system actor or a port."""
    return Target(exchange, exchange.routes(exchange.spec_of_one(ref, name, {})), (0,))


async def ask(target: Target, method: str, *args: object) -> Any:
    """`call_one`, without its checks."""
    call = Call(target, method, args, {})
    await call.run()
    return only_result(call)


class StartedCall:
    """A call, with small arguments, to a mesh of one. It goes on whether or not anyone waits."""

    def __init__(self, mesh: "ActorMesh[Any]", method: str, *args: object) -> None:
        self._call = Call(mesh._target, method, args, {})
        self._call.start()
        self.wait = self._call.wait_until_over
        self.cancel = self._call.abandon

    @property
    def is_over(self) -> bool:
        return self._call.is_over()

    def result(self) -> Any:
        """Once it is over, and only once."""
        self._call.abandon()
        return only_result(self._call)


def only_result(call: Call) -> Any:
    if not call.errors:
        return call.results.pop()
    try:
        raise call.errors.pop(0)
    finally:
        call.results.clear()


class ActorMesh(HandleGrid, Generic[A]):
    """A handle on some actors of one class. It can be pickled, and used from any task or actor.

    Each method takes an endpoint, or its name, and then that endpoint's arguments, which are
    pickled at once. If a send is cancelled while it waits for room, nothing was sent. After
    that, cancelling a call returns at once, and cancels the handlers or takes the message out of
    their mailboxes.
    """

    __slots__ = ("_exchange", "_reach", "_spec")

    def __init__(self, exchange: Exchange | None, spec: MeshSpec, selection: Selection) -> None:
        self._exchange = exchange
        self._spec = spec
        self._selection = selection
        self._reach: Target | None = None

    @overload
    async def call(
        self, method: Callable[Concatenate[A, P], Coro[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> ValueMesh[R]: ...
    @overload
    async def call(
        self, method: Callable[Concatenate[A, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> ValueMesh[R]: ...
    @overload
    async def call(self, method: str, /, *args: Any, **kwargs: Any) -> ValueMesh[Any]: ...
    async def call(self, method: Method, /, *args: Any, **kwargs: Any) -> ValueMesh[Any]:
        """Call every rank. The first failure cancels the others and raises `CallError`."""
        return await self._gather(Call(self._target, self._name(method), args, kwargs))

    @overload
    async def try_call(
        self, method: Callable[Concatenate[A, P], Coro[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> ValueMesh[R | Exception]: ...
    @overload
    async def try_call(
        self, method: Callable[Concatenate[A, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> ValueMesh[R | Exception]: ...
    @overload
    async def try_call(self, method: str, /, *args: Any, **kwargs: Any) -> ValueMesh[Any]: ...
    async def try_call(self, method: Method, /, *args: Any, **kwargs: Any) -> ValueMesh[Any]:
        """Call every rank and wait for them all. Each item is the result or the exception."""
        call = Call(self._target, self._name(method), args, kwargs)
        await call.run(patient=True)
        return self._values(call)

    @overload
    async def scatter(
        self,
        method: Callable[Concatenate[A, V, P], Coro[R]],
        values: Iterable[V],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> ValueMesh[R]: ...
    @overload
    async def scatter(
        self,
        method: Callable[Concatenate[A, V, P], R],
        values: Iterable[V],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> ValueMesh[R]: ...
    @overload
    async def scatter(
        self, method: str, values: Iterable[Any], /, *args: Any, **kwargs: Any
    ) -> ValueMesh[Any]: ...
    async def scatter(
        self, method: Method, values: Iterable[Any], /, *args: Any, **kwargs: Any
    ) -> ValueMesh[Any]:
        """As `call`, with rank i given `values[i]` as its first argument."""
        if not isinstance(values, Iterable) or isinstance(values, Mapping | Set):
            raise InvalidType(f"scatter takes values in rank order, not a {type(values).__name__}")
        firsts = list(itertools.islice(values, len(self) + 1))
        if len(firsts) != len(self):
            given = len(values) if isinstance(values, Sized) else "another number"
            raise InvalidValue(f"scatter needs {len(self)} values, one for each rank, not {given}")
        return await self._gather(Call(self._target, self._name(method), args, kwargs, firsts))

    @overload
    async def call_one(
        self, method: Callable[Concatenate[A, P], Coro[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    async def call_one(
        self, method: Callable[Concatenate[A, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    async def call_one(self, method: str, /, *args: Any, **kwargs: Any) -> Any: ...
    async def call_one(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Call a mesh of one. Gives the bare result, or raises the handler's own exception."""
        call = Call(self._only("call_one"), self._name(method), args, kwargs)
        await call.run()
        return only_result(call)

    @overload
    async def cast(
        self, method: Callable[Concatenate[A, P], object], /, *args: P.args, **kwargs: P.kwargs
    ) -> None: ...
    @overload
    async def cast(self, method: str, /, *args: Any, **kwargs: Any) -> None: ...
    async def cast(self, method: Method, /, *args: Any, **kwargs: Any) -> None:
        """Send one way. Waits for room and for the kernel to take it, but not for the handlers.

        A cast that a rank cannot handle comes back as an `Undeliverable` (G4).
        """
        await Cast(self._target, self._name(method), args, kwargs).run()

    async def flush(self) -> None:
        """Wait until this sender's earlier casts to these ranks are handled or have come back."""
        await Flush(self._target).run()

    @overload
    def stream(
        self,
        method: Callable[Concatenate[A, P], AsyncIterator[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Stream[tuple[int, R]]: ...
    @overload
    def stream(
        self, method: Callable[Concatenate[A, P], Iterator[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Stream[tuple[int, R]]: ...
    @overload
    def stream(self, method: str, /, *args: Any, **kwargs: Any) -> Stream[tuple[int, Any]]: ...
    def stream(self, method: Method, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """`async with mesh.stream(...) as items` runs a generator endpoint on every rank.

        `items` gives `(rank, item)` as they come. Leaving closes the generators. The first
        failure closes the others and raises `CallError`.
        """
        name = self._name(method, streams=True)
        return Stream(lambda: StreamSend(self._target, name, args, kwargs), bare=False)

    @overload
    def stream_one(
        self,
        method: Callable[Concatenate[A, P], AsyncIterator[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Stream[R]: ...
    @overload
    def stream_one(
        self, method: Callable[Concatenate[A, P], Iterator[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Stream[R]: ...
    @overload
    def stream_one(self, method: str, /, *args: Any, **kwargs: Any) -> Stream[Any]: ...
    def stream_one(self, method: Method, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """As `stream`, for a mesh of one: bare items, and the generator's own exception."""
        name = self._name(method, streams=True)
        return Stream(lambda: StreamSend(self._only("stream_one"), name, args, kwargs), bare=True)

    def choose(self) -> Self:
        """The live rank with the fewest of this node's messages, ties taken in turn."""
        exchange = self._bound
        if portal := exchange.portal_from_here():
            return portal.run(self.choose)
        exchange.check_usable()
        routes, ranks = self._target.routes, self._selection.ranks
        best = min(range(len(ranks)), key=lambda index: routes[ranks[index]].burden())
        route = routes[ranks[best]]
        if route.fate is not None:
            raise ActorDied(f"there is no live rank to choose: {route.describe()} {route.fate}")
        route.last_chosen = exchange.next_id()
        return self[best]

    async def aclose(self) -> None:
        """Stop these actors, once they have handled what is in their mailboxes.

        If this is cancelled, they are stopped without that.
        """
        exchange, spec = self._bound, self._spec
        if exchange.closed or spec.keeper is None:
            return await anyio.lowlevel.checkpoint()
        sender, target = exchange.current_sender(), self._target
        spec = target.routes.spec  # which is another, if it has been looked up again
        assert spec.keeper is not None
        keeper = target_of(exchange, spec.keeper, "the owner")
        try:
            await Flush(target, spare_self=True).run()
            if any(sender.is_at(target.routes[rank]) for rank in target.ranks):
                Call(keeper, "retire", (spec.id, target.ranks, True), {}).start()  # it can't wait
            else:
                await ask(keeper, "retire", spec.id, target.ranks, True)
        except ActorDied:
            pass  # its block has ended
        except anyio.get_cancelled_exc_class():
            Call(keeper, "retire", (spec.id, target.ranks, False), {}).start()
            raise

    def __repr__(self) -> str:
        return f"<ActorMesh of {self._spec.name}, shape {self.shape!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._spec, self._selection)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _identity(self) -> object:
        return self._spec.id

    def _select(self, selection: Selection) -> Self:
        return type(self)(self._exchange, self._spec, selection)

    @property
    def _bound(self) -> Exchange:
        if self._exchange is None:
            self._exchange = enclosing_exchange("an unpickled handle")
        return self._exchange

    @property
    def _target(self) -> Target:
        if self._reach is None:
            exchange = self._bound
            exchange.check_usable()
            self._reach = Target(exchange, exchange.routes(self._spec), self._selection.ranks)
        return self._reach

    def _only(self, what: str) -> Target:
        if len(self._selection.ranks) != 1:
            raise InvalidValue(
                f"{what} is for a mesh of one, and this has {len(self)} ranks; "
                "pick one with mesh[rank] or mesh.choose()"
            )
        return self._target

    def _name(self, method: Method, *, streams: bool = False) -> str:
        name = name_of(method)
        endpoint = self._spec.endpoints.get(name) if isinstance(name, str) else None
        if endpoint is None:
            known = ", ".join(sorted(self._spec.endpoints)) or "none"
            shown = getattr(method, "__qualname__", None) or repr(method)
            raise InvalidValue(
                f"{shown} is not an endpoint of {self._spec.name}, which has: {known}"
            )
        if endpoint.streams != streams:
            use = (
                "a generator: use stream" if endpoint.streams else "no generator: use call or cast"
            )
            raise InvalidType(f"{self._spec.name}.{name} is {use}")
        return name  # type: ignore[no-any-return]

    async def _gather(self, call: Call) -> ValueMesh[Any]:
        await call.run()
        if call.errors:
            raise call.call_error(call.errors)
        return self._values(call)

    def _values(self, call: Call) -> ValueMesh[Any]:
        return ValueMesh(Selection(self._selection.shape, range(len(call.results))), call.results)


def _arrive(spec: MeshSpec, selection: Selection) -> ActorMesh[Any]:
    if exchange := arriving_exchange():
        spec = exchange.note_arrival(spec)
    return ActorMesh(exchange, spec, selection)
