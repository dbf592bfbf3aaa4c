"""CuPy's arrays of numbers."""

import contextlib
import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

from meshcore._memory.consumers import Consumer
from meshcore._memory.kinds import Context, GpuKind, Shape
from meshcore._native.cuda import devices

# This handle means another stream on each thread. The legacy default one is ordered with them all.
_PER_THREAD = 2


class _CuPy(GpuKind):
    def accepts(self, value: object) -> bool:
        return type(value) is getattr(sys.modules.get("cupy"), "ndarray", None) and (
            value.dtype.kind in "biufc"  # type: ignore[attr-defined]
        )

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def dtype(self, array: Any) -> str:
        return str(array.dtype)

    def ordinal(self, array: Any) -> int:
        return int(array.device.id)

    def current(self) -> Context | None:
        if (cupy := sys.modules.get("cupy")) is None:
            return None
        try:
            if not cupy.cuda.driver.ctxGetCurrent():  # or the rest would begin CUDA
                return None
        except (AttributeError, RuntimeError):  # half imported, or there is no driver
            return None
        cuda = cupy.cuda
        streams = [cuda.get_current_stream(at) for at in range(cuda.runtime.getDeviceCount())]
        handles = tuple(0 if each.ptr <= _PER_THREAD else each.ptr for each in streams)
        return Context(cuda.runtime.getDevice(), handles, streams)

    def on_device(self, ordinal: int) -> contextlib.AbstractContextManager[object]:
        # By the driver, since CuPy's way back to device 0 would make a context there.
        return devices()[ordinal].current()

    def empty_like(self, array: Any) -> Any:
        return sys.modules["cupy"].empty(array.shape, array.dtype)

    def allocate(self, consumer: Consumer, outlines: Sequence[tuple[str, Shape]]) -> list[Any]:
        import cupy

        ordinal, arrays = consumer.device.ordinal, []
        before, stream = cupy.cuda.get_current_stream(), _idle_stream(ordinal)
        stream.use()  # leaving a `with` would forget a stream that the user has set in this way
        try:
            for dtype, shape in outlines:
                size = max(math.prod(shape) * cupy.dtype(dtype).itemsize, 1)
                memory = cupy.cuda.alloc(size)
                kept = cupy.cuda.UnownedMemory(memory.ptr, size, consumer.keep(memory), ordinal)
                arrays.append(cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(kept, 0)))
            stream.synchronize()  # in case its allocator is the stream-ordered one
        finally:
            before.use()
        return arrays

    def from_dlpack(self, offer: Any) -> Any:
        import cupy

        return cupy.from_dlpack(offer)


@functools.cache
def _idle_stream(ordinal: int) -> Any:
    """CuPy's pool keeps each stream's memory apart."""
    return sys.modules["cupy"].cuda.Stream(non_blocking=True)


CUPY = _CuPy(f"{__name__}:CUPY")
