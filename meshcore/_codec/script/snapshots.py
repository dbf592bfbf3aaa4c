"""Some bindings as they were at one moment, in one pickle, so that what they share stays shared."""

import io
import linecache
import os
import pickle
import types
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from meshcore._base.errors import summarize
from meshcore._codec.script.bindings import Binding, BindingPickler, Closure, describe
from meshcore._codec.script.scopes import (
    Absent,
    ClassScope,
    ModuleScope,
    Scope,
    Version,
    class_scope,
    find_scope,
    has_identity,
    main_scope,
)

_LENGTH = 4


class Entry(msgspec.Struct, frozen=True, array_like=True):
    token: str
    name: str
    version: Version
    is_optional: bool


class Snapshot(msgspec.Struct, frozen=True, array_like=True):
    """In bytes: a pickle for each entry, all with one memo; then this; and then its length."""

    id: int
    maker: str  # the id of a node
    needs: list[int]  # the snapshots of classes that it only refers to
    entries: list[Entry]
    sources: dict[str, bytes]  # by file name: a worker cannot read a notebook's cells
    unassigned: list[tuple[str, str]]


def decode(data: bytes) -> Snapshot:
    start = -_LENGTH - int.from_bytes(data[-_LENGTH:])
    return msgspec.msgpack.decode(data[start:-_LENGTH], type=Snapshot)


def entries_of(bindings: Sequence[Binding]) -> list[Entry]:
    return [Entry(it.scope.token, it.name, it.version, it.is_optional) for it in bindings]


def write(closure: Closure, bindings: Sequence[Binding], maker: str, needs: list[int]) -> bytes:
    writer = _Writer(file := io.BytesIO(), closure, bindings)
    for binding in bindings:
        writer.write(binding)
    names = sorted({name for each in [closure.root, *bindings] for name in each.files})
    sources = {
        name: "".join(lines).encode(errors="replace")
        for name in names
        if name.isprintable() and (lines := linecache.getlines(name))
    }
    id = int.from_bytes(os.urandom(8)) >> 2 | 1 << 62
    snapshot = Snapshot(id, maker, needs, entries_of(bindings), sources, closure.unassigned)
    file.write(file.write(msgspec.msgpack.encode(snapshot)).to_bytes(_LENGTH))
    return file.getvalue()


class _Writer(BindingPickler):
    """It marks the value of a global wherever that occurs, since the receiver may have it."""

    def __init__(self, file: io.BytesIO, closure: Closure, bindings: Sequence[Binding]) -> None:
        self._globals: dict[int, list[tuple[Scope, str, Version]]] = {}
        for each in bindings:
            is_named = issubclass(type(each.value), type | types.ModuleType)
            if isinstance(each.scope, ModuleScope) and has_identity(each.value) and not is_named:
                names = self._globals.setdefault(id(each.value), [])
                names.append((each.scope, each.name, each.version))
        self._marked: object = Absent
        self._main = main_scope()
        super().__init__(file, closure)

    def write(self, binding: Binding) -> None:
        scope = binding.scope
        self.dump((scope.cls if isinstance(scope, ClassScope) else scope, binding.value))

    def persistent_id(self, obj: object) -> object:
        if obj is self._main.namespace:
            return self._main
        names = self._globals.get(id(obj))
        if names is None or obj is self._marked:  # the second is the copy within the mark
            self._marked = Absent
            return None
        self._marked = obj
        return obj, names


class _Reader(pickle.Unpickler):
    def persistent_load(self, mark: Any) -> object:
        if isinstance(mark, ModuleScope):
            return mark.namespace
        copy, names = mark
        own = (scope.own(name, version) for scope, name, version in names)
        return next((each for each in own if type(each) is type(copy)), copy)


def is_wanted(snapshot: Snapshot, *, overrides: bool) -> bool:
    """Whether this process lacks any of it."""
    return any(
        (scope := find_scope(entry.token)) is None
        or scope.wants(entry.name, entry.version, overrides=overrides)
        for entry in snapshot.entries
    )


def bind(snapshot: Snapshot, data: bytes, *, overrides: bool) -> Iterator[Any]:
    """Take what this process lacks. It gives each class and scope, which nothing else may hold."""
    for name, source in snapshot.sources.items():
        if name not in linecache.cache or linecache.cache[name][1:2] == (None,):
            linecache.cache[name] = (len(source), None, source.decode().splitlines(True), name)
    reader = _Reader(io.BytesIO(data))
    for entry in snapshot.entries:
        try:
            holder, value = reader.load()
            scope = holder if isinstance(holder, Scope) else class_scope(holder)
            scope.take(entry.name, entry.version, value, overrides=overrides)
        except Exception as error:
            if entry.is_optional:
                return  # so are all that follow
            where = (
                describe(known, entry.name) if (known := find_scope(entry.token)) else entry.name
            )
            raise Unloadable(f"{where}: {summarize(error)}") from error
        yield holder


class Unloadable(Exception):
    """The text names the binding."""
