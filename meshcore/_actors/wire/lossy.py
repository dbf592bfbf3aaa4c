"""Sending records of a trace, which may be dropped rather than pile up for a busy receiver."""

from meshcore._actors.model.messages import EndedSpans, Traced
from meshcore._actors.wire.dispatcher import Dispatcher
from meshcore._base.address import NodeRef
from meshcore._base.loop import logger
from meshcore._protocol.frames import Bytes

_MAX_BACKLOG = 64 << 20


class LossySender:
    def __init__(self, dispatcher: Dispatcher, head: EndedSpans | Traced, warning: str) -> None:
        """The `warning` is logged at the first loss."""
        self._dispatcher = dispatcher
        self._head = head
        self._warning = warning
        self._has_warned = False

    def send(self, to: NodeRef, records: Bytes) -> None:
        association = self._dispatcher.association(to)
        if association.peer.session.backlog < _MAX_BACKLOG:
            association.send(self._head, records)
        elif not self._has_warned:
            self._has_warned = True
            logger.warning(self._warning)
