"""Giving GPU memory back without holding up the rest of the process.

To free an allocation or close a mapping, the driver waits for every stream on that GPU. Meanwhile
it lets no thread launch, copy or record anything. A stream may be stuck in a collective, with a
peer that has died or that waits for this process's next message (G6). So the waiting is done first,
with events, which hold up nobody.

Only `cuCtxSynchronize` would wait for streams that we have not seen, and it spoils any capture.
"""

import contextlib
import math
import time

from meshcore._base.errors import TransferError
from meshcore._native.cuda import Device, Stream

# For a GPU that gets through its work, and always has more. A peer that is closing its node waits
# only a second for its memory to be unmapped.
_PATIENCE = 0.2

# By ordinal and handle, those that the user has had current and that are never destroyed.
lasting_streams: set[tuple[int, int]] = set()
_gave_up_at: dict[Device, float] = {}


def free(device: Device, address: int) -> None:
    """Blocks."""
    _wait_until_idle(device)
    device.free(address)


def unmap(device: Device, address: int) -> None:
    """Blocks."""
    _wait_until_idle(device)
    device.close(address)


def _wait_until_idle(device: Device) -> None:
    with contextlib.suppress(TransferError):  # a GPU that has failed has nothing more to run
        if not _wait_for_queued_work(device):
            return
        # Of many blocks that go together, only the first waits out the patience.
        now = time.monotonic()
        give_up = now if now < _gave_up_at.get(device, -math.inf) + _PATIENCE else now + _PATIENCE
        while time.monotonic() < give_up:
            if not _wait_for_queued_work(device):
                return
        _gave_up_at[device] = time.monotonic()


def _wait_for_queued_work(device: Device) -> bool:
    """Whether there was any."""
    handles = [handle for ordinal, handle in lasting_streams.copy() if ordinal == device.ordinal]
    streams = [Stream(device, handle) for handle in (0, *handles)]
    events = [each.record() for each in streams if not (each.is_capturing() or each.is_idle())]
    for event in events:
        event.synchronize()
    return bool(events)
