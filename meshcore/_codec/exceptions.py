"""Exceptions that cross from one process to another.

Pickle keeps neither an exception's cause nor its context, and calls a constructor that may take
other arguments. So each exception that can be reached from the first is packed by itself, with the
numbers of those that it links to. One that cannot be rebuilt is a `RemoteError` in its place.
"""

import contextlib
import textwrap
import traceback
import types
from typing import Any

import msgspec

from meshcore._base.errors import CallError, RemoteError, summarize
from meshcore._codec.values import BadValue, Codec, Payload
from meshcore._protocol.frames import Bytes

_NOTE = "Raised in "
_OURS = ("meshcore._", "meshcore.graph.")
_MAX_TRACEBACK = 64 << 10
_MAX_CHAIN = 100  # causes and contexts past this depth are in the traceback alone


class _Link(msgspec.Struct, array_like=True):
    type_name: str
    summary: str
    cause: int | None
    context: int | None
    suppresses_context: bool
    members: list[int] | None  # a group's
    errors: dict[int, int]  # a `CallError`'s, by rank
    body: bytes  # its parts and itself; or why there are none


class _Packed(msgspec.Struct, array_like=True):
    note: str
    links: list[_Link]


def pack_exception(codec: Codec, error: BaseException, where: str, limit: int) -> Payload:
    errors, numbers = [(error, 0)], {id(error): 0}

    def number(other: BaseException | None, depth: int) -> int | None:
        if other is not None and id(other) not in numbers and depth <= _MAX_CHAIN:
            numbers[id(other)] = len(errors)
            errors.append((other, depth))
        return numbers.get(id(other))

    packed, definitions = _Packed(_note(error, where), []), list[Any]()
    for each, depth in errors:
        payload = _pack_one(codec, each, limit)
        limit -= len(payload.body)
        definitions += payload.definitions
        members = None
        if isinstance(each, BaseExceptionGroup):
            members = [number(member, depth) or 0 for member in each.exceptions]
        by_rank = each.errors if isinstance(each, CallError) else {}
        ranks = {rank: number(it, depth) or 0 for rank, it in by_rank.items()}
        cause, context = number(each.__cause__, depth + 1), number(each.__context__, depth + 1)
        name, suppresses = type(each).__name__, each.__suppress_context__
        packed.links.append(
            _Link(name, summarize(each), cause, context, suppresses, members, ranks, payload.body)
        )
    return Payload(msgspec.msgpack.encode(packed), definitions)


def _note(error: BaseException, where: str) -> str:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_OURS):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if len(text) > _MAX_TRACEBACK:
        text = f"{text[: _MAX_TRACEBACK // 2]}\n...\n{text[-_MAX_TRACEBACK // 2 :]}"
    note = f"{_NOTE}{where}:\n{textwrap.indent(text, '  ')}"
    return note.encode(errors="backslashreplace").decode()


def _pack_one(codec: Codec, error: BaseException, limit: int) -> Payload:
    cls, fields = type(error), _fields_of(error)
    attempts: list[list[object]]
    if isinstance(error, BaseExceptionGroup):  # its own pickle would take its members along
        message = (error.message,)
        attempts = [[(cls, message, vars(error), fields), None], [(cls, message, {}, {}), None]]
    else:
        # An exception that pickles itself may well leave out an attribute that cannot be pickled.
        attempts = [
            [(cls, error.args, vars(error), fields), error],
            [(None, error.args, {}, fields), error],
            [(None, None, {}, {}), error],
        ]
    why = "it is too large to send"
    for values in attempts:
        try:
            payload = codec.pack_whole(values)
        except BadValue as bad:
            why = f"it cannot be pickled: {bad.why}"
        else:
            if len(payload.body) <= limit:
                return payload
    return codec.pack_whole([why, None])


def _fields_of(error: BaseException) -> dict[str, object]:
    """What is in neither `args` nor `__dict__`: slots, and the likes of `errno` and `filename`."""
    fields = {}
    for name, slot in _slots_of(type(error)).items():
        with contextlib.suppress(AttributeError):
            if (value := slot.__get__(error)) is not None or slot.__objclass__ is not OSError:
                fields[name] = value  # an OSError tells a filename of None from none
    return fields


def _slots_of(cls: type) -> dict[str, Any]:
    builtins = (BaseException, BaseExceptionGroup, AttributeError)  # the last has any object at all
    return {
        name: member
        for base in reversed(cls.__mro__)
        if base not in builtins
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and name != "__weakref__"
    }


def unpack_exception(codec: Codec, body: Bytes) -> Exception:
    """The exception as its own type if that can be, and otherwise as a `RemoteError`."""
    packed = msgspec.msgpack.decode(body, type=_Packed)
    errors: dict[int, BaseException] = {}

    def build(number: int) -> BaseException:
        if number not in errors:
            link = packed.links[number]
            members = None if link.members is None else [build(each) for each in link.members]
            error = _rebuild(codec, link.body, members)
            if not isinstance(error, BaseException if number else Exception):
                why = error if isinstance(error, str) else "it is not an Exception"
                error = RemoteError(f"{link.summary} [not rebuilt here, as {why}]", link.type_name)
            errors[number] = error
        return errors[number]

    for number, link in enumerate(packed.links):
        error = build(number)
        _set(error, "__cause__", None if link.cause is None else build(link.cause))
        _set(error, "__context__", None if link.context is None else build(link.context))
        _set(error, "__suppress_context__", link.suppresses_context)
        if isinstance(error, CallError):
            error.errors = {rank: build(each) for rank, each in link.errors.items()}  # type: ignore[misc]
    first: Any = errors[0]
    errors.clear()  # `build` is in a cycle
    # A note from an earlier hop is in the new one's traceback already.
    with contextlib.suppress(Exception):  # its class can make anything of an attribute
        notes = [old for old in getattr(first, "__notes__", ()) if not old.startswith(_NOTE)]
        vars(first)["__notes__"] = [*notes, packed.note]
    return first  # type: ignore[no-any-return]


def _rebuild(codec: Codec, body: Bytes, members: list[BaseException] | None) -> Any:
    """The exception, or why there is none.

    Unpickling passes `args` to the constructor, which often takes other arguments, or makes other
    `args` of them. So they are put back afterwards, or the constructor is passed over.
    """
    try:
        parts, error = codec.unpack(body, 2)
    except BadValue as bad:
        parts, error = codec.unpack(body, 1)[0] if bad.index else (None,), None
        if parts[0] is None:
            return _group_or(f"it cannot be unpickled: {bad.why}", members)
    if isinstance(parts, str):
        return _group_or(parts, members)
    cls, args, attributes, fields = parts
    try:
        if members is not None:
            args = (*args, members)
            error = BaseExceptionGroup.__new__(cls, *args)
        elif error is None or (isinstance(error, OSError) and cls is not None):
            # An OSError's constructor may have made a wrong errno or filename of those `args`.
            error = _native_base(cls).__new__(cls)
        vars(error).update(attributes)
        if args is not None:
            _set(error, "args", args)
        for name, value in fields.items():
            _slots_of(type(error))[name].__set__(error, value)
    except Exception as failure:
        return _group_or(f"it cannot be made: {summarize(failure)}", members)
    return error


def _group_or(why: str, members: list[BaseException] | None) -> object:
    """A group's members matter more than its class, since `except*` goes by them."""
    return BaseExceptionGroup(f"[not rebuilt here, as {why}]", members) if members else why


def _native_base(cls: type[BaseException]) -> Any:
    news = ((base, vars(base).get("__new__")) for base in cls.__mro__)
    return next(base for base, new in news if isinstance(new, types.BuiltinFunctionType))


def _set(error: BaseException, name: str, value: object) -> None:
    vars(BaseException)[name].__set__(error, value)  # even if it is frozen
