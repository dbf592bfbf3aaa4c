"""The mutual proof that opens every connection (G10), inside TLS where there is any.

    both, at once     greeting:  "meshcore" | protocol u16 | Python u8 u8 | service u8
                                 | tree 16 | nonce 32
    dialler           proof:     size u16 | HMAC 32 | who I am, and whom I want
    acceptor          proof:     size u16 | HMAC 32 | who I am        (size 0: "wrong key")

Ends whose greetings name the same process tree use that tree's key; any others use the key that
separate programs share. Each HMAC-SHA256 covers the prover's role, the channel binding, both
greetings and the claim, so a proof can be neither replayed, nor reflected, nor passed from one TLS
connection to another. The dialler goes first, so a stranger who connects gets nothing to guess the
key from. A claim is parsed only once its HMAC holds.

Whether to encrypt is never negotiated. Ends that disagree tell each other so, and hang up.
"""

import enum
import hmac
import struct
import sys
from collections.abc import Callable, Generator
from typing import Final

import msgspec

from meshcore._base.address import NodeRef
from meshcore._base.errors import AuthenticationError, ProtocolError
from meshcore._base.release import RELEASE

VERSION: Final = 2
MAX_CLAIM: Final = 4096

_MAGIC = b"meshcore"
_VERSIONS = struct.Struct("<HBBB")
_SIZE = struct.Struct("<H")
_TREE_SIZE, NONCE_SIZE, _MAC_SIZE = 16, 32, 32
_WRONG_KEY = "the peer holds a different key; give both programs the same MESHCORE_KEY or key file"
_SAME_SETTING = "Config.encrypt must be the same at both ends"


class Service(enum.IntEnum):
    NODE = 1
    STORE = 2


# All that an acceptor which encrypts says to a dialler which does not.
ENCRYPTED_ONLY: Final = _MAGIC + _VERSIONS.pack(VERSION, 0, 0, 0)


class WrongNode(ProtocolError):
    """The node that was dialled is gone, and another has its address."""


class _Claim(msgspec.Struct, array_like=True):
    me: NodeRef
    wanted: str | None = None
    release: str = RELEASE


_decode_claim = msgspec.msgpack.Decoder(_Claim).decode


class Handshake:
    """One end of a handshake. Send `take_output()` and `feed()` it until `peer` is set.

    `key_for` gives the key to use with a member of the given tree, and `binding` is what
    `Connection.secure` gave. `feed` raises only `ProtocolError` and `AuthenticationError`; what is
    left to send then tells the peer why.
    """

    def __init__(
        self,
        me: NodeRef,
        *,
        dialler: bool,
        tree: bytes,
        key_for: Callable[[bytes], bytes],
        nonce: bytes,
        binding: bytes,
        service: Service = Service.NODE,
        wanted: str | None = None,
    ) -> None:
        self.peer: NodeRef | None = None
        self.unread = b""  # once `peer` is set: the first bytes of the frames that follow
        self._claim = _Claim(me, wanted)
        self._dialler = dialler
        self._key_for = key_for
        self._binding = binding
        self._service = service
        versions = _VERSIONS.pack(VERSION, *sys.version_info[:2], service)
        self._greeting = _MAGIC + versions + tree + nonce
        self._output = self._greeting
        self._steps = self._run()
        self._needed = next(self._steps)

    def take_output(self) -> bytes:
        output, self._output = self._output, b""
        return output

    def feed(self, data: bytes) -> None:
        self.unread += data
        while self.peer is None and len(self.unread) >= self._needed:
            taken, self.unread = self.unread[: self._needed], self.unread[self._needed :]
            try:
                self._needed = self._steps.send(taken)
            except StopIteration as done:
                self.peer = done.value

    def _run(self) -> Generator[int, bytes, NodeRef]:
        """The protocol, in order. Each `yield n` reads n bytes."""
        theirs = yield from _read_greeting(self._service)
        key = self._key_for(theirs[-NONCE_SIZE - _TREE_SIZE : -NONCE_SIZE])
        greetings = self._greeting + theirs if self._dialler else theirs + self._greeting

        def sign(dialler: bool, claim: bytes) -> bytes:
            return hmac.digest(key, bytes([dialler]) + self._binding + greetings + claim, "sha256")

        ours = msgspec.msgpack.encode(self._claim)
        proof = _SIZE.pack(len(ours)) + sign(self._dialler, ours) + ours
        if self._dialler:
            self._output += proof

        (size,) = _SIZE.unpack((yield _SIZE.size))
        if size == 0:
            raise AuthenticationError(_WRONG_KEY)
        if size > MAX_CLAIM:
            raise ProtocolError(f"a proof of {size} bytes is past the limit of {MAX_CLAIM}")
        mac = yield _MAC_SIZE
        encoded = yield size
        if not hmac.compare_digest(mac, sign(not self._dialler, encoded)):
            self._output += _SIZE.pack(0)
            raise AuthenticationError(_WRONG_KEY)
        try:
            claim = _decode_claim(encoded)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"the peer's claim is malformed: {error}") from None

        if not self._dialler:
            self._output += proof
        if claim.release != self._claim.release:
            raise ProtocolError(
                f"the peer has meshcore {claim.release:.40} and this process "
                f"{self._claim.release}; install the same on both"
            )
        if claim.wanted not in (None, self._claim.me.id) or self._claim.wanted not in (
            None,
            claim.me.id,
        ):
            raise WrongNode("another node now has that address")
        return claim.me


def explain_clear(data: bytes) -> ProtocolError:
    """For a peer whose first bytes were these, where TLS was due."""
    if not data.startswith(_MAGIC):
        return ProtocolError(
            "the peer does not speak TLS, so it is not a meshcore node, nor a store or client that "
            "encrypts (to work with torch's, ours needs Config(encrypt=False) or --no-encrypt)"
        )
    version = data[len(_MAGIC) :][:2]
    if len(version) == 2 and (number := int.from_bytes(version, "little")) != VERSION:
        return _other_version(number)
    return ProtocolError(f"the peer does not encrypt its links, and we do; {_SAME_SETTING}")


def _other_version(version: int) -> ProtocolError:
    return ProtocolError(
        f"the peer speaks protocol version {version} and this process {VERSION}; "
        "install the same meshcore on both"
    )


def _read_greeting(ours: Service) -> Generator[int, bytes, bytes]:
    for expected in _MAGIC:  # a byte at a time, so that a stranger is found out at once
        if (yield 1) != bytes([expected]):
            raise ProtocolError(f"the peer is not a meshcore node, or else {_SAME_SETTING}")
    versions = yield _VERSIONS.size
    version, major, minor, service = _VERSIONS.unpack(versions)
    if version != VERSION:
        raise _other_version(version)
    if _MAGIC + versions == ENCRYPTED_ONLY:
        raise ProtocolError(f"the peer encrypts its links, and we do not; {_SAME_SETTING}")
    if service != ours:
        raise ProtocolError(
            "one end is a node, and the other a store or its client; check the port"
        )
    # Code that travels by value is bytecode.
    if service == Service.NODE and (major, minor) != sys.version_info[:2]:
        raise ProtocolError(
            f"the peer runs Python {major}.{minor} and this process "
            f"{sys.version_info.major}.{sys.version_info.minor}; use the same on both"
        )
    return _MAGIC + versions + (yield _TREE_SIZE + NONCE_SIZE)
