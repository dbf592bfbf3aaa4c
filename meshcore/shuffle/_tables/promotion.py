"""One type for values that came in several, if there is one that changes none of them.

Arrow's own promotion would make int64 of uint64, and a float of any integer or decimal.
"""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from meshcore.shuffle._tables.hashing import STRINGS, nanoseconds_in

Bounds = tuple[int, int]  # they take in 0 and every value. Times are in nanoseconds

_SIGNED = [pa.int8(), pa.int16(), pa.int32(), pa.int64()]
_UNSIGNED = [pa.uint8(), pa.uint16(), pa.uint32(), pa.uint64()]
_FLOATS = {pa.float16(): 2**11, pa.float32(): 2**24, pa.float64(): 2**53}  # exact up to there


def bounds_of(array: Any) -> Bounds:
    """They are measured only where the type's own would rule too much out."""
    kind, scale = array.type, 1
    if types.is_timestamp(kind) or types.is_date(kind) or types.is_duration(kind):
        array, scale = array.view(f"int{kind.bit_width}"), nanoseconds_in(kind)
    elif not types.is_integer(kind):
        return 0, 0
    elif kind.bit_width < 64:
        return _range_of(kind)
    least, most = (each.as_py() or 0 for each in pc.min_max(array).values())
    return min(least, 0) * scale, max(most, 0) * scale


def common_type(kinds: Sequence[Any], bounds: Bounds) -> Any:
    """`None` if there is none. This is for types with no children, and not for dictionaries."""

    def all_are(*tests: Any) -> bool:
        return all(any(test(kind) for test in tests) for kind in kinds)

    if all(kind == kinds[0] for kind in kinds):
        return kinds[0]
    if all_are(types.is_integer, types.is_boolean):
        return _integer(kinds, bounds) or _decimal(kinds)
    if all_are(types.is_integer, types.is_boolean, types.is_floating):
        width = max(kind.bit_width for kind in kinds)
        most = max(-bounds[0], bounds[1])
        return next((k for k, top in _FLOATS.items() if k.bit_width >= width and most <= top), None)
    if all_are(types.is_integer, types.is_decimal):
        return _decimal(kinds)
    if all_are(types.is_string, types.is_large_string):
        return pa.large_string()
    if all_are(STRINGS.__contains__, types.is_fixed_size_binary):
        return pa.large_binary()
    if all_are(types.is_date):
        return pa.date64()
    if all_are(types.is_time):
        return min(kinds, key=nanoseconds_in)
    if all_are(types.is_duration) or all_are(types.is_timestamp, types.is_date):
        return _finest(kinds, bounds)
    return None


def index_type(kinds: Sequence[Any], count: int) -> Any:
    """For codes into `count` values."""
    if all(kind == kinds[0] for kind in kinds) and count - 1 <= _range_of(kinds[0])[1]:
        return kinds[0]
    width = max(kind.bit_width for kind in kinds)
    return next(k for k in _SIGNED if k.bit_width >= width and count - 1 <= _range_of(k)[1])


def _range_of(kind: Any) -> Bounds:
    count = 1 << kind.bit_width
    return (-count // 2, count // 2 - 1) if types.is_signed_integer(kind) else (0, count - 1)


def _integer(kinds: Sequence[Any], bounds: Bounds) -> Any:
    width = max(kind.bit_width for kind in kinds)
    for kind in [*_SIGNED, pa.uint64()] if any(map(types.is_signed_integer, kinds)) else _UNSIGNED:
        least, most = _range_of(kind)
        if kind.bit_width >= width and least <= bounds[0] and bounds[1] <= most:
            return kind
    return None


def _decimal(kinds: Sequence[Any]) -> Any:
    if any(map(types.is_boolean, kinds)):
        return None
    scale = max(getattr(kind, "scale", 0) for kind in kinds)
    digits = scale + max(k.precision - k.scale if types.is_decimal(k) else 20 for k in kinds)
    if digits > 76:
        return None
    return (pa.decimal128 if digits <= 38 else pa.decimal256)(digits, scale)


def _finest(kinds: Sequence[Any], bounds: Bounds) -> Any:
    finest = min((kind for kind in kinds if not types.is_date(kind)), key=nanoseconds_in)
    zones = {getattr(kind, "tz", None) for kind in kinds}
    if max(-bounds[0], bounds[1]) // nanoseconds_in(finest) >= 2**63:
        return None
    if len(zones) == 1:
        return finest
    return None if None in zones else pa.timestamp(finest.unit, "UTC")
