"""Turning a `key=` into bytes that are the same for equal keys, in every process."""

import enum
import numbers
import pathlib
import uuid

from meshcore._base.errors import InvalidType


def encode_key(key: object) -> bytes:
    if isinstance(key, str):
        return b"s" + key.encode(errors="surrogatepass")
    if isinstance(key, bytes):
        return b"b" + key
    if isinstance(key, numbers.Number | uuid.UUID) and key == key:
        return b"n%d" % hash(key)  # which, unlike a string's, has no salt
    if isinstance(key, tuple):
        return b"t" + b"".join(b"%d:%b" % (len(part), part) for part in map(encode_key, key))
    if isinstance(key, pathlib.PurePath):
        return encode_key(str(key))
    if isinstance(key, enum.Enum):
        return encode_key(key.name)
    if key is None:  # within a tuple
        return b""
    raise InvalidType(
        f"a key is a string, bytes, a number, a UUID, a path, an enum or a tuple of those, "
        f"not {key!r:.200}"
    )
