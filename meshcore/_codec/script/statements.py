"""Making a class by running its `class` statement again, as importing its module would.

That is for a class which a library builds or registers, through a metaclass, `__init_subclass__` or
a decorator. What the library did is not all in the class's attributes, so it has to do it again.
The statement is used only if it is sure to mean the same: it is the only one of that name, is in no
loop, and uses no variable of a function around it.
"""

import __future__

import ast
import builtins
import copy
import functools
import importlib
import inspect
import linecache
import sys
import types
from collections.abc import Iterator
from typing import Any

import msgspec

from meshcore._codec.script.functions import functions_in, global_names, scope_of, submodules_used
from meshcore._codec.script.scopes import ModuleScope, is_by_value, module_scope

# What these do to a class is all in its attributes.
_SELF_CONTAINED = {
    "abc",
    "attr",
    "builtins",
    "collections",
    "dataclasses",
    "enum",
    "functools",
    "meshcore",
    "msgspec",
    "pydantic",
    "typing",
    "typing_extensions",
}
# Every process needs one of these of its own, and only the statement can say how to make it.
_PER_PROCESS = {"_contextvars", "_queue", "_thread", "queue", "threading"}
_GIVEN = ("<bases>", "<metaclass>")  # no program can have variables of these names
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Statement(msgspec.Struct, frozen=True):
    scope: ModuleScope
    name: str
    code: types.CodeType
    bases: tuple[Any, ...]
    meta: type | None  # if the statement names it
    reads: list[str]  # the globals that it needs at once, as its methods do not
    libraries: set[str]  # the packages that take part

    def may_have_changed(self, name: str, value: object) -> bool:
        """Whether an attribute is bound over what the statement gives. A library's own are not."""
        is_special = name[0] == name[-1] == "_" and not any(functions_in(value))
        return not is_special and self._is_the_scripts(value, 4)

    def _is_the_scripts(self, value: Any, depth: int) -> bool:
        if isinstance(value, list | tuple | set | frozenset | dict) and depth:
            parts = [*value, *value.values()] if isinstance(value, dict) else value
            if not all(self._is_the_scripts(part, depth - 1) for part in parts):
                return False
        if functions := list(functions_in(value)):
            return not any(is_by_value(fn) and _is_a_wrapper(fn) for fn in functions)
        if isinstance(value, type):
            is_made_by_a_library = is_by_value(value) and has_library_hooks(value)
            return not is_made_by_a_library and _package_of(value) not in self.libraries
        is_foreign = _package_of(type(value)) in self.libraries | _PER_PROCESS
        return not is_foreign and not hasattr(type(value), "__get__")

    def reduce(self) -> tuple[Any, tuple[Any, ...]]:
        members = self.scope.members
        values = {name: members[name] for name in self.reads if name in members}
        modules = submodules_used(self.code, map(members.get, global_names(self.code)))
        return _run, (self.scope, self.name, self.code, self.bases, self.meta, values, modules)


def _run(
    scope: ModuleScope,
    name: str,
    code: types.CodeType,
    bases: tuple[Any, ...],
    meta: type | None,
    values: dict[str, object],
    modules: list[str],
) -> Any:
    for module in modules:
        importlib.import_module(module)
    for key, value in values.items():
        scope.namespace.setdefault(key, value)
    variables = dict[str, Any](zip(_GIVEN, (bases, meta), strict=True))
    exec(code, scope.namespace, variables)
    return variables[name]


def has_library_hooks(cls: type) -> bool:
    """Whether a library, other than those known to leave it at that, saw the class being made."""
    return any(map(_is_a_librarys, _hooks_of(cls)))


def _hooks_of(cls: type) -> list[type]:
    bases = [each for each in cls.__mro__[1:] if "__init_subclass__" in vars(each)]
    return [*inspect.getmro(type(cls)), *bases]


def _definition_of(hook: Any) -> Any:
    """The class or function that says whose it is."""
    hook = hook.__self__ if isinstance(hook, types.MethodType) else hook
    return hook if isinstance(hook, type | types.FunctionType) else type(hook)


def _package_of(obj: object) -> str:
    return str(obj.__module__).partition(".")[0]


def _is_a_librarys(hook: Any) -> bool:
    registers = isinstance(hook, types.MethodType) and hook.__name__ == "register"  # as ABCs do
    hook = _definition_of(hook)
    return (registers or _package_of(hook) not in _SELF_CONTAINED) and not is_by_value(hook)


def _is_a_wrapper(fn: types.FunctionType) -> bool:
    """A library's, which the statement has made afresh."""
    scope = scope_of(fn)
    return scope is None or scope.name != fn.__module__


def statement_of(cls: type) -> Statement | None:
    """The statement to run, if `cls` needs that and has one."""
    methods = [fn for member in vars(cls).values() for fn in functions_in(member)]
    prefix = f"{cls.__qualname__}."
    methods = [fn for fn in methods if fn.__code__.co_qualname.startswith(prefix)]
    module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    scope = module_scope(methods[0].__globals__ if methods else module)
    # A hook of the script's would do again what is already in the script's globals.
    if scope is None or any(map(is_by_value, _hooks_of(cls))):
        return None
    found = _find(cls, scope, [fn.__code__ for fn in methods])
    if found is None:
        return None
    node = copy.copy(found.node)
    node.decorator_list = [it for it in node.decorator_list if not _is_scripts_decorator(it, scope)]
    decorators = [_resolve(each, scope) for each in node.decorator_list]
    hooks = filter(_is_a_librarys, [*_hooks_of(cls), *(it for it in decorators if it is not None)])
    libraries = {_package_of(_definition_of(each)) for each in hooks}
    if not libraries and not any(type(it).__module__ in _PER_PROCESS for it in vars(cls).values()):
        return None
    code = _compile(node, cls, found)
    if found.variables.intersection(global_names(code)):
        return None
    bases = vars(cls).get("__orig_bases__", cls.__bases__)
    if getattr(node, "type_params", None):
        bases = bases[:-1]  # the statement adds Generic itself
    reads = sorted(set(_read_at_once(node)) & set(global_names(code)) - {node.name, *_GIVEN})
    if {*reads} - {*scope.members, *vars(builtins), *_variables_of(node)}:
        return None  # it read a global that has been deleted
    meta = type(cls) if "<metaclass>" in code.co_names else None
    return Statement(scope, node.name, code, bases, meta, reads, libraries)


class _Found(msgspec.Struct, frozen=True):
    node: ast.ClassDef
    qualname: str
    filename: str
    flags: int
    variables: frozenset[str]  # of the functions and classes around it
    is_in_a_loop: bool


def _find(cls: type, scope: ModuleScope, methods: list[types.CodeType]) -> _Found | None:
    line: int | None
    if methods:
        files, line = [methods[0].co_filename], methods[0].co_firstlineno
    else:
        cells = [name for name, entry in list(linecache.cache.items()) if entry[1:2] == (None,)]
        file = scope.members.get("__file__")
        files, line = [file] if file else cells[::-1], vars(cls).get("__firstlineno__")
    for file in files:
        source = "".join(linecache.getlines(file))
        if f"class {cls.__name__}" not in source:
            continue
        matches = [
            each
            for each in _statements_in(source, file)
            if each.qualname == cls.__qualname__ and (line is None or _spans(each.node, line))
        ]
        if matches:
            return matches[0] if len(matches) == 1 and not matches[0].is_in_a_loop else None
    return None


def _spans(node: ast.ClassDef, line: int) -> bool:
    first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
    return first <= line <= (node.end_lineno or first)


@functools.lru_cache(16)
def _statements_in(source: str, filename: str) -> list[_Found]:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # it has been edited, or is a cell with IPython's own syntax
        return []
    is_postponed = any(
        isinstance(each, ast.ImportFrom) and each.module == "__future__" for each in tree.body
    )
    flags = __future__.annotations.compiler_flag if is_postponed else 0

    def search(parent: ast.AST, prefix: str, around: list[ast.AST]) -> Iterator[_Found]:
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.ClassDef):
                scopes = [it for it in around if isinstance(it, (*_FUNCTIONS, ast.ClassDef))]
                variables = frozenset(name for it in scopes for name in _variables_of(it))
                in_a_loop = any(isinstance(it, ast.For | ast.While) for it in around)
                yield _Found(node, prefix + node.name, filename, flags, variables, in_a_loop)
                yield from search(node, f"{prefix}{node.name}.", [*around, node])
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                yield from search(node, f"{prefix}{node.name}.<locals>.", [*around, node])
            elif not isinstance(node, ast.expr):
                yield from search(node, prefix, [*around, node])

    return list(search(tree, "", []))


def _variables_of(parent: ast.AST) -> Iterator[str]:
    for node in ast.iter_child_nodes(parent):
        match node:
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
                yield name
            case ast.AsyncFunctionDef(name=name) | ast.arg(arg=name):
                yield name
            case ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.alias():
                yield node.asname or node.name.partition(".")[0]
            case _:
                yield from _variables_of(node)


def _read_at_once(parent: ast.AST) -> Iterator[str]:
    later = parent.body if isinstance(parent, ast.FunctionDef | ast.AsyncFunctionDef) else []
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.Name):
            yield node.id
        elif node not in later:
            yield from _read_at_once(node)


def _resolve(node: ast.expr, scope: ModuleScope) -> Any:
    """What a decorator names, or is a call of. `None` if that is no global."""
    match node:
        case ast.Call(func=inner):
            return _resolve(inner, scope)
        case ast.Attribute(value=inner, attr=name):
            return getattr(_resolve(inner, scope), name, None)
        case ast.Name(id=name):
            return scope.members.get(name)
    return None


def _is_scripts_decorator(node: ast.expr, scope: ModuleScope) -> bool:
    decorator = _resolve(node, scope)
    return decorator is not None and is_by_value(_definition_of(decorator))


def _compile(node: ast.ClassDef, cls: type, found: _Found) -> types.CodeType:
    """The bases and the metaclass are given as values, so they need not be globals."""
    node.bases = [ast.Starred(ast.Name("<bases>", ast.Load()), ast.Load())]
    node.keywords = [each for each in node.keywords if each.arg != "metaclass"]
    if type(cls) is not type and len(node.keywords) < len(found.node.keywords):
        node.keywords.append(ast.keyword("metaclass", ast.Name("<metaclass>", ast.Load())))
    if cls.__qualname__ != node.name:
        rename = ast.Assign([ast.Name("__qualname__", ast.Store())], ast.Constant(cls.__qualname__))
        node.body = [*node.body, rename]
    module = ast.fix_missing_locations(ast.Module([node], []))
    code: types.CodeType = compile(module, found.filename, "exec", found.flags, dont_inherit=True)
    return code
