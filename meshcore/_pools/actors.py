"""`ActorPool`: the handle through which a pool's actors are sent requests."""

import operator
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Coroutine,
    Hashable,
    Iterable,
    Iterator,
)
from typing import Any, Concatenate, Generic, ParamSpec, Self, SupportsIndex, TypeVar, overload

from meshcore import ActorMesh, Block, Reply, Stream, blocking
from meshcore._base.blocking import Handle, LoopToken
from meshcore._base.config import as_whole
from meshcore._base.errors import InvalidIndex, InvalidType
from meshcore._lowlevel import ReplicaSet, Routing
from meshcore._pools.keys import encode_key
from meshcore._pools.mapping import open_map
from meshcore._pools.results import Results

A_co = TypeVar("A_co", covariant=True)
P = ParamSpec("P")
R = TypeVar("R")
V = TypeVar("V")

Coro = Coroutine[Any, Any, R]
Method = Callable[..., Any] | str

_AS_BEFORE: Any = ...


class ActorPool(Handle["blocking.ActorPool[A_co]"], Generic[A_co]):
    """A handle on the actors of one class in a pool. It can be pickled, and follows the pool.

    A request runs on every rank of one replica, and its result is rank 0's. It waits at the caller
    until a replica has a free slot. It raises `ActorDied` if its replica dies and it has no retry
    left, or if there is no replica and none is coming.

    It is also a sequence of the live replicas, each an `ActorMesh`. One that is being restarted
    keeps its place.
    """

    __slots__ = ("_replicas", "_routing")

    def __init__(self, replicas: ReplicaSet, routing: Routing) -> None:
        self._replicas = replicas
        self._routing = routing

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
        """Call one replica. Gives the result, or raises the handler's own exception."""
        return await self._replicas.call_one(self._routing, method, args, kwargs)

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
        """As `call_one`, with the result left for later.

        It waits only if this sender has `Config.window` requests waiting for slots (G7).
        """
        return await self._replicas.start_one(self._routing, method, args, kwargs)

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
        """Run a generator endpoint on one replica. It is retried only until its first item."""
        return self._replicas.stream_one(self._routing, method, args, kwargs)

    @overload
    async def call(
        self, method: Callable[Concatenate[A_co, P], Coro[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]: ...
    @overload
    async def call(
        self, method: Callable[Concatenate[A_co, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]: ...
    @overload
    async def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]: ...
    async def call(self, method: Method, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call every live replica, and wait for them all. If any fails, it raises `CallError`."""
        return await self._replicas.call_each(self._routing, method, args, kwargs)

    @overload
    def map(
        self,
        method: Callable[[A_co, V], Coro[R]],
        items: Iterable[V] | AsyncIterable[V],
        /,
        *,
        ordered: bool = True,
    ) -> Block[Results[R], "blocking.Results[R]"]: ...
    @overload
    def map(
        self,
        method: Callable[[A_co, V], R],
        items: Iterable[V] | AsyncIterable[V],
        /,
        *,
        ordered: bool = True,
    ) -> Block[Results[R], "blocking.Results[R]"]: ...
    @overload
    def map(
        self, method: str, items: Iterable[Any] | AsyncIterable[Any], /, *, ordered: bool = True
    ) -> Block[Results[Any], "blocking.Results[Any]"]: ...
    def map(
        self, method: Method, items: Iterable[Any] | AsyncIterable[Any], /, *, ordered: bool = True
    ) -> Block[Results[Any], "blocking.Results[Any]"]:
        """`async with models.map(method, items) as results` calls `method` with each item.

        `items` is read a bounded way ahead, so it may be endless. Plain code in it runs on a
        thread. With `ordered=False`, results are given as they come. Leaving cancels the rest.
        """
        name = self._replicas.endpoint_name(method)
        if not isinstance(ordered, bool):
            raise InvalidType(f"ordered must be True or False, not {ordered!r}")
        return Block(open_map(self._replicas, self._routing, name, items, ordered), self._loop)

    def options(self, *, retries: int = _AS_BEFORE, key: Hashable = _AS_BEFORE) -> Self:
        """The same actors, with other options. Those that are left out stay as they were.

        Args:
            retries: How often a request whose replica has died is sent again. At first it is 0.
                A handler's own exception is never retried.
            key: Requests with equal keys go to the same replica while that is up, and a resize
                moves few keys. At first it is `None`, for any replica.
        """
        count, encoded = self._routing.retries, self._routing.key
        if retries is not _AS_BEFORE:
            count = as_whole("retries", retries, 0)
        if key is not _AS_BEFORE:
            encoded = None if key is None else encode_key(key)
        return type(self)(self._replicas, Routing(count, encoded))

    def __len__(self) -> int:
        return len(self._replicas.roster.meshes)

    def __getitem__(self, replica: SupportsIndex) -> ActorMesh[A_co]:
        if not isinstance(replica, SupportsIndex):
            raise InvalidType(f"a replica is picked by a whole number, not {replica!r}")
        meshes, index = self._replicas.meshes, operator.index(replica)
        if not -len(meshes) <= index < len(meshes):
            raise InvalidIndex(f"there is no replica {index}; this pool has {len(meshes)}")
        return meshes[index]

    def __iter__(self) -> Iterator[ActorMesh[A_co]]:
        return iter(self._replicas.meshes)

    def __eq__(self, other: object) -> bool:
        return self._identity == other._identity if isinstance(other, ActorPool) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"<ActorPool of {self._replicas.name}, {len(self)} replicas>"

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorPool, (self._replicas, self._routing)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def _identity(self) -> Hashable:
        return self._replicas.id, self._routing

    @property
    def _loop(self) -> LoopToken:
        return self._replicas.loop
