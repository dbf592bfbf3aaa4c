"""cloudpickle, for code that comes from a script."""

import functools
import marshal
import types
from collections.abc import Callable
from typing import Any

import cloudpickle

# For pickles that stay whole. By protocol 5, an array that is read-only would arrive so.
IN_BAND = 4
_Cached = type(functools.cache(len))


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is types.CodeType:
            # cloudpickle drops the file name, which a remote traceback needs. Version 2 of marshal
            # gives the same bytes whatever the reference counts are.
            return marshal.loads, (marshal.dumps(obj, 2),)
        if kind is _Cached and (obj.__module__ == "__main__" or "<locals>" in obj.__qualname__):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if kind is functools.cached_property:  # on Python 3.11 it holds a lock
            return kind, (obj.func,), {"attrname": obj.attrname}
        return super().reducer_override(obj)


def _cached(fn: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(fn)
