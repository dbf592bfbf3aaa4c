"""`Config.trace`: calls, casts and handlers as events in Chrome's trace format.

Each node gathers its own and hands them to a sink ten times a second. A worker's sink is its owner,
which passes them on to its own sink, and the last is a file.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import time
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, BinaryIO

import anyio
import msgspec

from meshcore._actors.messages import Traced
from meshcore._base.address import NodeRef
from meshcore._base.errors import InvalidValue
from meshcore._base.loop import Signal, logger, start_protected
from meshcore._protocol.frames import Bytes

if TYPE_CHECKING:
    from meshcore._actors.exchange import Exchange
    from meshcore._actors.letters import Letter
    from meshcore._actors.sending import Send

_PERIOD, _BATCH = 0.1, 4096
_MAX_BACKLOG = 64 << 20
_END = b"\n]}\n"


class Tracer:
    def __init__(
        self,
        ref: NodeRef,
        name: str,
        path: str,
        sink: Callable[[Bytes], None],
        close_sink: Callable[[], object],
    ) -> None:
        """`sink` takes events as JSON, with commas between them."""
        self.blocks = 0  # that want it
        self._close_sink = close_sink
        self._scope = anyio.CancelScope()
        self.path = path
        self.sink = sink
        self._ref = ref
        self._pid = _number(ref)  # real ones may be alike on two hosts
        self._epoch = time.time() - time.monotonic()
        self._events: list[dict[str, Any]] = []
        self._tracks: dict[tuple[int, str], list[list[Any]]] = {}  # each a tid, and when it is free
        self._tids = 0
        self._changed = Signal()
        self._add({"ph": "M", "name": "process_name", "args": {"name": f"{name} {ref.place}"}})

    def sent(self, send: Send) -> None:
        spec, ranks = send.target.routes.spec, send.target.ranks
        if spec.keeper is not None:
            kind = send.MODE.name.lower()
            to = send.target.routes.label(ranks[0]) if len(ranks) == 1 else f"{len(ranks)} ranks"
            event = {"name": f"{kind} {spec.name}.{send.method}", "cat": kind, "args": {"to": to}}
            if send.id:
                event |= _flow(self._ref, send.id, "flow_out")
            self._add_slice(event, send.sender.id, f"{send.sender.name} sends", send.began)

    def handled(self, letter: Letter, mesh: str, label: str) -> None:
        request, ref = letter.request, letter.contact.peer.ref
        details = {"actor": label, "from": request.sender_name, "as": request.mode.name.lower()}
        event = {"name": f"{mesh}.{request.method}", "cat": "handler", "args": details}
        self._add_slice(
            event | _flow(ref, request.id, "flow_in"), request.actor, label, letter.began
        )

    async def run(self) -> None:
        with self._scope:
            while True:
                while not self._events:
                    await self._changed.wait()
                await anyio.sleep(_PERIOD)
                self.flush()

    def close(self) -> None:
        self._scope.cancel()
        self.flush()
        self._close_sink()

    def flush(self) -> None:
        if self._events:
            events, self._events = self._events, []
            self.sink(msgspec.json.encode(events)[1:-1])

    def _add_slice(self, event: dict[str, Any], id: int, name: str, began: float) -> None:
        """Slices on one track must not overlap, so an actor gets as many as it needs."""
        start, end = (int((self._epoch + at) * 1e6) for at in (began, time.monotonic()))
        tracks = self._tracks.setdefault((id, name), [])
        track = next((track for track in tracks if track[1] <= start), None)
        if track is None:
            self._tids += 1
            tracks.append(track := [self._tids, 0])
            self._add({"ph": "M", "name": "thread_name", "tid": track[0], "args": {"name": name}})
        track[1] = end
        self._add(event | {"ph": "X", "tid": track[0], "ts": start, "dur": end - start})

    def _add(self, event: dict[str, Any]) -> None:
        self._events.append(event | {"pid": self._pid})
        self._changed.notify()
        if len(self._events) >= _BATCH:
            self.flush()


def _number(ref: NodeRef) -> int:
    return zlib.crc32(ref.id.encode()) >> 2


def _flow(sender: NodeRef, request: int, end: str) -> dict[str, Any]:
    return {"bind_id": f"{_number(sender) << 32 | request & 0xFFFF_FFFF:#x}", end: True}


@contextlib.contextmanager
def tracing(exchange: Exchange, path: str | None, name: str, to: NodeRef | None) -> Iterator[None]:
    """Trace this node for the length of a block, into the file or by way of the node `to`."""
    if exchange.tracer is not None and path not in (None, exchange.tracer.path):
        raise InvalidValue(f"this node is already traced to {exchange.tracer.path}, not to {path}")
    if path is None:
        yield
        return
    if (tracer := exchange.tracer) is None:
        stack = contextlib.ExitStack()
        sink = stack.enter_context(_file(path) if to is None else _relay(exchange, to))
        tracer = exchange.tracer = Tracer(exchange.post.ref, name, path, sink, stack.close)
        start_protected(exchange.post.group, tracer.run)
    tracer.blocks += 1
    try:
        yield
    finally:
        tracer.blocks -= 1
        if not tracer.blocks:
            exchange.tracer = None
            tracer.close()


@contextlib.contextmanager
def _file(path: str) -> Iterator[Callable[[Bytes], None]]:
    """It is whole after each batch, so it can be opened while the job runs, or after a crash."""
    separator: bytes | None = b'{"traceEvents":[\n'

    def write(events: Bytes) -> None:
        nonlocal separator
        if separator is not None:
            try:
                file.write(separator + events + _END)
                file.seek(-len(_END), 1)
                separator = b",\n"
            except OSError as error:
                separator = None
                logger.warning("the trace in %s ends here: %s", path, error.strerror)

    with contextlib.ExitStack() as stack:
        try:
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666)
            file = stack.enter_context(open(fd, "wb", buffering=0))
            _claim(file)
        except OSError as error:
            raise InvalidValue(f"cannot write Config.trace, {path}: {error.strerror}") from None
        stack.callback(_quietly, fcntl.flock, file, fcntl.LOCK_UN)  # a forked child may share it
        yield write


def _claim(file: BinaryIO) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise OSError(errno.EBUSY, "another node is tracing to it") from None
    except OSError:  # some cluster file systems have no locks
        pass
    _quietly(file.truncate, 0)  # a device cannot be


def _quietly(fn: Callable[..., object], *args: object) -> None:
    with contextlib.suppress(OSError):
        fn(*args)


@contextlib.contextmanager
def _relay(exchange: Exchange, to: NodeRef) -> Iterator[Callable[[Bytes], None]]:
    has_warned = False

    def send(events: Bytes) -> None:
        nonlocal has_warned
        if (contact := exchange.contact(to)).peer.session.backlog < _MAX_BACKLOG:
            contact.send(Traced(), events)
        elif not has_warned:
            has_warned = True
            logger.warning("the trace will have gaps, since its writer is too busy to take it in")

    yield send
