"""What an owner and `meshcore agent` say to each other, on the agent's stdin and stdout.

    owner   a line of JSON: `Hello`
    agent   `REPLY`, and a line of JSON: `Reply`
    owner   size u32, and `Go`, which holds the job's key, sealed for that agent; then the code
    agent   what any agent says

After that the owner says nothing, and the end of stdin is the end of the job. The seals are there
because srun and Ray carry stdin over the network in clear.
"""

import hmac
import struct
import sys
from typing import Final

import msgspec

from meshcore._base.address import TcpAddress
from meshcore._base.release import RELEASE
from meshcore._protocol.handshake import VERSION as PROTOCOL

REPLY: Final = b"meshcore agent reaches "
SIZE: Final = struct.Struct("<I")
VERSIONS: Final = (
    f"meshcore {RELEASE} on Python {sys.version_info.major}.{sys.version_info.minor} "
    f"(protocol {PROTOCOL})"
)


class Versioned(msgspec.Struct):
    """The part of `Hello` that every release can read."""

    versions: str


class Hello(Versioned):
    addresses: list[TcpAddress]  # each answers with `proof`, under TLS
    token: str
    interface: str | None
    patience: float
    backend: str


class Reply(msgspec.Struct):
    reached: dict[str, str]  # for each address of the owner's that it reached, its own
    public_key: bytes


class Go(msgspec.Struct):
    name: str
    ip: str
    path: list[bytes]  # those of the owner's entries that are not Python's own
    cwd: bytes
    boot: bytes
    env: dict[bytes, bytes]
    code_size: int
    code_key: bytes  # the code is sealed once, for all hosts
    keeps_key: bool  # otherwise it makes one for its host, and uses the shared key between hosts


def proof(token: str, binding: bytes) -> bytes:
    """It shows that the owner is at the other end, and not a bridge with the same address."""
    return hmac.digest(token.encode(), binding, "sha256")


def line(message: object) -> bytes:
    return msgspec.json.encode(message) + b"\n"
