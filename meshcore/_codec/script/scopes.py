"""The modules and classes that travel by value, and the versions of their bindings.

A scope is *at home* in the process that defined it, and a *replica* in any other.
- A binding has a new version only when its value has changed at the sender, and a replica takes
  only a newer version than it has. So what a worker assigns stays until the script changes it.
- Nothing that arrives is bound at home.
- The tables are the whole process's, and keep no class or replica alive.
"""

import inspect
import os
import sys
import threading
import types
import weakref
from collections.abc import Mapping
from typing import Any, Final

import cloudpickle
import msgspec

from meshcore._base.system import register_at_fork

# Home counts from (1,). A replica that passes its own value on adds a count to the version that it
# was given, so that home's next change outranks all of those.
Version = tuple[int, ...]

_IMMUTABLE: Final = (type(None), bool, int, float, complex, str, bytes, tuple, frozenset, range)
_IMMUTABLE_TYPE: Final = 1 << 8  # the flag of a class that is written in C
_OWN_SCOPE: Final = "__meshcore_scope__"

lock = threading.RLock()  # an actor's thread may pickle while its loop does
register_at_fork(
    before=lock.acquire,
    after_in_parent=lock.release,
    after_in_child=lock._at_fork_reinit,  # type: ignore[attr-defined]
)


class Absent:
    """The value of a binding that has been deleted."""


class _Sent(msgspec.Struct, frozen=True):
    version: Version
    identity: int
    digest: bytes


class _Received(msgspec.Struct, frozen=True):
    version: Version
    identity: int


_scopes: weakref.WeakValueDictionary[str, "Scope"] = weakref.WeakValueDictionary()
find_scope = _scopes.get


def has_identity(value: object) -> bool:
    """Whether a program can tell `value` from a copy."""
    return type(value) not in _IMMUTABLE


class Scope:
    def __init__(self, token: str | None) -> None:
        """A replica has the `token` of its original."""
        self.is_home = token is None
        self.token = token or os.urandom(12).hex()
        self._sent: dict[str, _Sent] = {}
        self._received: dict[str, _Received] = {}
        _scopes[self.token] = self

    @property
    def members(self) -> Mapping[str, Any]:
        raise NotImplementedError

    @property
    def travelled(self) -> set[str]:
        """The names that other processes may have a value for."""
        return self._sent.keys() | self._received.keys()

    def version_of(self, name: str, value: object, digest: bytes) -> Version:
        """For sending `value`, whose pickle has that digest."""
        base: Version = ()
        if not self.is_home:
            base = self._received[name].version if name in self._received else (0,)
        last, identity = self._sent.get(name), id(value) if has_identity(value) else 0
        count = last.version[-1] if last else 0
        if last != _Sent((*base, count), identity, digest):
            last = self._sent[name] = _Sent((*base, count + 1), identity, digest)
        return self._sent[name].version

    def wants(self, name: str, version: Version, *, overrides: bool) -> bool:
        """Without `overrides`, the sender may only supply what is missing."""
        if self.is_home:
            return False
        if received := self._received.get(name):
            return overrides and version > received.version
        return overrides or self._lacks(name)

    def take(self, name: str, version: Version, value: object, *, overrides: bool) -> None:
        if self.wants(name, version, overrides=overrides):
            self._bind(name, value)
            is_a_stopgap = len(version) > 1 and not overrides  # so the script's own replaces it
            self._received[name] = _Received((0,) if is_a_stopgap else version, id(value))

    def own(self, name: str, version: Version) -> Any:
        """The object that stands for that version here, if it is still bound; or `Absent`."""
        known = (self._sent if self.is_home else self._received).get(name)
        value = self.members.get(name, Absent)
        if known and known.identity == id(value) and version[: len(known.version)] == known.version:
            return value
        return Absent

    def _lacks(self, name: str) -> bool:
        raise NotImplementedError

    def _bind(self, name: str, value: object) -> None:
        raise NotImplementedError


class ModuleScope(Scope):
    def __init__(self, namespace: dict[str, Any], token: str | None) -> None:
        super().__init__(token)
        self.namespace = namespace
        self.name: str = namespace["__name__"]

    @property
    def members(self) -> Mapping[str, Any]:
        return self.namespace

    def __reduce__(self) -> tuple[Any, ...]:
        facts = {key: self.namespace.get(key) for key in ("__name__", "__package__", "__file__")}
        return _module_scope, (self.token, facts)

    def _lacks(self, name: str) -> bool:
        return name not in self.namespace

    def _bind(self, name: str, value: object) -> None:
        if value is Absent:
            self.namespace.pop(name, None)
        else:
            self.namespace[name] = value


class ClassScope(Scope):
    def __init__(self, cls: type, token: str | None) -> None:
        super().__init__(token)
        key = id(cls)  # a metaclass may hash its classes in any way, or not at all
        self._cls = weakref.ref(cls, lambda _, pop=_classes.pop: pop(key))  # type: ignore[misc]
        _classes[key] = self

    @property
    def cls(self) -> Any:
        """`None` once it has been collected."""
        return self._cls()

    @property
    def members(self) -> Mapping[str, Any]:
        return vars(self.cls)  # type: ignore[no-any-return]

    def _lacks(self, name: str) -> bool:
        return True  # what it has is the empty class's

    def _bind(self, name: str, value: object) -> None:
        set_attribute(self.cls, name, value)


def set_attribute(cls: type, name: str, value: object) -> None:
    """The metaclass has had its say at home, so this passes over all of it that is Python."""
    native: Any = next(
        meta
        for meta in inspect.getmro(type(cls))
        if isinstance(vars(meta).get("__setattr__"), types.WrapperDescriptorType)
    )
    if value is not Absent:
        native.__setattr__(cls, name, value)
    elif name in vars(cls):
        native.__delattr__(cls, name)


_classes: dict[int, ClassScope] = {}
_modules: dict[str, ModuleScope] = {}


def known_scope(cls: type) -> ClassScope | None:
    return _classes.get(id(cls))


def class_scope(cls: type) -> ClassScope:
    with lock:
        return _classes.get(id(cls)) or ClassScope(cls, None)


def find_class(token: str) -> Any:
    scope = _scopes.get(token)
    return scope.cls if isinstance(scope, ClassScope) else None


def module_scope(namespace: dict[str, Any]) -> ModuleScope | None:
    """`None` for globals that are no module's, such as those of generated code."""
    replica = namespace.get(_OWN_SCOPE)
    if isinstance(replica, ModuleScope) and replica.namespace is namespace:
        return replica
    name = namespace.get("__name__", "")
    if getattr(sys.modules.get(name), "__dict__", None) is not namespace:
        return None
    with lock:
        if name not in _modules or _modules[name].namespace is not namespace:
            _modules[name] = ModuleScope(namespace, None)
        return _modules[name]


def main_scope() -> ModuleScope:
    return module_scope(vars(sys.modules["__main__"])) or ModuleScope({"__name__": ""}, None)


def replicate_main(token: str) -> types.ModuleType:
    """Make this process's `__main__` the replica of its owner's."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    _modules["__main__"] = ModuleScope(vars(module), token)
    return module


def _module_scope(token: str, facts: dict[str, Any]) -> Scope:
    """Any module but the owner's script gets a replica that is not in `sys.modules`."""
    with lock:
        if (scope := _scopes.get(token)) is None:
            namespace = {key: value for key, value in facts.items() if value is not None}
            namespace["__builtins__"] = __builtins__
            scope = namespace[_OWN_SCOPE] = ModuleScope(namespace, token)
        return scope


def is_importable(module: object) -> bool:
    if not isinstance(module, str) or module == "__main__" or module not in sys.modules:
        return False
    by_value = cloudpickle.list_registry_pickle_by_value()
    return not (by_value and any(f"{module}.".startswith(f"{package}.") for package in by_value))


def is_by_value(obj: Any) -> bool:
    """Whether a class or function is one that another process could not find by its name."""
    if isinstance(obj, type) and obj.__flags__ & _IMMUTABLE_TYPE:
        return False
    if not is_importable(module := getattr(obj, "__module__", "")):
        return True
    found: object = sys.modules[module]
    for name in obj.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is not obj
