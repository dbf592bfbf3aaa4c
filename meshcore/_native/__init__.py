"""Bindings of libc, CUDA, DLPack and UCX. The last three are loaded on first use."""

import sys
from typing import Any

from meshcore._native import _ffi

ffi: Any = _ffi.ffi
libc: Any = ffi.dlopen(None) if sys.platform == "linux" else None


def address_of(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))
