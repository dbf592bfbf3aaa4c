"""`Config.trace`: calls, casts and handlers as events in Chrome's trace format.

Each node gathers its own and hands them to a sink ten times a second. A worker's sink is its owner,
which passes them on to its own sink, and the last is a file.
- The file is whole after each batch, so it can be opened while the job runs, or after a crash.
- Tracing never slows or fails the job: a sink that cannot keep up or write loses events, and logs.
"""

import contextlib
import errno
import functools
import os
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import anyio
import msgspec

from meshcore._actors.handles.runtime import Runtime
from meshcore._actors.model.messages import Traced
from meshcore._actors.model.observers import HandledEvent, Observer, SentEvent
from meshcore._actors.wire.association import Association
from meshcore._actors.wire.dispatcher import Dispatcher
from meshcore._actors.wire.lossy import LossySender
from meshcore._base.address import NodeRef
from meshcore._base.errors import InvalidValue
from meshcore._base.loop import Notifier, logger, start_protected
from meshcore._base.system import fcntl
from meshcore._protocol.frames import Bytes

_PERIOD, _BATCH = 0.1, 4096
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
        self._changed = Notifier()
        self._add({"ph": "M", "name": "process_name", "args": {"name": f"{name} {ref.place}"}})

    def sent(self, sent: SentEvent) -> None:
        spec, ranks, kind = sent.to, sent.ranks, sent.mode.name.lower()
        to = spec.label(ranks[0]) if len(ranks) == 1 else f"{len(ranks)} ranks"
        event = {"name": f"{kind} {spec.name}.{sent.method}", "cat": kind, "args": {"to": to}}
        if sent.request:
            event |= _flow(self._ref, sent.request, "flow_out")
        self._add_slice(event, sent.sender, f"{sent.sender_name} sends", sent.began)

    def handled(self, handled: HandledEvent) -> None:
        request, label = handled.request, handled.actor_name
        details = {"actor": label, "from": request.sender_name, "as": request.mode.name.lower()}
        event = {"name": f"{handled.mesh_name}.{request.method}", "cat": "handler", "args": details}
        event |= _flow(handled.sender, request.id, "flow_in")
        self._add_slice(event, request.actor, label, handled.began)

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


class Tracing:
    """A node's tracer, which is there while any of its blocks wants it."""

    def __init__(self, runtime: Runtime, observers: list[Observer]) -> None:
        self.tracer: Tracer | None = None
        self._runtime = runtime
        self._observers = observers
        runtime.dispatcher.on(Traced, self._on_traced)

    @contextlib.contextmanager
    def trace(self, path: str | None, name: str, to: NodeRef | None) -> Iterator[None]:
        """For the length of a block, into the file or by way of the node `to`."""
        if self.tracer is not None and path not in (None, self.tracer.path):
            raise InvalidValue(f"this node is already traced to {self.tracer.path}, not to {path}")
        if path is None:
            yield
            return
        tracer = self.tracer = self.tracer or self._start(path, name, to)
        tracer.blocks += 1
        try:
            yield
        finally:
            tracer.blocks -= 1
            if not tracer.blocks:
                self.tracer = None
                self._observers.remove(tracer)
                tracer.close()

    def _start(self, path: str, name: str, to: NodeRef | None) -> Tracer:
        stack, remoting = contextlib.ExitStack(), self._runtime.remoting
        opening = _file(path) if to is None else _relay(self._runtime.dispatcher, to)
        tracer = Tracer(remoting.ref, name, path, stack.enter_context(opening), stack.close)
        start_protected(remoting.group, tracer.run)
        self._observers.append(tracer)
        return tracer

    def _on_traced(self, association: Association, traced: Traced, body: Bytes) -> None:
        if self.tracer is not None:
            self.tracer.sink(body)


@contextlib.contextmanager
def _file(path: str) -> Iterator[Callable[[Bytes], None]]:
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
def _relay(dispatcher: Dispatcher, to: NodeRef) -> Iterator[Callable[[Bytes], None]]:
    warning = "the trace will have gaps, since its writer is too busy to take it in"
    yield functools.partial(LossySender(dispatcher, Traced(), warning).send, to)
