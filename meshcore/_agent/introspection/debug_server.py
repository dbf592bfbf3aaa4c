"""The debug server: a thread that gives its node's report to this user's processes on this machine.

On its Unix socket it sends one byte as soon as it has the GIL, and reads one: whether stacks are
wanted. Then it sends the report, or the reason why there is none.
"""

import contextlib
import gc
import os
import queue
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

import msgspec

from meshcore._agent.introspection.gil import IDLE_NAME
from meshcore._agent.introspection.peeking import signposted
from meshcore._agent.introspection.reports import ProcessReport
from meshcore._agent.introspection.stacks import add_all_sources
from meshcore._agent.template import name_process
from meshcore._base.address import NodeRef, UnixAddress
from meshcore._base.errors import summarize
from meshcore._transport.connections import close_in_children
from meshcore.abc import ThreadRunner

_LOOP_PATIENCE = 0.25
_TURN = 0.002  # of writing a report, after which the process goes on with its work
_NEVER = 1 << 30
_CREDENTIALS = struct.Struct("iII")

# A report being written, with `None` wherever that can be left for a while.
Steps: TypeAlias = Iterator[ProcessReport | None]


class DebugServer:
    def __init__(self, threads: ThreadRunner, inspect: Callable[[bool, bool], Steps]) -> None:
        """`inspect` is told if the loop is blocked, so this thread runs it, and to add stacks."""
        self._threads = threads
        self._inspect = inspect
        self._is_closed = False

    @contextlib.contextmanager
    def serving(self, ref: NodeRef) -> Iterator[None]:
        with socket.socket(socket.AF_UNIX) as listener, signposted():
            close_in_children(listener)
            listener.bind(f"\0{debug_server_address(ref).name}")
            listener.listen(4096)
            thread = threading.Thread(
                target=self._serve, args=[listener], name="meshcore debug server", daemon=True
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
                wishes = list(map(_wants_stacks, askers))
                with _young_collections_only():
                    report = msgspec.msgpack.encode(self._report(any(wishes))) if askers else b""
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

    def _report(self, with_stacks: bool) -> ProcessReport | str:
        found = self._on_the_loop(self._inspect(False, with_stacks))
        for _ in range(3 if found is None else 0):  # the loop may go on, and change what is read
            if isinstance(found := self._here(self._inspect(True, with_stacks)), ProcessReport):
                break
        return add_all_sources(found) if isinstance(found, ProcessReport) else str(found)

    def _on_the_loop(self, steps: Steps) -> ProcessReport | str | None:
        """`None` if the loop is blocked."""
        results: queue.SimpleQueue[ProcessReport | str] = queue.SimpleQueue()
        claim, turns = threading.Lock(), 0

        def run() -> None:
            nonlocal turns
            if claim.acquire(blocking=False):
                try:
                    found = _take_a_turn(steps)
                    turns += 1
                finally:
                    claim.release()
                self._threads.call_soon(run) if found is None else results.put(found)

        self._threads.call_soon(run)
        while True:
            before = turns
            with contextlib.suppress(queue.Empty):
                return results.get(timeout=_LOOP_PATIENCE)
            if turns == before and claim.acquire(blocking=False):
                return None

    def _here(self, steps: Steps) -> ProcessReport | str:
        while (found := _take_a_turn(steps)) is None and not self._is_closed:
            time.sleep(0)  # whoever blocks the loop may want the GIL
        return found or "it is ending"


@contextlib.contextmanager
def _young_collections_only() -> Iterator[None]:
    """A large report's objects would otherwise grow old, and bring on a full collection."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, _NEVER, old)
    try:
        yield
    finally:
        young, now, old = gc.get_threshold()
        gc.set_threshold(young, middle if now == _NEVER else now, old)  # the program's word stands


def _take_a_turn(steps: Steps) -> ProcessReport | str | None:
    until = time.monotonic() + _TURN
    try:
        while (report := next(steps)) is None and time.monotonic() < until:
            pass
    except Exception as error:  # looking must never harm the job (G9)
        return summarize(error)
    return report


def _wants_stacks(asker: socket.socket) -> bool:
    with contextlib.suppress(OSError):
        asker.settimeout(1)
        return asker.recv(1) == b"\1"
    return False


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


def debug_server_address(ref: NodeRef) -> UnixAddress:
    return UnixAddress(f"{ref.unix.name}-debug")
