"""What meshcore needs to know of a library's arrays."""

import functools
import pkgutil
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import msgspec

from meshcore._memory.consumers import Consumer

Dress: TypeAlias = Callable[[Any], Any] | None
Shape: TypeAlias = tuple[int, ...]


class Kind:
    """Its arrays have `shape`, `itemsize` and `nbytes`, and can be sliced and assigned to.

    It is no `ABC`, for which `isinstance` is slow: that is asked several times for each array.
    """

    def __init__(self, name: str) -> None:
        self.name = name  # "module:variable", by which another process finds it

    def __reduce__(self) -> tuple[Any, ...]:
        return find_kind, (self.name,)

    @abstractmethod
    def accepts(self, value: object) -> bool: ...

    @abstractmethod
    def address(self, array: Any) -> int:
        """Of its first item."""

    def undress(self, value: Any) -> tuple[Any, Dress]:
        """The plain array in `value`, and what makes another such array the same sort of thing."""
        return value, None

    def attributes(self, value: Any) -> dict[str, object] | None:
        """Those that the user has set on it, if its library's own pickling keeps them."""
        return None

    def dtype(self, array: Any) -> Any:
        """Its `str` is the name that NumPy would give it."""
        return array.dtype

    def strides(self, array: Any) -> Sequence[int]:
        """In bytes."""
        return array.strides  # type: ignore[no-any-return]

    def permute(self, array: Any, axes: Sequence[int]) -> Any:
        return array if list(axes) == sorted(axes) else array.transpose(axes)

    def assign(self, to: Any, source: Any) -> None:
        to[...] = source

    def is_writable(self, value: Any) -> bool:
        return True

    def identity(self, array: Any) -> Hashable:
        """Equal for arrays that should arrive sharing their memory, or `None`."""
        return None

    def protect(self, array: Any) -> Any:
        """A view for someone who must not write to it."""
        return array[...]

    def note_write(self, value: Any) -> None:
        """Tell its library that its memory is written to behind that library's back."""
        return

    def was_written(self, view: Any) -> bool:
        """For libraries in which `protect` can only find out afterwards."""
        return False

    def extent(self, array: Any) -> range:
        """The addresses from its lowest byte to its highest. It must not be empty."""
        reaches = [(n - 1) * step for n, step in zip(array.shape, self.strides(array), strict=True)]
        start = self.address(array) + sum(reach for reach in reaches if reach < 0)
        return range(start, start + sum(map(abs, reaches)) + array.itemsize)

    def is_dense(self, array: Any) -> bool:
        """Whether it is in C order, with no gaps."""
        step = array.itemsize
        for length, stride in zip(array.shape[::-1], self.strides(array)[::-1], strict=True):
            if length > 1 and stride != step:
                return False
            step *= length
        return True


class HostKind(Kind):
    @abstractmethod
    def view(
        self,
        memory: memoryview,
        dtype: Any,
        shape: Shape,
        start: int = 0,
        strides: Sequence[int] | None = None,
    ) -> Any: ...


class Context(msgspec.Struct, frozen=True):
    """What is current for one library on one thread."""

    ordinal: int
    streams: tuple[int, ...]  # a handle for each device
    owner: object = None  # which keeps them from being destroyed


class GpuKind(Kind):
    """Its arrays speak DLPack. The library's own work on them is queued on its current stream."""

    @abstractmethod
    def ordinal(self, array: Any) -> int: ...

    @abstractmethod
    def current(self) -> Context | None:
        """This thread's, or `None` if the library has not begun to use CUDA."""

    @abstractmethod
    def on_device(self, ordinal: int) -> AbstractContextManager[object]:
        """Make it the current one."""

    @abstractmethod
    def empty_like(self, array: Any) -> Any:
        """In C order, on the current device and for use on the current stream."""

    @abstractmethod
    def allocate(self, consumer: Consumer, outlines: Sequence[tuple[str, Shape]]) -> list[Any]:
        """An array of each dtype and shape, as consumers.py says. Its device is current."""

    @abstractmethod
    def from_dlpack(self, offer: Any) -> Any: ...


@functools.cache
def find_kind(name: str) -> Any:
    return pkgutil.resolve_name(name)
