"""Between OpenTelemetry's tracing API and meshcore's `Trace` and `Record`."""

import contextlib
import copy
import functools
import importlib.util
import threading
from collections.abc import Iterator
from typing import Any

from opentelemetry import baggage, context, trace

from meshcore._actors.model.messages import Trace
from meshcore._actors.model.spans import Attributes, Span
from meshcore._actors.telemetry.records import Record, describe_error
from meshcore._base.release import RELEASE

_MAX_BAGGAGE = 64 << 10  # characters. It goes in a message's head, and W3C asks for 8,192 bytes.


class _Live:
    """A span of this process's provider."""

    def __init__(self, span: trace.Span, carried: dict[str, str]) -> None:
        self.span = span
        self.trace = trace_of(span.get_span_context(), carried)

    def set_attribute(self, name: str, value: int) -> None:
        self.span.set_attribute(name, value)

    def add_event(self, name: str, attributes: Attributes) -> None:
        self.span.add_event(name, attributes)

    def end(self, error: BaseException | None) -> None:
        if error is not None and self.span.is_recording():
            kind, text, event = describe_error(error)
            self.span.set_attribute("error.type", kind)
            self.span.set_status(trace.StatusCode.ERROR, text)
            self.span.add_event("exception", event)
        self.span.end()


def has_provider() -> bool:
    unset = trace.ProxyTracerProvider | trace.NoOpTracerProvider
    return not isinstance(trace.get_tracer_provider(), unset)


def trace_of(place: trace.SpanContext, carried: dict[str, str]) -> Trace:
    state = place.trace_state.to_header()
    return Trace(place.trace_id.to_bytes(16), place.span_id, int(place.trace_flags), state, carried)


def current_trace() -> Trace | None:
    place = trace.get_current_span().get_span_context()
    return trace_of(place, _current_baggage()) if place.is_valid else None


def start_span(name: str, kind: str, attributes: Attributes, parent: Trace | None) -> Span:
    is_here = parent is None or parent == current_trace()
    within = None if parent is None or is_here else _context_of(parent)
    span = _tracer(trace.get_tracer_provider()).start_span(
        name, within, trace.SpanKind[kind], attributes
    )
    return _Live(span, parent.baggage if parent else _current_baggage())


@contextlib.contextmanager
def made_current(place: Trace, span: Span | None) -> Iterator[None]:
    token = context.attach(_context_of(place, span.span if isinstance(span, _Live) else None))
    try:
        yield
    finally:
        context.detach(token)


def may_forward() -> bool:
    """Whether `otel_forwarding` can set a provider."""
    return isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider) and _has_sdk()


def play(record: Record) -> None:
    """Give it to this process's provider."""
    tracer = _player(trace.get_tracer_provider(), record.library)
    _ids.span = record.trace.span
    parent = _context_of(
        Trace(record.trace.id, record.parent, record.trace.flags, record.trace.state)
    )
    links = [trace.Link(_place_of(place), attributes) for place, attributes in record.links]
    kind = trace.SpanKind[record.kind]
    span = tracer.start_span(record.name, parent, kind, record.attributes, links, record.start)
    for event in record.events:
        span.add_event(*event)
    if record.status is not None:
        span.set_status(trace.StatusCode[record.status[0]], record.status[1])
    span.end(record.end)


class _Ids(threading.local):
    """The API lets no span choose its id, which its children have already named as their parent."""

    span = 0

    def generate_span_id(self) -> int:
        return self.span


_ids = _Ids()


@functools.lru_cache(maxsize=256)
def _player(provider: trace.TracerProvider, library: tuple[str, str | None]) -> Any:
    tracer: Any = copy.copy(provider.get_tracer(*library))
    if hasattr(tracer, "id_generator"):  # as the SDK's has
        tracer.id_generator = _ids
    return tracer


@functools.lru_cache(maxsize=1)
def _tracer(provider: trace.TracerProvider) -> trace.Tracer:
    return provider.get_tracer("meshcore", RELEASE)


@functools.cache
def _has_sdk() -> bool:
    return importlib.util.find_spec("opentelemetry.sdk") is not None


def _current_baggage() -> dict[str, str]:
    carried, room = {}, _MAX_BAGGAGE
    for name, value in baggage.get_all().items():
        pair = [str(it).encode(errors="backslashreplace").decode() for it in (name, value)]
        if (size := sum(map(len, pair))) <= room:
            carried[pair[0]], room = pair[1], room - size
    return carried


def _place_of(place: Trace) -> trace.SpanContext:
    flags, state = trace.TraceFlags(place.flags), trace.TraceState.from_header([place.state])
    return trace.SpanContext(int.from_bytes(place.id), place.span, True, flags, state)


def _context_of(place: Trace, span: trace.Span | None = None) -> context.Context:
    span = span or trace.NonRecordingSpan(_place_of(place))
    found = trace.set_span_in_context(span, context.Context())
    for name, value in place.baggage.items():
        found = baggage.set_baggage(name, value, found)
    return found
