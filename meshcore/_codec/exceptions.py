"""Exceptions that cross from one process to another."""

import contextlib
import textwrap
import traceback
from types import TracebackType

from meshcore._base.errors import RemoteError, summarize
from meshcore._codec.values import BadValue, Codec, Parcel
from meshcore._protocol.frames import Bytes

_NOTE = "Raised in "
_MAX_TRACEBACK = 64 << 10


def pack_exception(codec: Codec, error: BaseException, where: str, limit: int) -> Parcel:
    """Two values: the facts, which always unpickle, and then the exception, which may not."""
    lines = traceback.format_exception(type(error), error, _from_user_code(error.__traceback__))
    text = "".join(lines).rstrip()
    if len(text) > _MAX_TRACEBACK:
        text = f"{text[: _MAX_TRACEBACK // 2]}\n...\n{text[-_MAX_TRACEBACK // 2 :]}"
    facts = (
        type(error).__name__,
        summarize(error),
        f"{_NOTE}{where}:\n{textwrap.indent(text, '  ')}",
    )
    try:
        # Unpickling passes `args` to the constructor, which may well make other args of them.
        parcel = codec.pack([facts, (error, error.args)])
    except BadValue as bad:
        return codec.pack([facts, f"it cannot be pickled: {bad.why}"])
    return parcel if len(parcel.body) <= limit else codec.pack([facts, "it is too large to send"])


def unpack_exception(codec: Codec, body: Bytes) -> Exception:
    """The exception as its own type if that can be, and otherwise as a `RemoteError`."""
    try:
        facts, packed = codec.unpack(body, 2)
    except BadValue as bad:
        (facts,), packed = codec.unpack(body, 1), f"it cannot be unpickled: {bad.why}"
    type_name, summary, note = facts

    error: Exception
    if isinstance(packed, tuple) and isinstance(packed[0], Exception):
        error, args = packed
        with contextlib.suppress(AttributeError):  # a frozen one
            error.args = args
    else:
        why = packed if isinstance(packed, str) else "it is not an Exception"
        error = RemoteError(f"{summary} [not rebuilt here, as {why}]", type_name)
    # A note from an earlier hop is in the new one's traceback already.
    notes = [old for old in getattr(error, "__notes__", ()) if not str(old).startswith(_NOTE)]
    error.__dict__["__notes__"] = [*notes, note]
    return error


def _from_user_code(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("meshcore._"):
        frames = frames.tb_next
    return frames
