"""Arrow pickles a slice with the whole of its parent's buffers. This sends only its own rows."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

_PADDING = 8  # of a buffer, or its one extra offset


def reduce_arrow(array: Any) -> Any:
    """Tables, batches and chunked arrays pickle as arrays, so they come through here too."""
    spare = array.get_total_buffer_size() - array.nbytes
    if not array.offset and spare <= _PADDING * len(array.buffers()):
        return NotImplemented
    arrow, kind = sys.modules["pyarrow"], array.type
    rows = arrow.concat_arrays([array])
    # These two point into their parent's data, which concatenation leaves whole.
    with contextlib.suppress(arrow.ArrowNotImplementedError):  # as for a union of views
        if (plain := _without_views(kind)) != kind:
            rows = rows.cast(plain).cast(kind)
        elif any(isinstance(each, arrow.DenseUnionType) for each in _types_in(kind)):
            rows = rows.take(arrow.array(range(len(rows)), arrow.int64()))
    return rows.__reduce__()


def _types_in(kind: Any) -> Iterator[Any]:
    yield kind
    for index in range(kind.num_fields):
        yield from _types_in(kind.field(index).type)


def _without_views(kind: Any) -> Any:
    arrow = sys.modules["pyarrow"]
    fields = [kind.field(index) for index in range(kind.num_fields)]
    fields = [field.with_type(_without_views(field.type)) for field in fields]
    if str(kind) in ("string_view", "binary_view"):
        return arrow.large_binary()
    if arrow.types.is_struct(kind):
        return arrow.struct(fields)
    if arrow.types.is_list(kind):
        return arrow.list_(*fields)
    return arrow.large_list(*fields) if arrow.types.is_large_list(kind) else kind
