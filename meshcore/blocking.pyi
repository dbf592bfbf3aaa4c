# Written by `python -m tests.project.stubs`, from the async classes.

from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from types import TracebackType
from typing import Any, Concatenate, Generic, Self, SupportsIndex, overload

import meshcore
import meshcore.graph
import meshcore.shuffle
import meshcore.store
import meshcore.sync
import meshcore.weights
from meshcore import Block, Failure, NodeStatistics, ProcStatistics, ValueMesh
from meshcore._actors.client.replies import T_co
from meshcore._actors.handles.meshes import A_co, Coro, P, R, V
from meshcore._actors.handles.ports import T
from meshcore._actors.node import A
from meshcore._actors.policies import Policy
from meshcore._base.shape import Index
from meshcore.shuffle import ShuffleStatistics
from meshcore.store._client import Value
from meshcore.weights import WeightsStatistics

__all__ = [
    "ActorMesh",
    "ActorPool",
    "Barrier",
    "Batches",
    "HostMesh",
    "Loan",
    "Node",
    "Pool",
    "ProcMesh",
    "ReceivePort",
    "Reply",
    "Results",
    "Runner",
    "SendPort",
    "Shard",
    "Shuffle",
    "Spawner",
    "Store",
    "Stream",
    "Weights",
]

class ActorMesh(Generic[A_co]):
    """The blocking form of `meshcore.ActorMesh`."""
    @property
    def aio(self) -> meshcore.ActorMesh[A_co]: ...
    @property
    def blocking(self) -> Self: ...
    @property
    def shape(self) -> Mapping[str, int]: ...
    def __getitem__(self, rank: Index) -> Self: ...
    def __len__(self) -> int: ...
    def aclose(self) -> None:
        """Stop these actors, once they have handled what is in their mailboxes."""
    @overload
    def call(
        self, method: Callable[Concatenate[A_co, P], Coro[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> ValueMesh[R]:
        """Call every rank. The first failure cancels the others and raises `CallError`."""
    @overload
    def call(
        self, method: Callable[Concatenate[A_co, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> ValueMesh[R]:
        """Call every rank. The first failure cancels the others and raises `CallError`."""
    @overload
    def call(self, method: str, /, *args: Any, **kwargs: Any) -> ValueMesh[Any]:
        """Call every rank. The first failure cancels the others and raises `CallError`."""
    @overload
    def call_one(
        self, method: Callable[Concatenate[A_co, P], Coro[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Call a mesh of one. Gives the bare result, or raises the handler's own exception."""
    @overload
    def call_one(
        self, method: Callable[Concatenate[A_co, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Call a mesh of one. Gives the bare result, or raises the handler's own exception."""
    @overload
    def call_one(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a mesh of one. Gives the bare result, or raises the handler's own exception."""
    @overload
    def cast(
        self, method: Callable[Concatenate[A_co, P], object], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Send one way. Waits for room and for the kernel to take it, but not for the handlers."""
    @overload
    def cast(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Send one way. Waits for room and for the kernel to take it, but not for the handlers."""
    def choose(self) -> Self:
        """The live rank with the fewest of this node's messages, ties taken in turn."""
    def flatten(self, dim: str = "rank") -> Self:
        """The same ranks in the same order, along one dimension of that name."""
    def flush(self) -> None:
        """Wait until this sender's earlier casts to these ranks are handled or have come back."""
    def rename(self, /, **names: str) -> Self:
        """The same ranks, with new names for some dimensions, as in `rename(old="new")`."""
    @overload
    def scatter(
        self,
        method: Callable[Concatenate[A_co, V, P], Coro[R]],
        values: Iterable[V],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> ValueMesh[R]:
        """As `call`, with rank i given `values[i]` as its first argument."""
    @overload
    def scatter(
        self,
        method: Callable[Concatenate[A_co, V, P], R],
        values: Iterable[V],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> ValueMesh[R]:
        """As `call`, with rank i given `values[i]` as its first argument."""
    @overload
    def scatter(
        self, method: str, values: Iterable[Any], /, *args: Any, **kwargs: Any
    ) -> ValueMesh[Any]:
        """As `call`, with rank i given `values[i]` as its first argument."""
    def slice(self, /, **dimensions: Index) -> Self:
        """Narrow some dimensions, each to an index, which drops it, or to a `slice`."""
    def split(self, /, dim: str = "rank", **sizes: int) -> Self:
        """The same ranks, with several dimensions in place of `dim`. The last varies fastest."""
    @overload
    def start(
        self, method: Callable[Concatenate[A_co, P], Coro[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Reply[ValueMesh[R]]:
        """Send a `call`, and leave its result for later. It waits only as `cast` does."""
    @overload
    def start(
        self, method: Callable[Concatenate[A_co, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> Reply[ValueMesh[R]]:
        """Send a `call`, and leave its result for later. It waits only as `cast` does."""
    @overload
    def start(self, method: str, /, *args: Any, **kwargs: Any) -> Reply[ValueMesh[Any]]:
        """Send a `call`, and leave its result for later. It waits only as `cast` does."""
    @overload
    def start_one(
        self, method: Callable[Concatenate[A_co, P], Coro[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Reply[R]:
        """As `start`, for a mesh of one. The result is that of `call_one`."""
    @overload
    def start_one(
        self, method: Callable[Concatenate[A_co, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> Reply[R]:
        """As `start`, for a mesh of one. The result is that of `call_one`."""
    @overload
    def start_one(self, method: str, /, *args: Any, **kwargs: Any) -> Reply[Any]:
        """As `start`, for a mesh of one. The result is that of `call_one`."""
    @overload
    def stream(
        self,
        method: Callable[Concatenate[A_co, P], AsyncIterator[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Stream[tuple[int, R]]:
        """`async with mesh.stream(...) as items` runs a generator endpoint on every rank."""
    @overload
    def stream(
        self,
        method: Callable[Concatenate[A_co, P], Iterator[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Stream[tuple[int, R]]:
        """`async with mesh.stream(...) as items` runs a generator endpoint on every rank."""
    @overload
    def stream(self, method: str, /, *args: Any, **kwargs: Any) -> Stream[tuple[int, Any]]:
        """`async with mesh.stream(...) as items` runs a generator endpoint on every rank."""
    @overload
    def stream_one(
        self,
        method: Callable[Concatenate[A_co, P], AsyncIterator[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Stream[R]:
        """As `stream`, for a mesh of one: bare items, and the generator's own exception."""
    @overload
    def stream_one(
        self,
        method: Callable[Concatenate[A_co, P], Iterator[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Stream[R]:
        """As `stream`, for a mesh of one: bare items, and the generator's own exception."""
    @overload
    def stream_one(self, method: str, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """As `stream`, for a mesh of one: bare items, and the generator's own exception."""
    @overload
    def try_call(
        self, method: Callable[Concatenate[A_co, P], Coro[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> ValueMesh[R | Exception]:
        """Call every rank and wait for them all. Each item is the result or the exception."""
    @overload
    def try_call(
        self, method: Callable[Concatenate[A_co, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> ValueMesh[R | Exception]:
        """Call every rank and wait for them all. Each item is the result or the exception."""
    @overload
    def try_call(self, method: str, /, *args: Any, **kwargs: Any) -> ValueMesh[Any]:
        """Call every rank and wait for them all. Each item is the result or the exception."""
    def __iter__(self) -> Iterator[Self]: ...

class ActorPool(Generic[A_co]):
    """The blocking form of `meshcore.ActorPool`."""
    @property
    def aio(self) -> meshcore.ActorPool[A_co]: ...
    @property
    def blocking(self) -> Self: ...
    def __getitem__(self, replica: SupportsIndex) -> ActorMesh[A_co]: ...
    def __len__(self) -> int: ...
    @overload
    def call(
        self, method: Callable[Concatenate[A_co, P], Coro[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        """Call every live replica, and wait for them all. If any fails, it raises `CallError`."""
    @overload
    def call(
        self, method: Callable[Concatenate[A_co, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        """Call every live replica, and wait for them all. If any fails, it raises `CallError`."""
    @overload
    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call every live replica, and wait for them all. If any fails, it raises `CallError`."""
    @overload
    def call_one(
        self, method: Callable[Concatenate[A_co, P], Coro[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Call one replica. Gives the result, or raises the handler's own exception."""
    @overload
    def call_one(
        self, method: Callable[Concatenate[A_co, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Call one replica. Gives the result, or raises the handler's own exception."""
    @overload
    def call_one(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call one replica. Gives the result, or raises the handler's own exception."""
    @overload
    def map(
        self,
        method: Callable[[A_co, V], Coro[R]],
        items: Iterable[V] | AsyncIterable[V],
        /,
        *,
        ordered: bool = True,
    ) -> Block[meshcore.Results[R], Results[R]]:
        """`async with models.map(method, items) as results` calls `method` with each item."""
    @overload
    def map(
        self,
        method: Callable[[A_co, V], R],
        items: Iterable[V] | AsyncIterable[V],
        /,
        *,
        ordered: bool = True,
    ) -> Block[meshcore.Results[R], Results[R]]:
        """`async with models.map(method, items) as results` calls `method` with each item."""
    @overload
    def map(
        self, method: str, items: Iterable[Any] | AsyncIterable[Any], /, *, ordered: bool = True
    ) -> Block[meshcore.Results[Any], Results[Any]]:
        """`async with models.map(method, items) as results` calls `method` with each item."""
    def options(self, *, retries: int = ..., key: Hashable = ...) -> Self:
        """The same actors, with other options. Those that are left out stay as they were."""
    @overload
    def start_one(
        self, method: Callable[Concatenate[A_co, P], Coro[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Reply[R]:
        """As `call_one`, with the result left for later."""
    @overload
    def start_one(
        self, method: Callable[Concatenate[A_co, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> Reply[R]:
        """As `call_one`, with the result left for later."""
    @overload
    def start_one(self, method: str, /, *args: Any, **kwargs: Any) -> Reply[Any]:
        """As `call_one`, with the result left for later."""
    @overload
    def stream_one(
        self,
        method: Callable[Concatenate[A_co, P], AsyncIterator[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Stream[R]:
        """Run a generator endpoint on one replica. It is retried only until its first item."""
    @overload
    def stream_one(
        self,
        method: Callable[Concatenate[A_co, P], Iterator[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Stream[R]:
        """Run a generator endpoint on one replica. It is retried only until its first item."""
    @overload
    def stream_one(self, method: str, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """Run a generator endpoint on one replica. It is retried only until its first item."""
    def __iter__(self) -> Iterator[ActorMesh[A_co]]: ...

class Barrier:
    """The blocking form of `meshcore.sync.Barrier`."""
    @property
    def aio(self) -> meshcore.sync.Barrier: ...
    @property
    def blocking(self) -> Self: ...
    @property
    def parties(self) -> int: ...
    def wait(self, rank: int, timeout: float | None = 60) -> int:
        """Wait for every rank, and then for the action. Gives the epoch, counted from 0."""

class Batches(Generic[T]):
    """The blocking form of `meshcore.sync.Batches`."""
    @property
    def aio(self) -> meshcore.sync.Batches[T]: ...
    @property
    def blocking(self) -> Self: ...
    @property
    def epoch(self) -> int: ...
    @property
    def dropped(self) -> int: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> T: ...

class HostMesh:
    """The blocking form of `meshcore.HostMesh`."""
    @property
    def aio(self) -> meshcore.HostMesh: ...
    @property
    def blocking(self) -> Self: ...
    @property
    def cpus(self) -> int:
        """How many cores its agent may use."""
    @property
    def gpus(self) -> tuple[str, ...]:
        """All that it has, held or not, as CUDA_VISIBLE_DEVICES would name them."""
    @property
    def memory(self) -> int:
        """In bytes: the machine's, or the limit of its agent's control group."""
    @property
    def name(self) -> str:
        """As in `Placement.host` and `Notice.host`. It changes when a spare takes this place."""
    @property
    def shape(self) -> Mapping[str, int]: ...
    def __getitem__(self, rank: Index) -> Self: ...
    def __len__(self) -> int: ...
    def flatten(self, dim: str = "rank") -> Self:
        """The same ranks in the same order, along one dimension of that name."""
    def rename(self, /, **names: str) -> Self:
        """The same ranks, with new names for some dimensions, as in `rename(old="new")`."""
    def slice(self, /, **dimensions: Index) -> Self:
        """Narrow some dimensions, each to an index, which drops it, or to a `slice`."""
    def split(self, /, dim: str = "rank", **sizes: int) -> Self:
        """The same ranks, with several dimensions in place of `dim`. The last varies fastest."""
    def __iter__(self) -> Iterator[Self]: ...

class Loan:
    """The blocking form of `meshcore.Loan`."""
    @property
    def aio(self) -> meshcore.Loan: ...
    @property
    def blocking(self) -> Self: ...
    @property
    def dtype(self) -> Any:
        """For the loan of one array: a NumPy dtype, or for any other library its name."""
    @property
    def shape(self) -> tuple[int, ...]:
        """For the loan of one array."""
    def __bool__(self) -> bool: ...
    def __getitem__(self, key: Any) -> Loan: ...
    def __len__(self) -> int: ...
    def borrow(self) -> Block[Any, Any]:
        """The arrays, in the nest and with the types that were lent."""
    def read_into(self, mine: Any, /) -> None:
        """Copy into `mine`: arrays of the same shapes and dtypes, of any library and device."""
    def write_from(self, mine: Any, /) -> None:
        """Copy `mine` into a writable loan. If this is cancelled, that may be partly written."""
    def __iter__(self) -> Iterator[Any]: ...

class Node:
    """The blocking form of `meshcore.Node`."""
    @property
    def aio(self) -> meshcore.Node: ...
    @property
    def blocking(self) -> Self: ...
    @property
    def address(self) -> str:
        """What another program passes to `lookup`. Without `listen=`, it works on this machine."""
    def lookup(
        self, address: str, name: str, timeout: float | None = 60, *, reconnect: bool = False
    ) -> ActorMesh[Any]:
        """The mesh called `name` in the program whose node is at `address`."""
    def options(self, *, name: str | None = None, on_failure: Policy = None) -> Spawner:
        """Options for one `spawn`. A `name` lets other programs `lookup` the actor."""
    def spawn(self, cls: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs) -> ActorMesh[A]:
        """Make one actor in this process. Its arguments are copied, as for any other."""
    def statistics(self) -> NodeStatistics: ...

class Pool:
    """The blocking form of `meshcore.Pool`."""
    @property
    def aio(self) -> meshcore.Pool: ...
    @property
    def blocking(self) -> Self: ...
    @property
    def failure(self) -> Failure | None:
        """What ended the block, if a failure has."""
    @property
    def node(self) -> Node:
        """The owner's node."""
    def __len__(self) -> int: ...
    def resize(self, replicas: int) -> None:
        """Return when there are that many. Once called, it goes on if this is cancelled."""
    def restart(self) -> None:
        """Put fresh processes and actors in each replica in turn, once it has finished its work."""
    def spawn(self, cls: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs) -> ActorPool[A]:
        """Make one actor in each process of every replica, now and later."""
    def statistics(self) -> ProcStatistics:
        """Those of all its replicas, past and present."""

class ProcMesh:
    """The blocking form of `meshcore.ProcMesh`."""
    @property
    def aio(self) -> meshcore.ProcMesh: ...
    @property
    def blocking(self) -> Self: ...
    @property
    def failure(self) -> Failure | None:
        """What ended the block, if a failure has."""
    @property
    def node(self) -> Node:
        """The owner's node."""
    @property
    def rank(self) -> int:
        """This process's rank in the whole of a mesh that `launch.join` gave."""
    @property
    def shape(self) -> Mapping[str, int]: ...
    def __getitem__(self, rank: Index) -> Self: ...
    def __len__(self) -> int: ...
    def flatten(self, dim: str = "rank") -> Self:
        """The same ranks in the same order, along one dimension of that name."""
    def options(self, *, name: str | None = None, on_failure: Policy = None) -> Spawner:
        """Options for one `spawn`: a name for `lookup`, and a policy in place of the block's."""
    def rename(self, /, **names: str) -> Self:
        """The same ranks, with new names for some dimensions, as in `rename(old="new")`."""
    def restart(self) -> None:
        """Put fresh processes and actors behind the same handles."""
    def slice(self, /, **dimensions: Index) -> Self:
        """Narrow some dimensions, each to an index, which drops it, or to a `slice`."""
    def spawn(self, cls: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs) -> ActorMesh[A]:
        """Make one actor in each process, and return once every constructor has."""
    def split(self, /, dim: str = "rank", **sizes: int) -> Self:
        """The same ranks, with several dimensions in place of `dim`. The last varies fastest."""
    def statistics(self) -> ProcStatistics:
        """Those of the whole block, which can be read after it has ended too."""
    def __iter__(self) -> Iterator[Self]: ...

class ReceivePort(Generic[T]):
    """The blocking form of `meshcore.ReceivePort`."""
    @property
    def aio(self) -> meshcore.ReceivePort[T]: ...
    @property
    def blocking(self) -> Self: ...
    def aclose(self) -> None:
        """Items that were not received are dropped, and later sends raise."""
    def receive(self) -> T:
        """The next item. Cancelling it loses nothing."""
    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> T: ...

class Reply(Generic[T_co]):
    """The blocking form of `meshcore.Reply`."""
    @property
    def aio(self) -> meshcore.Reply[T_co]: ...
    @property
    def blocking(self) -> Self: ...
    def cancel(self) -> None:
        """Cancel its handlers, or take it out of their mailboxes. It does not wait for that."""
    def done(self) -> bool:
        """Whether it has been answered, has failed or was cancelled, so `result` would not wait."""
    def result(self) -> T_co:
        """What `call`, or `call_one`, would have given or raised. It may be asked again."""

class Results(Generic[T]):
    """The blocking form of `meshcore.Results`."""
    @property
    def aio(self) -> meshcore.Results[T]: ...
    @property
    def blocking(self) -> Self: ...
    @property
    def index(self) -> int: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> T: ...

class Runner:
    """The blocking form of `meshcore.graph.Runner`."""
    @property
    def aio(self) -> meshcore.graph.Runner: ...
    @property
    def blocking(self) -> Self: ...
    def __call__(self, /, *inputs: Any, **named: Any) -> Any: ...

class SendPort(Generic[T]):
    """The blocking form of `meshcore.SendPort`."""
    @property
    def aio(self) -> meshcore.SendPort[T]: ...
    @property
    def blocking(self) -> Self: ...
    def aclose(self) -> None: ...
    def clone(self) -> SendPort[T]:
        """Another end in this process, to be closed by itself."""
    def send(self, item: T) -> None:
        """Wait until the item is in the port's buffer. If cancelled, it may be all the same."""
    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None: ...

class Shard(Generic[T]):
    """The blocking form of `meshcore.sync.Shard`."""
    @property
    def aio(self) -> meshcore.sync.Shard[T]: ...
    @property
    def blocking(self) -> Self: ...
    @property
    def rank(self) -> int: ...
    def epoch(self, timeout: float | None = 60) -> Batches[T]:
        """`async with shard.epoch() as batches` waits for every consumer, and begins an epoch."""

class Shuffle:
    """The blocking form of `meshcore.shuffle.Shuffle`."""
    @property
    def aio(self) -> meshcore.shuffle.Shuffle: ...
    @property
    def blocking(self) -> Self: ...
    def extract(self) -> Iterator[tuple[int, Iterator[Any]]]:
        """After `finish`, each of this rank's partitions and its chunks, once, empty ones too."""
    def finish(self) -> None:
        """Insert no more, and wait until every rank has all its chunks."""
    def insert(self, partition: int, chunk: Any) -> None:
        """Send a copy of `chunk` to the rank that owns `partition`, waiting for room (G7)."""
    def insert_table(self, table: Any, key: str | Sequence[str]) -> None:
        """Insert the rows of an Arrow table, each in the partition that its key hashes to."""
    def statistics(self) -> ShuffleStatistics: ...

class Spawner:
    """The blocking form of `meshcore.Spawner`."""
    @property
    def aio(self) -> meshcore.Spawner: ...
    @property
    def blocking(self) -> Self: ...
    def spawn(self, cls: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs) -> ActorMesh[A]:
        """Make one actor in each process, and return once every constructor has."""

class Store:
    """The blocking form of `meshcore.store.Store`."""
    @property
    def aio(self) -> meshcore.store.Store: ...
    @property
    def blocking(self) -> Self: ...
    def add(self, key: str, amount: int) -> int:
        """Add to an integer, which starts at 0 and is stored as decimal text. Gives the sum."""
    def append(self, key: str, value: Value) -> None: ...
    def barrier(self, name: str, rank: int, world_size: int, timeout: float | None = 60) -> None:
        """Wait until each of `world_size` ranks has called this as often as this one has."""
    def check(self, keys: Iterable[str]) -> bool:
        """Whether all of them exist."""
    def compare_set(self, key: str, expected: Value, desired: Value) -> bytes:
        """Set the key if it holds `expected`, or if it is missing and that is empty."""
    def delete_key(self, key: str) -> bool:
        """Says whether it existed."""
    def get(self, key: str) -> bytes:
        """Waits until the key exists."""
    def list_keys(self) -> list[str]: ...
    def multi_get(self, keys: Iterable[str]) -> list[bytes]:
        """Waits until all of them exist."""
    def multi_set(self, values: Mapping[str, Value]) -> None: ...
    def num_keys(self) -> int:
        """It counts the keys that torch and `barrier` keep for themselves, too."""
    def queue_len(self, key: str) -> int: ...
    def queue_pop(self, key: str) -> bytes:
        """The oldest value, once there is one."""
    def queue_push(self, key: str, value: Value) -> None: ...
    def set(self, key: str, value: Value) -> None: ...
    def wait(self, keys: Iterable[str]) -> None:
        """Wait until all of them exist."""

class Stream(Generic[T]):
    """The blocking form of `meshcore.Stream`."""
    @property
    def aio(self) -> meshcore.Stream[T]: ...
    @property
    def blocking(self) -> Self: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> T: ...

class Weights:
    """The blocking form of `meshcore.weights.Weights`."""
    @property
    def aio(self) -> meshcore.weights.Weights: ...
    @property
    def blocking(self) -> Self: ...
    @property
    def publishers(self) -> int: ...
    def latest(self) -> int | None:
        """The newest version. There is none before the first, or once a publisher has died."""
    def publish(
        self,
        arrays: Mapping[Any, Any],
        *,
        version: int,
        rank: int | None = None,
        dtype: Any = None,
        timeout: float | None = 60,
    ) -> None:
        """Take a snapshot of this rank's part of a version."""
    def pull_into(
        self, arrays: Mapping[Any, Any], *, version: int | None = None, timeout: float | None = 60
    ) -> int:
        """Fill `arrays` from one version, by default the newest, and give its number."""
    def statistics(self) -> WeightsStatistics:
        """What this process has received, served and holds, while the block is open."""
