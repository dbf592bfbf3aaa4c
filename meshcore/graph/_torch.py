"""Moving the tensors in a value by `torch.distributed`, on the default process group."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from meshcore import UsageError
from meshcore._memory.gpu import Contexts, current_contexts
from meshcore.graph._trees import fill, hollow

_TAG = 0x6D657368  # gloo keeps these apart from the user's own sends


class _Outline(msgspec.Struct, frozen=True):
    shape: tuple[int, ...]
    dtype: Any
    device: str
    requires_grad: bool


class Header(msgspec.Struct, frozen=True):
    """All of a value but its tensors' items. It goes the ordinary way."""

    template: Any
    outlines: list[_Outline]


class TensorPayload(msgspec.Struct, frozen=True):
    """Copies of the tensors, and the GPU and stream on which those are being made."""

    tensors: list[Any]
    contexts: Contexts


def own_rank(actor: str) -> int:
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_initialized():
        raise UsageError(
            f'{actor} has an edge with transport="torch", and no process group: have it call '
            "torch.distributed.init_process_group before the plan is opened"
        )
    return int(dist.get_rank())


def take_apart(value: object) -> tuple[Header, TensorPayload]:
    """Tensors that the group cannot move stay in the header."""
    import torch

    pairs = [pair.split(":") for pair in torch.distributed.get_backend_config().split(",")]
    devices = {device for device, backend in pairs if backend != "gloo" or device == "cpu"}

    def can_move(each: Any) -> bool:
        return (
            type(each) is torch.Tensor
            and each.device.type in devices
            and each.layout is torch.strided
            and not (each.is_quantized or each.is_nested)
            and each.numel() > 0
        )

    template, tensors = hollow(value, can_move)
    outlines = [_Outline(tuple(t.shape), t.dtype, t.device.type, t.requires_grad) for t in tensors]
    copies = [t.detach().clone(memory_format=torch.contiguous_format) for t in tensors]
    return Header(template, outlines), TensorPayload(copies, current_contexts())


def make_room(header: Header, contexts: Contexts) -> TensorPayload:
    import torch

    with _using(contexts := contexts or current_contexts()):
        tensors = [torch.empty(o.shape, dtype=o.dtype, device=o.device) for o in header.outlines]
    return TensorPayload(tensors, contexts)


def move(tensors: TensorPayload, rank: int, *, sends: bool) -> None:
    """It blocks, on any thread. The tensors are then ready on every stream."""
    import torch

    operation: Callable[..., object] = torch.distributed.send if sends else torch.distributed.recv
    with _using(tensors.contexts):
        for tensor in tensors.tensors:  # as bytes, since no backend takes every dtype
            operation(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8), rank, tag=_TAG)
        for device in {tensor.device for tensor in tensors.tensors if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()


def put_together(header: Header, tensors: TensorPayload) -> Any:
    for tensor, outline in zip(tensors.tensors, header.outlines, strict=True):
        tensor.requires_grad_(outline.requires_grad)
    return fill(header.template, tensors.tensors)


@contextlib.contextmanager
def _using(contexts: Contexts) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind, context in contexts.items():
            stack.enter_context(kind.using(*context))
        yield
