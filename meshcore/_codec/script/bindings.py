"""Finding the bindings that some code needs, and which of them have changed.

Each is pickled alone, into a hash. That gives its version, the bindings that it needs in turn, and
a name to blame if it cannot be pickled.
"""

import builtins
import enum
import functools
import hashlib
import math
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from meshcore._base.errors import summarize
from meshcore._codec.pickler import IN_BAND, Pickler, parametrized
from meshcore._codec.script import classes, functions
from meshcore._codec.script.scopes import (
    Absent,
    ClassScope,
    ModuleScope,
    Scope,
    Version,
    class_scope,
    has_identity,
    is_by_value,
    is_importable,
    main_scope,
    module_scope,
)
from meshcore._codec.script.statements import Statement, statement_of

MAX_OPTIONAL = 16 << 20

_LAZY_IMPORT = getattr(types, "LazyImportType", None)  # from Python 3.15

_SCALARS = (type(None), bool, int, float)

Key = tuple[Scope, str]


class Untravelable(Exception):
    """The text names the binding and the code that uses it."""


class Stage(enum.IntEnum):
    """Unpickling may run a class's own code, so those that need less of it are bound first."""

    PLAIN = 0
    MENTIONS_CLASSES = 1
    RUNS_CODE = 2


class Binding(msgspec.Struct, eq=False):
    scope: Scope
    name: str
    value: Any
    version: Version = ()
    size: int = 0
    stage: Stage = Stage.PLAIN
    is_optional: bool = False
    needs: dict[Key, str] = msgspec.field(default_factory=dict)  # and the code that uses each
    may_need: list[Key] = msgspec.field(default_factory=list)
    files: set[str] = msgspec.field(default_factory=set)


class Imported(msgspec.Struct, frozen=True):
    """A global of an importable module that cannot be copied. The receiver has its own."""

    module: str
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (sys.modules[self.module], self.name)


class BindingPickler(Pickler):
    def __init__(self, file: object, closure: "Closure") -> None:
        super().__init__(file, IN_BAND)
        self.closure = closure

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, enum.Enum) and self.closure.is_whole and is_by_value(type(obj)):
            return classes.reduce_member(obj)
        if imported := _find_in_library(obj):
            return imported.__reduce__()
        return super().reducer_override(obj)

    def reduce_function(self, fn: types.FunctionType) -> Any:
        return functions.reduce_function(fn, self.globals_ref)

    def reduce_class(self, cls: type) -> Any:
        if self.closure.refer is not None:
            return self.closure.refer(cls)
        return classes.reduce_class(cls, self.closure.statement(cls))


def _find_in_library(obj: Any) -> Imported | None:
    """What a copy cannot stand for, as every process has its own.

    That is a sentinel such as `dataclasses.MISSING`, `os.environ`, and a method of a module's own
    object, as `random.seed` is.
    """
    kind = type(obj)
    if kind in (types.MethodType, types.BuiltinMethodType):
        kind = type(obj.__self__)
        if kind.__module__ == "builtins":  # a function of a module, or a class method
            return None
    elif obj is not os.environ and not (
        kind.__base__ is object and getattr(obj, "__dict__", None) == {}
    ):
        return None
    members = vars(sys.modules[kind.__module__]) if is_importable(kind.__module__) else {}
    return next(
        (Imported(kind.__module__, name) for name, it in members.items() if it is obj), None
    )


class _Hash:
    def __init__(self, limit: float) -> None:
        self.hash = hashlib.sha256()
        self.size = 0
        self._limit = limit

    def write(self, data: bytes) -> None:
        self.size += len(data)
        if self.size > self._limit:
            raise OverflowError
        self.hash.update(data)


class _Examiner(BindingPickler):
    """It notes what one binding needs.

    A class counts in the hash only by its token, since its attributes have versions of their own.
    What it is made of is put `aside`, to be looked through afterwards.
    """

    def __init__(self, file: _Hash, closure: "Closure", binding: Binding) -> None:
        super().__init__(file, closure)
        self.aside: list[object] = []
        self._binding = binding
        namespace = main_scope().namespace
        self.memo = {id(namespace): (0, namespace)}  # `globals()` is never copied

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is types.CodeType:  # marshal's bytes vary with reference counts
            return tuple, ((hash(obj), repr(obj.co_consts), obj.co_filename),)
        if isinstance(obj, type):
            if parametrized(obj):
                self._binding.stage = Stage.RUNS_CODE
        elif self.closure.has(type(obj)):
            self._binding.stage = Stage.RUNS_CODE
            if isinstance(obj, enum.Enum):
                self.aside += [vars(obj)] if self.closure.is_whole else []
                return tuple, ((type(obj), obj._name_ or obj._value_),)
        return super().reducer_override(obj)

    def reduce_function(self, fn: types.FunctionType) -> Any:
        note_function(self._binding, fn)
        return super().reduce_function(fn)

    def reduce_class(self, cls: type) -> Any:
        reduced = super().reduce_class(cls)
        if self.closure.is_whole:
            self.closure.note_class(self._binding, cls)
            self.aside.append(reduced[1:3])
        return str, (class_scope(cls).token,)


def note_function(binding: Binding, fn: types.FunctionType) -> None:
    if scope := functions.scope_of(fn):
        _note_code(binding, scope, fn.__code__, fn.__code__.co_qualname)
        _note_annotations(binding, scope, fn)


def _note_code(binding: Binding, scope: ModuleScope, code: types.CodeType, user: str) -> None:
    for name in functions.global_names(code):
        binding.needs.setdefault((scope, name), user)
    if scope.name == "__main__":
        binding.files.add(code.co_filename)
        if functions.finds_code_by_name(code):
            members = list(scope.members.items())
            binding.may_need += [(scope, name) for name, it in members if _is_scripts_code(it)]


def _is_scripts_code(value: object) -> bool:
    return type(value) is types.FunctionType or issubclass(type(value), type)


def _note_annotations(binding: Binding, scope: ModuleScope, obj: object) -> None:
    names = functions.names_in_annotations(functions.annotations_of(obj).values())
    binding.may_need += [(scope, name) for name in names]


class Closure:
    """All that one class or function needs, however indirectly.

    With `refer`, classes travel in snapshots of their own, and it gives their `__reduce__()`.
    """

    def __init__(self, refer: Callable[[type], Any] | None = None) -> None:
        self.refer = refer
        self.is_whole = refer is None
        self.root = Binding(main_scope(), "", None)
        self.bindings: dict[Key, Binding] = {}
        self.unassigned: list[tuple[str, str]] = []  # globals that are used, and have no value yet
        self.referred: dict[int, int] = {}  # the size of each snapshot that `refer` named, by id
        self._classes: dict[int, tuple[type, Statement | None]] = {}
        self._attributes: dict[Scope, dict[str, object]] = {}

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        return _names_by_identity(main_scope())

    def has(self, cls: type) -> bool:
        return id(cls) in self._classes or is_by_value(cls)

    def statement(self, cls: type) -> Statement | None:
        if id(cls) not in self._classes:
            self._classes[id(cls)] = cls, (statement := statement_of(cls))
            attributes = classes.attributes_of(cls, statement)
            self._attributes[class_scope(cls)] = dict(attributes)
        return self._classes[id(cls)][1]

    def note_class(self, binding: Binding, cls: type) -> None:
        statement, scope, user = self.statement(cls), class_scope(cls), cls.__qualname__
        if statement is not None:
            binding.stage = Stage.RUNS_CODE
        if binding.scope is scope:
            return
        binding.stage = max(binding.stage, Stage.MENTIONS_CLASSES)
        binding.needs |= {(scope, name): user for name in self._attributes[scope]}
        if statement is not None:
            _note_code(binding, statement.scope, statement.code, user)
        if module := module_scope(getattr(sys.modules.get(cls.__module__), "__dict__", {})):
            _note_annotations(binding, module, cls)
            if module.name == "__main__" and "<locals>" not in user:  # pickle finds it by this name
                binding.may_need.append((module, user.partition(".")[0]))

    def note_name(self, fn: types.FunctionType) -> None:
        """A function that is a global of the script is to be that global everywhere."""
        scope, name = self.root.scope, fn.__code__.co_qualname
        if scope.members.get(name) is fn:
            self.root.needs[scope, name] = name

    def examine(self, binding: Binding, limit: float = math.inf) -> bytes:
        """Fill in what it needs, and give its digest."""
        if type(binding.value) in _SCALARS and isinstance(binding.scope, ModuleScope):
            return pickle.dumps(binding.value)  # the most usual, on the path of every send
        examiner = _Examiner(file := _Hash(limit), self, binding)
        examiner.dump(binding.value)
        digest = file.hash.digest()
        if isinstance(binding.scope, ClassScope):
            examiner.aside.append(binding.scope.cls)
        while examiner.aside:
            examiner.dump(examiner.aside.pop())
        binding.size = file.size
        # An object that is also the value of a global has to stay that global's value.
        met = examiner.memo.copy().keys() & self._names.keys()
        binding.may_need += [(main_scope(), name) for name in sorted(self._names[it] for it in met)]
        return digest

    def complete(self) -> list[Binding]:
        """Find all that `root` needs, and give it in the order in which it is to be bound."""
        self._add(self.root.needs, math.inf)
        required = _in_order(self.bindings, self.root.needs)
        optional: list[Binding] = []
        wishes = [key for each in [self.root, *required] for key in each.may_need]
        tried: set[Key] = set()
        for key in wishes:
            if key in self.bindings or key in tried:
                continue
            tried.add(key)
            referred = dict(self.referred)
            try:
                added = self._add({key: ""}, MAX_OPTIONAL)
            except Untravelable:
                self.referred = referred
                continue
            for binding in _in_order(added, [key]):
                binding.is_optional = True
                optional.append(binding)
                wishes += binding.may_need
        return required + optional

    def _add(self, keys: dict[Key, str], limit: float) -> dict[Key, Binding]:
        """All that `keys` need, or none of it."""
        added: dict[Key, Binding] = {}
        pending = list(keys.items())
        referred = sum(self.referred.values())
        for key, user in pending:
            is_new = key not in added and key not in self.bindings
            if is_new and (binding := self._bind(*key, user, limit)):
                added[key] = binding
                limit -= binding.size
                pending += binding.needs.items()
        if sum(self.referred.values()) - referred > limit:
            raise Untravelable("its classes are too large")
        self.bindings |= added
        return added

    def _bind(self, scope: Scope, name: str, user: str, limit: float) -> Binding | None:
        value: Any = self._attributes.get(scope, scope.members).get(name, Absent)
        if type(value) is _LAZY_IMPORT:
            try:
                value = value.resolve()
            except ImportError:  # the script can do without it, so the worker can
                value = Absent
        if value is Absent and name not in scope.travelled:
            if not hasattr(builtins, name):
                self.unassigned.append((scope.token, name))
            return None
        module = scope.name if isinstance(scope, ModuleScope) and scope.is_home else None
        imported = Imported(module, name) if module and is_importable(module) else None
        binding = Binding(scope, name, imported if imported and type(value) is object else value)
        try:
            digest = self.examine(binding, limit)
        except Exception as error:
            if isinstance(error, Untravelable):
                raise
            if isinstance(scope, ClassScope) and self.statement(scope.cls):
                return None  # the statement makes one
            if imported is None or isinstance(error, OverflowError):
                raise Untravelable(f"{describe(scope, name, user)}: {summarize(error)}") from error
            digest = self.examine(binding := Binding(scope, name, imported))
        # From Python 3.14, a class's annotations are a new dictionary each time.
        binding.version = scope.version_of(name, scope.members.get(name), digest)
        return binding


def describe(scope: Scope, name: str, user: str = "") -> str:
    if isinstance(scope, ClassScope):
        return f"the class attribute {scope.cls.__qualname__}.{name}"
    return f"the global {name}" + (f", which {user} uses" if user else "")


def _names_by_identity(scope: ModuleScope) -> dict[int, str]:
    """A notebook's `_` and `_7` come and go, so they are nobody's name."""
    return {
        id(value): name
        for name, value in reversed(list(scope.members.items()))
        if has_identity(value)
        and name.strip("_0123456789")
        and not name.startswith("__")
        and not issubclass(type(value), type | types.ModuleType)
        and not (type(value) is types.FunctionType and not is_by_value(value))
    }


def _in_order(bindings: dict[Key, Binding], roots: Iterable[Key]) -> list[Binding]:
    """By stage, and within one, each after those that it needs, as far as cycles allow."""
    order: list[Binding] = []
    seen: set[Key] = set()
    stack: list[tuple[Binding | None, Iterator[Key]]] = [(None, iter(roots))]
    while stack:
        parent, keys = stack[-1]
        key = next((each for each in keys if each in bindings and each not in seen), None)
        if key is not None:
            seen.add(key)
            stack.append((bindings[key], iter(bindings[key].needs)))
        else:
            stack.pop()
            order += [parent] if parent else []
    return sorted(order, key=lambda binding: binding.stage)
