"""Simulated pipes. The seed decides which processes can have one, and how soon each is full."""

import errno
import os
from collections.abc import Callable
from typing import Any

import trio

from meshcore._base.loop import Notifier
from meshcore.abc import Pipe, Pipes
from meshcore.testing._network import SimNetwork
from meshcore.testing._threads import ThreadWait
from meshcore.testing._world import World

_SIZES = (64, 8 << 10, 1 << 30)  # for a few small values, for part of a large one, or for all


class _Buffer:
    def __init__(self, world: World, reader: SimNetwork, size: int) -> None:
        self.reader = reader
        self.size = size
        self.data = bytearray()
        self.changed = Notifier()
        self.thread = ThreadWait(world)


class SimPipes(Pipes):
    """One process's view. `table` has the whole machine's."""

    def __init__(self, network: SimNetwork, table: dict[int, Any]) -> None:
        self._network = network
        self._world = network.fabric.world
        self._table = table

    def create(self, size: int) -> Pipe:
        world = self._world
        if world.chance(0.2):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        name = world.random.getrandbits(62)
        self._table[name] = _Buffer(world, self._network, min(size, world.random.choice(_SIZES)))
        return _SimPipe(self._network, name, self._table[name], lambda: self._table.pop(name, None))

    def open(self, name: int) -> Pipe | None:
        if name not in self._table or self._world.chance(0.1):
            return None
        return _SimPipe(self._network, name, self._table[name], lambda: None)


class _SimPipe:
    def __init__(
        self, network: SimNetwork, name: int, buffer: _Buffer, on_close: Callable[[], object]
    ) -> None:
        self.name = name
        self._network = network
        self._world = network.fabric.world
        self._buffer = buffer
        self._on_close = on_close

    def write(self, packet: bytes) -> bool:
        buffer, ends = self._buffer, (self._network, self._buffer.reader)
        # A fault is the network's to play, so what it strikes is sent that way.
        is_struck = ends[0] is not ends[1] and any(end.is_frozen or end.latency for end in ends)
        if is_struck or len(buffer.data) + len(packet) > buffer.size:
            return False
        self._world.record(b"p", len(packet))
        buffer.data += packet
        self._world.soon(buffer.changed.notify)
        buffer.thread.wake()
        return True

    def read_into(self, room: memoryview) -> int:
        data = self._buffer.data
        room[: (size := len(data))] = data
        data.clear()
        return size

    def is_readable(self) -> bool:
        return bool(self._buffer.data)

    def block(self) -> None:
        self._buffer.thread.block_until(self.is_readable)

    async def wait(self) -> None:
        await trio.lowlevel.checkpoint()
        while not self._buffer.data:
            await self._buffer.changed.wait()

    def close(self) -> None:
        self._on_close()
