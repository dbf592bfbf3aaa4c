"""The provider of a worker whose code uses OpenTelemetry, and has set up none of its own."""

from collections.abc import Callable

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider, sampling

from meshcore._actors.telemetry.otel_traces import trace_of
from meshcore._actors.telemetry.records import Record


class _Forwarder(SpanProcessor):
    def __init__(self, export: Callable[[Record], None]) -> None:
        self._export = export

    def on_end(self, span: ReadableSpan) -> None:
        assert span.context and span.parent and span.start_time and span.end_time
        scope = span.instrumentation_scope
        record = Record(
            span.name,
            span.kind.name,
            trace_of(span.context, {}),
            span.parent.span_id,
            span.start_time,
            dict(span.attributes or {}),
            span.end_time,
            [(it.name, dict(it.attributes or {}), it.timestamp) for it in span.events],
            [(trace_of(it.context, {}), dict(it.attributes or {})) for it in span.links],
            (span.status.status_code.name, span.status.description),
            (scope.name, scope.version) if scope else ("", None),
        )
        self._export(record)


def forward_to(export: Callable[[Record], None]) -> None:
    """Set a provider, which begins no trace of its own."""
    provider = TracerProvider(sampling.ParentBased(sampling.ALWAYS_OFF), shutdown_on_exit=False)
    provider.add_span_processor(_Forwarder(export))
    trace.set_tracer_provider(provider)
