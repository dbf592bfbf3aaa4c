"""torch's dense tensors and parameters."""

import contextlib
import functools
import operator
import sys
from collections.abc import Hashable, Sequence
from typing import Any

from meshcore._memory.consumers import Consumer
from meshcore._memory.freeing import lasting_streams
from meshcore._memory.kinds import Context, Dress, GpuKind, HostKind, Kind, Shape
from meshcore._memory.regions import Region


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

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def undress(self, value: Any) -> tuple[Any, Dress]:
        torch, array = sys.modules["torch"], value.detach()
        if array.is_conj() or array.is_neg():
            array = array.resolve_conj().resolve_neg()
        if type(value) is not torch.Tensor:
            return array, functools.partial(torch.nn.Parameter, requires_grad=value.requires_grad)
        return array, operator.methodcaller("requires_grad_") if value.requires_grad else None

    def attributes(self, value: Any) -> dict[str, object] | None:
        return vars(value) or None

    def dtype(self, array: Any) -> str:
        return str(array.dtype).removeprefix("torch.")

    def strides(self, array: Any) -> Sequence[int]:
        return [stride * array.itemsize for stride in array.stride()]

    def is_dense(self, array: Any) -> bool:
        return bool(array.is_contiguous())

    def permute(self, array: Any, axes: Sequence[int]) -> Any:
        return array.permute(axes).data  # which is no view, as far as autograd knows

    def assign(self, to: Any, source: Any) -> None:
        with sys.modules["torch"].inference_mode(to.is_inference()):
            to.copy_(source)

    def is_writable(self, value: Any) -> bool:
        is_expanded = not value.is_contiguous() and any(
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
        is_plain = to.dtype is source.dtype and to.is_contiguous() and source.is_contiguous()
        if is_plain:  # torch would wake its thread pool
            into, out = (Region(each.data_ptr(), to.nbytes, each) for each in (to, source))
            into.view()[:] = out.view()
        else:
            super().assign(to, source)


class _TorchOnGpu(_Torch, GpuKind):
    _DEVICE = "cuda"

    def ordinal(self, array: Any) -> int:
        return int(array.get_device())

    def current(self) -> Context | None:
        cuda: Any = sys.modules.get("torch.cuda")
        if not getattr(cuda, "_initialized", False):  # it may be half imported
            return None
        if not cuda.is_initialized() or sys.modules["torch"].version.hip:  # the first in a fork
            return None
        # This is on the way of every call, and `current_stream` is slow. Triton does the same.
        handle_on = sys.modules["torch"]._C._cuda_getCurrentRawStream
        handles = tuple(map(handle_on, range(cuda.device_count())))
        for ordinal, handle in enumerate(handles):
            # torch keeps its own streams for ever. The id of an external one is its handle.
            is_new = handle and (ordinal, handle) not in lasting_streams
            if is_new and cuda.current_stream(ordinal).stream_id != handle:
                lasting_streams.add((ordinal, handle))
        return Context(cuda.current_device(), handles)

    def on_device(self, ordinal: int) -> contextlib.AbstractContextManager[object]:
        import torch

        torch.cuda.init()
        return torch.cuda.device(ordinal)  # type: ignore[no-any-return]

    def empty_like(self, array: Any) -> Any:
        return array.new_empty(array.shape)

    def allocate(self, consumer: Consumer, outlines: Sequence[tuple[str, Shape]]) -> list[Any]:
        import torch

        device = torch.device("cuda", consumer.device.ordinal)
        with torch.cuda.stream(torch.cuda.ExternalStream(consumer.device.stream.handle, device)):
            tensors = [
                torch.empty(shape, dtype=getattr(torch, dtype), device=device)
                for dtype, shape in outlines
            ]
        for each in consumer.streams:
            stream = (
                torch.cuda.ExternalStream(each.handle, device)
                if each.handle
                else torch.cuda.default_stream(device)
            )
            for tensor in tensors:
                tensor.record_stream(stream)
        return tensors

    def from_dlpack(self, offer: Any) -> Any:
        import torch

        return torch.from_dlpack(offer)


TORCH = _TorchOnHost(f"{__name__}:TORCH")
TORCH_CUDA = _TorchOnGpu(f"{__name__}:TORCH_CUDA")
