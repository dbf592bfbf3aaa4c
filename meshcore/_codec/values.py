"""Pickling the values of one message."""

import io
import pickle
import types
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import msgspec

from meshcore._base.errors import summarize
from meshcore._codec.arrays import is_plain_array, reduce_array
from meshcore._codec.bare import BARE, pack_bare, unpack_bare
from meshcore._codec.extraction import LARGE, BufferExtractor
from meshcore._codec.pickler import IN_BAND, Pickler
from meshcore._codec.script import functions
from meshcore._codec.script.bindings import Untravelable
from meshcore._codec.script.definitions import Definition, Definitions
from meshcore._codec.script.scopes import known_scope
from meshcore._codec.script.snapshots import Unloadable
from meshcore._memory.parts import Part, Staged
from meshcore._protocol.frames import Bytes


class Payload(msgspec.Struct):
    """Pickled values, and what has to reach a peer along with them."""

    body: bytes
    definitions: Sequence[Definition] = ()
    attachments: Sequence[Any] = ()
    parts: Sequence[Any] = ()  # each a `Part` at first, and `Staged` by the time that it is sent
    size: int = 0  # of the body and the parts

    def __post_init__(self) -> None:
        self.size = len(self.body)
        for part in self.parts:
            self.size += part.size


class BadValue(Exception):
    """The value at `index` could not be pickled or unpickled. The caller knows its name."""

    def __init__(self, index: int, why: str) -> None:
        self.index = index
        self.why = why


class Attached:
    """A value that needs something to travel beside the message that it is in."""

    __slots__ = ()

    def _reduce_attached(
        self, definitions: list[Definition], attachments: list[Any]
    ) -> tuple[Any, ...]:
        """Like `__reduce__`, but it may add to what the `Payload` lists."""
        raise NotImplementedError


class Unpacking(msgspec.Struct):
    definitions: Definitions
    receiver: Any  # what the handles in the message should bind to
    attachments: Sequence[Any]


_unpacking: ContextVar[Unpacking | None] = ContextVar("meshcore_unpacking", default=None)
current_unpacking = _unpacking.get


def arriving_definitions() -> Definitions:
    unpacking = _unpacking.get()
    assert unpacking is not None
    return unpacking.definitions


def _class_for(id: int, token: str) -> Any:
    return arriving_definitions().resolve(id, token)


def _refer(definition: Definition, token: str) -> tuple[Any, ...]:
    return _class_for, (definition.id, token)


class Loaded(Attached):
    """Unpickling this binds what the receiver lacks of a definition."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition

    def _reduce_attached(self, definitions: list[Definition], attachments: list[Any]) -> Any:
        definitions += [*self._definition.needs, self._definition]
        return _load, (self._definition.id,)


def _load(id: int) -> object:
    return arriving_definitions().load(id)


_OURS = {each.__module__ for each in (reduce_array, _load, functions.scope_of, known_scope)}
_SCALARS = (type(None), int, float, bool)  # which need nothing of our pickler
_PARTS = (Part, Staged)
_NO_MODULE = " (install it where this arrived, or ship it with the launcher's code=)"


class _Pickler(Pickler):
    def __init__(self, table: Definitions, large: int = LARGE, *, extracts: bool = True) -> None:
        self.extractor = BufferExtractor(large)
        if extracts:
            super().__init__(self.extractor, 5, self.extractor.on_buffer)
        else:
            super().__init__(self.extractor, IN_BAND)
        self.extracts = extracts
        self.arrays: dict[Hashable, object] = {}
        self.table = table
        self.definitions: list[Definition] = []
        self.globals: dict[tuple[int, int], Definition | None] = {}  # by code and namespace
        self.attachments: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is types.FunctionType:
            if obj.__module__ in _OURS:
                return NotImplemented  # it would take a while to decide the same
            return super().reducer_override(obj)
        if self.extracts and hasattr(type(obj), "__dlpack__"):
            return reduce_array(obj, self.extractor, self.arrays) or super().reducer_override(obj)
        if isinstance(obj, Attached):
            return obj._reduce_attached(self.definitions, self.attachments)
        if isinstance(obj, type) and known_scope(obj):
            return self.reduce_class(obj)
        if isinstance(obj, _PARTS):
            return self.extractor.reduce(obj)
        return super().reducer_override(obj)

    def reduce_class(self, cls: type) -> Any:
        definition, token = self.table.of_class(cls)
        self.definitions.append(definition)
        return _refer(definition, token)

    def reduce_function(self, fn: types.FunctionType) -> Any:
        key = id(fn.__code__), id(fn.__globals__)
        if key not in self.globals:
            self.globals[key] = self.table.of_function(fn, _refer)
        definition, scope = self.globals[key], functions.scope_of(fn)
        if definition is None or scope is None:
            return functions.reduce_function(fn, self.globals_ref)
        name = fn.__code__.co_qualname
        version = (
            definition.version_of(scope.token, name) if scope.members.get(name) is fn else None
        )
        return functions.reduce_function(fn, self.globals_ref, version, Loaded(definition))


_dump = pickle.Pickler.dump  # cloudpickle's only rewords one error, at a cost on every call


class Codec:
    """Each value is a pickle of its own, so a failure has an index. They share one memo."""

    def __init__(
        self, definitions: Definitions | None = None, receiver: object = None, large: int = LARGE
    ) -> None:
        """From `large` bytes up, buffers leave the pickle."""
        self._large = large
        self.definitions = definitions or Definitions()
        self._plain = Unpacking(self.definitions, receiver, ())
        self._pickler = _Pickler(self.definitions, self._large)

    def bind(self, receiver: object) -> None:
        """Say what the handles in arriving messages are to use."""
        self._plain.receiver = receiver

    def clone(self, large: int) -> "Codec":
        """For another thread, since a codec is for one at a time."""
        return Codec(self.definitions, self._plain.receiver, large)

    def pack(self, values: Sequence[Any]) -> Payload:
        """Large buffers are left where they are, as the payload's `parts`."""
        if len(values) == 1:
            kind = type(value := values[0])
            if kind in _SCALARS or (kind is str and len(value) < 256):
                return Payload(pickle.dumps(value, 5))
            if is_plain_array(value):
                body, parts = pack_bare(value, self._large)
                return Payload(body, (), (), parts)
        pickler = self._pickler
        self._dump_all(pickler, values)
        extractor, pieces = pickler.extractor, pickler.extractor.pieces
        if len(pieces) == len(values):
            payload = Payload(b"".join(pieces))
        else:
            body, parts = extractor.separate()
            payload = Payload(body, parts=parts)
        size = len(payload.body) or payload.size  # a large pickle is one of the parts
        if size - extractor.kept > 512:
            # Clearing a memo takes as long as the largest that it has ever been.
            self._pickler = _Pickler(self.definitions, self._large)
        else:
            pieces.clear()
            extractor.kept = 0
            pickler.clear_memo()
            pickler.arrays.clear()
            pickler.globals_ref.clear()
            pickler.globals.clear()
        if pickler.definitions or pickler.attachments:
            payload.definitions, pickler.definitions = pickler.definitions, []
            payload.attachments, pickler.attachments = pickler.attachments, []
        return payload

    def pack_whole(self, values: Sequence[object]) -> Payload:
        """With everything in the body, however large."""
        pickler = _Pickler(self.definitions, extracts=False)
        self._dump_all(pickler, values)
        return Payload(b"".join(pickler.extractor.pieces), pickler.definitions, pickler.attachments)

    def unpack(
        self, body: Bytes, count: int, attachments: Sequence[Any] = (), buffers: Sequence[Any] = ()
    ) -> list[Any]:
        """`buffers` are what became of the payload's `parts`."""
        plain = self._plain
        token = _unpacking.set(
            Unpacking(plain.definitions, plain.receiver, attachments) if attachments else plain
        )
        values: list[Any] = []
        try:
            if buffers:
                body = body or buffers[-1]
            if count == 1 and body[0] == BARE:
                return [unpack_bare(body, buffers)]
            if count == 1:
                return [pickle.loads(body, buffers=buffers) if buffers else pickle.loads(body)]
            if count:
                load = pickle.Unpickler(io.BytesIO(body), buffers=buffers).load
                for _ in range(count):
                    values.append(load())  # noqa: PERF401 - its length is the failure's index
            return values
        except Exception as error:
            cause = error.__cause__ if isinstance(error, Unloadable) else error
            why = f"it needs {error}" if isinstance(error, Unloadable) else summarize(error)
            hint = _NO_MODULE if isinstance(cause, ModuleNotFoundError) else ""
            raise BadValue(len(values), why + hint) from cause
        finally:
            _unpacking.reset(token)

    def _dump_all(self, pickler: _Pickler, values: Sequence[object]) -> None:
        index = 0
        try:
            for value in values:
                _dump(pickler, value)
                index += 1
        except BaseException as error:
            self._pickler = _Pickler(self.definitions, self._large)
            if not isinstance(error, Exception):
                raise
            if isinstance(error, Untravelable):
                raise BadValue(index, f"it needs {error}") from error.__cause__
            raise BadValue(index, self._blame(values[index], error)) from error

    def _blame(self, value: object, error: Exception) -> str:
        """Say why `value` cannot be pickled, and which part of it is at fault."""
        path = ""
        for _ in range(0 if isinstance(error, RecursionError | MemoryError) else 8):
            for step, part in _parts(value):
                if part is not value and not self._can_pickle(part):
                    path, value = path + step, part
                    break
            else:
                break
        kind = value.__qualname__ if isinstance(value, type) else type(value).__qualname__
        where = f" at {path}" if path else ""
        return f"{summarize(error)} (the {kind}{where})"

    def _can_pickle(self, value: object) -> bool:
        try:
            _dump(_Pickler(self.definitions), value)
        except Exception:
            return False
        return True


def _parts(value: object) -> Iterator[tuple[str, object]]:
    """The first thousand things inside `value`, and how Python spells the way to each."""
    parts: Iterator[tuple[str, object]]
    if isinstance(value, dict):
        parts = ((f"[{key!r:.40}]", part) for key, part in value.items())
    elif isinstance(value, list | tuple):
        parts = ((f"[{index}]", part) for index, part in enumerate(value))
    elif isinstance(value, types.FunctionType):
        closure = functions.closure_of(value)
        parts = ((f"<{value.__name__}'s variable {name}>", it) for name, it in closure.items())
    else:
        members: Mapping[str, object] = getattr(value, "__dict__", {})
        parts = ((f".{name}", part) for name, part in members.items() if name[:2] != "__")
    return (part for _, part in zip(range(1000), parts, strict=False))
