"""The types of weights, by the names that NumPy and torch share."""

import re
import sys
from typing import Any

from meshcore._base.errors import InvalidType, InvalidValue
from meshcore._memory.kinds import GpuKind, Kind
from meshcore._memory.libraries import TORCH, TORCH_CUDA, RawArray

_NUMBER = re.compile(r"bool|(u?int|b?float|complex)\d+\w*")
_FLOATING = re.compile(r"b?float(8|16|32|64|128)(_\w+)?")  # not those that pack two in a byte


def is_number(dtype: str) -> bool:
    return bool(_NUMBER.fullmatch(dtype))


def is_floating(dtype: str) -> bool:
    return bool(_FLOATING.fullmatch(dtype))


def floating_name(dtype: Any) -> str:
    """For the `dtype=` of `publish`."""
    import numpy

    if isinstance(dtype, type | numpy.dtype):
        name = str(numpy.dtype(dtype))
    elif isinstance(dtype, str) or type(dtype).__module__ == "torch":
        name = str(dtype).strip().lower().removeprefix("torch.")
    else:
        raise InvalidType(f"dtype must be NumPy's, torch's or a name, not {dtype!r:.80}")
    if not is_floating(name):
        raise InvalidValue(f'dtype must be a floating type, such as "bfloat16", not {name:.80}')
    return name


def itemsize_in(kind: Kind, dtype: str) -> int | None:
    """Unless that library has no such type."""
    import numpy

    if kind in (TORCH, TORCH_CUDA):
        return getattr(getattr(sys.modules["torch"], dtype, None), "itemsize", None)
    if isinstance(kind, GpuKind) and dtype not in ("float16", "float32", "float64"):
        return None
    try:
        return numpy.dtype(dtype).itemsize
    except TypeError:
        return None


def cast_size(kind: Kind, array: Any, dtype: str) -> int | None:
    """The size of an item of `dtype`, if `array` can be cast to that."""
    return None if isinstance(array, RawArray) else itemsize_in(kind, dtype)


def can_fill(kind: Kind, dtype: str, source: str) -> bool:
    """Whether an array of that library and type can take the items of another type."""
    if is_floating(dtype) and is_floating(source):
        return source in (dtype, "bfloat16") or itemsize_in(kind, source) is not None
    return dtype == source
