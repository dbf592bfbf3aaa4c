"""Arrow pickles a slice with the whole of its parent's buffers. This sends only its own rows."""

import sys
from typing import Any

_PADDING = 8  # of a buffer, or its one extra offset


def reduce_arrow(array: Any) -> Any:
    """Tables, batches and chunked arrays pickle as arrays, so they come through here too."""
    spare = array.get_total_buffer_size() - array.nbytes
    if not array.offset and spare <= _PADDING * len(array.buffers()):
        return NotImplemented
    return _trim(sys.modules["pyarrow"].concat_arrays([array])).__reduce__()


def _trim(rows: Any) -> Any:
    """Concatenation leaves whole what views and dense unions point into, at any depth."""
    arrow, kind = sys.modules["pyarrow"], rows.type
    if isinstance(kind, arrow.BaseExtensionType):
        return arrow.ExtensionArray.from_storage(kind, _trim(rows.storage))
    if str(kind) in ("string_view", "binary_view"):
        return rows.cast(arrow.large_binary()).cast(kind)
    if not kind.num_fields:
        return rows
    buffers = rows.buffers()[: kind.num_buffers]
    if isinstance(kind, arrow.DenseUnionType):
        buffers[2], children = _used_children(rows)
    elif isinstance(kind, arrow.StructType | arrow.SparseUnionType):
        children = [rows.field(index) for index in range(kind.num_fields)]
    else:
        children = [rows.run_ends, rows.values] if hasattr(rows, "run_ends") else [rows.values]
    return arrow.Array.from_buffers(kind, len(rows), buffers, children=list(map(_trim, children)))


def _used_children(union: Any) -> tuple[Any, list[Any]]:
    """New offsets, and what they point into. `take` would do, but it has no kernel for views."""
    import numpy

    arrow, children = sys.modules["pyarrow"], []
    codes, offsets = union.type_codes.to_numpy(), union.offsets.to_numpy().copy()
    for index, code in enumerate(union.type.type_codes):
        used, offsets[codes == code] = numpy.unique(offsets[codes == code], return_inverse=True)
        runs = numpy.split(used, numpy.flatnonzero(numpy.diff(used) != 1) + 1)
        child = union.field(index)
        pieces = [child.slice(run[0] if len(run) else 0, len(run)) for run in runs]
        children.append(arrow.concat_arrays(pieces))
    return arrow.py_buffer(offsets), children
