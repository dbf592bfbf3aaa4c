"""Python's own bytes, and NumPy's arrays."""

import operator
import sys
from collections.abc import Sequence
from typing import Any

from meshcore._memory.kinds import Dress, HostKind, Shape
from meshcore._memory.regions import Region


class _Bytes(HostKind):
    """Only loans treat these as arrays."""

    def accepts(self, value: object) -> bool:
        return type(value) in (bytes, bytearray)

    def undress(self, value: Any) -> tuple[Any, Dress]:
        return memoryview(value), type(value)

    def dtype(self, array: Any) -> str:
        return "uint8"

    def is_writable(self, value: Any) -> bool:
        return isinstance(value, bytearray)

    def protect(self, array: Any) -> Any:
        return array  # dressing it makes a copy

    def address(self, array: Any) -> int:
        return Region.of(array).address

    def view(self, memory: memoryview, *_: Any, **__: Any) -> Any:
        return memory

    def assign(self, to: Any, source: Any) -> None:
        to[:] = source


class _NumPy(HostKind):
    def accepts(self, value: object) -> bool:
        ndarray: Any = getattr(sys.modules.get("numpy"), "ndarray", ())
        if not isinstance(value, ndarray) or value.dtype.hasobject:
            return False
        cls = type(value)  # a subclass that pickles itself has more to it than its items
        return cls is ndarray or all(
            getattr(cls, name) is getattr(ndarray, name)
            for name in ("__reduce__", "__reduce_ex__", "__setstate__")
        )

    def undress(self, value: Any) -> tuple[Any, Dress]:
        ndarray = sys.modules["numpy"].ndarray
        if type(value) is ndarray:
            return value, None
        return value.view(ndarray), operator.methodcaller("view", type(value))

    def is_writable(self, value: Any) -> bool:
        return bool(value.flags.writeable)

    def protect(self, array: Any) -> Any:
        view = array.view()
        view.flags.writeable = False
        return view

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def view(
        self,
        memory: memoryview,
        dtype: Any,
        shape: Shape,
        start: int = 0,
        strides: Sequence[int] | None = None,
    ) -> Any:
        import numpy

        return numpy.ndarray(shape, dtype, memory, start, strides)


BYTES = _Bytes(f"{__name__}:BYTES")
NUMPY = _NumPy(f"{__name__}:NUMPY")
