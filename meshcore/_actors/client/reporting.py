"""What a request tells the node's statistics, its trace and its observers.

- Only users' requests tell anything, and each does so once, however often it is asked to.
- With no trace and no observer, that costs two looks at the clock and an item in a list.
"""

import time
from collections.abc import Mapping, Sequence
from typing import ClassVar

from meshcore._actors.client.client import Client, Target
from meshcore._actors.client.sender import Sender
from meshcore._actors.endpoints import IN_ACTOR
from meshcore._actors.model.counts import CLIENT, Tally
from meshcore._actors.model.messages import RESERVE, Mode, Trace
from meshcore._actors.model.observers import SentEvent
from meshcore._actors.model.spans import Span


class Reporting:
    """The base of `ClientCall`, which sets all these."""

    MODE: ClassVar[Mode]
    IS_REPORTED: ClassVar[bool] = False  # it calls `report`, however it ends

    __slots__ = (
        "began",
        "client",
        "id",
        "is_withdrawn",
        "method",
        "sender",
        "span",
        "target",
        "trace",
    )

    client: Client
    target: Target
    method: str
    sender: Sender
    id: int
    is_withdrawn: bool
    began: float | None  # until it has been reported
    span: Span | None
    trace: Trace | None  # for its handlers

    def join_trace(self) -> None:
        """In its caller's context. One that is not reported passes that on, with no span."""
        spans, spec = self.client.spans, self.target.spec
        if self._is_users and self.MODE is not RESERVE:
            if self.IS_REPORTED:
                mode, ranks = self.MODE.name.lower(), len(self.target.ranks)
                name = spec.endpoint(self.method)
                self.span = spans.start_call(name, {"meshcore.mode": mode, "meshcore.ranks": ranks})
            self.trace = self.span.trace if self.span else spans.current()

    def report(self, errors: Mapping[int, Exception] | None = None) -> None:
        """For when its caller is done with it."""
        began, self.began = self.began, None
        client, tallies = self.client, self.target.routes.tallies
        try:
            tally = tallies[self.method]
        except KeyError:
            tally = tallies[self.method] = self._new_tally()
        if began is None or tally is None:
            return
        tally.seconds.append(seconds := client.counts.clock() - began)
        if errors:
            tally.errors.append(None)
        if not tally.is_listed:
            client.counts.note_change(tally)
        if self.span or client.observers:
            error = next(iter(errors.values())) if errors else None
            self._end_span(error)
            sender, target, kind = self.sender, self.target, type(error) if error else None
            request = self.MODE, self.method, self.id, time.monotonic() - seconds
            event = SentEvent(sender.id, sender.name, target.spec, target.ranks, *request, kind)
            for observer in client.observers:
                observer.sent(event)

    def report_items(self, outcomes: Sequence[object], own_error: Exception | None = None) -> None:
        """For one that stands for several calls. Those have ended, and each took all its time."""
        began, self.began = self.began, None
        if began is None or (tally := self._new_tally()) is None:
            return
        errors, counts = [it for it in outcomes if isinstance(it, Exception)], self.client.counts
        tally.seconds += [counts.clock() - began] * len(outcomes)
        tally.errors += [None] * len(errors)
        counts.note_change(tally)
        if self.span is not None:
            self.span.set_attribute("meshcore.items", len(outcomes))
        self._end_span(errors[0] if errors else own_error)

    @property
    def _is_users(self) -> bool:
        return self.target.spec.supervisor is not None and self.method != IN_ACTOR

    def _new_tally(self) -> Tally | None:
        spec = self.target.spec
        return Tally(spec.scope, CLIENT, spec.endpoint(self.method)) if self._is_users else None

    def _end_span(self, error: Exception | None) -> None:
        if self.span is not None:
            if self.is_withdrawn and error is None:
                self.span.set_attribute("meshcore.cancelled", True)
            self.span.end(error)
