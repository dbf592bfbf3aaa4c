"""Encrypting what has to pass through somebody else's hands: srun's, Ray's, or torchrun's store.

`cryptography` is slow to import, and `Local` has no need of it.
"""

import base64
import hmac
import os
from typing import TYPE_CHECKING

from meshcore import AuthenticationError

if TYPE_CHECKING:
    from cryptography.fernet import Fernet
    from cryptography.hazmat.primitives.hpke import Suite

_ALTERED = "what the owner sent to this agent was altered on the way"


def _hpke() -> "Suite":
    from cryptography.hazmat.primitives.hpke import AEAD, KDF, KEM, Suite

    return Suite(KEM.X25519, KDF.HKDF_SHA256, AEAD.AES_256_GCM)


class Recipient:
    """A key pair for HPKE (RFC 9180), with which whoever has `public` can write to this alone."""

    def __init__(self, private: bytes | None = None) -> None:
        from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

        self.private = private or os.urandom(32)
        self._key = X25519PrivateKey.from_private_bytes(self.private)
        self.public = self._key.public_key().public_bytes_raw()

    def unseal(self, sealed: bytes) -> bytes:
        from cryptography.exceptions import InvalidTag

        try:
            return _hpke().decrypt(sealed, self._key)
        except InvalidTag:
            raise AuthenticationError(_ALTERED) from None


def seal(data: bytes, public: bytes) -> bytes:
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

    return _hpke().encrypt(data, X25519PublicKey.from_public_bytes(public))


def _fernet(key: bytes) -> "Fernet":
    from cryptography.fernet import Fernet

    return Fernet(base64.urlsafe_b64encode(hmac.digest(key, b"meshcore join", "sha256")))


def seal_line(data: bytes, key: bytes) -> bytes:
    """For whoever has the same `key`. There is no line break in it."""
    return _fernet(key).encrypt(data)


def unseal_line(line: bytes, key: bytes) -> bytes | None:
    """`None` if it was sealed with another key, or altered."""
    from cryptography.fernet import InvalidToken

    try:
        return _fernet(key).decrypt(line)
    except InvalidToken:
        return None
