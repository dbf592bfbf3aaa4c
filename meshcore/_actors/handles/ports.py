"""Ports: many senders, in any process, and one receiving end.

The receiving end is a recipient, like an actor, and a send is a call to it. So a port has the
order, the room and the outcomes of any call, with no protocol of its own (G2, G3).
- A send returns only once its item has a place in the buffer (G7).
- The stream ends when no send end is left anywhere, which `wire.port_refs` counts. If one went with
  a process that died, the receiver is told so instead (G6).
"""

import itertools
from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import Any, Generic, Self, TypeVar

import anyio
import msgspec
from anyio.abc import ObjectReceiveStream, ObjectSendStream

from meshcore import blocking
from meshcore._actors.client.calls import ask
from meshcore._actors.client.client import Target
from meshcore._actors.handles.runtime import (
    Runtime,
    arriving_runtime,
    enclosing_runtime,
    loop_of_runtime,
)
from meshcore._actors.model.messages import Ref
from meshcore._actors.model.states import ExitKind, ExitReason
from meshcore._actors.server.calls import ServerCall
from meshcore._actors.wire.guard import LoopGuard
from meshcore._actors.wire.port_refs import PortRef
from meshcore._base.blocking import Handle, LoopToken, PlainWith, loop_of
from meshcore._base.errors import ActorDied, SerializationError, TransferError, UsageError
from meshcore._base.loop import Notifier
from meshcore._base.waits import Waiting
from meshcore._codec.values import Attached, current_unpacking
from meshcore._delivery.peer import Peer
from meshcore._memory.streams import Contexts

T = TypeVar("T")

_NAME = "the port"
_CLOSED = ExitReason(ExitKind.CLOSED, "was closed")


class BrokenPort(ActorDied, anyio.BrokenResourceError):
    pass


class ClosedPort(UsageError, anyio.ClosedResourceError):
    pass


class _Buffer:
    """The receiving side."""

    name = _NAME

    def __init__(self, runtime: Runtime, capacity: float) -> None:
        remoting = runtime.remoting
        self.ref = Ref(remoting.ref, remoting.platform.new_id())
        self.items: deque[Any] = deque()
        self.waiting: OrderedDict[ServerCall, Any] = OrderedDict()
        self.identity = runtime.client.current_sender()
        self.changed = Notifier()
        self.closed = False
        self.loss: str | None = None  # how a holder of a send end died
        self._server = runtime.server
        self._port_refs = runtime.payloads.port_refs
        self._capacity = capacity
        self._arriving: dict[Hashable, deque[ServerCall]] = {}  # by sender, from one not ready (G3)
        self._holders: dict[Peer, int] = {}
        self._server.recipients[self.ref.id] = self
        self._port_refs.on_count[self.ref.id] = self._count
        self._count(remoting.peer(self.ref.home), +1)

    @property
    def has_senders(self) -> bool:
        # A negative count awaits a report that is on its way, unless its reporter has died.
        return any(count > 0 or self.loss is None for count in self._holders.values())

    @property
    def contexts(self) -> Contexts:
        return self.identity.contexts

    def accept(self, call: ServerCall) -> None:
        if call.is_ready and call.sender not in self._arriving:
            return self._open(call)
        self._arriving.setdefault(call.sender, deque()).append(call)

    def _open(self, call: ServerCall) -> None:
        try:
            (item,), _ = call.open()
        except (SerializationError, TransferError) as error:
            return call.raise_(error, f"{_NAME} {self.ref.home.place}")
        if len(self.items) < self._capacity:
            self.items.append(item)
            call.reply(call.pack(None))
        else:
            self.waiting[call] = item
        self.changed.notify()

    def arrived(self, call: ServerCall) -> None:
        queue = self._arriving[call.sender]
        while queue and queue[0].is_ready:
            self._open(queue.popleft())
        if not queue:
            del self._arriving[call.sender]

    def withdraw(self, call: ServerCall) -> None:
        if call in self.waiting:
            del self.waiting[call]
        else:
            self._arriving[call.sender].remove(call)
            self.arrived(call)
        call.done()

    def blocker(self, sender: Hashable, call: ServerCall | None, queued: int) -> None:
        return None

    def take(self) -> Any:
        if self.waiting:
            call, item = self.waiting.popitem(last=False)
            self.items.append(item)
            call.reply(call.pack(None))
        return self.items.popleft()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._server.remove(self.ref.id, _CLOSED)
            del self._port_refs.on_count[self.ref.id]
            for call in itertools.chain(self.waiting, *self._arriving.values()):
                call.refuse(_CLOSED.text, _CLOSED.retryability)
            self.waiting.clear()
            self._arriving.clear()
            while self._holders:
                self._holders.popitem()[0].on_death.remove(self._on_death)
            self.items.clear()
            self.changed.notify()

    def _count(self, peer: Peer, change: int) -> None:
        if peer not in self._holders:
            self._holders[peer] = 0
            peer.on_death.append(self._on_death)
            peer.connect()  # so that its death is noticed
        self._holders[peer] += change
        if peer.down_reason is not None:
            self._on_death(peer)
        elif not self._holders[peer]:
            del self._holders[peer]
            peer.on_death.remove(self._on_death)
            self.changed.notify()

    def _on_death(self, peer: Peer) -> None:
        assert peer.down_reason is not None
        if self._holders.pop(peer, 0) > 0 and not peer.down_reason.clean:
            self.loss = self.loss or f"the process {peer.ref.place} {peer.down_reason.reason}"
        self.changed.notify()


class ReceivePort(
    ObjectReceiveStream[T],
    Handle["blocking.ReceivePort[T]"],
    PlainWith["blocking.ReceivePort[T]"],
    Generic[T],
):
    """The end of a port that stays in the node that opened it."""

    def __init__(self, guard: LoopGuard, buffer: _Buffer) -> None:
        self._guard = guard
        self._buffer = buffer

    async def receive(self) -> T:
        """The next item. Cancelling it loses nothing.

        Once every send end has gone, this raises `anyio.EndOfStream`, which ends an `async for`;
        or `ActorDied`, if one went because its process died (G6).
        """
        buffer = self._buffer
        await anyio.lowlevel.checkpoint()
        while True:
            self._guard.check_usable()
            if buffer.closed:
                raise ClosedPort("this end of the port has been closed")
            if buffer.items or buffer.waiting:
                return buffer.take()  # type: ignore[no-any-return]
            if not buffer.has_senders:
                if buffer.loss is not None:
                    raise BrokenPort(f"a sender never closed its end of the port: {buffer.loss}")
                raise anyio.EndOfStream
            await buffer.changed.wait()

    @property
    def _loop(self) -> LoopToken:
        return self._guard.loop

    def _describe_wait(self) -> Waiting:
        return Waiting("waits for an item on a port")

    async def aclose(self) -> None:
        """Items that were not received are dropped, and later sends raise."""
        self._buffer.close()
        await anyio.lowlevel.checkpoint()

    def __del__(self) -> None:
        self._guard.call_soon(self._buffer.close)  # or its senders would wait for ever (G6)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("only the send end of a port can be sent")


class SendPort(
    ObjectSendStream[T],
    Attached,
    Handle["blocking.SendPort[T]"],
    PlainWith["blocking.SendPort[T]"],
    Generic[T],
):
    """Each copy that arrives in a message is an end of its own, until it is closed or dropped."""

    def __init__(self, runtime: Runtime | None, port_ref: PortRef) -> None:
        self._runtime = runtime
        self._port_ref: PortRef | None = port_ref
        self._target: Target | None = None

    async def send(self, item: T) -> None:
        """Wait until the item is in the port's buffer. If cancelled, it may be all the same.

        Raises an `anyio.BrokenResourceError` if the receiving end is closed or its process dead.
        """
        port_ref = self._held()  # for the length of the send, whatever closes this end meanwhile
        if self._target is None:
            runtime = self._runtime or enclosing_runtime("an unpickled port")
            runtime.guard.check_usable()
            self._target = runtime.client.target(port_ref.port, _NAME)
        try:
            await ask(self._target, "send", item)
        except ActorDied as error:
            raise BrokenPort(str(error)) from None
        finally:
            del port_ref

    def clone(self) -> "SendPort[T]":
        """Another end in this process, to be closed by itself."""
        return SendPort(self._runtime, self._held())

    async def aclose(self) -> None:
        self._port_ref = None
        await anyio.lowlevel.checkpoint()

    def _reduce_attached(self, definitions: list[Any], attachments: list[Any]) -> tuple[Any, ...]:
        attachments.append(self._held())
        return _arrive, (self._port(), len(attachments) - 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._port(), None)  # a copy that nobody counts

    @property
    def _loop(self) -> LoopToken:
        return loop_of_runtime(self._runtime)

    def _port(self) -> Ref:
        port, runtime = self._held().port, self._runtime
        if runtime is not None and port.home.id == runtime.remoting.ref.id:
            return msgspec.structs.replace(port, home=runtime.remoting.ref)  # it may listen by now
        return port

    def _held(self) -> PortRef:
        if self._port_ref is None:
            raise ClosedPort("this end of the port has been closed")
        return self._port_ref


def _arrive(port: Ref, index: int | None) -> SendPort[Any]:
    unpacking = current_unpacking()
    if runtime := arriving_runtime():
        runtime.arrivals.homes.add(port.home.id)
    if unpacking is None or index is None or not unpacking.attachments:
        return SendPort(runtime, PortRef(port))
    port_ref = unpacking.attachments[index]
    port_ref.port = port
    return SendPort(unpacking.receiver, port_ref)


class PortPair(
    tuple[SendPort[T], ReceivePort[T]],
    PlainWith[tuple["blocking.SendPort[T]", "blocking.ReceivePort[T]"]],
    Generic[T],
):
    """The two ends. As a context manager it closes both, and in a plain `with` they block."""

    @property
    def _loop(self) -> LoopToken:
        return loop_of(self[1])

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self[0]._port_ref = None
        self[1]._buffer.close()


def make_port(runtime: Runtime, capacity: float) -> PortPair[Any]:
    runtime.guard.check_usable()
    buffer = _Buffer(runtime, capacity)
    port_ref = runtime.payloads.port_refs.take(buffer.ref)
    return PortPair((SendPort(runtime, port_ref), ReceivePort(runtime.guard, buffer)))
