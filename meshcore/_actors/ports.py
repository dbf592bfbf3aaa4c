"""Ports: many senders, in any process, and one receiving end."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import Any, Generic, Self, TypeVar

import anyio
import msgspec
from anyio.abc import ObjectReceiveStream, ObjectSendStream

from meshcore._actors.contact import Contact
from meshcore._actors.exchange import Exchange
from meshcore._actors.leases import Lease
from meshcore._actors.letters import Letter
from meshcore._actors.meshes import arriving_exchange, ask, enclosing_exchange, target_of
from meshcore._actors.messages import Loss, Probe, Ref
from meshcore._actors.sending import Target
from meshcore._base.errors import ActorDied, SerializationError, TransferError, UsageError
from meshcore._base.loop import Signal
from meshcore._base.waits import Waiting
from meshcore._codec.values import Attached, current_unpacking
from meshcore._delivery.peer import Peer

T = TypeVar("T")

_NAME = "the port"


class BrokenPort(ActorDied, anyio.BrokenResourceError):
    pass


class ClosedPort(UsageError, anyio.ClosedResourceError):
    pass


class _Buffer:
    """The receiving side. A send is a call, answered when its item has a place here (G7)."""

    def __init__(self, exchange: Exchange, capacity: float) -> None:
        self.ref = Ref(exchange.post.ref, exchange.post.seams.new_id())
        self.items: deque[Any] = deque()
        self.waiting: OrderedDict[Letter, Any] = OrderedDict()
        self.sender = exchange.current_sender()
        self.changed = Signal()
        self.closed = False
        self.loss: str | None = None  # how a holder of a send end died
        self._exchange = exchange
        self._capacity = capacity
        self._arriving: dict[Hashable, deque[Letter]] = {}  # by sender, from one not ready (G3)
        self._holders: dict[Peer, int] = {}
        exchange.recipients[self.ref.id] = self
        exchange.on_port_count[self.ref.id] = self._count
        self._count(exchange.contact(self.ref.home), +1)

    @property
    def has_senders(self) -> bool:
        # A negative count awaits a report that is on its way, unless its reporter has died.
        return any(count > 0 or self.loss is None for count in self._holders.values())

    def accept(self, letter: Letter) -> None:
        if letter.is_ready and letter.sender not in self._arriving:
            return self._open(letter)
        self._arriving.setdefault(letter.sender, deque()).append(letter)

    def _open(self, letter: Letter) -> None:
        try:
            (item,), _ = letter.open(_NAME)
        except (SerializationError, TransferError) as error:
            return letter.raise_(error, f"{_NAME} {self.ref.home.place}")
        if len(self.items) < self._capacity:
            self.items.append(item)
            letter.reply(letter.pack(None, _NAME))
        else:
            self.waiting[letter] = item
        self.changed.notify()

    def arrived(self, letter: Letter) -> None:
        queue = self._arriving[letter.sender]
        while queue and queue[0].is_ready:
            self._open(queue.popleft())
        if not queue:
            del self._arriving[letter.sender]

    def withdraw(self, letter: Letter) -> None:
        if letter in self.waiting:
            del self.waiting[letter]
        else:
            self._arriving[letter.sender].remove(letter)
            self.arrived(letter)
        letter.done()

    def blocker(self, contact: Contact, probe: Probe) -> None:
        return None

    def take(self) -> Any:
        if self.waiting:
            letter, item = self.waiting.popitem(last=False)
            self.items.append(item)
            letter.reply(letter.pack(None, _NAME))
        return self.items.popleft()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._exchange.remove_recipient(self.ref.id, "was closed", Loss.FOR_GOOD)
            del self._exchange.on_port_count[self.ref.id]
            for letter in itertools.chain(self.waiting, *self._arriving.values()):
                letter.refuse("was closed", Loss.FOR_GOOD)
            self.waiting.clear()
            self._arriving.clear()
            while self._holders:
                self._holders.popitem()[0].on_death.remove(self._on_death)
            self.items.clear()
            self.changed.notify()

    def _count(self, holder: Contact, change: int) -> None:
        peer = holder.peer
        if peer not in self._holders:
            self._holders[peer] = 0
            peer.on_death.append(self._on_death)
            peer.connect()  # so that its death is noticed
        self._holders[peer] += change
        if peer.fate is not None:
            self._on_death(peer)
        elif not self._holders[peer]:
            del self._holders[peer]
            peer.on_death.remove(self._on_death)
            self.changed.notify()

    def _on_death(self, peer: Peer) -> None:
        assert peer.fate is not None
        if self._holders.pop(peer, 0) > 0 and not peer.fate.clean:
            self.loss = self.loss or f"the process {peer.ref.place} {peer.fate.reason}"
        self.changed.notify()


class ReceivePort(ObjectReceiveStream[T]):
    """The end of a port that stays in the node that opened it."""

    def __init__(self, exchange: Exchange, buffer: _Buffer) -> None:
        self._exchange = exchange
        self._buffer = buffer

    async def receive(self) -> T:
        """The next item. Cancelling it loses nothing.

        Once every send end has gone, this raises `anyio.EndOfStream`, which ends an `async for`;
        or `ActorDied`, if one went because its process died (G6).
        """
        buffer = self._buffer
        await anyio.lowlevel.checkpoint()
        while True:
            self._exchange.check_usable()
            if buffer.closed:
                raise ClosedPort("this end of the port has been closed")
            if buffer.items or buffer.waiting:
                return buffer.take()  # type: ignore[no-any-return]
            if not buffer.has_senders:
                if buffer.loss is not None:
                    raise BrokenPort(f"a sender never closed its end of the port: {buffer.loss}")
                raise anyio.EndOfStream
            await buffer.changed.wait()

    def _describe_wait(self) -> Waiting:
        return Waiting("waits for an item on a port")

    async def aclose(self) -> None:
        """Items that were not received are dropped, and later sends raise."""
        self._buffer.close()
        await anyio.lowlevel.checkpoint()

    def __del__(self) -> None:
        self._exchange.call_soon(self._buffer.close)  # or its senders would wait for ever (G6)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("only the send end of a port can be sent")


class SendPort(ObjectSendStream[T], Attached):
    """Each copy that arrives in a message is an end of its own, until it is closed or dropped."""

    def __init__(self, exchange: Exchange | None, lease: Lease) -> None:
        self._exchange = exchange
        self._lease: Lease | None = lease
        self._target: Target | None = None

    async def send(self, item: T) -> None:
        """Wait until the item is in the port's buffer. If cancelled, it may be all the same.

        Raises an `anyio.BrokenResourceError` if the receiving end is closed or its process dead.
        """
        lease = self._held()  # for the length of the send, whatever closes this end meanwhile
        if self._target is None:
            exchange = self._exchange or enclosing_exchange("an unpickled port")
            exchange.check_usable()
            self._target = target_of(exchange, lease.port, _NAME)
        try:
            await ask(self._target, "send", item)
        except ActorDied as error:
            raise BrokenPort(str(error)) from None
        finally:
            del lease

    def clone(self) -> "SendPort[T]":
        """Another end in this process, to be closed by itself."""
        return SendPort(self._exchange, self._held())

    async def aclose(self) -> None:
        self._lease = None
        await anyio.lowlevel.checkpoint()

    def _reduce_attached(self, definitions: list[Any], attachments: list[Any]) -> tuple[Any, ...]:
        attachments.append(self._held())
        return _arrive, (self._port(), len(attachments) - 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._port(), None)  # a copy that nobody counts

    def _port(self) -> Ref:
        port, exchange = self._held().port, self._exchange
        if exchange is not None and port.home.id == exchange.post.ref.id:
            return msgspec.structs.replace(port, home=exchange.post.ref)  # it may listen by now
        return port

    def _held(self) -> Lease:
        if self._lease is None:
            raise ClosedPort("this end of the port has been closed")
        return self._lease


def _arrive(port: Ref, index: int | None) -> SendPort[Any]:
    unpacking = current_unpacking()
    if exchange := arriving_exchange():
        exchange.arrived_homes.add(port.home.id)
    if unpacking is None or index is None or not unpacking.attachments:
        return SendPort(exchange, Lease(port))
    lease = unpacking.attachments[index]
    lease.port = port
    return SendPort(unpacking.receiver, lease)


class PortPair(tuple[SendPort[T], ReceivePort[T]], Generic[T]):
    """The two ends. As an async context manager, it closes both."""

    __slots__ = ()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self[0]._lease = None
        self[1]._buffer.close()


def make_port(exchange: Exchange, capacity: float) -> PortPair[Any]:
    exchange.check_usable()
    buffer = _Buffer(exchange, capacity)
    lease = exchange.leases.take(buffer.ref)
    return PortPair((SendPort(exchange, lease), ReceivePort(exchange, buffer)))
