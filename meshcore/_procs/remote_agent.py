"""One agent as its owner sees it: a process, and once that has announced itself, a peer."""

import enum
import itertools
import signal
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from meshcore._agent import messages
from meshcore._agent.agent import ANNOUNCEMENT, FAREWELL
from meshcore._agent.messages import tell
from meshcore._agent.output import LineReader, describe_exit, watch
from meshcore._base.address import NodeRef
from meshcore._base.errors import InvalidValue
from meshcore._base.loop import Notifier
from meshcore._delivery.peer import DownReason, Peer
from meshcore._delivery.remoting import Remoting
from meshcore._procs.output import OutputWindow
from meshcore.abc import Process

T = TypeVar("T")


class Health(enum.IntEnum):
    """That of a host. Work moves only to one that is better."""

    WELL = 0
    WARNED = 1  # by SIGUSR1 or SIGUSR2
    ENDING = 2  # by SIGTERM
    LOST = 3


class AgentGone(Exception):
    """It will not answer. Its host's loss is reported in the usual way."""


class RemoteAgent:
    def __init__(self, remoting: Remoting, host: int | None) -> None:
        """`host` is `None` for a leader that runs no workers."""
        self.host = host
        self.process: Process | None = None
        self.end = ""  # once its process has ended, or could not be started: how
        self.changed = Notifier()
        self.notices: dict[int, None] = {}  # the signals that it has had
        self.flushes = self.flushed = 0
        self.outputs = 0  # how many have come
        self.windows: dict[bool, OutputWindow] = {}  # by whether for stderr, once it has printed
        self._remoting = remoting
        self._peer: Peer | None = None
        self._is_doomed = False
        self._ids = itertools.count()
        self._answers: dict[int, messages.Answer | None] = {}

    @property
    def is_announced(self) -> bool:
        return self._peer is not None

    @property
    def peer(self) -> Peer:
        assert self._peer is not None
        return self._peer

    @property
    def is_up(self) -> bool:
        return self._peer is not None and self._peer.down_reason is None

    @property
    def health(self) -> Health:
        if not self.is_up:
            return Health.LOST
        if signal.SIGTERM in self.notices:
            return Health.ENDING
        return Health.WARNED if self.notices else Health.WELL

    async def run(
        self,
        process: Process,
        on_output: Callable[[bool, bytes], object],
        on_message: Callable[[messages.Message], object],
    ) -> None:
        """Until the process has ended."""

        def on_stdout(lines: bytes) -> None:
            for line in lines.splitlines(keepends=True):
                _, found, ref = line.partition(ANNOUNCEMENT)
                if FAREWELL in line:
                    farewell.append(line.partition(FAREWELL)[2].decode(errors="replace").strip())
                elif not found:
                    on_output(False, line)
                elif not self._is_doomed:
                    self._meet(msgspec.json.decode(ref, type=NodeRef), on_message)

        self.process, how, farewell = process, "has ended with its block", list[str]()
        try:
            if self._is_doomed:
                process.kill()
            stderr = LineReader(process.stderr, lambda lines: on_output(True, lines))
            code = await watch(process, LineReader(process.stdout, on_stdout), stderr)
            # The template passes on a signal that ended it or the agent as a shell would.
            code = 128 - code if 0 < code - 128 < signal.NSIG else code
            how = process.verdict or "".join(farewell) or describe_exit(process, code, stderr.tail)
        finally:
            process.close()
            self.note_end(how)
        if self._peer is not None:
            self._peer.mark_down(DownReason(how))

    def note_end(self, how: str) -> None:
        self.end = how
        self.changed.notify()

    def kill(self, reason: DownReason) -> None:
        """It takes along everything that is left on its host (G1)."""
        self.disown(reason)
        if self.process is not None and not self.end:
            self.process.kill()

    def disown(self, reason: DownReason) -> None:
        self._is_doomed = True
        if self._peer is not None:
            self._peer.mark_down(reason)

    async def wait_until_announced(self) -> None:
        """Or until it has ended."""
        while not (self._peer or self.end):
            await self.changed.wait()

    async def wait_until_lost(self) -> None:
        while self.is_up:
            await self.changed.wait()

    async def wait_until_ended(self) -> None:
        while self.process is not None and not self.end:
            await self.changed.wait()

    async def ask(self, question: messages.Question, answer: type[T] | Any) -> T:
        """`answer` is a type. It raises `AgentGone`, or a `UsageError` if the agent refuses."""
        self._answers[id := next(self._ids)] = None
        try:
            tell(self.peer, messages.Ask(id, question))
            while (found := self._answers[id]) is None:
                if not self.is_up:
                    raise AgentGone
                await self.changed.wait()
        finally:
            del self._answers[id]
        if found.refusal:
            raise InvalidValue(found.refusal)
        value: T = msgspec.msgpack.decode(found.value, type=answer)
        return value

    def ask_to_flush(self) -> int:
        tell(self.peer, messages.Flush())
        self.flushes += 1
        return self.flushes

    def _meet(self, ref: NodeRef, on_message: Callable[[messages.Message], object]) -> None:
        def take(message: messages.Message) -> None:
            if isinstance(message, messages.Flush):
                self.flushed += 1
            elif not isinstance(message, messages.Answer):
                on_message(message)
            elif message.id in self._answers:
                self._answers[message.id] = message
            self.changed.notify()

        self._peer = self._remoting.peer(ref)
        self._peer.on_death.append(lambda _: self.changed.notify())
        messages.listen(self._peer, take)
        self.changed.notify()
