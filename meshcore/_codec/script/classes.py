"""A class by value: an empty one with the same bases and layout, to which its attributes are bound.

Its metaclass, its bases' `__init_subclass__` and its decorators all ran at home, and what they did
is in those attributes and in the script's globals. So none of them runs again, unless it is a
library's that may have changed more than the class: see `statements`.
"""

import abc
import contextlib
import enum
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from meshcore._codec.script import statements
from meshcore._codec.script.functions import annotations_of
from meshcore._codec.script.scopes import Absent, ClassScope, class_scope, find_class, set_attribute

# These come with the empty class, or are caches.
_NOT_BOUND = (
    "__module__",
    "__slotnames__",
    "__struct_",
    "__msgspec_",
    "_abc_impl",
    "__annotate__",
    "__annotate_func__",
    "__annotations_cache__",
)
_LAYOUT = (types.MemberDescriptorType, types.GetSetDescriptorType)
_STRUCT_OPTIONS = (
    "array_like",
    "cache_hash",
    "dict",
    "eq",
    "forbid_unknown_fields",
    "frozen",
    "gc",
    "omit_defaults",
    "order",
    "repr_omit_defaults",
    "tag",
    "tag_field",
    "weakref",
)


def attributes_of(
    cls: type, statement: statements.Statement | None
) -> Iterator[tuple[str, object]]:
    """What is bound to its replica."""
    members = dict(vars(cls))
    if sys.version_info >= (3, 14) and (annotations := annotations_of(cls)):
        members["__annotations__"] = annotations
    if members.get("__pydantic_complete__"):
        members["__pydantic_parent_namespace__"] = None  # every local of the defining function
    for name, value in members.items():
        if name.startswith(_NOT_BOUND) or _is_layout(value, cls):
            continue
        # A class travels only as the holder of some binding, and every class has this one.
        is_doc = name == "__doc__" and isinstance(value, str | None)
        if statement is None or is_doc or statement.may_have_changed(name, value):
            yield name, value
    for name in sorted(class_scope(cls).travelled - members.keys()):
        yield name, Absent


def _is_layout(member: object, cls: type) -> bool:
    if not isinstance(member, _LAYOUT):
        return False
    # From Python 3.15, all classes share the descriptors of these two.
    return member.__objclass__ is cls or member.__name__ in ("__dict__", "__weakref__")


def reduce_class(cls: type, statement: statements.Statement | None) -> tuple[Any, ...]:
    """Like `cls.__reduce__()`, for the empty class."""
    make: Callable[..., type]
    namespace: dict[str, Any] = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    args: tuple[Any, ...] = (type(cls), cls.__name__, cls.__bases__, namespace)
    if statement is not None:
        make, args = statement.reduce()
    elif issubclass(cls, msgspec.Struct):
        if "__orig_bases__" in vars(cls):  # which Generic looks at
            namespace["__orig_bases__"] = vars(cls)["__orig_bases__"]
        make, args = _make_struct, (*args, *_describe_struct(cls))
    else:
        if "__slots__" in vars(cls):
            namespace["__slots__"] = [name for name, it in vars(cls).items() if _is_layout(it, cls)]
        make = _make_by_its_metaclass if statements.has_library_hooks(cls) else _make_quietly
    # The state comes after the class has been made, so it can mention the class.
    state = [_virtual_subclasses(cls)] if isinstance(cls, abc.ABCMeta) else None
    return _replicate, (class_scope(cls).token, make, args), state, None, None, _register


def _replicate(token: str, make: Callable[..., type], args: tuple[Any, ...]) -> type:
    if (cls := find_class(token)) is None:
        ClassScope(cls := make(*args), token)
    return cls  # type: ignore[no-any-return]


class _Made(BaseException):
    pass


class _Interruption:
    """`type.__new__` calls `__set_name__` once the class is whole, and `__init_subclass__` next.

    That hook cannot be left out in any other way, and it may need keywords that nothing records.
    """

    cls: type

    def __set_name__(self, owner: type, name: str) -> None:
        self.cls = owner
        raise _Made


def _make_quietly(meta: Any, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> type:
    interruption = _Interruption()
    try:
        type.__new__(meta, name, bases, {**namespace, "_meshcore_stop": interruption})
    except (_Made, RuntimeError) as error:  # Python 3.11 wraps it in the second
        if not isinstance(error.__cause__ or error, _Made):
            raise
    cls = interruption.cls
    set_attribute(cls, "_meshcore_stop", Absent)
    if isinstance(cls, abc.ABCMeta):  # its own registry and caches, not those of a base
        set_attribute(cls, "_abc_impl", vars(abc.ABCMeta("", (), {}))["_abc_impl"])
    return cls


def _make_by_its_metaclass(
    meta: Any, name: str, bases: tuple[type, ...], namespace: dict[str, Any]
) -> type:
    """With no statement to run, a library still gets to see the class, if it will take it empty."""
    with contextlib.suppress(Exception):
        return types.new_class(name, bases, {"metaclass": meta}, lambda it: it.update(namespace))
    return _make_quietly(meta, name, bases, namespace)


def _virtual_subclasses(cls: type) -> list[type]:
    references = abc._get_dump(cls)[0]  # type: ignore[attr-defined]
    return sorted((each for ref in references if (each := ref()) is not None), key=repr)


def _register(cls: Any, state: list[list[type]]) -> None:
    for each in state[0]:
        abc.ABCMeta.register(cls, each)


def _describe_struct(cls: Any) -> tuple[list[tuple[Any, ...]], dict[str, Any], bool]:
    """msgspec keeps a class's fields in C, where only its metaclass can put them."""
    names, own = cls.__struct_fields__, annotations_of(cls)
    defaults = dict(zip(reversed(names), reversed(cls.__struct_defaults__), strict=False))
    fields = []
    for name, encoded in zip(names, cls.__struct_encode_fields__, strict=True):
        default = defaults.get(name, msgspec.NODEFAULT)
        if type(default).__name__ == "Factory" and type(default).__module__ == "msgspec._core":
            fields.append((name, encoded, {"default_factory": default.factory}))
        else:
            fields.append((name, encoded, {"default": default}))
    options = {name: getattr(cls.__struct_config__, name) for name in _STRUCT_OPTIONS}
    options["kw_only"] = any(name in own and name not in cls.__match_args__ for name in names)
    options["rename"] = {name: encoded for name, encoded, _ in fields}
    return [each for each in fields if each[0] in own], options, hasattr(cls, "__post_init__")


def _make_struct(
    meta: Any,
    name: str,
    bases: tuple[type, ...],
    namespace: dict[str, Any],
    fields: list[tuple[Any, ...]],
    options: dict[str, Any],
    has_post_init: bool,
) -> type:
    body = {name: msgspec.field(name=encoded, **default) for name, encoded, default in fields}
    body["__annotations__"] = dict.fromkeys(body, Any)
    if has_post_init:  # msgspec looks it up now, and the real one is bound later
        body["__post_init__"] = lambda self: self.__post_init__()
    cls: type = meta(name, bases, namespace | body, **options)
    for placeholder in ("__annotations__", "__post_init__"):
        if placeholder in vars(cls):
            delattr(cls, placeholder)
    return cls


def reduce_member(member: enum.Enum) -> tuple[Any, ...]:
    """An enum's members are among its attributes, so they cannot be looked up in those."""
    cls = type(member)
    base: Any = next(
        each
        for each in cls.__mro__
        if isinstance(vars(each).get("__new__"), types.BuiltinFunctionType)
    )
    if base is object:
        args = ()
    elif hasattr(base, "__getnewargs__"):
        args = base.__getnewargs__(member)
    else:
        args = base.__reduce__(member)[1]
    make = _make_member, (cls, member._name_, member._value_, base, args)
    return *make, vars(member), None, None, _fill_member


def _make_member(cls: Any, name: str, value: object, base: Any, args: tuple[Any, ...]) -> object:
    made = vars(cls).get("_member_map_", {})
    if name in made:
        return made[name]
    if issubclass(cls, enum.Flag) and value in vars(cls).get("_value2member_map_", ()):
        return cls._value2member_map_[value]
    member = base.__new__(cls, *args)
    vars(member).update(_name_=name, _value_=value)  # so that it can be hashed
    return member


def _fill_member(member: enum.Enum, state: dict[str, object]) -> None:
    for name, value in state.items():
        vars(member).setdefault(name, value)
