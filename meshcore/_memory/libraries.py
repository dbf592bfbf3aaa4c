"""NumPy, torch and CuPy. None is imported until the user has, or one of its arrays arrives."""

import contextlib
import functools
import operator
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from meshcore._memory.kinds import Dress, GpuKind, HostKind, Kind, Shape
from meshcore._memory.regions import Region
from meshcore._native.cuda import devices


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


class _Torch(Kind):
    _DEVICE: str

    def accepts(self, value: Any) -> bool:
        torch: Any = sys.modules.get("torch")
        return (
            torch is not None
            and type(value).__module__ in ("torch", "torch.nn.parameter")
            and type(value) in (torch.Tensor, torch.nn.Parameter)
            and (value.is_cpu if self._DEVICE == "cpu" else value.is_cuda)
            and value.layout is torch.strided
            and not (value.is_quantized or value.is_nested)
            and (self._DEVICE == "cpu" or torch.version.hip is None)
        )

    def undress(self, value: Any) -> tuple[Any, Dress]:
        torch, array = sys.modules["torch"], value.detach().resolve_conj().resolve_neg()
        if type(value) is not torch.Tensor:
            return array, functools.partial(torch.nn.Parameter, requires_grad=value.requires_grad)
        return array, operator.methodcaller("requires_grad_") if value.requires_grad else None

    def attributes(self, value: Any) -> dict[str, object] | None:
        return vars(value) or None

    def dtype(self, array: Any) -> str:
        return str(array.dtype).removeprefix("torch.")

    def strides(self, array: Any) -> Sequence[int]:
        return [stride * array.itemsize for stride in array.stride()]

    def permute(self, array: Any, axes: Sequence[int]) -> Any:
        return array.permute(axes).data  # which is no view, as far as autograd knows

    def assign(self, to: Any, source: Any) -> None:
        with sys.modules["torch"].inference_mode(to.is_inference()):
            to.copy_(source)

    def is_writable(self, value: Any) -> bool:
        is_expanded = any(
            n > 1 and not step for n, step in zip(value.shape, value.stride(), strict=True)
        )
        return not (value.is_conj() or value.is_neg() or is_expanded)

    def identity(self, array: Any) -> Hashable:
        """Tied weights have the same."""
        return array.data_ptr(), array.shape, array.stride(), array.dtype, array.device

    def protect(self, array: Any) -> Any:
        return array.data  # which counts its own writes

    def note_write(self, value: Any) -> None:
        if not value.is_inference():  # or `backward` would use the new items, and say nothing
            sys.modules["torch"].autograd.graph.increment_version(value)

    def was_written(self, view: Any) -> bool:
        return not view.is_inference() and bool(view._version)


class _TorchOnHost(_Torch, HostKind):
    _DEVICE = "cpu"

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def view(
        self,
        memory: memoryview,
        dtype: Any,
        shape: Shape,
        start: int = 0,
        strides: Sequence[int] | None = None,
    ) -> Any:
        import torch

        dtype = getattr(torch, dtype)
        if 0 in shape:
            return torch.empty(shape, dtype=dtype, device="cpu")
        count = (len(memory) - start) // dtype.itemsize
        flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=start)
        if strides is None:
            return flat.view(shape).data
        return flat.as_strided(shape, [stride // dtype.itemsize for stride in strides]).data

    def assign(self, to: Any, source: Any) -> None:
        if to.is_contiguous() and source.is_contiguous():  # torch would wake its thread pool
            into, out = (Region(each.data_ptr(), to.nbytes, each) for each in (to, source))
            into.view()[:] = out.view()
        else:
            super().assign(to, source)


class _TorchOnGpu(_Torch, GpuKind):
    _DEVICE = "cuda"

    def ordinal(self, array: Any) -> int:
        return int(array.device.index)

    def current(self) -> tuple[int, Any] | None:
        cuda = sys.modules.get("torch.cuda")
        if not getattr(cuda, "_initialized", False):
            return None
        stream = sys.modules["torch"].cuda.current_stream()
        return stream.device.index, stream

    @contextlib.contextmanager
    def using(self, ordinal: int | None, stream: Any = None) -> Iterator[None]:
        import torch

        with torch.cuda.device(-1 if ordinal is None else ordinal), torch.cuda.stream(stream):
            yield

    def stream_handle(self) -> int:
        return int(sys.modules["torch"].cuda.current_stream().cuda_stream)

    def empty(self, dtype: str, shape: Shape) -> Any:
        import torch

        return torch.empty(shape, dtype=getattr(torch, dtype), device="cuda")

    def from_dlpack(self, offer: Any) -> Any:
        import torch

        return torch.from_dlpack(offer)


class _CuPy(GpuKind):
    def accepts(self, value: object) -> bool:
        return type(value) is getattr(sys.modules.get("cupy"), "ndarray", None) and (
            value.dtype.kind in "biufc"  # type: ignore[attr-defined]
        )

    def dtype(self, array: Any) -> str:
        return str(array.dtype)

    def ordinal(self, array: Any) -> int:
        return int(array.device.id)

    def current(self) -> tuple[int, Any] | None:
        cupy = sys.modules.get("cupy")
        with contextlib.suppress(AttributeError, RuntimeError):  # half imported, or CUDA not begun
            if cupy is not None and cupy.cuda.driver.ctxGetCurrent():  # or this would begin it
                return cupy.cuda.Device().id, cupy.cuda.get_current_stream()
        return None

    @contextlib.contextmanager
    def using(self, ordinal: int | None, stream: Any = None) -> Iterator[None]:

        # By the driver, since CuPy's way back to device 0 would make a context there.
        device = contextlib.nullcontext() if ordinal is None else devices()[ordinal].current()
        with device, contextlib.nullcontext() if stream is None else stream:
            yield

    def stream_handle(self) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream().ptr)

    def empty(self, dtype: str, shape: Shape) -> Any:
        import cupy

        return cupy.empty(shape, dtype)

    def from_dlpack(self, offer: object) -> Any:
        import cupy

        return cupy.from_dlpack(offer)


BYTES = _Bytes(f"{__name__}:BYTES")
NUMPY = _NumPy(f"{__name__}:NUMPY")
TORCH = _TorchOnHost(f"{__name__}:TORCH")
TORCH_CUDA = _TorchOnGpu(f"{__name__}:TORCH_CUDA")
CUPY = _CuPy(f"{__name__}:CUPY")

GPU_KINDS: list[GpuKind] = [TORCH_CUDA, CUPY]


def kind_of(value: object) -> Kind | None:
    for kind in (NUMPY, TORCH, *GPU_KINDS, BYTES):
        if kind.accepts(value):
            return kind
    return None
