"""Copying a value that stays in its process, where it may be something that could not be sent."""

import io
import pickle
import types
from typing import Any

from meshcore._memory.flat import is_array
from meshcore.graph._trees import fill, hollow

_CONSTANT = {type(None), bool, int, float, complex, str, bytes}
_IDENTITIES = type, types.FunctionType, types.MethodType, types.ModuleType


def copy_of(value: Any) -> Any:
    """What cannot be pickled, or takes part in autograd, is left as the very object."""
    if type(value) in _CONSTANT:
        return value
    template, parts = hollow(value, lambda each: type(each) not in _CONSTANT)
    return fill(template, [_copy_or_keep(part) for part in parts])


def _copy_or_keep(value: object) -> object:
    pickler = _Pickler(file := io.BytesIO())
    try:
        pickler.dump(value)
        return _Unpickler(file.getvalue(), pickler.aside).load()
    except Exception as error:
        if error is pickler.failure or isinstance(error, MemoryError):
            raise
        return value


class _Pickler(pickle.Pickler):
    """Arrays are copied by their own libraries, once, and on the device where they are."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.aside: dict[int, tuple[object, object]] = {}  # each original keeps its id taken
        self.failure: Exception | None = None  # a full GPU is no reason to share an array

    def persistent_id(self, obj: Any) -> int | None:
        kind = type(obj)
        if id(obj) in self.aside:
            return id(obj)
        if kind in _CONSTANT:
            return None
        if getattr(kind, "requires_grad", None) is not None and obj.requires_grad:
            raise pickle.PicklingError("a copy would have no gradient")
        is_handle = kind.__module__.partition(".")[0] == "meshcore"
        if kind is object or is_handle or isinstance(obj, _IDENTITIES):
            self.aside[id(obj)] = obj, obj
        elif is_array(obj):
            try:
                self.aside[id(obj)] = obj, obj.clone() if hasattr(obj, "clone") else obj.copy("K")
            except Exception as error:
                self.failure = error
                raise
        else:
            return None
        return id(obj)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, aside: dict[int, tuple[object, object]]) -> None:
        super().__init__(io.BytesIO(data))
        self._aside = aside

    def persistent_load(self, pid: int) -> object:
        return self._aside[pid][1]
