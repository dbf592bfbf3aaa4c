"""Moving the tensors in a value by `torch.distributed`, on the default process group."""

import sys
from typing import Any

import msgspec

from meshcore import UsageError
from meshcore.graph._nests import fill, hollow


class _Outline(msgspec.Struct, frozen=True):
    shape: tuple[int, ...]
    dtype: Any
    device: str
    requires_grad: bool


class Header(msgspec.Struct, frozen=True):
    """All of a value but its tensors' items. It goes the ordinary way."""

    template: Any
    outlines: list[_Outline]


def own_rank(actor: str) -> int:
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_initialized():
        raise UsageError(
            f'{actor} has an edge with transport="torch", and no process group: have it call '
            "torch.distributed.init_process_group before the plan is opened"
        )
    return int(dist.get_rank())


def take_apart(value: object) -> tuple[Header, list[Any]]:
    """The tensors are copies. Those that the group cannot move stay in the header."""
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
    return Header(template, outlines), copies


def make_room(header: Header) -> list[Any]:
    import torch

    return [
        torch.empty(each.shape, dtype=each.dtype, device=each.device) for each in header.outlines
    ]


def send(tensors: list[Any], rank: int) -> None:
    for tensor in tensors:
        sys.modules["torch.distributed"].send(_as_bytes(tensor), rank)


def receive(header: Header, tensors: list[Any], rank: int) -> Any:
    for tensor, outline in zip(tensors, header.outlines, strict=True):
        sys.modules["torch.distributed"].recv(_as_bytes(tensor), rank)
        tensor.requires_grad_(outline.requires_grad)
    return fill(header.template, tensors)


def _as_bytes(tensor: Any) -> Any:
    """No backend takes every dtype."""
    return tensor.as_strided([tensor.numel()], [1]).view(sys.modules["torch"].uint8)
