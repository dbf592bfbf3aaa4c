"""Another node, as this one knows it: one session, over whatever links there are.

- A frame is kept until the peer acknowledges it, so a broken link loses nothing.
- A peer is marked down once and for good. Nothing of its is delivered after that.
"""

import errno
import functools
from collections.abc import Callable, Mapping
from typing import TypeAlias

import anyio
import msgspec
from anyio.abc import TaskGroup

from meshcore._base.address import Address, NodeRef, UnixAddress
from meshcore._base.deadline import Deadline
from meshcore._base.errors import MeshError, ProtocolError
from meshcore._base.loop import Notifier, sleep_awake, start_protected
from meshcore._protocol.frames import ACK, BYE, FENCE, MAX_BODY, PING, Bytes, Frame
from meshcore._protocol.handshake import WrongNode
from meshcore._protocol.multicast import Interleaver, Run
from meshcore._protocol.session import ACK_AFTER, Session, split
from meshcore._transport.dial import Dialler
from meshcore._transport.handshaker import Handshaker, Proved
from meshcore._transport.link import Link
from meshcore._transport.platform import Platform
from meshcore._transport.reactor import Reactor
from meshcore.abc import Connection

Handler: TypeAlias = Callable[["Peer", bytes, Bytes], None]


class DownReason(msgspec.Struct, frozen=True, array_like=True):
    """How a node ended. `reason` reads on from its name: "was killed by SIGKILL"."""

    reason: str
    clean: bool = False


GONE = DownReason("is gone")

# In host timeouts. Where agents are judging the same outage, their verdict must come first.
_PATIENCE = 1.5
_LOOKS = 5


class Wiring(msgspec.Struct, frozen=True):
    """What all the peers of a node share."""

    platform: Platform
    reactor: Reactor
    handshaker: Handshaker
    group: TaskGroup
    host_timeout: float


class Peer:
    """Messages sent here arrive once and in order, or `down_reason` gets set (G2, G3).

    A socket error only causes a redial. A `watched` peer dies when its leader says so. Any other
    dies when its Unix socket refuses us, or its machine stays out of reach. No
    timer covers the handshake, since a busy process may take minutes to answer it (G8).
    """

    def __init__(
        self,
        ref: NodeRef,
        address: Address | None,
        wiring: Wiring,
        handlers: Mapping[int, Handler],
    ) -> None:
        self.ref = ref
        self.address = address
        self.handlers = handlers
        self.watched = False
        self.is_heard_by_relay = False
        self.down_reason: DownReason | None = None
        self.on_death: list[Callable[[Peer], object]] = []
        self.before_next_send: Callable[[Peer], object] | None = None  # to keep order with relays
        self.multicast_number = 0  # of the message that is being delivered, if it was multicast
        self.session = Session()
        self.signals_sent = self.signals_received = 0  # frames that have no number
        self.links: list[Link] = []
        self._wiring = wiring
        self._interleaver: Interleaver | None = None  # once it has multicast to this node
        self._link: Link | None = None  # the newest, on which we write
        self._dialling: anyio.CancelScope | None = None
        self._dialler: Dialler[Proved] | None = None
        self._changed = Notifier()

    def send(self, protocol_id: int, head: bytes, body: Bytes = b"") -> None:
        """Never waits and never raises. A message to a dead peer goes nowhere."""
        if self.before_next_send is not None:
            self.prepare_to_send()
        if len(body) > MAX_BODY:
            for part in split(protocol_id, head, body):
                self.send(*part)
        elif self._link is not None:
            self._link.write(self.session.number(protocol_id, head, body), self.session.take_ack())
        elif self.down_reason is None:
            self.session.number(protocol_id, head, body)
            self.connect()

    def prepare_to_send(self) -> None:
        prepare, self.before_next_send = self.before_next_send, None
        if prepare is not None:
            prepare(self)

    @property
    def is_written(self) -> bool:
        return self.down_reason is not None or (self._link is not None and self._link.is_flushed)

    async def wait_written(self) -> None:
        """Wait until the kernel has all that was sent so far, or the peer is dead."""
        target = self.session.sent
        while self.down_reason is None and self.session.acked < target:
            if self._link is None or self._link.closed:
                await self._changed.wait()
            elif await self._link.flush():
                return

    async def wait_linked(self) -> None:
        """Wait until there is a link, or the peer is dead."""
        self.connect()
        while self.down_reason is None and self._link is None:
            await self._changed.wait()

    async def wait_acknowledged(self) -> None:
        """Wait until the peer has all that was sent so far, or is dead."""
        target = self.session.sent
        if self.session.acked < target:
            self.signal(PING)
        while self.down_reason is None and self.session.acked < target:
            await self._changed.wait()

    async def wait_for_backlog(self, limit: int) -> None:
        """Wait until less than `limit` bytes are unacknowledged, or the peer is dead."""
        while self.down_reason is None and self.session.backlog >= limit:
            await self._changed.wait()

    def signal(self, protocol_id: int, head: bytes = b"") -> None:
        """Write a frame that has no number, if there is a link to write it on."""
        if self._link is not None:
            self.signals_sent += 1
            self._link.write(Frame(protocol_id, 0, head, b""), self.session.take_ack())

    def receive_multicast(self, run: Run, frame: Frame) -> None:
        if self.down_reason is None:
            self._on_frames([], run.ack)
            self._interleaver = self._interleaver or Interleaver(self.session.received)
            self._interleaver.put_multicast(run, frame)
            self._deliver_interleaved(self._interleaver)

    def acknowledge_soon(self) -> None:
        self._wiring.reactor.soon(self._acknowledge)

    def connect(self) -> None:
        """Have a link from now on, without waiting for it."""
        if self._link is None and self._dialling is None and self.down_reason is None:
            self._dialling = anyio.CancelScope()
            start_protected(self._wiring.group, self._dial, self._dialling)

    def attach(self, connection: Connection, unread: bytes) -> None:
        """Take over a proved connection. If both ends dialled, both links stay, harmlessly."""
        ping = functools.partial(self.signal, PING)
        link = Link(connection, self._wiring.reactor, self._on_frames, ping)
        self.links.append(link)
        start_protected(self._wiring.group, self._keep, link)
        # The peer may have written on ours already, and then blocked its loop (G8).
        if not (self._dialler and self._dialler.has_connected):
            self._stop_dialling()
        self._use(link)
        link.feed(unread)

    def catch_up(self) -> None:
        """Take in what the peer wrote before it died, which can be slower than the news."""
        for link in self.links:
            while link.read():
                pass

    def mark_down(self, down_reason: DownReason) -> None:
        """The verdict is final."""
        if self.down_reason is not None:
            return
        self.down_reason = down_reason
        self._link = None
        self._stop_dialling()
        for link in self.links:
            link.close()
        self.session.unacked.clear()
        self._changed.notify()
        listeners, self.on_death = self.on_death, []
        for listener in listeners:
            listener(self)

    def _use(self, link: Link) -> None:
        self._link = link
        for frame in self.session.unacked:
            link.write(frame, self.session.take_ack())
        self.signal(PING if self.session.unacked else ACK)
        self._changed.notify()

    async def _keep(self, link: Link) -> None:
        await link.run()
        self.links.remove(link)
        if link is self._link:
            self._link = None
            if self.links:
                self._use(self.links[-1])
            else:
                self.connect()
        else:
            self.signal(PING)  # the peer's last acknowledgement may have been on that link

    def _on_frames(self, frames: list[Frame], ack: int) -> None:
        session = self.session
        if ack > session.acked:
            session.acknowledge(ack)
            self._changed.notify()
        for frame in frames:
            if not frame.number:
                self._on_signal(frame)
                continue
            for message in session.receive(frame):
                if self._interleaver is None and message.protocol_id != FENCE:
                    self._deliver(message.protocol_id, message.head, message.body)
                else:
                    self._interleaver = self._interleaver or Interleaver(message.number - 1)
                    self._interleaver.put_direct(message)
                    self._deliver_interleaved(self._interleaver)
        if session.owed >= ACK_AFTER:
            self._wiring.reactor.soon(self._acknowledge_if_due)  # an answer may carry it first

    def _on_signal(self, frame: Frame) -> None:
        self.signals_received += 1
        if frame.protocol_id == PING and frame.head:
            for link in self.links:
                link.write(Frame(ACK, 0, frame.head, b""), self.session.take_ack())
        elif frame.protocol_id == PING:
            self.signal(ACK)
        elif frame.protocol_id == BYE:
            reason = frame.head.decode(errors="replace")
            self.mark_down(DownReason(reason or "has closed its node", clean=not reason))

    def _deliver_interleaved(self, interleaver: Interleaver) -> None:
        while found := interleaver.pop():
            message, is_multicast = found
            self.multicast_number = message.number if is_multicast else 0
            self._deliver(message.protocol_id, message.head, message.body)
        self.multicast_number = 0

    def _deliver(self, protocol_id: int, head: bytes, body: Bytes) -> None:
        if self.down_reason is not None:
            return
        try:
            self.handlers.get(protocol_id, _unexpected)(self, head, body)
        except (ProtocolError, msgspec.DecodeError) as error:
            # The message has been counted as received, so going on would lose it in silence.
            self.signal(BYE, f"could not read a message from this process: {error}".encode())
            self.mark_down(DownReason(f"sent a message that could not be read: {error}"))

    def _acknowledge(self) -> None:
        if self.session.owed:
            self.signal(ACK)

    def _acknowledge_if_due(self) -> None:
        if self.session.owed >= ACK_AFTER:
            self.signal(ACK)

    def _stop_dialling(self) -> None:
        if self._dialling is not None:
            self._dialling.cancel()
            self._dialling = self._dialler = None

    async def _dial(self, scope: anyio.CancelScope) -> None:
        with scope:
            if self.address is None:
                return await self._wait_to_be_dialled()
            await anyio.lowlevel.checkpoint_if_cancelled()  # or we might replace a later dialler
            platform = self._wiring.platform
            self._dialler = dialler = Dialler(
                platform.network, platform.random, self.address, self._greet, self._proves_death
            )
            async with anyio.create_task_group() as group:
                start_protected(group, self._lose_patience, dialler)
                await self._dial_with(dialler)
                group.cancel_scope.cancel()

    async def _dial_with(self, dialler: Dialler[Proved]) -> None:
        try:
            connection, proved = await dialler.dial(Deadline.after(None))
        except (OSError, WrongNode):
            if not self.watched:  # a leader's word is on its way, and says more
                self.mark_down(GONE)
        except MeshError as error:
            self.mark_down(DownReason(f"cannot be reached: {error}"))
        else:
            if self.down_reason is None:
                self._stop_dialling()
                self.attach(connection, proved.unread)
            else:
                connection.close()

    async def _greet(self, connection: Connection) -> Proved:
        try:
            return await self._wiring.handshaker.prove(connection, dialler=True, wanted=self.ref.id)
        except OSError:
            if self._link is not None:
                self._stop_dialling()
            raise

    def _proves_death(self, error: OSError) -> bool:
        # Over TCP, a refusal may be a firewall's.
        return isinstance(self.address, UnixAddress) and error.errno == errno.ECONNREFUSED

    async def _lose_patience(self, dialler: Dialler[Proved]) -> None:
        patience = self._wiring.host_timeout * _PATIENCE
        misses = 0  # in a row, since a busy peer's handshake may be reset at any one moment (G8)
        while misses < _LOOKS:
            await anyio.sleep(patience / _LOOKS)
            far = not self.watched and not isinstance(self.address, UnixAddress)
            misses = misses + 1 if not dialler.greeting and (far or dialler.is_starved) else 0
        self.mark_down(DownReason(f"was out of reach for {patience:g} s ({dialler.history})"))

    async def _wait_to_be_dialled(self) -> None:
        if self.session.received or self.is_heard_by_relay:
            await sleep_awake(self._wiring.host_timeout * _PATIENCE, steps=5)
        self.mark_down(DownReason("is out of reach: it listens only on its own machine"))


class Loopback(Peer):
    """A node as its own peer."""

    def send(self, protocol_id: int, head: bytes, body: Bytes = b"") -> None:
        self._wiring.reactor.soon(functools.partial(self._deliver, protocol_id, head, body))

    @property
    def is_written(self) -> bool:
        return True

    def connect(self) -> None:
        pass

    async def wait_linked(self) -> None:
        pass


def _unexpected(peer: Peer, head: bytes, body: Bytes) -> None:
    raise ProtocolError("this node has no use for that protocol")
