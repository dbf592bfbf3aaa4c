"""A span that has ended, on its way to a process that has a provider."""

import traceback
from typing import Any, Final

import msgspec

from meshcore._actors.model.messages import Trace
from meshcore._base.errors import summarize
from meshcore._base.release import RELEASE

CLIENT: Final = "CLIENT"  # as `SpanKind` names them
SERVER: Final = "SERVER"


class Record(msgspec.Struct):
    name: str
    kind: str
    trace: Trace  # its own place
    parent: int
    start: int  # in nanoseconds, since the epoch
    attributes: dict[str, Any]
    end: int = 0
    events: list[tuple[str, dict[str, Any], int]] = []
    links: list[tuple[Trace, dict[str, Any]]] = []
    status: tuple[str, str | None] | None = None  # as `StatusCode` names it, and its description
    library: tuple[str, str | None] = ("meshcore", RELEASE)


def name_of_type(kind: type) -> str:
    """For `error.type`."""
    module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    return module + kind.__qualname__


def describe_error(error: BaseException) -> tuple[str, str, dict[str, str]]:
    """Its type, a span's status, and the attributes of the event."""
    kind, text = name_of_type(type(error)), summarize(error)
    stack = "".join(traceback.format_exception(error)).encode(errors="backslashreplace").decode()
    return (
        kind,
        text,
        {
            "exception.type": kind,
            "exception.message": text.partition(": ")[2],
            "exception.stacktrace": stack,
        },
    )
