"""The connection from a pod to its owner, which carries the standard streams of `meshcore agent`.

Under TLS, the owner proves that it holds the Job's key, and then the pod does (G10). All that
follows is frames: a `Kind`, a size, and that many bytes.
"""

import enum
import hmac
import struct
from typing import Final

import anyio

from meshcore import AuthenticationError
from meshcore.abc import Connection
from meshcore.launch._handshake import proof

# Variables in a pod.
KEY: Final = "MESHCORE_POD_KEY"
POD_NAME: Final = "MESHCORE_POD_NAME"

_HEAD = struct.Struct("<BI")
_MOST = 64 << 10


class Kind(enum.IntEnum):
    STDIN = 0  # to the pod; one that is empty ends it
    STDOUT = 1
    STDERR = 2
    NAME = 3  # the pod's, which comes first
    REGISTERED = 4  # to the pod: from now on the agents judge whether the owner is there (G8)
    EXIT = 5  # the agent's code, in decimal


class Closed(OSError):
    """By the other end. No firewall does that."""


class Tunnel:
    """Its methods raise `OSError` once the connection has ended."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._received = bytearray()
        self._sending = anyio.Lock()

    async def prove(self, key: str, *, is_pod: bool) -> None:
        binding = await self._connection.secure(dialler=is_pod)
        owners, pods = proof(key, b"owner" + binding), proof(key, b"pod" + binding)
        if not is_pod:
            await self._connection.send_all(owners)
        if not hmac.compare_digest(await self._receive(len(pods)), owners if is_pod else pods):
            raise AuthenticationError("what listens there is not this Job's owner")
        if is_pod:
            await self._connection.send_all(pods)

    async def send(self, kind: int, data: bytes = b"") -> None:
        async with self._sending:
            for start in range(0, len(data) or 1, _MOST):
                piece = data[start : start + _MOST]
                await self._connection.send_all(_HEAD.pack(kind, len(piece)) + piece)

    async def receive(self) -> tuple[int, bytes]:
        kind, size = _HEAD.unpack(await self._receive(_HEAD.size))
        return kind, await self._receive(size)

    def close(self) -> None:
        self._connection.close()

    async def _receive(self, size: int) -> bytes:
        while len(self._received) < size:
            if not (more := await self._connection.receive()):
                raise Closed("the connection was closed")
            self._received += more
        data = bytes(self._received[:size])
        del self._received[:size]
        return data
