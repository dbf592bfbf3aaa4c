"""Giving workers' log records, and meshcore's own, to handlers whose streams may be full."""

import functools
import logging
import os
import pickle
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import anyio
import msgspec

from meshcore._actors.running.logs import handler_with
from meshcore._agent import messages
from meshcore._base.address import NodeRef
from meshcore._base.loop import logger
from meshcore._delivery.peer import Peer
from meshcore._delivery.remoting import Remoting
from meshcore._procs import outlets
from meshcore._procs.outlets import NEVER_FULL, Feed, Piece, Text
from meshcore._protocol.frames import AGENT, Bytes

_MOST_HELD = 10_000  # of meshcore's own, which have no worker to make wait


class _Call(Piece):
    """For a handler that does its own writing."""

    def __init__(self, handler: logging.Handler, record: logging.LogRecord) -> None:
        super().__init__(_descriptor_of(handler))
        self._handler = handler
        self._record = record

    def write_all(self) -> None:
        try:
            self._handler.handle(self._record)
        except Exception:
            self._handler.handleError(self._record)


class _Line(Text):
    """What a `StreamHandler` would write. As there, an error is no more than reported."""

    def __init__(self, handler: logging.Handler, record: logging.LogRecord) -> None:
        assert isinstance(handler, logging.StreamHandler)
        super().__init__(handler.stream, handler.format(record) + handler.terminator, 2)
        self._handle_error = functools.partial(handler.handleError, record)

    def write_some(self, until: float) -> bool:
        try:
            return super().write_some(until)
        except Exception:
            self._handle_error()
            return True


def _descriptor_of(handler: logging.Handler) -> int:
    """rich's handler has a `console`, and others that write to a stream have a `stream`."""
    stream = getattr(getattr(handler, "console", None), "file", getattr(handler, "stream", None))
    if stream is None:
        return NEVER_FULL
    return outlets.descriptor_of(stream, 1 if stream is sys.stdout else 2)


def _piece_for(handler: logging.Handler, record: logging.LogRecord) -> Piece | None:
    call, kind = _Call(handler, record), type(handler)
    is_plain = kind.emit is logging.StreamHandler.emit and kind.handle is logging.Handler.handle
    if call.fd == NEVER_FULL or not is_plain:
        return call
    if not (passed := handler.filter(record)):
        return None
    return _Line(handler, passed if isinstance(passed, logging.LogRecord) else record)


class _Source(msgspec.Struct):
    received: int = 0
    unwritten: int = 0
    askers: dict[Peer, None] = {}


class Records:
    """Those of one block's workers. `forwarding.py` has the other end."""

    def __init__(self, remoting: Remoting, feed: Feed) -> None:
        self._remoting = remoting
        self._feed = feed
        self._sources: weakref.WeakKeyDictionary[Peer, _Source] = weakref.WeakKeyDictionary()

    async def serve(self, leader: NodeRef) -> None:
        self._remoting.handlers[AGENT] = _on_message
        _blocks[leader.id] = self
        try:
            await anyio.sleep_forever()
        finally:
            del _blocks[leader.id]

    def take(self, sender: Peer, logged: messages.Logged) -> None:
        source = self._sources.setdefault(
            self._remoting.peers.get(logged.worker, sender), _Source()
        )
        if logged.wants_answer:
            source.askers[sender] = None
        source.unwritten += 1
        is_new, source.received = (
            logged.number > source.received,
            max(logged.number, source.received),
        )
        if is_new and (piece := _open(logged)):
            self._feed.put(piece, functools.partial(_on_written, source))
        else:
            _on_written(source)


_blocks: dict[str, Records] = {}  # by leader


def _on_message(peer: Peer, head: bytes, body: Bytes) -> None:
    message = messages.decode(body)
    if isinstance(message, messages.Logged) and (records := _blocks.get(message.leader)):
        records.take(peer, message)


def _open(logged: messages.Logged) -> Piece | None:
    record = logging.makeLogRecord(pickle.loads(logged.record))
    if handler := handler_with(logged.handler):
        try:
            if _passes(logging.getLogger(record.name).filters, record):
                return _piece_for(handler, record)
        except Exception:  # a filter's or a formatter's, which must not cost the link
            handler.handleError(record)
    return None


def _passes(filters: list[Any], record: logging.LogRecord) -> bool:
    users = logging.Filterer()
    users.filters = [each for each in filters if each is not _unless_it_could_block]
    return bool(users.filter(record))


def _on_written(source: _Source) -> None:
    source.unwritten -= 1
    while source.askers and not source.unwritten:
        messages.tell(source.askers.popitem()[0], messages.Handled(source.received))


def _unless_it_could_block(record: logging.LogRecord) -> bool:
    """The first filter of meshcore's own records. It takes over those that could block the loop."""
    handlers = [each for each in _handlers_of(logger) if record.levelno >= each.level]
    if all(_takes(fd, record) for fd in set(map(_descriptor_of, handlers)) - {NEVER_FULL}):
        return True
    for handler in handlers if _passes(logger.filters, record) else ():
        try:
            _hold(handler, record)
        except Exception:
            handler.handleError(record)
    return False


def _hold(handler: logging.Handler, record: logging.LogRecord) -> None:
    if piece := _piece_for(handler, record):
        if piece.fd == NEVER_FULL or outlets.outlet_of(piece.fd).loose < _MOST_HELD:
            return outlets.put(piece)
        _dropped[handler] += 1
        if _dropped[handler] == 1:
            outlets.put(_Gap(handler, record))


class _Gap(_Call):
    """It says how many records are missing from here on."""

    def write_all(self) -> None:
        text = "%d warnings were dropped while their stream was full"
        count = _dropped.pop(self._handler, 0)
        self._handler.handle(
            logger.makeRecord(logger.name, logging.WARNING, "", 0, text, (count,), None)
        )


_dropped: Counter[logging.Handler] = Counter()


def _takes(fd: int, record: logging.LogRecord) -> bool:
    """Whether it is sure to, at once. A terminal does not say how much room it has."""
    is_short = not record.exc_info and len(record.getMessage()) < 512
    is_clear = not outlets.outlet_of(fd).pieces and outlets.has_room(fd)
    return is_short and is_clear and not os.isatty(fd)


def _handlers_of(first: logging.Logger) -> list[logging.Handler]:
    def upwards(each: logging.Logger | None) -> Iterator[logging.Handler]:
        while each is not None:
            yield from each.handlers
            each = each.parent if each.propagate else None

    return list(upwards(first)) or list(filter(None, [logging.lastResort]))


logger.filters.insert(0, _unless_it_could_block)
