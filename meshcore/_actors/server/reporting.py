"""What an actor's handlers tell the node's statistics, their traces and its observers."""

import contextlib
from collections.abc import Iterator

from meshcore._actors.model.counts import SERVER, Tally
from meshcore._actors.model.messages import RESERVE, MeshSpec, Trace
from meshcore._actors.model.observers import HandledEvent
from meshcore._actors.server.calls import ServerCall
from meshcore._actors.server.server import Server


class HandlerReporter:
    def __init__(self, server: Server, spec: MeshSpec, name: str) -> None:
        self._server = server
        self._spec = spec
        self._name = name
        self._tallies = {
            method: Tally(spec.scope, SERVER, spec.endpoint(method))
            for method in (spec.endpoints if spec.supervisor else ())
        }

    @contextlib.contextmanager
    def tracing(self, call: ServerCall) -> Iterator[None]:
        """Inside this, `call.begin_span` begins a span that ends with the block."""

        def begin_span(parent: Trace) -> None:
            name, mode = self._spec.endpoint(call.request.method), call.request.mode.name.lower()
            attributes = {"meshcore.mode": mode, "meshcore.actor": self._name}
            stack.enter_context(self._server.spans.handling(name, attributes, parent))

        call.begin_span = begin_span
        with contextlib.ExitStack() as stack:
            yield

    def report(self, call: ServerCall, seconds: float, has_failed: bool) -> None:
        """For when its handler has ended."""
        tally = self._tallies.get(call.request.method)
        if tally is None or call.request.mode is RESERVE:
            return
        if call.items is None:
            tally.seconds.append(seconds)
        else:
            count, has_failed = sum(call.items), call.items[1]
            tally.seconds += [seconds / max(count, 1)] * count
        if has_failed:
            tally.errors.append(None)
        if not tally.is_listed:
            self._server.counts.note_change(tally)
        if self._server.observers:
            names = self._spec.name, self._name
            event = HandledEvent(call.request, call.association.ref, *names, call.began)
            for observer in self._server.observers:
                observer.handled(event)
