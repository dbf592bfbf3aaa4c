"""A worker's log records, on their way to its owner's handlers (G7).

Each is kept until the owner has written it. Past `_WINDOW`, the thread that logs waits. That may be
the loop's, whose link then stands still, so it sends them all again from a node of its own, on a
portal. The owner drops those that it has had.
"""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable

import anyio
import attrs
import msgspec

from meshcore._actors.core import open_hidden_node
from meshcore._actors.handles.runtime import Runtime
from meshcore._actors.portals.standalone import Portal
from meshcore._agent.messages import Boot, Handled, Logged, Message, listen, tell
from meshcore._delivery.peer import Peer

_WINDOW = 4 << 20
_ANSWER_EVERY = 256 << 10


class Forwarding:
    def __init__(self, runtime: Runtime, boot: Boot) -> None:
        assert boot.leader is not None
        self._guard = runtime.guard
        self._boot = boot
        self._leader = boot.leader.id
        self._pid = os.getpid()
        self._owner = runtime.remoting.peer(boot.owner)
        self._lock = threading.RLock()  # a finalizer or a signal's handler may log
        self._numbers = itertools.count(1)
        self._unwritten: deque[Logged] = deque()
        self._unsent: deque[Logged] = deque()
        self._size = 0  # of `_unwritten`
        self._unasked = 0
        self._is_due = False
        self._one_at_a_time = threading.Lock()
        self._handing_over: set[int] = set()  # the threads, which must not wait for themselves
        _listen(self._owner, self._on_handled)

    def forward(self, handler: int, record: bytes, may_wait: bool) -> bool:
        """From any thread. It says whether the record is on its way."""
        if os.getpid() != self._pid or self._guard.is_closed:
            return False
        with self._lock:
            logged = Logged(self._leader, self._boot.id, next(self._numbers), handler, record)
            self._size += len(record)
            self._unasked += len(record)
            if self._unasked >= _ANSWER_EVERY:
                logged.wants_answer, self._unasked = True, 0
            self._unwritten.append(logged)
            self._unsent.append(logged)
            if self._guard.is_on_its_loop() and self._owner.session.backlog < _WINDOW:
                self._send()
            elif not self._is_due:
                self._is_due = True
                self._guard.call_soon(self._send)
        if self._size > _WINDOW and may_wait and threading.get_ident() not in self._handing_over:
            self._wait_for_room()
        return True

    def _send(self) -> None:
        with self._lock:
            self._is_due = False
            while self._unsent:
                tell(self._owner, self._unsent.popleft())

    def _on_handled(self, number: int) -> None:
        with self._lock:
            while self._unwritten and self._unwritten[0].number <= number:
                self._size -= len(self._unwritten.popleft().record)
            while self._unsent and self._unsent[0].number <= number:
                self._unsent.popleft()

    def _wait_for_room(self) -> None:
        with self._one_at_a_time:
            try:
                self._handing_over.add(threading.get_ident())
                if self._size > _WINDOW:
                    with Portal() as portal:
                        portal.run(self._hand_over)
            finally:
                self._handing_over.clear()

    async def _hand_over(self) -> None:
        self._handing_over.add(threading.get_ident())
        boot, answered = self._boot, anyio.Event()

        def on_handled(number: int) -> None:
            self._on_handled(number)
            answered.set()

        async with open_hidden_node(boot.keyring, attrs.evolve(boot.config, trace=None)) as node:
            owner = node.remoting.peer(boot.owner)
            _listen(owner, on_handled)
            owner.on_death.append(lambda _: answered.set())
            with self._lock:
                batch = list(self._unwritten)
            for each in batch:
                tell(owner, msgspec.structs.replace(each, wants_answer=each is batch[-1]))
            if batch:
                await answered.wait()


def _listen(owner: Peer, on_handled: Callable[[int], None]) -> None:
    def on_message(message: Message) -> None:
        if isinstance(message, Handled):
            on_handled(message.number)

    listen(owner, on_message)
