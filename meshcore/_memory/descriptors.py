"""Opening what another process on this host has open, which asks nothing of that process (G8)."""

import contextlib
import os
import struct

_PLACE = struct.Struct("<II")


def place_of(fd: int) -> bytes:
    """A pid and a descriptor; packed, so that a simulation's traffic repeats exactly."""
    return _PLACE.pack(os.getpid(), fd)


def open_theirs(place: bytes, link: str, flags: int) -> int | None:
    """`None` if it has gone, or is another user's or container's, or we are at a limit.

    `link` is what /proc calls it. That pid may be a stranger's, so look before really opening.
    """
    with contextlib.suppress(OSError):
        found = os.open("/proc/{}/fd/{}".format(*_PLACE.unpack(place)), os.O_PATH)
        try:
            if os.readlink(f"/proc/self/fd/{found}") == link:
                return os.open(f"/proc/self/fd/{found}", flags)
        finally:
            os.close(found)
    return None
