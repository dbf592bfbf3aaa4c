"""cloudpickle, with what it lacks for values from a script."""

import builtins
import contextlib
import functools
import marshal
import operator
import sys
import types
import typing
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle
import msgspec

from meshcore._codec.arrow import reduce_arrow
from meshcore._codec.script.functions import reduce_cell
from meshcore._codec.script.scopes import is_by_value, is_importable

# For pickles that stay whole. By protocol 5, an array that is read-only would arrive so.
IN_BAND = 4


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Subclasses say what becomes of the classes and functions that travel by value."""

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is types.FunctionType:
            return self.reduce_function(obj) if is_by_value(obj) else NotImplemented
        if issubclass(kind, type):
            if subscript := parametrized(obj):
                return operator.getitem, subscript
            return self.reduce_class(obj) if is_by_value(obj) else _reduce_named_class(obj)
        if reduce := _REDUCERS.get(id(kind)):
            return reduce(obj)
        if issubclass(kind, msgspec.Struct):  # these come by the hundred, and the rest is slow
            return NotImplemented
        if (numpy := sys.modules.get("numpy")) and issubclass(kind, getattr(numpy, "ndarray", ())):
            return reduce_swapped(obj)
        if (arrow := sys.modules.get("pyarrow")) and issubclass(kind, getattr(arrow, "Array", ())):
            return reduce_arrow(obj)
        if "opentelemetry.trace" in sys.modules:
            return _reduce_tracing(obj)
        return NotImplemented

    def reduce_function(self, fn: types.FunctionType) -> Any:
        raise NotImplementedError

    def reduce_class(self, cls: type) -> Any:
        raise NotImplementedError


def parametrized(cls: type) -> tuple[type, Any] | None:
    """pydantic makes a class of `Model[int]`, and must find the same one when it is asked again."""
    facts = vars(cls).get("__pydantic_generic_metadata__")
    return (facts["origin"], facts["args"]) if facts and facts["origin"] else None


_UNNAMED = {id(it): name for name, it in vars(types).items() if isinstance(it, type)}


def _reduce_named_class(cls: type) -> Any:
    """Some of Python's own classes, such as that of functions, have a name only in `types`."""
    name = _UNNAMED.get(id(cls))
    return (getattr, (types, name)) if name else NotImplemented


def reduce_swapped(array: Any) -> Any:
    """NumPy unpickles an array in this machine's byte order, whatever order it had."""
    if array.dtype.byteorder in "=|":
        return NotImplemented
    return _view, (array.view(array.dtype.newbyteorder("=")), array.dtype)


def _view(array: Any, dtype: object) -> Any:
    return array.view(dtype)


def _reduce_cached(fn: Any) -> Any:
    return (_cached, (fn.__wrapped__, fn.cache_parameters())) if is_by_value(fn) else NotImplemented


def _cached(fn: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(fn)


def _reduce_forward_reference(ref: Any) -> Any:
    """Without its compiled code, or the namespaces that Python 3.14 gives it."""
    options = {"module": ref.__forward_module__, "is_class": ref.__forward_is_class__}
    return functools.partial(typing.ForwardRef, **options), (ref.__forward_arg__,)


def _reduce_typing(obj: Any) -> Any:
    """These pickle as a global's name, which is of no use until that global has been bound."""
    module, args, options = obj.__module__, [obj.__name__], {}
    if is_importable(module) and getattr(sys.modules[module], obj.__name__, None) is obj:
        return NotImplemented
    if isinstance(obj, typing.NewType):
        args.append(obj.__supertype__)
    elif isinstance(obj, typing.TypeVar):
        if not getattr(obj, "has_default", bool)():  # which is all that cloudpickle leaves out
            return NotImplemented
        args += obj.__constraints__
        names = "bound", "covariant", "contravariant", "infer_variance", "default"
        options = {name: getattr(obj, f"__{name}__") for name in names}
    elif getattr(obj, "__type_params__", None):
        args.append(obj.__value__)
        options["type_params"] = obj.__type_params__
    elif hasattr(obj, "__type_params__"):
        return _reduce_alias(obj)
    return _make_typing, (type(obj), module, args, options)


def _make_typing(kind: Any, module: str, args: list[Any], options: dict[str, Any]) -> object:
    # Each takes its module from the frame that calls it.
    return eval("make()", {"__name__": module, "make": functools.partial(kind, *args, **options)})


def _reduce_alias(alias: Any) -> Any:
    """That of a `type` statement is lazy, so it may mention itself, or what is never imported."""
    scope, value = {"__name__": alias.__module__}, {}
    with contextlib.suppress(NameError):
        value["_value"] = alias.__value__
    return _make_alias, (alias.__name__, scope), (scope, value), None, None, _fill_alias


def _make_alias(name: str, scope: dict[str, Any]) -> object:
    exec(f"type {name} = _value", scope)
    return scope[name]


def _fill_alias(alias: object, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    state[0].update(state[1])


def _reduce_constraints(meta: msgspec.Meta) -> Any:
    names = [name for name in dir(meta) if not name.startswith("_")]
    return functools.partial(msgspec.Meta, **{name: getattr(meta, name) for name in names}), ()


def _reduce_manager(manager: Any) -> Any:
    """One from `contextmanager` that has not been entered, as when it is used as a decorator."""
    is_fresh = hasattr(manager, "func")
    return (
        (type(manager), (manager.func, manager.args, manager.kwds)) if is_fresh else NotImplemented
    )


def _reduce_tracing(obj: Any) -> Any:
    """Like a logger, a tracer stands for the one of its name wherever it arrives."""
    if type(obj) is getattr(sys.modules.get("opentelemetry.sdk.trace"), "Tracer", None):
        library = obj.instrumentation_info.name, obj.instrumentation_info.version
        return sys.modules["opentelemetry.trace"].get_tracer, library
    if not (isinstance(obj, contextlib._GeneratorContextManager) and hasattr(obj, "func")):
        return NotImplemented
    # As a decorator. The function that it holds cannot be pickled, as its name is its wrapper's.
    if obj.func.__name__ == "start_as_current_span":
        return functools.partial(_start_as_current_span, **obj.kwds), obj.args
    return NotImplemented


def _start_as_current_span(tracer: Any, /, *args: object, **kwargs: object) -> object:
    return tracer.start_as_current_span(*args, **kwargs)


def _reduce_weak(mapping: Any) -> Any:
    return type(mapping), (), None, None, iter(list(mapping.items()))


_BY_TYPE: dict[Any, Callable[[Any], Any]] = {
    # cloudpickle drops the file name, which a remote traceback needs.
    types.CodeType: lambda code: (marshal.loads, (marshal.dumps(code),)),
    types.CellType: reduce_cell,
    type(functools.cache(len)): _reduce_cached,
    # On Python 3.11 it holds a lock.
    functools.cached_property: lambda it: (type(it), (it.func,), {"attrname": it.attrname}),
    typing.ForwardRef: _reduce_forward_reference,
    typing.NewType: _reduce_typing,
    typing.ParamSpec: _reduce_typing,
    typing.TypeVar: _reduce_typing,
    typing.TypeVarTuple: _reduce_typing,
    getattr(typing, "TypeAliasType", None): _reduce_typing,
    getattr(builtins, "sentinel", None): _reduce_typing,
    msgspec.Meta: _reduce_constraints,
    contextlib._GeneratorContextManager: _reduce_manager,
    contextlib._AsyncGeneratorContextManager: _reduce_manager,
    weakref.WeakKeyDictionary: _reduce_weak,  # as in functools.singledispatch
    weakref.WeakValueDictionary: _reduce_weak,
}
_REDUCERS = {id(kind): reduce for kind, reduce in _BY_TYPE.items()}  # a class may be unhashable
