"""For memory that something may still touch when there is nobody left to hear that it is done."""

import os
import select

import anyio

from meshcore._native.linux import pidfd_open

_pinned: list[object] = []


def pin(memory: object) -> None:
    """Keep it for the life of this process: G11 outranks G1."""
    _pinned.append(memory)


async def keep_until_exit(pid: int, memory: object) -> None:
    """If this is cancelled while that process lives, the memory is pinned."""
    try:
        pidfd = pidfd_open(pid)
    except OSError as error:
        return None if isinstance(error, ProcessLookupError) else pin(memory)
    try:
        await anyio.wait_readable(pidfd)
    finally:
        poll = select.poll()
        poll.register(pidfd, select.POLLIN)
        if not poll.poll(0):
            pin(memory)
        os.close(pidfd)
