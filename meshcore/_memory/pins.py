"""For memory that something may still touch when there is nobody left to hear that it is done."""

import contextlib

from meshcore._native.exits import watch_exit

_pinned: list[object] = []


def pin(memory: object) -> None:
    """Keep it for the life of this process: G11 outranks G1."""
    _pinned.append(memory)


async def keep_until_exit(pid: int, memory: object) -> None:
    """If this is cancelled while that process lives, the memory is pinned."""
    try:
        watch = watch_exit(pid)
    except OSError as error:
        return None if isinstance(error, ProcessLookupError) else pin(memory)
    with contextlib.closing(watch):
        try:
            await watch.wait()
        finally:
            if not watch.has_exited():
                pin(memory)
