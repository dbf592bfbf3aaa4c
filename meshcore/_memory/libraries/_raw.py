"""GPU arrays that belong to no library we know: mapped memory, and what came by DLPack."""

import contextlib
import math
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from meshcore._memory import freeing
from meshcore._memory.consumers import Consumer
from meshcore._memory.copier import BLOCKING, Disposal
from meshcore._memory.kinds import GpuKind, Shape
from meshcore._memory.regions import Region
from meshcore._native import dlpack
from meshcore._native.cuda import devices

_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}  # DLPack's


class RawArray(msgspec.Struct, frozen=True, eq=False):
    """It is in C order, and can be cut only along its first axis."""

    region: Region
    dtype: str
    itemsize: int
    shape: Shape

    @classmethod
    def from_capsule(cls, capsule: object) -> "RawArray":
        """Raises `BufferError`, as DLPack's producers do."""
        tensor = dlpack.read(capsule)
        code, bits, lanes = tensor.dtype
        name = next((name for name in _CODES if _CODES[name] == code), None)
        if name is None or lanes != 1 or bits % 8:
            raise BufferError("its dtype is none of the usual ones")
        size, device = math.prod(tensor.shape) * bits // 8, devices()[tensor.device[1]]
        dtype = name if name == "bool" else f"{name}{bits}"
        array = cls(Region(tensor.address, size, capsule, device), dtype, bits // 8, tensor.shape)
        axes = zip(tensor.shape, tensor.strides or (), array.strides, strict=False)
        if size and any(n > 1 and theirs * bits // 8 != ours for n, theirs, ours in axes):
            raise BufferError("it is not in C order")
        return array

    @property
    def nbytes(self) -> int:
        return self.region.size

    @property
    def strides(self) -> list[int]:
        return [math.prod(self.shape[at + 1 :]) * self.itemsize for at in range(len(self.shape))]

    def __getitem__(self, index: int | slice) -> "RawArray":
        row, rest = self.strides[0], self.shape[1:]
        if isinstance(index, int):
            return RawArray(self.region.part(index * row, row), self.dtype, self.itemsize, rest)
        start, stop, _ = index.indices(self.shape[0])
        region = self.region.part(start * row, (stop - start) * row)
        return RawArray(region, self.dtype, self.itemsize, (stop - start, *rest))

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.on_gpu(RAW.ordinal(self))

    def __dlpack__(self, **options: Any) -> object:
        dtype, steps = _parse(self.dtype), tuple(each // self.itemsize for each in self.strides)
        where = self.__dlpack_device__()
        tensor = dlpack.Tensor(self.region.address, where, dtype, self.shape, steps)
        return dlpack.Offer(tensor, self).__dlpack__(**options)


def _parse(dtype: str) -> tuple[int, int, int]:
    name, bits, *_ = *re.split(r"(\d+)", dtype), "8"
    return _CODES[name], int(bits), 1


class _Raw(GpuKind):
    """It has no streams of its own, so it is taken to use the legacy default one."""

    def accepts(self, value: object) -> bool:
        return type(value) is RawArray

    def address(self, array: Any) -> int:
        return int(array.region.address)

    def is_writable(self, value: Any) -> bool:
        return False  # JAX's arrays never change

    def protect(self, array: Any) -> Any:
        return array

    def ordinal(self, array: Any) -> int:
        return int(array.region.device.ordinal)

    def current(self) -> None:
        return None

    def on_device(self, ordinal: int) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def empty_like(self, array: Any) -> Any:
        raise AssertionError("only a strided array needs that")

    def allocate(self, consumer: Consumer, outlines: Sequence[tuple[str, Shape]]) -> list[Any]:
        return [self._allocate(consumer, dtype, shape) for dtype, shape in outlines]

    def from_dlpack(self, offer: Any) -> Any:
        return RawArray.from_capsule(offer.__dlpack__())

    def _allocate(self, consumer: Consumer, dtype: str, shape: Shape) -> RawArray:
        device, itemsize = consumer.device, _parse(dtype)[1] // 8
        address = device.allocate(max(size := math.prod(shape) * itemsize, 1))
        owner = consumer.keep(Disposal(BLOCKING, lambda: freeing.free(device, address)))
        return RawArray(Region(address, size, owner, device), dtype, itemsize, shape)


RAW = _Raw(f"{__name__}:RAW")
