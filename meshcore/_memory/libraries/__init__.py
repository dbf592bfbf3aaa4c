"""NumPy, torch and CuPy. None is imported until the user has, or one of its arrays arrives."""

from meshcore._memory.kinds import GpuKind, Kind
from meshcore._memory.libraries._cupy import CUPY
from meshcore._memory.libraries._host import BYTES, NUMPY
from meshcore._memory.libraries._raw import RAW, RawArray
from meshcore._memory.libraries._torch import TORCH, TORCH_CUDA

__all__ = ["BYTES", "GPU_KINDS", "NUMPY", "TORCH", "TORCH_CUDA", "RawArray", "kind_of"]

GPU_KINDS: list[GpuKind] = [TORCH_CUDA, CUPY]
_latest: Kind = NUMPY  # tried first, since a state dict has hundreds of arrays of one kind


def kind_of(value: object) -> Kind | None:
    global _latest
    if (latest := _latest).accepts(value):
        return latest
    for kind in (NUMPY, TORCH, *GPU_KINDS, BYTES, RAW):
        if kind.accepts(value):
            _latest = kind
            return kind
    return None
