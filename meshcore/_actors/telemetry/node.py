"""One node's telemetry, and finding the providers that its program has set."""

import functools
import sys
from collections.abc import Callable

from meshcore._actors.client.client import Client
from meshcore._actors.model.observers import Observer
from meshcore._actors.telemetry.spans import NodeSpans
from meshcore._actors.telemetry.statistics import (
    ProcStatistics,
    Reporter,
    queue_depth,
    summarize_counts,
)


class Telemetry:
    """It looks for providers as each block opens, and once a second while there are calls."""

    def __init__(self, client: Client, spans: NodeSpans, observers: list[Observer]) -> None:
        self.reporter = Reporter(client, self.look_for_providers)
        self._client = client
        self._spans = spans
        self._observers = observers
        self._leave_meter: Callable[[], None] | None = None
        self.look_for_providers()

    def look_for_providers(self) -> None:
        self._spans.look_for_provider()
        api, remoting = sys.modules.get("opentelemetry.metrics"), self._client.remoting
        # A worker's numbers are its owner's to give, or they would be counted twice.
        is_owner = remoting.platform.is_real and remoting.ref.leader is None
        if self._leave_meter is None and is_owner and hasattr(api, "get_meter_provider"):
            from meshcore._actors.telemetry import otel_metrics

            if otel_metrics.has_provider():
                (meter := otel_metrics.own_meter()).add(self._client)
                self._observers.append(meter)
                self._leave_meter = functools.partial(meter.remove, self._client)

    def statistics_of(self, scope: str) -> Callable[[], ProcStatistics]:
        """From now on. Any thread may call what this gives, even after the node has closed."""
        self.look_for_providers()
        client, kept = self._client, self._client.counts.keep(scope)
        return lambda: summarize_counts(client.counts.read(kept), queue_depth(client, scope))

    def flush(self) -> None:
        self.reporter.flush()
        self._spans.flush()

    def close(self) -> None:
        if self._leave_meter is not None:
            self._leave_meter()
