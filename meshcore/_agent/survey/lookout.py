"""The lookout: a thread that gives its node's report to this user's processes on this machine.

It reads nothing from them. On its Unix socket it sends one byte as soon as it has the GIL, and then
the report.
"""

import contextlib
import os
import queue
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

import anyio
import msgspec
import outcome

from meshcore._agent.survey.board import read_board
from meshcore._agent.survey.reports import Activity, ActorReport, ProcessReport, ProcessState
from meshcore._agent.survey.stacks import dumping_on_request, read_status, request_dump
from meshcore._agent.template import name_process
from meshcore._base.address import NodeRef, UnixAddress
from meshcore._base.errors import summarize
from meshcore._transport.seams import Seams
from meshcore._transport.sockets import SocketConnection, close_in_children

_LOOP_PATIENCE, _GIL_PATIENCE = 0.25, 1.0
_CREDENTIALS = struct.Struct("iII")
_THREAD_NAME = "meshcore-look"


class Lookout:
    def __init__(self, seams: Seams, inspect: Callable[[bool], ProcessReport]) -> None:
        """`inspect` is told whether the loop is blocked, in which case this thread calls it."""
        self._threads = seams.threads
        self._inspect = inspect
        self._is_closed = False

    @contextlib.contextmanager
    def posted(self, ref: NodeRef) -> Iterator[None]:
        with socket.socket(socket.AF_UNIX) as listener, dumping_on_request():
            close_in_children(listener)
            listener.settimeout(None)
            listener.bind(f"\0{_address(ref).name}")
            listener.listen()
            thread = threading.Thread(
                target=self._serve, args=[listener], name="meshcore lookout", daemon=True
            )
            thread.start()
            try:
                yield
            finally:
                self._is_closed = True
                listener.shutdown(socket.SHUT_RDWR)
                thread.join()

    def _serve(self, listener: socket.socket) -> None:
        name_process(_THREAD_NAME)
        while not self._is_closed:
            try:
                client, _ = listener.accept()
            except OSError:  # it has been shut down, or there are no descriptors
                if not self._is_closed:
                    time.sleep(0.1)
                continue
            with client, contextlib.suppress(OSError):
                client.settimeout(1)
                if _user_of(client) in (0, os.geteuid()):
                    client.send(b"\0", socket.MSG_NOSIGNAL)
                    client.sendall(self._report(), socket.MSG_NOSIGNAL)

    def _report(self) -> bytes:
        reports: queue.SimpleQueue[outcome.Outcome[ProcessReport]] = queue.SimpleQueue()
        claim = threading.Lock()

        def on_the_loop() -> None:
            if claim.acquire(blocking=False):
                reports.put(outcome.capture(self._inspect, False))

        self._threads.call_soon(on_the_loop)
        try:
            found = reports.get(timeout=_LOOP_PATIENCE)
        except queue.Empty:
            found = self._inspect_from_here() if claim.acquire(blocking=False) else reports.get()
        try:
            return msgspec.msgpack.encode(found.unwrap())
        except Exception as error:  # looking must never harm the job (G9)
            return msgspec.msgpack.encode(summarize(error))

    def _inspect_from_here(self) -> outcome.Outcome[ProcessReport]:
        for _ in range(3):  # the loop may go on at any moment, and change what is being read
            if isinstance(found := outcome.capture(self._inspect, True), outcome.Value):
                break
        return found


async def examine(seams: Seams, ref: NodeRef, patience: float) -> ProcessReport:
    """All that can be learnt of a process on this machine."""
    report = ProcessReport(ref, ProcessState.UNKNOWN)
    try:
        if read_status(Path(f"/proc/{ref.pid}"))["State"][0] in "Tt":
            report.state = ProcessState.STOPPED
            read_board(report)
        else:
            report = await _ask(seams, report, patience)
        report.memory = resident_memory(ref.pid)
    except (FileNotFoundError, ProcessLookupError, ConnectionRefusedError):
        report.detail = "is ending, or has ended"
    except (OSError, msgspec.DecodeError) as error:
        report.detail = f"cannot be examined: {summarize(error)}"
    return report


def resident_memory(pid: int) -> int:
    return int(read_status(Path(f"/proc/{pid}")).get("VmRSS", "0").split()[0]) << 10


async def _ask(seams: Seams, report: ProcessReport, patience: float) -> ProcessReport:
    pieces = []
    with (
        anyio.move_on_after(_GIL_PATIENCE) as scope,
        contextlib.suppress(BlockingIOError),  # so many have asked in vain that its queue is full
        contextlib.closing(await seams.network.connect(_address(report.ref))) as connection,
    ):
        if os.geteuid() not in (0, _user_of(cast(SocketConnection, connection).socket)):
            raise PermissionError("it is another user's")
        while piece := await connection.receive():
            pieces.append(piece)
            scope.deadline = anyio.current_time() + patience
        found = msgspec.msgpack.decode(b"".join(pieces)[1:], type=ProcessReport | str)
        if isinstance(found, ProcessReport):
            return found
        report.detail = f"could not describe itself: {found}"
    read_board(report)
    if not report.detail:
        report.state = ProcessState.SILENT
        await _add_stacks(report)
    return report


async def _add_stacks(report: ProcessReport) -> None:
    stacks = await request_dump(report.ref.pid, _THREAD_NAME)
    running = [activity for actor in report.actors for activity in actor.activities]
    others = ActorReport(0, 0, "the program", "the program", "handling", is_system=True)
    for stack in filter(None, stacks):
        names = {frame.function for frame in stack}
        if found := next((it for it in running if it.handler in names and not it.stack), None):
            found.stack = stack
        else:
            others.activities.append(Activity(blocks_loop=True, stack=stack))
    report.actors.append(others)


def _user_of(sock: socket.socket) -> int:
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])


def _address(ref: NodeRef) -> UnixAddress:
    return UnixAddress(f"{ref.unix.name}-lookout")
