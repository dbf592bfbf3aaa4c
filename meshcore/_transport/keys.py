"""The keys: a random one for each process tree, and one that a user's programs share."""

import contextlib
import os
import stat
from pathlib import Path

import msgspec

from meshcore._base.errors import AuthenticationError, InvalidValue
from meshcore._base.paths import absolute

_MAX_KEY_FILE = 4096


class Keyring(msgspec.Struct, frozen=True):
    tree: bytes  # public: it only tells a peer which key to use
    tree_key: bytes

    def __repr__(self) -> str:
        return "<Keyring>"

    @classmethod
    def generate(cls) -> "Keyring":
        return cls(os.urandom(16), os.urandom(32))

    def key_for(self, tree: bytes) -> bytes:
        return self.tree_key if tree == self.tree else shared_key()


def shared_key() -> bytes:
    """`MESHCORE_KEY`, or else the key file, which is made if need be. Outer blanks don't count."""
    if key := os.environb.get(b"MESHCORE_KEY", b"").strip():
        return key
    path = key_file()
    try:
        if not path.exists():
            _create(path)
        return _read(path)
    except OSError as error:
        raise AuthenticationError(
            f"cannot use the key file {path}: {error.strerror}. Set MESHCORE_KEY instead"
        ) from None


def key_file() -> Path:
    try:
        return Path(absolute(os.environ.get("XDG_CONFIG_HOME") or "~/.config"), "meshcore", "key")
    except InvalidValue as error:
        raise AuthenticationError(f"there is no key file: {error}. Set MESHCORE_KEY") from None


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Linked into place whole, so that programs which start together agree on one key.
    draft = path.with_name(f".key-{os.urandom(8).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(f"{os.urandom(32).hex()}\n")
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _read(path: Path) -> bytes:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_KEY_FILE:
        raise AuthenticationError(f"the key file {path} must be a file of at most 4 KiB")
    if status.st_mode & 0o077:
        raise AuthenticationError(f"other users can use the key file {path}; chmod it to 600")
    if key := path.read_bytes().removeprefix(b"\xef\xbb\xbf").strip():
        return key
    raise AuthenticationError(f"the key file {path} is empty; delete it to have a new one made")
