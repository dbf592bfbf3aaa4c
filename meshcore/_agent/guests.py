"""The guests of one agent: those of the blocks that are opened on its host.

- A guest is known from when it is asked for, until it has both ended and been dismissed. So neither
  a question about it nor its dismissal can come too early or too late.
- One that fails takes no other block with it (G9).
"""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Generic, Protocol, TypeVar

import msgspec
from anyio.abc import TaskGroup

from meshcore._agent.messages import Boot
from meshcore._base.address import NodeRef
from meshcore._base.errors import UsageError, lone, summarize
from meshcore._base.loop import Notifier, start_protected

_DISMISSED = "has ended with its block"


class Agent(Protocol):
    ref: NodeRef

    async def run(self) -> str: ...

    def dismiss(self, why: str) -> None: ...


A = TypeVar("A", bound=Agent)


class _Guest(msgspec.Struct, eq=False):
    end: str = ""  # once it has ended, how
    is_dismissed: bool = False


class Guests(Generic[A]):
    def __init__(
        self, ours: Boot, group: TaskGroup, open: Callable[[Boot], AbstractAsyncContextManager[A]]
    ) -> None:
        self.running: dict[str, A] = {}
        self.refusal = ""  # why no more may start
        self._ours = ours
        self._group = group
        self._open = open
        self._known: dict[str, _Guest] = {}
        self._changed = Notifier()

    def start(self, boot: Boot) -> None:
        ours = self._ours
        boot.host, boot.hostname, boot.keyring = ours.host, ours.hostname, ours.keyring
        boot.tcp_host = ours.tcp_host or boot.tcp_host
        boot.preload = tuple(dict.fromkeys(ours.preload + boot.preload))
        boot.inherited_path = ours.script.path
        guest = self._known[boot.id] = _Guest()
        start_protected(self._group, self._keep, guest, boot)

    def dismiss(self, id: str) -> None:
        if guest := self._known.get(id):
            guest.is_dismissed = True
            if guest.end:
                del self._known[id]
            elif agent := self.running.get(id):
                agent.dismiss(_DISMISSED)

    async def wait_until_running(self, id: str) -> NodeRef:
        while id not in self.running:
            if end := self._end_of(id):
                raise UsageError(f"its agent {end}")
            await self._changed.wait()
        return self.running[id].ref

    async def wait_until_ended(self, id: str) -> str:
        while not (end := self._end_of(id)):
            await self._changed.wait()
        return end

    def _end_of(self, id: str) -> str:
        return self._known[id].end if id in self._known else _DISMISSED

    async def _keep(self, guest: _Guest, boot: Boot) -> None:
        try:
            async with self._open(boot) as agent:
                if not (end := self.refusal or _DISMISSED * guest.is_dismissed):
                    self.running[boot.id] = agent
                    self._changed.notify()
                    end = await agent.run()
        except Exception as error:  # such as for want of descriptors
            end = f"failed: {summarize(lone(error))}"
        self.running.pop(boot.id, None)
        guest.end = end
        if guest.is_dismissed:
            del self._known[boot.id]
        self._changed.notify()
