"""The simulated network: byte streams with bounded buffers, that can be slow, cut or reset."""

from __future__ import annotations

import errno
import itertools
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import cast

import trio

from meshcore._base.address import Address, TcpAddress
from meshcore._base.loop import Notifier
from meshcore.abc import Connection, Listener, Network, Selector
from meshcore.testing._faults import Fault
from meshcore.testing._world import World

BUFFER = 64 << 10  # in each direction, counting what is on its way
_KEEPALIVE = 7.5  # a connection that is cut off for this long is reset, as a real one would be


def _error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class Fabric:
    """The wires, and which hosts are cut off from them."""

    def __init__(self, world: World, on_write: Callable[[SimNetwork], None]) -> None:
        self.world = world
        self.on_write = on_write
        self.listeners: dict[Address | int, SimListener] = {}  # TCP ones by port
        self.ports = itertools.count(30_000)
        self.ends: dict[End, None] = {}
        self.healed = Notifier()
        self._cut_off: dict[str, float] = {}  # until when

    def is_cut(self, a: SimNetwork, b: SimNetwork) -> bool:
        cut, now = self._cut_off, self.world.now()
        return bool(cut) and a.host != b.host and max(cut.get(a.host, 0), cut.get(b.host, 0)) > now

    def partition(self, host: str, seconds: float) -> None:
        now = self.world.now()
        self._cut_off[host] = max(self._cut_off.get(host, 0), now + seconds)
        self.world.at(now + seconds, self.resume)
        if seconds > _KEEPALIVE:
            self.world.at(now + _KEEPALIVE, self._reset_cut_connections)

    def resume(self) -> None:
        self.healed.notify()
        for end in list(self.ends):
            end.deliver()

    def _reset_cut_connections(self) -> None:
        for end in list(self.ends):
            if self.is_cut(end.network, end.other.network):
                end.reset()


class End(Connection):
    """One end of a connection, with the bytes that are coming to it."""

    other: End

    def __init__(self, network: SimNetwork) -> None:
        self.network = network
        self.on_readable: Callable[[], None] = lambda: None
        self._coming: deque[tuple[float, bytes]] = deque()  # b"" is the end of the stream
        self._arrived = bytearray()
        self._used = 0
        self._at_end = False
        self._broken = False
        self._closed = False
        self._changed = Notifier()
        network.ends[self] = network.fabric.ends[self] = None

    @property
    def is_readable(self) -> bool:
        return not self.network.is_frozen and bool(self._arrived or self._at_end or self._broken)

    def receive_into_nowait(self, room: memoryview) -> int | None:
        if (data := self.receive_nowait(len(room))) is None:
            return None
        room[: len(data)] = data
        return len(data)

    def receive_nowait(self, most: int = BUFFER) -> bytes | None:
        if not self.is_readable:
            return None
        if not self._arrived and self._broken:
            raise _error(errno.ECONNRESET)
        size, network = min(len(self._arrived), most), self.network
        if size > 1 and (network.splits_reads or network.strike("split_read")):
            size = network.fabric.world.random.randrange(1, size)
        data = bytes(self._arrived[:size])
        del self._arrived[:size]
        self._used -= size
        self.other._changed.notify()
        return data

    def send_nowait(self, data: bytes | memoryview) -> int:
        network, other = self.network, self.other
        world = network.fabric.world
        if network.is_frozen or not data:
            return 0
        if self._broken or self._at_end:
            raise _error(errno.EPIPE)
        size = min(len(data), BUFFER - other._used)
        if size:
            world.record(b"w", size)
            delay = max(network.latency, other.network.latency)
            if fault := network.strike("delay"):
                delay += fault.seconds
            other._expect(bytes(data[:size]), delay)
            if network.strike("reset"):
                world.soon(self.reset)
            network.fabric.on_write(network)
        return size

    async def wait_readable(self) -> None:
        await trio.lowlevel.checkpoint()
        while not self.is_readable:
            await self._changed.wait()

    async def wait_writable(self) -> None:
        await trio.lowlevel.checkpoint()
        while self.network.is_frozen or not (
            self.other._used < BUFFER or self._broken or self._at_end
        ):
            await self._changed.wait()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            del self.network.ends[self], self.network.fabric.ends[self]
            self.other._expect(b"", 0)

    def reset(self) -> None:
        """Both ends lose some of what they have not read, and then get an error."""
        world = self.network.fabric.world
        for end in (self, self.other):
            end._broken = True
            end._coming.clear()
            del end._arrived[world.random.randint(0, len(end._arrived)) :]
            end.deliver()

    def deliver(self) -> None:
        """Take in what is due, and wake whoever can now go on."""
        fabric, coming = self.network.fabric, self._coming
        if not fabric.is_cut(self.network, self.other.network):
            while coming and coming[0][0] <= fabric.world.now():
                _, data = coming.popleft()
                self._arrived += data
                self._at_end |= not data
        self._changed.notify()
        if self.is_readable:
            self.on_readable()

    def _expect(self, data: bytes, delay: float) -> None:
        world = self.network.fabric.world
        self._used += len(data)
        if self._broken or self._closed:
            return
        due = max(world.now() + delay, self._coming[-1][0] if self._coming else 0)
        self._coming.append((due, data))
        if due > world.now():
            world.at(due, self.deliver)
        else:
            self.deliver()


class SimListener(Listener):
    def __init__(self, network: SimNetwork, address: Address) -> None:
        self.network = network
        self.address = address
        self.backlog: deque[End] = deque()
        self.changed = Notifier()

    async def accept(self) -> Connection:
        await trio.lowlevel.checkpoint()
        while not self.backlog:
            await self.changed.wait()
        return self.backlog.popleft()

    def close(self) -> None:
        if self.network.listeners.pop(self, False):
            del self.network.fabric.listeners[_key(self.address)]
        while self.backlog:
            self.backlog.popleft().close()


class _SimSelector(Selector):
    def __init__(self, can_poll: bool) -> None:
        self.can_poll = can_poll
        self._callbacks: dict[End, Callable[[], object]] = {}
        self._ready: dict[End, None] = {}
        self._changed = Notifier()

    def register(self, connection: Connection, on_readable: Callable[[], object]) -> None:
        end = cast(End, connection)
        self._callbacks[end] = on_readable
        end.on_readable = lambda: self._mark(end)
        self._mark(end)

    def unregister(self, connection: Connection) -> None:
        del self._callbacks[cast(End, connection)]

    def dispatch(self) -> bool:
        ready, self._ready = self._ready, {}
        for end in ready:
            if end.is_readable and (callback := self._callbacks.get(end)):
                callback()
                self._mark(end)
        return bool(ready)

    async def wait(self) -> None:
        await (trio.lowlevel.checkpoint() if self._ready else self._changed.wait())

    def close(self) -> None:
        pass

    def _mark(self, end: End) -> None:
        if end.is_readable and end in self._callbacks:
            self._ready[end] = None
            self._changed.notify()


class SimNetwork(Network):
    """One process's view. Once it is dead, nothing that it does has any effect."""

    def __init__(self, fabric: Fabric, host: str, process: str) -> None:
        self.fabric = fabric
        self._process = process
        self.host = host
        self.ends: dict[End, None] = {}
        self.listeners: dict[SimListener, bool] = {}
        self.latency = 0.0
        self.splits_reads = False
        self._dead = False
        self._paused_until = 0.0

    @property
    def is_frozen(self) -> bool:
        return self._dead or self._paused_until > self.fabric.world.now()

    def strike(self, kind: str) -> Fault | None:
        return self.fabric.world.faults.strike(kind, self._process)

    def pause(self, seconds: float) -> None:
        world = self.fabric.world
        self._paused_until = max(self._paused_until, world.now() + seconds)
        world.at(world.now() + seconds, self.fabric.resume)

    def die(self) -> None:
        self._dead = True
        for listener in list(self.listeners):
            listener.close()
        for end in list(self.ends):
            end.close()

    async def resolve(self, address: TcpAddress) -> Sequence[TcpAddress]:
        await trio.lowlevel.checkpoint()
        return [TcpAddress("127.0.0.1", address.port)]

    async def connect(self, address: Address) -> Connection:
        await trio.lowlevel.checkpoint()
        while True:
            listener = self.fabric.listeners.get(_key(address))
            if not self.is_frozen and not (listener and self.fabric.is_cut(self, listener.network)):
                break
            await self.fabric.healed.wait()
        if listener is None:
            raise _error(errno.ECONNREFUSED)
        ours, theirs = End(self), End(listener.network)
        ours.other, theirs.other = theirs, ours
        listener.backlog.append(theirs)
        listener.changed.notify()
        return ours

    def listen(self, address: Address) -> Listener:
        if isinstance(address, TcpAddress) and not address.port:
            address = TcpAddress(address.host, next(self.fabric.ports))
        if _key(address) in self.fabric.listeners:
            raise _error(errno.EADDRINUSE)
        listener = SimListener(self, address)
        if not self._dead:
            self.listeners[listener] = True
            self.fabric.listeners[_key(address)] = listener
        return listener

    def selector(self) -> Selector:
        return _SimSelector(can_poll=self.fabric.world.chance(0.5))


def _key(address: Address) -> Address | int:
    return address.port if isinstance(address, TcpAddress) else address
