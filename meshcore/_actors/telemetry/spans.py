"""One node's spans.

A process that has a tracer provider makes its spans with that. Any other makes `Record`s, and sends
them to its owner ten times a second, which plays them to its own provider or passes them on.
- Only a provider begins a trace, so its sampler decides, and a worker records only what it sampled.
- Tracing never slows or fails the job: an owner that cannot keep up loses spans, which is logged.
"""

import contextlib
import pickle
import random
import sys
import time
from collections import deque
from collections.abc import Iterator
from types import ModuleType

import anyio
import msgspec

from meshcore._actors.model.messages import EndedSpans, Trace
from meshcore._actors.model.spans import Attributes, Span, trace_var
from meshcore._actors.telemetry.records import CLIENT, SERVER, Record, describe_error
from meshcore._actors.wire.association import Association
from meshcore._actors.wire.dispatcher import Dispatcher
from meshcore._actors.wire.guard import LoopGuard
from meshcore._actors.wire.lossy import LossySender
from meshcore._base.address import NodeRef
from meshcore._base.loop import start_protected
from meshcore._delivery.remoting import Remoting
from meshcore._protocol.frames import Bytes

_PERIOD = 0.1
_GAPS = "traces will have gaps, since the owner is too busy to take spans in"
_SAMPLED = 1
_ids = random.SystemRandom()  # forks must differ, and the program's own generator is left alone


class _Recording:
    """A span in a process that has no provider."""

    def __init__(self, spans: "NodeSpans", record: Record) -> None:
        self.trace = record.trace
        self._spans = spans
        self._record = record

    def set_attribute(self, name: str, value: int) -> None:
        self._record.attributes[name] = value

    def add_event(self, name: str, attributes: Attributes) -> None:
        self._record.events.append((name, dict(attributes), time.time_ns()))

    def end(self, error: BaseException | None) -> None:
        record = self._record
        if error is not None:
            record.attributes["error.type"], text, event = describe_error(error)
            record.status = "ERROR", text
            self.add_event("exception", event)
        record.end = time.time_ns()
        self._spans.export(record)


class NodeSpans:
    def __init__(
        self, remoting: Remoting, guard: LoopGuard, dispatcher: Dispatcher, owner: NodeRef | None
    ) -> None:
        self.is_on = False
        self._remoting = remoting
        self._call_soon = guard.call_soon
        self._sender = LossySender(dispatcher, EndedSpans(), _GAPS)
        self._owner = owner
        self._ended: deque[Record] = deque()
        self._is_due = False
        dispatcher.on(EndedSpans, self._on_ended)

    def look_for_provider(self) -> None:
        self.is_on = self.is_on or bool((otel := self._otel()) and otel.has_provider())

    def current(self) -> Trace | None:
        return ((otel := self._otel()) and otel.current_trace()) or trace_var.get()

    def start_call(self, endpoint: str, attributes: Attributes) -> Span | None:
        return self._start(endpoint, CLIENT, attributes, self.current())

    @contextlib.contextmanager
    def handling(self, endpoint: str, attributes: Attributes, parent: Trace) -> Iterator[None]:
        self.is_on, otel, ref = True, self._otel(), self._remoting.ref
        if otel and self._owner and otel.may_forward():
            from meshcore._actors.telemetry.otel_forwarding import forward_to

            forward_to(self.export)  # the worker's own spans, and its libraries', as well as these
        where: Attributes = {"server.address": ref.hostname, "process.pid": ref.pid}
        span = self._start(endpoint, SERVER, {**attributes, **where}, parent)
        error, token = None, trace_var.set(trace := span.trace if span else parent)
        try:
            with otel.made_current(trace, span) if otel else contextlib.nullcontext():
                yield
        except Exception as raised:
            error = raised
            raise
        except BaseException:
            if span is not None:
                span.set_attribute("meshcore.cancelled", True)
            raise
        finally:
            trace_var.reset(token)
            if span is not None:
                span.end(error)
            del error

    def export(self, record: Record) -> None:
        """Any thread may call this."""
        self._ended.append(record)
        if not self._is_due:
            self._is_due = True
            self._call_soon(lambda: start_protected(self._remoting.group, self._flush_soon))

    def flush(self) -> None:
        self._is_due = False
        if records := [self._ended.popleft() for _ in range(len(self._ended))]:
            self._pass_on(pickle.dumps(records))

    def _otel(self) -> ModuleType | None:
        """A simulation's processes would all share one provider, so they have none."""
        api = sys.modules.get("opentelemetry.context")
        if not (hasattr(api, "attach") and self._remoting.platform.is_real):
            return None
        from meshcore._actors.telemetry import otel_traces

        return otel_traces

    def _start(
        self, name: str, kind: str, attributes: Attributes, parent: Trace | None
    ) -> Span | None:
        attributes = {"rpc.system.name": "meshcore", "rpc.method": name, **attributes}
        if (otel := self._otel()) and otel.has_provider():
            span: Span = otel.start_span(name, kind, attributes, parent)
            return span
        if parent is None or not parent.flags & _SAMPLED:
            return None
        trace = msgspec.structs.replace(parent, span=_ids.getrandbits(64) or 1)
        record = Record(name, kind, trace, parent.span, time.time_ns(), dict(attributes))
        return _Recording(self, record)

    async def _flush_soon(self) -> None:
        await anyio.sleep(_PERIOD)
        self.flush()

    def _on_ended(self, association: Association, ended: EndedSpans, body: Bytes) -> None:
        if (otel := self._otel()) and otel.has_provider():
            for record in pickle.loads(body):
                otel.play(record)
        else:
            self._pass_on(body)

    def _pass_on(self, records: Bytes) -> None:
        if self._owner is not None:  # or else the trace is another program's
            self._sender.send(self._owner, records)
