"""Exceptions that cross from one process to another."""

import contextlib
import textwrap
import traceback
from types import TracebackType

from meshcore._base.errors import RemoteError, summarize
from meshcore._codec.values import BadValue, Codec, Parcel
from meshcore._protocol.frames import Bytes

_NOTE = "Raised in "
_OURS = ("meshcore._", "meshcore.graph.")
_MAX_TRACEBACK = 64 << 10


def pack_exception(codec: Codec, error: BaseException, where: str, limit: int) -> Parcel:
    """The facts, which always unpickle; the exception's parts; and the exception itself."""
    lines = traceback.format_exception(type(error), error, _from_user_code(error.__traceback__))
    text = "".join(lines).rstrip()
    if len(text) > _MAX_TRACEBACK:
        text = f"{text[: _MAX_TRACEBACK // 2]}\n...\n{text[-_MAX_TRACEBACK // 2 :]}"
    facts = (
        type(error).__name__,
        summarize(error),
        f"{_NOTE}{where}:\n{textwrap.indent(text, '  ')}",
    )
    why = "it is too large to send"
    # An exception that pickles itself may well leave out an attribute that cannot be pickled.
    for parts in [(type(error), error.args, vars(error)), (None, error.args, {}), (None, None, {})]:
        try:
            parcel = codec.pack_whole([facts, parts, error])
        except BadValue as bad:
            why = f"it cannot be pickled: {bad.why}"
        else:
            if len(parcel.body) <= limit:
                return parcel
    return codec.pack_whole([facts, why, None])


def unpack_exception(codec: Codec, body: Bytes) -> Exception:
    """The exception as its own type if that can be, and otherwise as a `RemoteError`."""
    (type_name, summary, note), error = codec.unpack(body, 1)[0], _rebuild(codec, body)
    if not isinstance(error, Exception):
        why = error if isinstance(error, str) else "it is not an Exception"
        error = RemoteError(f"{summary} [not rebuilt here, as {why}]", type_name)
    # A note from an earlier hop is in the new one's traceback already.
    with contextlib.suppress(Exception):  # its class can make anything of an attribute
        notes = [old for old in getattr(error, "__notes__", ()) if not old.startswith(_NOTE)]
        vars(error)["__notes__"] = [*notes, note]
    return error


def _rebuild(codec: Codec, body: Bytes) -> object:
    """The exception, or why there is none.

    Unpickling passes `args` to the constructor, which often takes other arguments, or makes other
    `args` of them. So they are put back afterwards, or the constructor is passed over.
    """
    try:
        _, parts, error = codec.unpack(body, 3)
    except BadValue as bad:
        parts, error = codec.unpack(body, 2)[1] if bad.index == 2 else (None,), None
        if parts[0] is None:
            return f"it cannot be unpickled: {bad.why}"
    if isinstance(parts, str):
        return parts
    cls, args, attributes = parts
    try:
        if error is None:
            error = cls.__new__(cls)
            vars(error).update(attributes)
        if args is not None:
            BaseException.__dict__["args"].__set__(error, args)  # even if it is frozen
    except Exception as failure:
        return f"it cannot be made: {summarize(failure)}"
    return error


def _from_user_code(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_OURS):
        frames = frames.tb_next
    return frames
