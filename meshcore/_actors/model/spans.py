"""What the client and the server know of OpenTelemetry's traces. `telemetry` does the rest.

Nothing here imports OpenTelemetry. A process that lacks it passes traces on all the same.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Protocol, TypeAlias

from meshcore._actors.model.messages import Trace

Attributes: TypeAlias = Mapping[str, str | int]

# That of the running handler. OpenTelemetry's own current span comes first, where there is one.
trace_var: ContextVar[Trace | None] = ContextVar("meshcore_trace", default=None)


class Span(Protocol):
    @property
    def trace(self) -> Trace:
        """For its children."""

    def set_attribute(self, name: str, value: int) -> None: ...

    def add_event(self, name: str, attributes: Attributes) -> None: ...

    def end(self, error: BaseException | None) -> None: ...


class Spans(Protocol):
    is_on: bool  # once this process has a provider, or has been sent a trace

    def current(self) -> Trace | None: ...

    def start_call(self, endpoint: str, attributes: Attributes) -> Span | None:
        """A child of the current span, if anyone would see it."""

    def handling(
        self, endpoint: str, attributes: Attributes, parent: Trace
    ) -> AbstractContextManager[None]:
        """A span that is current inside it."""


def carry_trace() -> Callable[[], None]:
    """Call this in a thread, and what it gives in the task that works for that thread."""
    trace, api = trace_var.get(), sys.modules.get("opentelemetry.context")
    context = api.get_current() if api and hasattr(api, "attach") else None

    def adopt() -> None:
        trace_var.set(trace)
        if api and context is not None:
            api.attach(context)

    return adopt
