"""A function by value: its code and its closure. Its globals travel apart, as bindings."""

import contextlib
import dis
import functools
import importlib
import sys
import types
import typing
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from meshcore._codec.script.scopes import Absent, ModuleScope, Version, module_scope

_GLOBAL_OPERATIONS = {
    "DELETE_GLOBAL",
    "LOAD_FROM_DICT_OR_GLOBALS",
    "LOAD_GLOBAL",
    "LOAD_NAME",
    # Or the script's value would come with the first reader, and undo a writer that came earlier.
    "STORE_GLOBAL",
}
_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    *(["__type_params__"] if sys.version_info >= (3, 12) else []),
)


class _Names(msgspec.Struct, frozen=True):
    globals: list[str]
    all: frozenset[str]  # of attributes too


_names: weakref.WeakKeyDictionary[types.CodeType, _Names] = weakref.WeakKeyDictionary()


def _names_in(code: types.CodeType) -> _Names:
    if (names := _names.get(code)) is None:
        parts = [code]
        for part in parts:
            parts += [each for each in part.co_consts if isinstance(each, types.CodeType)]
        operations = (each for part in parts for each in dis.get_instructions(part))
        used = {each.argval for each in operations if each.opname in _GLOBAL_OPERATIONS}
        names = _names[code] = _Names(
            sorted(name for name in used if not _is_the_modules_own(name)),
            frozenset(name for part in parts for name in part.co_names),
        )
    return names


def global_names(code: types.CodeType) -> list[str]:
    return _names_in(code).globals


def _is_the_modules_own(name: str) -> bool:
    return name in ("__name__", "__builtins__", "__spec__", "__loader__", "__annotations__")


def finds_code_by_name(code: types.CodeType) -> bool:
    """Whether it may reach classes and functions of its module that it does not mention."""
    names = _names_in(code)
    return bool(
        {"globals", "eval"}.intersection(names.globals)
        or "__subclasses__" in names.all
        or names.all >= {"modules", "__name__"}
        or (names.all & {"load", "loads"} and names.all & {"pickle", "torch", "joblib"})
    )


def annotations_of(obj: Any) -> dict[str, Any]:
    """Its own. Those that cannot be evaluated, from Python 3.14, are forward references."""
    if sys.version_info >= (3, 14):
        import annotationlib

        try:
            return annotationlib.get_annotations(obj, format=annotationlib.Format.FORWARDREF)
        except Exception:  # nothing has evaluated them at home, so they may raise anything
            return annotationlib.get_annotations(obj, format=annotationlib.Format.STRING)
    found = vars(obj).get("__annotations__") if isinstance(obj, type) else obj.__annotations__
    return found if isinstance(found, dict) else {}


def names_in_annotations(annotations: Iterable[object]) -> Iterator[str]:
    """The globals that `typing.get_type_hints` will look up."""
    for each in annotations:
        if isinstance(each, typing.ForwardRef):
            each = each.__forward_arg__
        if isinstance(each, str):
            with contextlib.suppress(SyntaxError, ValueError):
                code = compile(each, "", "eval")
                yield from code.co_names
                yield from names_in_annotations(it for it in code.co_consts if it != each)
        elif isinstance(each, list):  # the parameters of a Callable
            yield from names_in_annotations(each)
        elif typing.get_origin(each) is not typing.Literal:
            yield from names_in_annotations(typing.get_args(each))


def scope_of(fn: types.FunctionType) -> ModuleScope | None:
    """Where its globals are bound, unless they need no replica."""
    return None if _standard_module(fn) else module_scope(fn.__globals__)


def _standard_module(fn: types.FunctionType) -> types.ModuleType | None:
    """Every process has the standard library, so a closure from there shares the real globals."""
    name = str(fn.__globals__.get("__name__"))
    module = sys.modules.get(name) if name.partition(".")[0] in sys.stdlib_module_names else None
    return module if getattr(module, "__dict__", None) is fn.__globals__ else None


def reduce_function(
    fn: types.FunctionType,
    private: dict[int, dict[str, Any]],
    version: Version | None = None,
    after: object = None,
) -> tuple[Any, ...]:
    """Like `fn.__reduce__()`.

    Args:
        private: The pickler's copies of globals that are no module's, by id.
        version: That of the global which it is the value of, if the receiver may have that.
        after: Whatever has to be unpickled before it.
    """
    home: object = scope_of(fn) or _standard_module(fn)
    copied = {}
    if home is None:
        name = fn.__globals__.get("__name__")
        home = private.setdefault(id(fn.__globals__), {"__name__": name} if name else {})
        names = global_names(fn.__code__)
        copied = {name: fn.__globals__[name] for name in names if name in fn.__globals__}
    attributes = {name: getattr(fn, name) for name in _ATTRIBUTES}
    attributes["__annotations__"] = annotations_of(fn)
    state = attributes, vars(fn), copied, _submodules(fn)
    return _make, (after, fn.__code__, home, fn.__closure__, version), state, None, None, _fill


def _make(
    after: object, code: types.CodeType, home: Any, closure: Any, version: Version | None
) -> types.FunctionType:
    if isinstance(home, ModuleScope):
        own = Absent if version is None else home.own(code.co_qualname, version)
        if isinstance(own, types.FunctionType) and own.__code__ == code:
            return own
        home = home.namespace
    namespace = home if isinstance(home, dict) else vars(home)
    namespace.setdefault("__builtins__", __builtins__)
    return types.FunctionType(code, namespace, closure=closure)


def _fill(fn: types.FunctionType, state: tuple[Any, ...]) -> None:
    attributes, members, copied, submodules = state
    if fn.__globals__.get(fn.__code__.co_qualname) is not fn:  # or it is the receiver's own
        for name, value in attributes.items():
            setattr(fn, name, value)
        vars(fn).update(members)
        fn.__globals__.update(copied)
    for name in submodules:
        importlib.import_module(name)


def _submodules(fn: types.FunctionType) -> list[str]:
    """After `import a.b` the global is `a`, and importing that alone may not bring `a.b`."""
    values = [fn.__globals__.get(name) for name in global_names(fn.__code__)]
    return submodules_used(fn.__code__, [*values, *closure_of(fn).values()])


def submodules_used(code: types.CodeType, values: Iterable[object]) -> list[str]:
    found = [value.__name__ for value in values if isinstance(value, types.ModuleType)]
    roots = len(found)
    for package in found:
        attributes = sorted(_names_in(code).all)
        found += [full for name in attributes if (full := f"{package}.{name}") in sys.modules]
    return found[roots:]


def closure_of(fn: types.FunctionType) -> Mapping[str, object]:
    pairs = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    return {name: value for name, cell in pairs if (value := _contents(cell)) is not Absent}


def reduce_cell(cell: types.CellType) -> tuple[Any, ...]:
    """A cell is an object of its own, so that closures which share a variable go on doing so."""
    return _empty_cell, (), (_contents(cell),), None, None, _fill_cell


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return Absent


def _empty_cell() -> types.CellType:
    return types.CellType()


def _fill_cell(cell: types.CellType, state: tuple[object]) -> None:
    if state[0] is not Absent:
        cell.cell_contents = state[0]


def functions_in(member: object) -> Iterator[types.FunctionType]:
    """Those behind an attribute of a class."""
    if isinstance(member, types.FunctionType):
        yield member
    elif isinstance(member, staticmethod | classmethod):
        yield from functions_in(member.__func__)
    elif isinstance(member, functools.cached_property):
        yield from functions_in(member.func)
    elif isinstance(member, property):
        for part in (member.fget, member.fset, member.fdel):
            yield from functions_in(part)
