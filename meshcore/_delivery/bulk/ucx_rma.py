"""UCX's one-sided get and put, by which a peer reads and writes memory that it has been shown.

    target                             initiator
    expose       -- RemoteMemory, in some message -->
                                <===   gets and puts
    Revoke(id)                  --->   sees out those that it has posted
                                <---   Revoked(id)

1. Where UCX emulates them nothing checks an address, so the target keeps the memory until
   `Revoked`, or until the initiator is dead (G11).
2. UCX cannot cancel a get or a put. So a task of the node sees each one out, and the caller returns
   at once. A get must therefore be into memory that nobody else will look at.
3. They use the connection's endpoint, and fail with it.
4. They are not used over TCP. If that breaks while the target is answering one, UCX aborts the
   target's process (G9): neither `ucp_progress_get_reply` nor `ucp_progress_rma_cmpl` expects it.
"""

import itertools
from collections import Counter, deque
from collections.abc import Callable

import msgspec

from meshcore._base.errors import TransferError
from meshcore._base.loop import start_protected
from meshcore._delivery.bulk.messages import UCX, Accessed, Revoke, Revoked, RmaMessage, tell
from meshcore._delivery.bulk.resources import BulkResources
from meshcore._delivery.bulk.ucx_connection import Generation, UcxConnection
from meshcore._delivery.peer import Peer
from meshcore._memory.regions import Region
from meshcore._memory.ucx_worker import Request, UcxWorker

_POSTED = 4
_REMEMBERED = 4096  # of revocations; only a target that is closing revokes what is still in use

_ids = itertools.count()


class RemoteMemory(msgspec.Struct, frozen=True):
    id: int
    on_gpu: bool
    address: int
    size: int
    key: bytes


class _Operation(msgspec.Struct):
    remote: RemoteMemory
    start: int
    local: Region
    is_put: bool
    is_wanted: bool = True
    failure: str | None = None  # "" once it has succeeded


class UcxRma:
    """One node's dealings with one peer, both as target and as initiator."""

    def __init__(
        self, resources: BulkResources, worker: UcxWorker, connection: UcxConnection, peer: Peer
    ) -> None:
        self.is_unsafe = False  # known only once `check` has been called
        self._resources = resources
        self._worker = worker
        self._connection = connection
        self._changed = connection.changed
        self._peer = peer
        self._exposed: dict[int, tuple[Region, Callable[[], None]]] = {}  # and how to unregister it
        self._running: Counter[int] = Counter()  # by the id of the peer's memory
        self._checked: Generation | None = None
        self._revoked: set[int] = set()  # these are yet to be answered
        self._gone: deque[int] = deque(maxlen=_REMEMBERED)

    def expose(self, region: Region, *, writable: bool) -> RemoteMemory:
        """It must be revoked. Raises `TransferError`."""
        key, unregister = self._worker.native.register(
            region.address, region.size, on_gpu=bool(region.device), writable=writable
        )
        self._exposed[id := next(_ids)] = region, unregister
        return RemoteMemory(id, self._connection.on_gpu, region.address, region.size, key)

    def revoke(self, remote: RemoteMemory) -> None:
        tell(self._peer, Revoke(remote.on_gpu, remote.id))

    async def check(self) -> bool:
        """Whether gets and puts may be used, with a peer that has exposed something."""
        now = self._connection.connect()
        while now.endpoint is None and not now.failure:
            await self._changed.wait()
        if not now.failure and not self._is_safe(now):
            self.is_unsafe = True
        return not (now.failure or self.is_unsafe)

    async def get(self, remote: RemoteMemory, start: int, into: Region) -> None:
        """Raises `TransferError`. If it is cancelled, `into` may be written later."""
        await self._perform(_Operation(remote, start, into, is_put=False))

    async def put(self, remote: RemoteMemory, source: Region) -> None:
        """It has landed once this returns. Raises `TransferError`."""
        await self._perform(_Operation(remote, 0, source, is_put=True))

    def on_message(self, message: RmaMessage) -> None:
        if isinstance(message, Accessed):
            self._resources.bytes_by_path[UCX] += message.size
        elif isinstance(message, Revoke):
            self._revoked.add(message.id)
            self._gone.append(message.id)
            self._answer_if_unused(message.id)
        elif message.id in self._exposed:
            self._withdraw([message.id])

    def close(self) -> None:
        """The peer is dead, and the connection has been closed."""
        self._withdraw(list(self._exposed))

    def _is_safe(self, now: Generation) -> bool:
        if self._checked is not now:
            if self._worker.native.message_transport(now.endpoint) in ("tcp", None):
                return False
            self._checked = now
        return True

    def _withdraw(self, ids: list[int]) -> None:
        if ids:
            self._worker.drain()  # of what the peer asked before an endpoint failed
        for id in ids:
            self._exposed[id][1]()
            del self._exposed[id]

    def _answer_if_unused(self, id: int) -> None:
        if id in self._revoked and not self._running[id]:
            self._revoked.remove(id)
            tell(self._peer, Revoked(self._connection.on_gpu, id))

    async def _perform(self, operation: _Operation) -> None:
        if operation.start + operation.local.size > operation.remote.size:
            raise TransferError("the peer's array has shrunk")
        if self._peer.down_reason is not None:
            raise TransferError("the peer has died")
        if operation.remote.id in self._gone:
            raise TransferError("the peer has withdrawn that memory")
        now = self._connection.connect()
        self._running[operation.remote.id] += 1
        start_protected(self._resources.remoting.group, self._see_out, now, operation)
        try:
            while operation.failure is None:
                await self._changed.wait()
        finally:
            operation.is_wanted = False
        if operation.failure:
            function = "ucp_put_nbx" if operation.is_put else "ucp_get_nbx"
            raise TransferError(f"its {function} did not finish: {operation.failure}")
        self._resources.bytes_by_path[UCX] += operation.local.size
        tell(self._peer, Accessed(self._connection.on_gpu, operation.local.size))

    async def _see_out(self, now: Generation, operation: _Operation) -> None:
        failure = "this node has closed"
        try:
            with self._connection.breaking(now):
                await self._post_all(now, operation)
            while now.failure and not now.is_buried:  # the news of a death says more (G6)
                await self._changed.wait()
            failure = now.failure
        finally:
            operation.failure = failure
            self._running -= Counter([operation.remote.id])
            self._changed.notify()
        self._answer_if_unused(operation.remote.id)

    async def _post_all(self, now: Generation, operation: _Operation) -> None:
        worker, remote, posted = self._worker, operation.remote, deque[Request]()
        step = self._connection.chunk
        starts, needs_flush = deque(range(0, operation.local.size, step)), operation.is_put
        post = worker.put if operation.is_put else worker.get
        while not now.failure:
            if now.endpoint is None:
                await self._changed.wait()
            elif not self._is_safe(now):
                raise TransferError("its new endpoint has only TCP")
            elif starts and operation.is_wanted and len(posted) < _POSTED:
                chunk = operation.local.part(at := starts.popleft(), step)
                address = remote.address + operation.start + at
                posted.append(post(now.endpoint, chunk, address, remote.key, self._changed))
            elif posted and posted[0].handle is None:
                if failure := posted.popleft().failure:
                    raise TransferError(f"it ended with {failure}")
            elif posted:
                await self._changed.wait()
            elif needs_flush:  # a put ends as soon as its source can be reused
                needs_flush = False
                posted.append(worker.flush(now.endpoint, self._changed))
            else:
                return
