"""Taking the tensors out of a value, for `torch.distributed` to move, and putting them back."""

import sys
from typing import Any

import msgspec

from meshcore import UsageError
from meshcore._memory.copier import Copier
from meshcore._memory.gpu import GpuJob
from meshcore._memory.libraries import TORCH, TORCH_CUDA
from meshcore._memory.streams import Contexts, catch_up
from meshcore.graph._groups import backends
from meshcore.graph._trees import fill, hollow


class _Outline(msgspec.Struct, frozen=True):
    shape: tuple[int, ...]
    dtype: str
    device: str
    requires_grad: bool


class Header(msgspec.Struct, frozen=True):
    """All of a value but its tensors' items. It goes the ordinary way."""

    template: Any
    outlines: list[_Outline]


class TensorPayload(msgspec.Struct, frozen=True):
    """Copies of the tensors, or room for them, which can be used once `job` has settled."""

    tensors: list[Any]
    job: GpuJob


def own_rank(actor: str) -> int:
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_initialized():
        raise UsageError(
            f'{actor} has an edge with transport="torch", and no process group: have it call '
            "torch.distributed.init_process_group before the plan is opened"
        )
    return int(dist.get_rank())


def take_apart(value: object, copier: Copier, contexts: Contexts) -> tuple[Header, TensorPayload]:
    """Tensors that no group can move stay in the header. NCCL keeps to one GPU, the current one."""
    import torch

    types, context = backends(), TORCH_CUDA.current()

    def can_move(each: Any) -> bool:
        return (
            type(each) is torch.Tensor
            and each.device.type in types
            and (not each.is_cuda or (context is not None and each.get_device() == context.ordinal))
            and each.layout is torch.strided
            and not (each.is_quantized or each.is_nested)
            and each.numel() > 0
        )

    template, tensors = hollow(value, can_move)
    outlines = [
        _Outline(tuple(t.shape), TORCH.dtype(t), t.device.type, t.requires_grad) for t in tensors
    ]
    job = GpuJob(copier, contexts)
    if any(tensor.is_cuda for tensor in tensors):
        catch_up(contexts)
    copies = [t.detach().clone(memory_format=torch.contiguous_format) for t in tensors]
    for copy in copies:
        if copy.is_cuda:
            job.follow(TORCH_CUDA, copy)
    return Header(template, outlines), TensorPayload(copies, job)


def make_room(header: Header, copier: Copier, contexts: Contexts) -> TensorPayload:
    import torch

    job, outlines = GpuJob(copier, contexts), header.outlines
    for_gpu = [(each.dtype, each.shape) for each in outlines if each.device == "cuda"]
    on_gpu = iter(job.new_for_any_stream(TORCH_CUDA, for_gpu) if for_gpu else ())
    tensors = [
        next(on_gpu)
        if each.device == "cuda"
        else torch.empty(each.shape, dtype=getattr(torch, each.dtype), device=each.device)
        for each in outlines
    ]
    return TensorPayload(tensors, job)


def put_together(header: Header, tensors: TensorPayload) -> Any:
    for tensor, outline in zip(tensors.tensors, header.outlines, strict=True):
        tensor.requires_grad_(outline.requires_grad)
    return fill(header.template, tensors.tensors)
