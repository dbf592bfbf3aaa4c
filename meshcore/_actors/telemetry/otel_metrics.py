"""The statistics of all this process's nodes, as OpenTelemetry's metrics.

They are read when the provider asks, on its thread, so they cost a call nothing. The one histogram
does, since the API can only be given those one value at a time.
- No label has a value for each rank, process or host.
- A counter never falls, so a node that has closed leaves its sums behind.
"""

import functools
import math
import threading
import time
from collections.abc import Callable, Iterator

from opentelemetry import metrics

from meshcore._actors.client.client import Client
from meshcore._actors.model import counts
from meshcore._actors.model.observers import HandledEvent, SentEvent
from meshcore._actors.telemetry.records import name_of_type
from meshcore._actors.telemetry.statistics import (
    CallStatistics,
    ProcStatistics,
    queue_depth,
    summarize_counts,
)
from meshcore._base.release import RELEASE

Labels = dict[str, str]
Reading = Callable[[ProcStatistics], Iterator[tuple[float, Labels]]]


def has_provider() -> bool:
    """The API has no public name for the one that stands in until another is set."""
    return not type(metrics.get_meter_provider()).__module__.startswith("opentelemetry.metrics")


class Meter:
    """It is also an observer, for the histogram."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._clients: list[Client] = []
        self._closed = counts.Sums(float)
        meter = metrics.get_meter("meshcore", RELEASE)
        for name, unit, description, reading in _COUNTERS:
            observe = functools.partial(self._observe, reading)
            meter.create_observable_counter(f"meshcore.{name}", [observe], unit, description)
        observe = functools.partial(self._observe, lambda it: iter([(it.queue_depth, {})]))
        meter.create_observable_up_down_counter(
            "meshcore.queue.depth", [observe], "{message}", "Sent from here, and yet to start"
        )
        self._durations = meter.create_histogram(
            "rpc.client.call.duration",
            "s",
            "Calls that this process made",
            explicit_bucket_boundaries_advisory=counts.BOUNDS,
        )

    def add(self, client: Client) -> None:
        with self._lock:
            self._clients.append(client)

    def remove(self, client: Client) -> None:
        with self._lock:
            self._clients.remove(client)
            _add_to(self._closed, client)

    def sent(self, event: SentEvent) -> None:
        labels = {"rpc.system.name": "meshcore", "rpc.method": event.to.endpoint(event.method)}
        if event.error is not None:
            labels["error.type"] = name_of_type(event.error)
        self._durations.record(time.monotonic() - event.began, labels)

    def handled(self, event: HandledEvent) -> None:
        pass

    def _observe(self, reading: Reading, options: object) -> list[metrics.Observation]:
        with self._lock:
            sums = counts.Sums(float, self._closed)
            for client in self._clients:
                _add_to(sums, client)
            depth = sum(queue_depth(client, None) for client in self._clients)
        return [metrics.Observation(*each) for each in reading(summarize_counts(sums, depth))]


@functools.cache
def own_meter() -> Meter:
    """A provider takes each instrument once."""
    return Meter()


def _add_to(sums: counts.Sums, client: Client) -> None:
    for key, value in client.counts.read().items():
        sums[key] += value


def _endpoints(statistics: ProcStatistics) -> Iterator[tuple[CallStatistics, Labels]]:
    for side, table in ((counts.CLIENT, statistics.calls), (counts.SERVER, statistics.handlers)):
        for name, each in table.items():
            yield each, {"rpc.method": name, "meshcore.side": side}


def _by_endpoint(field: str) -> Reading:
    return lambda it: ((getattr(each, field), labels) for each, labels in _endpoints(it))


def _buckets(statistics: ProcStatistics) -> Iterator[tuple[float, Labels]]:
    for each, labels in _endpoints(statistics):
        for bound, count in each.within.items():
            yield count, labels | {"le": "+Inf" if bound == math.inf else str(bound)}


def _by_path(statistics: ProcStatistics) -> Iterator[tuple[float, Labels]]:
    return ((size, {"meshcore.path": path}) for path, size in statistics.bytes_by_path.items())


_COUNTERS: list[tuple[str, str, str, Reading]] = [
    ("calls", "{call}", "Calls, casts and streams that have ended", _by_endpoint("count")),
    ("errors", "{call}", "Calls that failed", _by_endpoint("errors")),
    ("time", "s", "How long calls took, in all", _by_endpoint("seconds")),
    ("calls.within", "{call}", "Calls that took at most `le` seconds", _buckets),
    ("restarts", "{restart}", "Failures that led to one", lambda it: iter([(it.restarts, {})])),
    (
        "casts.returned",
        "{cast}",
        "Casts that came back",
        lambda it: iter([(it.returned_casts, {})]),
    ),
    ("transferred", "By", "Large data that workers sent and received", _by_path),
]
