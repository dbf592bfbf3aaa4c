"""Classes that travel by value: those from a script, a notebook, a REPL or a function.

Such a class is pickled once, as a `Definition`, and messages name it by a token. A process keeps
the first definition of a token that it meets. So an instance that comes back is an instance of
the original class, and that class is never overwritten, as it would be by cloudpickle alone.
"""

import io
import os
import pickle
import weakref
from collections.abc import Callable
from typing import Any

import msgspec

from meshcore._codec.pickler import IN_BAND, Pickler

# One table for the whole process, as cloudpickle has.
_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


class Definition(msgspec.Struct, frozen=True, eq=False):
    """A pickled class, and the token of each by-value class that it brings along."""

    tokens: tuple[str, ...]
    data: bytes


def is_by_value(obj: object, reduced: Any) -> bool:
    """Whether `reduced`, which cloudpickle made of `obj`, is the definition of a class."""
    return isinstance(obj, type) and reduced is not NotImplemented and len(reduced) == 6


def _token_of(cls: type) -> str:
    if cls not in _tokens:
        _register(cls, os.urandom(12).hex())
    return _tokens[cls]


def _register(cls: type, token: str) -> None:
    _tokens[cls] = token
    _classes[token] = cls


def _fill_once(cls: type, state: tuple[str, Callable[[type, Any], object], Any]) -> None:
    token, fill, contents = state
    if cls not in _tokens:
        fill(cls, contents)
        _register(cls, token)


class _DefinitionPickler(Pickler):
    def __init__(self) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, IN_BAND)
        self.found: dict[str, type] = {}

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if not is_by_value(obj, reduced):
            return reduced
        make, args, contents, _, _, fill = reduced
        contents[0].pop("__slotnames__", None)  # a cache, left by pickling an instance
        self.found[_token_of(obj)] = obj
        return make, args, (_token_of(obj), fill, contents), None, None, _fill_once


class ClassTable:
    """The by-value classes that one node has sent or been sent."""

    def __init__(self) -> None:
        self.definitions: dict[str, Definition] = {}
        self._alive: dict[str, type] = {}  # a peer may name any of these at any time
        self._own: dict[type, str] = {}
        self._written: set[str] = set()  # tokens whose definitions were made here
        self._stale: set[str] = set()

    def known_token(self, cls: type) -> str | None:
        return self._own.get(cls)

    def define(self, cls: type) -> str:
        """The token of `cls`, which has a definition from now on."""
        token = _token_of(cls)
        if token not in self.definitions or token in self._stale:
            pickler = _DefinitionPickler()
            pickler.dump(cls)
            self.definitions[token] = Definition(tuple(pickler.found), pickler.file.getvalue())
            self.learn(self.definitions[token])
            self._written.add(token)
            self._stale.discard(token)
            self._alive.update(pickler.found)
        self._own[cls] = token
        return token

    def forget_definition(self, cls: type) -> None:
        """Have `cls` pickled afresh for peers that do not have it yet, if it is our own."""
        if (token := self._own.get(cls)) and token in self._written:
            self._stale.add(token)
            del self._own[cls]

    def learn(self, definition: Definition) -> None:
        """Keep a definition. It is loaded only when needed, so that a failure has a caller."""
        for token in definition.tokens:
            self.definitions.setdefault(token, definition)

    def resolve(self, token: str) -> type:
        if token not in self._alive:
            definition = self.definitions[token]
            # Holding the result keeps the classes alive until they have been picked up below.
            _loaded = None if token in _classes else pickle.loads(definition.data)
            for each in definition.tokens:
                if cls := _classes.get(each):
                    self._alive[each] = cls
        return self._alive[token]
