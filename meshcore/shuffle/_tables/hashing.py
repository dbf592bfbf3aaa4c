"""Hashing Arrow columns with NumPy, to the same numbers in every process.

Equal values hash alike whatever their width or encoding, since each rank may have inferred its own
schema: so an int8 5, an int64 5 and a float 5.0, or a string in any of Arrow's layouts.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from meshcore.shuffle._tables.dictionaries import trim

_ODD = np.uint64(0x9E3779B97F4A7C15)
_NULL = np.uint64(0x6E756C6C6E756C6C)
_MASKS = np.array([(1 << 8 * length) - 1 for length in range(9)], np.uint64)


def hash_rows(columns: Iterable[Any]) -> Any:
    """One uint64 for each row of some arrays, whose types `kinds_of` has passed."""
    hashes = None
    for column in columns:
        numbers = _as_numbers(column)
        hashes = _mix(numbers + _ODD if hashes is None else hashes * _ODD + numbers)
    return hashes


def _mix(numbers: Any) -> Any:
    """In place. It is the finaliser of SplitMix64."""
    numbers ^= numbers >> np.uint64(30)
    numbers *= np.uint64(0xBF58476D1CE4E5B9)
    numbers ^= numbers >> np.uint64(27)
    numbers *= np.uint64(0x94D049BB133111EB)
    numbers ^= numbers >> np.uint64(31)
    return numbers


def _as_numbers(column: Any) -> Any:
    kind = column.type
    if column.null_count == len(column):
        return np.full(len(column), _NULL)
    if isinstance(kind, pa.BaseExtensionType):
        is_boolean = kind.extension_name == "arrow.bool8"
        return _as_numbers(column.storage.cast(pa.bool_()) if is_boolean else column.storage)
    numbers = _of_the_valid(column)
    if column.null_count:
        return np.where(column.is_valid().to_numpy(zero_copy_only=False), numbers, _NULL)
    return numbers


def _of_the_valid(column: Any) -> Any:
    """What it gives for a null is of no account."""
    kind, types = column.type, pa.types
    if types.is_dictionary(kind):  # decoding it would take the memory that it saves
        column = trim(column)
        numbers = np.append(_as_numbers(column.dictionary), _NULL)
        return numbers[column.indices.cast(pa.int64()).fill_null(-1).to_numpy()]
    if types.is_boolean(kind):
        return _of_the_valid(column.cast(pa.uint8()))
    if types.is_integer(kind):
        return _items(column, kind.to_pandas_dtype()).astype(np.uint64)
    if types.is_floating(kind):
        return _of_floats(_items(column, kind.to_pandas_dtype()))
    if types.is_temporal(kind):
        ticks = _items(column, f"i{kind.bit_width // 8}").astype(np.uint64)
        return ticks * np.uint64(nanoseconds_in(kind))
    if types.is_decimal(kind):
        return _of_decimals(column)
    if types.is_struct(kind):
        fields = sorted(zip(kind, column.flatten(), strict=True), key=lambda each: each[0].name)
        return hash_rows(values for _, values in fields)
    return _of_strings(column)


def nanoseconds_in(kind: Any) -> int:
    """One tick of a date, time, timestamp or duration."""
    return _NANOSECONDS[getattr(kind, "unit", "day" if pa.types.is_date32(kind) else "ms")]


_NANOSECONDS = {"day": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
STRINGS = [
    *(pa.string(), pa.large_string(), pa.string_view()),
    *(pa.binary(), pa.large_binary(), pa.binary_view()),
]


def _items(column: Any, dtype: Any, extra: int = 0) -> Any:
    start = column.offset * np.dtype(dtype).itemsize
    return np.frombuffer(column.buffers()[1], dtype, len(column) + extra, start)


def _of_floats(values: Any) -> Any:
    with np.errstate(invalid="ignore"):
        values = values.astype(np.float64)
        whole = np.where(
            values < 0, values.astype(np.int64).view(np.uint64), values.astype(np.uint64)
        )
        is_whole = (values == np.floor(values)) & (values >= -(2.0**63)) & (values < 2.0**64)
    return np.where(is_whole, whole, np.where(np.isnan(values), np.nan, values).view(np.uint64))


def _of_decimals(column: Any) -> Any:
    """By way of text, which rounds alike at every scale; but whole ones exactly."""
    floats = _items(column.cast(pa.large_string()).cast(pa.float64()), np.float64)
    if column.type.bit_width < 128:  # so that scaling it cannot overflow
        column = column.cast(pa.decimal128(38, column.type.scale))
    whole = _items(column.cast(pa.int64(), safe=False), np.uint64)  # its lowest 64 bits
    # Those just below 2**64 are rounded up to it.
    is_uint64 = (floats < 2.0**64) | ((floats == 2.0**64) & (whole >= np.uint64(2**63)))
    is_whole = (floats == np.floor(floats)) & (floats >= -(2.0**63)) & is_uint64
    return np.where(is_whole, whole, _of_floats(floats))


def _of_strings(column: Any) -> Any:
    """The sum of a hash of each eight bytes and their position, so a long string costs no more."""
    column = column.cast(pa.large_binary())
    offsets = _items(column, np.int64, extra=1)
    first, last = int(offsets[0]), int(offsets[-1])
    padded = np.zeros(last - first + 8, np.uint8)
    if last > first:
        padded[:-8] = np.frombuffer(column.buffers()[2], np.uint8, last - first, first)
    word_at = np.ndarray(last - first + 1, "<u8", padded, strides=(1,))

    lengths = np.diff(offsets)
    counts = lengths // 8 + 1  # the last word of each is short, or empty
    ends = np.cumsum(counts)
    starts = ends - counts
    positions = np.arange(ends[-1]) - np.repeat(starts, counts)
    words = word_at[np.repeat(offsets[:-1] - first, counts) + 8 * positions]
    words[ends - 1] &= _MASKS[lengths % 8]
    words += positions.view(np.uint64) * _ODD
    return np.add.reduceat(_mix(words), starts) + lengths.view(np.uint64)
