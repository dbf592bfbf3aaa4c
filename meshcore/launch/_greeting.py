"""What an owner and `meshcore agent` say to each other, on the agent's stdin and stdout.

    owner   a line of JSON: `Hello`
    agent   `REPLY`, and a line of JSON: for each address of the owner's that it reached, its own
    owner   a line of JSON: `Go`; then the boot, which holds the key; then the code
    agent   what any agent says

After that the owner says nothing, and the end of stdin is the end of the job.
"""

import sys
from typing import Final

import msgspec

from meshcore._lowlevel import TcpAddress
from meshcore._lowlevel.hosting import RELEASE

REPLY: Final = b"meshcore agent reaches "
VERSIONS: Final = f"meshcore {RELEASE} on Python {sys.version_info.major}.{sys.version_info.minor}"


class Versioned(msgspec.Struct):
    """The part of `Hello` that every release can read."""

    versions: str


class Hello(Versioned):
    addresses: list[TcpAddress]  # each answers with the token
    token: str
    interface: str | None
    patience: float


class Go(msgspec.Struct):
    name: str
    ip: str
    backend: str
    path: list[bytes]  # those of the owner's entries that are not Python's own
    cwd: bytes
    boot_size: int
    code_size: int
    keeps_key: bool  # otherwise it makes one for its host, and uses the shared key between hosts


def line(message: object) -> bytes:
    return msgspec.json.encode(message) + b"\n"
