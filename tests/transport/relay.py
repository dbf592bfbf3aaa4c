"""A relay on loopback that sees every byte, and can alter one."""

import contextlib

import anyio
from anyio.abc import SocketAttribute

UP, DOWN = "to the acceptor", "to the dialler"
_BROKEN = anyio.BrokenResourceError, anyio.ClosedResourceError, OSError


class Relay:
    def __init__(self, target):
        self.target = target
        self.address = None
        self.seen = {UP: bytearray(), DOWN: bytearray()}
        self.connections = 0
        self.pending = None

    def alter(self, way, after, mask=0x40):
        """Flip some bits of the byte that goes that way `after` bytes from now."""
        self.pending = way, len(self.seen[way]) + after, mask

    def shows(self, data):
        assert all(self.seen.values())
        return any(data in each for each in self.seen.values())

    async def serve(self, near):
        host, _, port = self.target.rpartition(":")
        self.connections += 1
        with contextlib.suppress(OSError):
            async with near, await anyio.connect_tcp(host, int(port)) as far:
                async with anyio.create_task_group() as group:
                    group.start_soon(self._pour, near, far, UP)
                    group.start_soon(self._pour, far, near, DOWN)

    async def _pour(self, source, sink, way):
        with contextlib.suppress(*_BROKEN):
            async for data in source:
                data, start = bytearray(data), len(self.seen[way])
                self.seen[way] += data
                match self.pending:
                    case (wanted, at, mask) if wanted == way and at < start + len(data):
                        data[at - start] ^= mask
                        self.pending = None
                await sink.send(data)
        with contextlib.suppress(*_BROKEN):
            await sink.send_eof()


@contextlib.asynccontextmanager
async def relay_to(target):
    relay = Relay(target)
    async with (
        await anyio.create_tcp_listener(local_host="127.0.0.1") as listener,
        anyio.create_task_group() as group,
    ):
        relay.address = f"127.0.0.1:{listener.extra(SocketAttribute.local_port)}"
        group.start_soon(listener.serve, relay.serve)
        yield relay
        group.cancel_scope.cancel()
