"""Values that are lent as the plain array inside them.

- A subclass of torch's `Tensor` or `Parameter` is wrapped again for whoever borrows it.
- So is an array of JAX, or of any other library with DLPack and the array API's namespace.
- A `DTensor` is not. It stands for this rank's shard, and its mesh means nothing elsewhere.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from meshcore._base.errors import TransferError, summarize
from meshcore._memory.libraries import TORCH, RawArray, kind_of
from meshcore._native import dlpack

Wrap: TypeAlias = Callable[[Any], Any]

_LEGACY_STREAM = 1  # as DLPack names it


def unwrap(value: Any) -> tuple[Any, Wrap | None]:
    """The array that shares `value`'s memory, or else `value`; and what makes one like `value`.

    Raises `BufferError` for what looks like an array, and has no one block of memory.
    """
    if kind_of(value) is None:
        if is_dtensor(value):
            return _local_shard(value), None
        if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
            return _unwrap_subclass(value)
        if hasattr(value, "__array_namespace__") and hasattr(value, "__dlpack_device__"):
            try:
                return _unwrap_foreign(value)
            except (RuntimeError, TypeError, ValueError) as error:
                raise BufferError(f"it may have been deleted ({summarize(error)})") from None
    return value, None


def shard_of(value: Any) -> str | None:
    """For a `DTensor`, words that are the same for those whose shards hold the same items."""
    if not is_dtensor(value):
        return None
    mesh = value.device_mesh
    splits = [
        f"part {at} of {count} by {placement!r}"
        for at, count, placement in zip(
            mesh.get_coordinate(), mesh.shape, value.placements, strict=True
        )
        if count > 1 and not placement.is_replicate()
    ]
    return f"{' and '.join(splits) or 'all'} of shape {tuple(value.shape)}"


def note_write(value: Any) -> None:
    """A `DTensor` counts its writes apart from its shard's."""
    if is_dtensor(value):
        TORCH.note_write(value)


def is_dtensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _local_shard(dtensor: Any) -> Any:
    if dtensor.device_mesh.get_coordinate() is None:
        raise BufferError("this rank is not in its mesh")
    if any(placement.is_partial() for placement in dtensor.placements):
        raise BufferError("it has yet to be reduced; redistribute it first")
    with sys.modules["torch"].no_grad():
        local = dtensor.to_local()
    local = local.wait() if hasattr(local, "wait") else local  # for a collective that made it
    return unwrap(local.detach())[0]


def _unwrap_subclass(value: Any) -> tuple[Any, Wrap | None]:
    torch, cls = sys.modules["torch"], type(value)
    if cls in (torch.Tensor, torch.nn.Parameter) or value.layout is not torch.strided:
        return value, None
    if cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise BufferError("it has a __torch_dispatch__, so its items may be kept anywhere")
    if torch.nn.parameter.is_lazy(value):
        raise BufferError("it has not been initialised")
    plain = torch.Tensor.as_subclass(value, torch.Tensor).detach()
    return plain, functools.partial(_as_subclass, cls, value.requires_grad, vars(value))


def _as_subclass(cls: type, requires_grad: bool, attributes: dict[str, Any], plain: Any) -> Any:
    tensor = sys.modules["torch"].Tensor._make_subclass(cls, plain, requires_grad)
    vars(tensor).update(attributes)
    return tensor


def _unwrap_foreign(value: Any) -> tuple[Any, Wrap | None]:
    import numpy

    namespace = value.__array_namespace__().__name__
    if namespace == "numpy":  # of objects, or masked
        return value, None
    where = value.__dlpack_device__()
    if tuple(where) == dlpack.on_gpu(where[1]):
        plain = RawArray.from_capsule(value.__dlpack__(stream=_LEGACY_STREAM))
        return plain, functools.partial(_as_foreign, namespace, "from_dlpack")
    return numpy.asarray(value), functools.partial(_as_foreign, namespace, "asarray")


def _as_foreign(namespace: str, function: str, plain: Any) -> Any:
    array = getattr(importlib.import_module(namespace), function)(plain)
    if str(array.dtype) != str(plain.dtype):  # as JAX does to 64 bits, unless it is told not to
        raise TransferError(f"{namespace} would make {plain.dtype} into {array.dtype} here")
    return array
