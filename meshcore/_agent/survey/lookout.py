"""The lookout: a thread that gives its node's report to this user's processes on this machine.

It reads nothing from them. On its Unix socket it sends one byte as soon as it has the GIL, and then
the report, or the reason why there is none.
"""

import contextlib
import os
import queue
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator

import msgspec

from meshcore._agent.survey.gil import IDLE_NAME, dumping_on_request
from meshcore._agent.survey.reports import ProcessReport
from meshcore._agent.template import name_process
from meshcore._base.address import NodeRef, UnixAddress
from meshcore._base.errors import summarize
from meshcore._transport.sockets import close_in_children
from meshcore.abc import ThreadRunner

_LOOP_PATIENCE = 0.25
_CREDENTIALS = struct.Struct("iII")


class Lookout:
    def __init__(self, threads: ThreadRunner, inspect: Callable[[bool], ProcessReport]) -> None:
        """`inspect` is told whether the loop is blocked, in which case this thread calls it."""
        self._threads = threads
        self._inspect = inspect
        self._is_closed = False

    @contextlib.contextmanager
    def posted(self, ref: NodeRef) -> Iterator[None]:
        with socket.socket(socket.AF_UNIX) as listener, dumping_on_request():
            close_in_children(listener)
            listener.bind(f"\0{lookout_address(ref).name}")
            listener.listen(4096)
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
        while not self._is_closed:
            with contextlib.ExitStack() as stack:
                askers = [stack.enter_context(each) for each in self._take_in(listener)]
                askers = [each for each in askers if _send(each, b"\0")]
                report = msgspec.msgpack.encode(self._report()) if askers else b""
                for asker in askers:
                    _send(asker, report)

    def _take_in(self, listener: socket.socket) -> Iterator[socket.socket]:
        """Wait for one, and take all that are there."""
        name_process(IDLE_NAME)
        listener.setblocking(True)
        try:
            while True:
                yield listener.accept()[0]
                name_process("meshcore-tell")
                listener.setblocking(False)
        except BlockingIOError:
            pass
        except OSError:  # it has been shut down, or there are no descriptors
            name_process("meshcore-tell")
            time.sleep(0 if self._is_closed else 0.1)

    def _report(self) -> ProcessReport | str:
        reports: queue.SimpleQueue[ProcessReport | str] = queue.SimpleQueue()
        claim = threading.Lock()

        def on_the_loop() -> None:
            if claim.acquire(blocking=False):
                report: ProcessReport | str = "it was interrupted"
                try:
                    report = self._try(is_blocked=False)
                finally:
                    reports.put(report)

        self._threads.call_soon(on_the_loop)
        with contextlib.suppress(queue.Empty):
            return reports.get(timeout=_LOOP_PATIENCE)
        if not claim.acquire(blocking=False):
            return reports.get()
        for _ in range(3):  # the loop may go on at any moment, and change what is being read
            if not isinstance(report := self._try(is_blocked=True), str):
                break
        return report

    def _try(self, *, is_blocked: bool) -> ProcessReport | str:
        try:
            return self._inspect(is_blocked)
        except Exception as error:  # looking must never harm the job (G9)
            return summarize(error)


def _send(asker: socket.socket, data: bytes) -> bool:
    with contextlib.suppress(OSError):
        if user_of(asker) in (0, os.geteuid()):  # G10
            asker.settimeout(5)
            asker.sendall(data, socket.MSG_NOSIGNAL)
            return True
    return False


def user_of(sock: socket.socket) -> int:
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])


def lookout_address(ref: NodeRef) -> UnixAddress:
    return UnixAddress(f"{ref.unix.name}-lookout")
