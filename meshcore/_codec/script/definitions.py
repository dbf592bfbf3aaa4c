"""The snapshots that one node has made or been sent.

A message does not carry a class or a function's globals. It names a `Definition`, which each peer
is sent once. A definition lives while a class, a message or a peer's interest holds it.
- A function's globals are looked at each time that it is sent. A class is looked at again after
  each spawn, which keeps an instance as cheap to send as any other value.
- A replica of a class is passed on as it came, so a worker's own state never rides on its replies.
"""

import contextlib
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from meshcore._codec.script import snapshots
from meshcore._codec.script.bindings import Closure, note_function
from meshcore._codec.script.scopes import (
    ClassScope,
    Version,
    class_scope,
    find_class,
    known_scope,
    lock,
)

_FUNCTIONS, _FUNCTION_BYTES = 64, 32 << 20  # of those sent most lately, beyond the very last


class Definition:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.snapshot = snapshots.decode(data)
        self.id = self.snapshot.id
        self.needs: Sequence[Definition] = ()
        self.overrides = False  # whether it may replace values that this process has
        self.is_loaded = False
        # While a peer is interested the replicas stay, with whatever has been assigned in them.
        self.kept: list[object] | None = None

    def version_of(self, token: str, name: str) -> Version | None:
        entries = self.snapshot.entries
        return next((it.version for it in entries if (it.token, it.name) == (token, name)), None)


class Definitions:
    def __init__(self, maker: str = "") -> None:
        self.alive: weakref.WeakValueDictionary[int, Definition] = weakref.WeakValueDictionary()
        self.on_new: Callable[[Definition], object] = lambda definition: None
        self.on_class: Callable[[Definition], object] = lambda definition: None
        self._maker = maker
        self._of_classes: weakref.WeakKeyDictionary[ClassScope, tuple[Definition, int]] = (
            weakref.WeakKeyDictionary()
        )
        self._of_functions: dict[Hashable, Definition] = {}
        self._spawns = 0
        self._as_owner = False

    def add(self, data: bytes) -> Definition:
        """The definitions that it needs must be alive."""
        definition = Definition(data)
        definition.needs = [self.alive[id] for id in definition.snapshot.needs if id in self.alive]
        self.alive[definition.id] = definition
        self.on_new(definition)
        return definition

    @contextlib.contextmanager
    def spawning(self, *, as_owner: bool) -> Iterator[None]:
        """A worker that spawns on processes of its own is their script, replicas and all."""
        with lock:
            self._spawns += 1
            self._as_owner = as_owner
            try:
                yield
            finally:
                self._as_owner = False

    def of_class(self, cls: type) -> tuple[Definition, str]:
        """And the token of the class. It raises `Untravelable`."""
        scope = known_scope(cls) or class_scope(cls)
        known, spawns = self._of_classes.get(scope, (None, 0))
        if known and (spawns == self._spawns or not (scope.is_home or self._as_owner)):
            return known, scope.token
        with lock:
            closure = Closure()
            closure.root.value = cls
            closure.examine(closure.root)
            definition = self._define(closure, known)
            self._of_classes[scope] = definition, self._spawns
        if definition is not known:
            self.on_class(definition)
        return definition, scope.token

    def of_function(
        self, fn: types.FunctionType, refer: Callable[[Definition, str], Any]
    ) -> Definition | None:
        """Its globals, if it needs any. `refer` gives the `__reduce__()` of a class among them."""

        def refer_to(cls: type) -> Any:
            definition, token = self.of_class(cls)
            closure.referred[definition.id] = len(definition.data)
            return refer(definition, token)

        with lock:
            root = (closure := Closure(refer_to)).root
            note_function(root, fn)
            closure.note_name(fn)
            key = tuple((scope.token, name) for scope, name in [*root.needs, *root.may_need])
            key += tuple(root.files)  # type: ignore[arg-type]
            if not key:
                return None
            definition = self._define(closure, known := self._of_functions.pop(key, None))
            self._of_functions[key] = definition
            if definition is not known:
                self._forget_old_functions()
        return definition if definition.snapshot.entries or definition.snapshot.sources else None

    def _forget_old_functions(self) -> None:
        room = _FUNCTION_BYTES
        for age, (key, definition) in enumerate(reversed(list(self._of_functions.items()))):
            room -= sum(len(each.data) for each in [definition, *definition.needs])
            if age and (room < 0 or age >= _FUNCTIONS):
                del self._of_functions[key]

    def _define(self, closure: Closure, known: Definition | None) -> Definition:
        bindings = closure.complete()
        ids = list(closure.referred)
        if known and (known.snapshot.entries, known.snapshot.needs) == (
            snapshots.entries_of(bindings),
            ids,
        ):
            return known
        definition = self.add(snapshots.write(closure, bindings, self._maker, ids))
        definition.is_loaded = True
        return definition

    def load(self, id: int) -> list[object]:
        """Bind what this process lacks of it. The result holds the classes that were made."""
        definition = self.alive[id]
        if definition.is_loaded and definition.kept is not None:
            return []
        with lock:
            holders: list[object] = []
            if snapshots.is_wanted(definition.snapshot, overrides=definition.overrides):
                holders += snapshots.bind(
                    definition.snapshot, definition.data, overrides=definition.overrides
                )
            for holder in holders:
                if isinstance(holder, type):
                    self._pass_on_with(class_scope(holder), definition)
            if definition.kept is not None:
                definition.kept += holders
            definition.is_loaded = True
        return holders

    def resolve(self, id: int, token: str) -> Any:
        """A class, as of that definition or a later one."""
        cls, definition = find_class(token), self.alive.get(id)
        if cls is not None and (definition is None or definition.is_loaded):
            return cls
        assert definition is not None
        if cls is not None and (scope := class_scope(cls)).is_home:
            self._pass_on_with(scope, definition)
            return cls
        definition.is_loaded = False
        _held = self.load(id)
        return find_class(token)

    def _pass_on_with(self, scope: ClassScope, definition: Definition) -> None:
        if scope not in self._of_classes or (definition.overrides and not scope.is_home):
            self._of_classes[scope] = definition, self._spawns
