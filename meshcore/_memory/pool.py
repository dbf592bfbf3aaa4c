"""Memory that is used again and again, since touching a page for the first time is what is slow."""

import contextlib
import functools
import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import NoReturn, TypeAlias

import anyio
import msgspec

from meshcore._base.errors import TransferError
from meshcore._memory.consumers import all_are_released
from meshcore._memory.copier import Copier
from meshcore._memory.ipc import Export, allocate
from meshcore._memory.mappings import Mapping, Segment
from meshcore._memory.regions import Finalizer, Region
from meshcore._native.cuda import Device

Block: TypeAlias = Mapping | Export

MAX_SEGMENTS = 128  # each takes a descriptor
MAX_IDLE = 256  # blocks
IDLE_SECONDS = 60.0
# No library can use the GPU memory that is idle here. So past a little on each GPU, it is kept only
# from one send of a burst to the next, and only while several times as much is free.
GPU_IDLE_BYTES, GPU_BURST_SECONDS, _GPU_HEADROOM = 32 << 20, 1.0, 4
# Under a control group's limit, idle memory could get this process or its neighbour killed. So it
# is at most this share of what would be left without it, going by a look that is never older.
_SHARE_OF_LEFT, _LOOK_SECONDS = 0.25, 0.25
_RECLAIM_SECONDS = 10.0  # whatever holds the memory may be waiting for the message that needs it
_SMALLEST = 64 << 10


class BlockRef(msgspec.Struct, frozen=True, eq=False):
    """The use of a block, which goes back to the pool with the last reference to `region`."""

    block: Block
    region: Region


class Pool:
    """Nothing here waits for memory to come back."""

    def __init__(
        self,
        copier: Copier,
        max_idle_bytes: int,
        call_soon: Callable[[Callable[[], object]], None],
        memory_left: Callable[[], float] = lambda: math.inf,
    ) -> None:
        self.on_drop: Callable[[Block], object] = lambda block: None
        self.make_room: Callable[[], object] = lambda: None  # asked to let go of some segment
        self._copier = copier
        self._max_idle_bytes = max_idle_bytes
        self._call_soon = call_soon
        self._memory_left = memory_left
        self._left, self._next_look = math.inf, -math.inf
        self._idle: dict[Block, float] = {}  # and until when, oldest first
        # Or a collection that found a `BlockRef` in a cycle would finalize its block as well (G11).
        self._held: set[Block] = set()
        self._returned: deque[Block] = deque()
        self._segments: weakref.WeakSet[Segment] = weakref.WeakSet()
        self._spoiled: weakref.WeakSet[Block] = weakref.WeakSet()
        self._closed = False
        self._expiry: anyio.CancelScope | None = None
        self._unfreed: set[object] = set()  # a token for each block on a GPU
        self._tokens: weakref.WeakKeyDictionary[Block, object] = weakref.WeakKeyDictionary()

    def private(self, size: int) -> BlockRef:
        try:
            block = self._reuse(Mapping, size) or Mapping(self._copier, _round_up(size))
        except OSError as error:
            raise TransferError(f"no memory for {size} bytes: {error.strerror}") from None
        return self._block_ref(block, size)

    def shared(self, size: int) -> BlockRef:
        """A segment, or private memory if no more segments can be had."""
        block = self._reuse(Segment, size)
        if block is None and self._has_room_for_a_segment():
            with contextlib.suppress(OSError):
                self._segments.add(block := Segment(self._copier, _round_up(size)))
        return self._block_ref(block, size) if block else self.private(size)

    async def on_device(self, device: Device, size: int) -> BlockRef | None:
        """`None` if the GPU is full."""
        make = functools.partial(self._allocate, device, size)
        try:
            block = self._reuse(Export, size, device) or await self._copier.run_blocking(make)
        except TransferError:
            self._drop_idle_gpu_memory()
            return None
        return self._block_ref(block, size)

    def on_device_now(self, device: Device, size: int) -> BlockRef | None:
        """The same with no checkpoint, so the loop waits if there is no block to reuse."""
        try:
            block = self._reuse(Export, size, device)
            return self._block_ref(block or self._allocate(device, size), size)
        except TransferError:
            self._drop_idle_gpu_memory()
            return None

    async def reclaim(self) -> None:
        """See `Copier.reclaim`. That includes what has been dropped, and has yet to be freed."""
        self._drop_idle_gpu_memory()
        going = self._unfreed - {self._tokens.get(block) for block in self._held}
        with anyio.move_on_after(_RECLAIM_SECONDS):
            await self._copier.poll(lambda: going.isdisjoint(self._unfreed.copy()))
            await self._copier.poll(all_are_released)

    def spoil(self, block: Block) -> None:
        """Never use it again: some process may go on reading it, and we will not hear (G11)."""
        self._spoiled.add(block)

    async def expire(self) -> NoReturn:
        while True:
            with anyio.CancelScope() as self._expiry:
                self._take_back()  # which sets the deadline
                await anyio.sleep_forever()

    def drop_idle(self) -> None:
        self._max_idle_bytes = 0
        self._take_back()

    def close(self) -> None:
        self._closed = True
        self._idle.clear()
        self._returned.clear()
        self._held.clear()
        for segment in list(self._segments):
            segment.seal()

    def _reuse(self, kind: type[Block], size: int, device: Device | None = None) -> Block | None:
        if self._returned:
            self._take_back()
        most = max(2 * size, _SMALLEST)
        for block in reversed(self._idle):
            if type(block) is kind and block.device is device and size <= block.size <= most:
                del self._idle[block]
                return block
        return None

    def _allocate(self, device: Device, size: int) -> Export:
        on_freed = functools.partial(self._unfreed.discard, token := object())
        block = allocate(self._copier, device, _round_up(size), on_freed)
        self._tokens[block] = token
        self._unfreed.add(token)
        return block

    def _drop_idle_gpu_memory(self) -> None:
        self._take_back()
        for block in [block for block in self._idle if block.device]:
            del self._idle[block]
            self._drop(block)

    def _has_room_for_a_segment(self) -> bool:
        if len(self._segments) >= MAX_SEGMENTS:
            if idle := next((each for each in self._idle if isinstance(each, Segment)), None):
                del self._idle[idle]
                self._drop(idle)
            else:
                self.make_room()
                self._take_back()
        return len(self._segments) < MAX_SEGMENTS

    def _block_ref(self, block: Block, size: int) -> BlockRef:
        if not self._closed:
            self._held.add(block)
        finalizer = Finalizer(functools.partial(self._give_back, block))
        written = block.written if isinstance(block, Export) else None
        return BlockRef(block, Region(block.address, size, finalizer, block.device, written))

    def _give_back(self, block: Block) -> None:
        if not self._closed:
            self._returned.append(block)
            self._call_soon(self._take_back)

    def _take_back(self) -> None:
        now = anyio.current_time()
        while self._returned:
            self._held.remove(block := self._returned.popleft())
            if seconds := self._how_long_to_keep(block, now):
                self._idle[block] = now + seconds
            else:
                self._drop(block)
        total, soonest = sum(block.size for block in self._idle), math.inf
        for block, until in list(self._idle.items()):
            if until <= now or total > self._max_idle_bytes or len(self._idle) > MAX_IDLE:
                total -= block.size
                del self._idle[block]
                self._drop(block)
            elif until < soonest:
                soonest = until
        soonest = min(soonest, self._leave_room(now))
        if self._expiry is not None and soonest < self._expiry.deadline:
            self._expiry.deadline = soonest

    def _leave_room(self, now: float) -> float:
        """Drop what a control group cannot spare. It gives when to look again."""
        if self._idle and now >= self._next_look:
            self._left = self._memory_left() + sum(it.size for it in self._idle if not it.device)
            self._next_look = now + _LOOK_SECONDS if self._left < math.inf else math.inf
        if self._left == math.inf:
            return math.inf
        blocks = [block for block in self._idle if not block.device]
        total = sum(block.size for block in blocks)
        for block in sorted(blocks, key=lambda it: -it.size):
            if total > self._left * _SHARE_OF_LEFT:
                total -= block.size
                del self._idle[block]
                self._drop(block)
        return self._next_look if total else math.inf

    def _how_long_to_keep(self, block: Block, now: float) -> float:
        if block in self._spoiled or block.size > self._max_idle_bytes:
            return 0
        if (device := block.device) is None:
            return IDLE_SECONDS
        idle = [each for each in self._idle if each.device is device]
        lasting = [each for each in idle if self._idle[each] > now + GPU_BURST_SECONDS]
        if sum(each.size for each in [block, *lasting]) <= GPU_IDLE_BYTES:
            return IDLE_SECONDS
        with contextlib.suppress(TransferError):
            if device.free_bytes() >= _GPU_HEADROOM * sum(each.size for each in [block, *idle]):
                return GPU_BURST_SECONDS
        return 0

    def _drop(self, block: Block) -> None:
        if isinstance(block, Segment):
            self._segments.discard(block)
            block.seal()
        self.on_drop(block)


def _round_up(size: int) -> int:
    """To one of four sizes in each doubling."""
    step = 1 << max(size.bit_length() - 3, 0)
    return max(-(-size // step) * step, _SMALLEST)
