"""A node's peers: finding them, being found, and remembering the dead."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable

import anyio
import msgspec
from anyio.abc import TaskGroup

from meshcore._base.address import Address, NodeRef, TcpAddress
from meshcore._base.config import Config
from meshcore._base.deadline import Deadline
from meshcore._base.loop import start_protected
from meshcore._delivery.peer import DownReason, Handler, Loopback, Peer, Wiring
from meshcore._protocol.frames import BYE, PING, Frame, encode_front
from meshcore._transport.dial import Dialler
from meshcore._transport.handshaker import Handshaker, Proved
from meshcore._transport.keys import Keyring
from meshcore._transport.listening import listen
from meshcore._transport.platform import Platform
from meshcore._transport.reactor import Reactor
from meshcore.abc import Connection, Listener

_REMEMBERED_DEATHS = 1 << 16
_LINGER = 1.0


class Remoting:
    def __init__(
        self, ref: NodeRef, keyring: Keyring, platform: Platform, config: Config, group: TaskGroup
    ) -> None:
        self.ref = ref
        self.keyring = keyring
        self.platform = platform
        self.config = config
        self.group = group
        self.reactor = Reactor(platform, config.poll)
        self.handlers: dict[int, Handler] = {}  # by protocol id
        self.watch: Callable[[Peer], bool] = lambda peer: False  # true if a leader will judge it
        self.listeners: list[Listener] = []
        self._handshaker = Handshaker(lambda: self.ref, keyring)
        self._wiring = Wiring(platform, self.reactor, self._handshaker, group, config.host_timeout)
        self.peers: dict[str, Peer] = {ref.id: Loopback(ref, None, self._wiring, self.handlers)}
        self._deaths: dict[str, DownReason] = {}
        self._frames_of_the_dead = (0, 0)

    def peer(self, ref: NodeRef) -> Peer:
        """The peer for `ref`, which may be dead. Nothing is dialled until there is a need."""
        if peer := self.peers.get(ref.id):
            peer.address = peer.address or ref.address_from(self.ref.host)
            return peer
        peer = Peer(ref, ref.address_from(self.ref.host), self._wiring, self.handlers)
        peer.down_reason = self._deaths.get(ref.id)
        if peer.down_reason is None:
            self.peers[ref.id] = peer
            peer.on_death.append(self._forget)
            peer.watched = self.watch(peer)
        return peer

    def mark_down(self, node_id: str, down_reason: DownReason) -> None:
        if node_id == self.ref.id:
            return
        if peer := self.peers.get(node_id):
            peer.mark_down(down_reason)
        else:
            self._remember(node_id, down_reason)

    def count_frames(self) -> tuple[int, int]:
        """Those sent and those received, leaving out repeats."""
        return self._count_frames(list(self.peers.values()))

    def _count_frames(self, peers: list[Peer]) -> tuple[int, int]:
        sent, received = self._frames_of_the_dead
        sent += sum(peer.session.sent + peer.signals_sent for peer in peers)
        return sent, received + sum(peer.session.received + peer.signals_received for peer in peers)

    def listen(self, address: Address) -> Address:
        """Accept peers at `address`, which is given back with its port filled in."""
        listener = listen(self.platform.network, address)
        self.listeners.append(listener)
        start_protected(self.group, self._handshaker.admit, listener, self.group, self._adopt)
        bound = listener.address
        if isinstance(bound, TcpAddress) and self.ref.tcp is None:
            everywhere = bound.ip is not None and bound.ip.is_unspecified
            public = TcpAddress(self.platform.hostname, bound.port) if everywhere else bound
            self.ref = msgspec.structs.replace(self.ref, tcp=public)
        return bound

    def be_reachable_at(self, ip: str) -> None:
        """Listen there too. It becomes this node's address, unless that is already a good one."""
        known, wanted = self.ref.tcp, TcpAddress(ip, 0)
        if known is None or (wanted.ip and not wanted.ip.is_loopback and not _is_public(known)):
            self.ref = msgspec.structs.replace(self.ref, tcp=None)
            self.listen(wanted)

    @property
    def tcp_host(self) -> str | None:
        """The interface on which this node listens for other machines, if it does."""
        addresses = (listener.address for listener in reversed(self.listeners))
        return next((each.host for each in addresses if isinstance(each, TcpAddress)), None)

    async def connect(self, address: Address, deadline: Deadline, hint: str) -> Peer:
        """Whichever node answers at `address` by the deadline (G5)."""
        greet = functools.partial(self._handshaker.prove, dialler=True)
        dialler = Dialler(self.platform.network, self.platform.random, address, greet)
        connection, proved = await dialler.dial(deadline, hint)
        if (peer := self.peers.get(proved.peer.id)) and peer.links:
            connection.close()  # it has told us who is there, and one link is enough
        else:
            peer = self._adopt(connection, proved)
        if peer.ref.host != self.ref.host:
            peer.address = address  # it has worked, which its own idea of its address may not
        return peer

    async def shutdown(self, *, announce: bool) -> None:
        """Give the last messages a moment to arrive, and perhaps tell each peer that we go."""
        peers = list(self.peers.values())
        for peer in peers:
            peer.signal(PING)
        with anyio.move_on_after(_LINGER):
            for peer in peers:
                await peer.wait_acknowledged()
        if announce:
            for peer in peers:
                peer.signal(BYE)

    def _adopt(self, connection: Connection, proved: Proved) -> Peer:
        peer = self.peer(proved.peer)
        if peer.down_reason is None and not isinstance(peer, Loopback):
            peer.attach(connection, proved.unread)
            return peer
        if peer.down_reason is not None:
            why = f"has given this process up for dead, as it {peer.down_reason.reason}".encode()
            with contextlib.suppress(OSError):
                connection.send_nowait(encode_front(Frame(BYE, 0, why, b""), 0))
        connection.close()
        return peer

    def _forget(self, peer: Peer) -> None:
        assert peer.down_reason is not None
        del self.peers[peer.ref.id]
        self._frames_of_the_dead = self._count_frames([peer])
        self._remember(peer.ref.id, peer.down_reason)

    def _remember(self, node_id: str, down_reason: DownReason) -> None:
        self._deaths.setdefault(node_id, down_reason)
        if len(self._deaths) > _REMEMBERED_DEATHS:
            del self._deaths[next(iter(self._deaths))]


def _is_public(address: TcpAddress) -> bool:
    return address.ip is not None and not address.ip.is_loopback


@contextlib.asynccontextmanager
async def open_remoting(
    ref: NodeRef, keyring: Keyring, platform: Platform, config: Config
) -> AsyncIterator[Remoting]:
    """It listens on its Unix socket."""
    remoting = None
    try:
        async with anyio.create_task_group() as group:
            remoting = Remoting(ref, keyring, platform, config, group)
            start_protected(group, remoting.reactor.run)
            remoting.listen(ref.unix)
            yield remoting
            group.cancel_scope.cancel()
    finally:
        if remoting is not None:
            for listener in remoting.listeners:
                listener.close()
            remoting.reactor.selector.close()
