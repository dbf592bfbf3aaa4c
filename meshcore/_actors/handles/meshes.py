"""`ActorMesh`: the handle through which actors are sent messages.

Each method checks its arguments, and leaves the rest to one class of `client`.
- A misuse raises before anything is sent.
- A handle owns nothing. Its actors belong to the block that spawned them, whoever holds it (G1).
"""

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
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import anyio

from meshcore import blocking  # noqa: F401 - a base class names it
from meshcore._actors.client.calls import Call, ask
from meshcore._actors.client.casts import Cast, Flush
from meshcore._actors.client.replies import DeferredCall, Reply
from meshcore._actors.client.streams import Stream, StreamCall
from meshcore._actors.grid import HandleGrid, ValueMesh
from meshcore._actors.handles.runtime import Runtime
from meshcore._actors.handles.views import MeshView, Method
from meshcore._actors.model.messages import MeshSpec
from meshcore._base.blocking import Handle, LoopToken
from meshcore._base.errors import ActorDied, InvalidType, InvalidValue
from meshcore._base.shape import Selection, Shape

A_co = TypeVar("A_co", covariant=True)
P = ParamSpec("P")
R = TypeVar("R")
V = TypeVar("V")

Coro = Coroutine[Any, Any, R]


class ActorMesh(HandleGrid, Handle["blocking.ActorMesh[A_co]"], Generic[A_co]):
    """A handle on some actors of one class. It can be pickled, and used from any task or actor.

    Each method takes an endpoint, or its name, and then that endpoint's arguments, which are
    pickled at once. If a send is cancelled while it waits for room, nothing was sent. After
    that, cancelling a call returns at once, and cancels the handlers or takes the message out of
    their mailboxes.
    """

    __slots__ = ("_view",)

    def __init__(self, view: MeshView) -> None:
        self._view = view
        self._selection = view.selection

    @overload
    async def call(
        self, method: Callable[Concatenate[A_co, P], Coro[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> ValueMesh[R]: ...
    @overload
    async def call(
        self, method: Callable[Concatenate[A_co, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> ValueMesh[R]: ...
    @overload
    async def call(self, method: str, /, *args: Any, **kwargs: Any) -> ValueMesh[Any]: ...
    async def call(self, method: Method, /, *args: Any, **kwargs: Any) -> ValueMesh[Any]:
        """Call every rank. The first failure cancels the others and raises `CallError`."""
        to = self._view
        return await self._gather(Call(to.target, to.endpoint_name(method), args, kwargs))

    @overload
    async def try_call(
        self, method: Callable[Concatenate[A_co, P], Coro[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> ValueMesh[R | Exception]: ...
    @overload
    async def try_call(
        self, method: Callable[Concatenate[A_co, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> ValueMesh[R | Exception]: ...
    @overload
    async def try_call(self, method: str, /, *args: Any, **kwargs: Any) -> ValueMesh[Any]: ...
    async def try_call(self, method: Method, /, *args: Any, **kwargs: Any) -> ValueMesh[Any]:
        """Call every rank and wait for them all. Each item is the result or the exception."""
        to = self._view
        call = Call(to.target, to.endpoint_name(method), args, kwargs)
        await call.run(patient=True)
        return self._values(call)

    @overload
    async def scatter(
        self,
        method: Callable[Concatenate[A_co, V, P], Coro[R]],
        values: Iterable[V],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> ValueMesh[R]: ...
    @overload
    async def scatter(
        self,
        method: Callable[Concatenate[A_co, V, P], R],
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
        to = self._view
        return await self._gather(Call(to.target, to.endpoint_name(method), args, kwargs, firsts))

    @overload
    async def call_one(
        self, method: Callable[Concatenate[A_co, P], Coro[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    async def call_one(
        self, method: Callable[Concatenate[A_co, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    async def call_one(self, method: str, /, *args: Any, **kwargs: Any) -> Any: ...
    async def call_one(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Call a mesh of one. Gives the bare result, or raises the handler's own exception."""
        to = self._view
        call = Call(to.only_target("call_one"), to.endpoint_name(method), args, kwargs)
        await call.run()
        return call.only_result()

    @overload
    async def start(
        self, method: Callable[Concatenate[A_co, P], Coro[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Reply[ValueMesh[R]]: ...
    @overload
    async def start(
        self, method: Callable[Concatenate[A_co, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> Reply[ValueMesh[R]]: ...
    @overload
    async def start(self, method: str, /, *args: Any, **kwargs: Any) -> Reply[ValueMesh[Any]]: ...
    async def start(self, method: Method, /, *args: Any, **kwargs: Any) -> Reply[ValueMesh[Any]]:
        """Send a `call`, and leave its result for later. It waits only as `cast` does.

        Its place among this sender's messages is then fixed (G3).
        """
        to = self._view
        call = DeferredCall(to.target, to.endpoint_name(method), args, kwargs)
        await call.send()
        return Reply(to.runtime.guard, call, self._values)

    @overload
    async def start_one(
        self, method: Callable[Concatenate[A_co, P], Coro[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Reply[R]: ...
    @overload
    async def start_one(
        self, method: Callable[Concatenate[A_co, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> Reply[R]: ...
    @overload
    async def start_one(self, method: str, /, *args: Any, **kwargs: Any) -> Reply[Any]: ...
    async def start_one(self, method: Method, /, *args: Any, **kwargs: Any) -> Reply[Any]:
        """As `start`, for a mesh of one. The result is that of `call_one`."""
        to = self._view
        call = DeferredCall(to.only_target("start_one"), to.endpoint_name(method), args, kwargs)
        await call.send()
        return Reply(to.runtime.guard, call, None)

    @overload
    async def cast(
        self, method: Callable[Concatenate[A_co, P], object], /, *args: P.args, **kwargs: P.kwargs
    ) -> None: ...
    @overload
    async def cast(self, method: str, /, *args: Any, **kwargs: Any) -> None: ...
    async def cast(self, method: Method, /, *args: Any, **kwargs: Any) -> None:
        """Send one way. Waits for room and for the kernel to take it, but not for the handlers.

        A cast that a rank cannot handle comes back as an `Undeliverable` (G4).
        """
        to = self._view
        await Cast(to.target, to.endpoint_name(method), args, kwargs).run()

    async def flush(self) -> None:
        """Wait until this sender's earlier casts to these ranks are handled or have come back."""
        await Flush(self._view.target).run()

    @overload
    def stream(
        self,
        method: Callable[Concatenate[A_co, P], AsyncIterator[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Stream[tuple[int, R]]: ...
    @overload
    def stream(
        self,
        method: Callable[Concatenate[A_co, P], Iterator[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Stream[tuple[int, R]]: ...
    @overload
    def stream(self, method: str, /, *args: Any, **kwargs: Any) -> Stream[tuple[int, Any]]: ...
    def stream(self, method: Method, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """`async with mesh.stream(...) as items` runs a generator endpoint on every rank.

        `items` gives `(rank, item)` as they come. Leaving closes the generators. The first
        failure closes the others and raises `CallError`.
        """
        to = self._view
        name = to.endpoint_name(method, streams=True)
        return Stream(lambda: StreamCall(to.target, name, args, kwargs), to.loop, bare=False)

    @overload
    def stream_one(
        self,
        method: Callable[Concatenate[A_co, P], AsyncIterator[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Stream[R]: ...
    @overload
    def stream_one(
        self,
        method: Callable[Concatenate[A_co, P], Iterator[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Stream[R]: ...
    @overload
    def stream_one(self, method: str, /, *args: Any, **kwargs: Any) -> Stream[Any]: ...
    def stream_one(self, method: Method, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """As `stream`, for a mesh of one: bare items, and the generator's own exception."""
        to = self._view
        name = to.endpoint_name(method, streams=True)
        return Stream(
            lambda: StreamCall(to.only_target("stream_one"), name, args, kwargs), to.loop, bare=True
        )

    def choose(self) -> Self:
        """The live rank with the fewest of this node's messages, ties taken in turn."""
        guard = self._view.runtime.guard
        return guard.call_here_or_there(self._choose)

    async def aclose(self) -> None:
        """Stop these actors, once they have handled what is in their mailboxes.

        It first waits for this sender's casts to them, and the calls that it has started.
        If this is cancelled, they are stopped without that.
        """
        runtime = self._view.runtime
        if runtime.guard.is_closed or self._view.spec.supervisor is None:
            return await anyio.lowlevel.checkpoint()
        sender, target = runtime.client.current_sender(), self._view.target
        spec = target.spec  # not the view's, if it has been looked up again
        assert spec.supervisor is not None
        supervisor, which = runtime.client.supervisor(spec.supervisor), (spec.id, target.ranks)
        try:
            await Flush(target, before_closing=True).run()
            if any(sender.is_at(target.routes[rank]) for rank in target.ranks):
                Call(supervisor, "retire", (*which, True), {}).start()  # it can't wait for itself
            else:
                await ask(supervisor, "retire", *which, True)
        except ActorDied:
            pass  # its block has ended
        except anyio.get_cancelled_exc_class():
            Call(supervisor, "retire", (*which, False), {}).start()
            raise

    def __repr__(self) -> str:
        return f"<ActorMesh of {self._view.spec.name}, shape {self.shape!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorMesh, (self._view,)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def _loop(self) -> LoopToken:
        return self._view.loop

    def _identity(self) -> object:
        return self._view.spec.id

    def _select(self, selection: Selection) -> Self:
        return type(self)(self._view.select(selection))

    def _choose(self) -> Self:
        runtime = self._view.runtime
        runtime.guard.check_usable()
        routes, ranks = self._view.target.routes, self._selection.ranks
        best = min(range(len(ranks)), key=lambda index: routes[ranks[index]].burden())
        route = routes[ranks[best]]
        if route.down_reason is not None:
            who = route.describe()
            raise ActorDied(f"there is no live rank to choose: {who} {route.down_reason}")
        route.last_chosen = runtime.client.next_id()
        return self[best]

    async def _gather(self, call: Call) -> ValueMesh[Any]:
        await call.run()
        if call.errors:
            raise call.call_error(call.errors)
        return self._values(call)

    def _values(self, call: Call) -> ValueMesh[Any]:
        return ValueMesh(Selection(self._selection.shape, range(len(call.results))), call.results)


def whole_mesh(runtime: Runtime, spec: MeshSpec) -> ActorMesh[Any]:
    return ActorMesh(MeshView(runtime, spec, Selection.whole(Shape(spec.sizes))))


def view_of(mesh: ActorMesh[Any]) -> MeshView:
    return mesh._view
