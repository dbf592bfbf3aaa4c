"""The user's streams, and putting work in order with them.

Arrays are handled on the loop's thread, but may have been written from another, whose current
streams are not the loop's. And one library may write to another's array. So *the user's streams* on
a device are the current ones of every library, both here and on the thread that the loop works for.
"""

from typing import TypeAlias

from meshcore._base.errors import TransferError
from meshcore._memory.kinds import Context, GpuKind
from meshcore._memory.libraries import GPU_KINDS
from meshcore._native.cuda import Device, Stream, devices

# Those of the thread that the loop works for, as of when that last handed over.
Contexts: TypeAlias = dict[GpuKind, Context]


def current_contexts() -> Contexts:
    return {kind: context for kind in GPU_KINDS if (context := kind.current())}


def current_device(kind: GpuKind, contexts: Contexts) -> Device:
    context = contexts.get(kind) or kind.current()
    return devices()[context.ordinal if context else 0]


def user_streams(kind: GpuKind, device: Device, contexts: Contexts) -> list[Stream]:
    """The first is the one on which this thread's calls of that library are queued."""
    here = current_contexts()
    first = here[kind].streams[device.ordinal] if kind in here else 0
    rest = (each.streams[device.ordinal] for each in (*here.values(), *contexts.values()))
    return [Stream(device, handle) for handle in dict.fromkeys([first, *rest])]


def check_not_capturing(streams: list[Stream]) -> None:
    if any(stream.is_capturing() for stream in streams):
        raise TransferError(
            "a CUDA graph is being captured on the current stream, so the work on it has not been "
            "done; end the capture first"
        )


def catch_up(contexts: Contexts) -> None:
    """Put what any library does on this thread from now on behind all of the user's streams.

    It is for code that we cannot see into, such as a `__reduce__` that calls `.cpu()`. If all the
    streams are the same, as they are unless the user has made one current, it does nothing.
    """
    here = current_contexts()
    if len({each.streams for each in (*here.values(), *contexts.values())}) < 2 and (
        contexts.keys() <= here.keys()
    ):
        return
    for kind in here | contexts:
        for device in devices():
            first, *others = user_streams(kind, device, contexts)
            for other in others:
                if not (first.is_capturing() or other.is_capturing()):
                    first.wait_for(other)
