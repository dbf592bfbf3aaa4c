"""A `HostMesh` as a launcher: a block's agents are guests of those that are running there."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import anyio

from meshcore._actors.client.calls import Call, ask
from meshcore._actors.client.client import Target
from meshcore._actors.client.streams import Stream, StreamCall
from meshcore._agent.agent import announcement
from meshcore._agent.messages import decode_boot
from meshcore._agent.output import MemoryPipe
from meshcore._base.errors import ActorDied, MeshError
from meshcore.abc import Hosts, Process, ProcessStarter


class _Guest(Process):
    """It stands for a process, though it is only a part of one."""

    pid = 0
    stdout: MemoryPipe

    def __init__(self, allocation: Target, place: int | None, boot: bytes) -> None:
        self.stdout, self.stderr = MemoryPipe(), MemoryPipe()
        self.host = ""  # the id of the agent whose guest it is
        self._allocation = allocation
        self._guard = allocation.client.guard
        self._id = decode_boot(boot).id
        self._request = place, self._id, boot
        self._starting = anyio.CancelScope()

    async def wait(self, on_stop: Callable[[], object] = lambda: None) -> int:
        """This starts it too."""
        allocation, self.verdict = self._allocation, "has ended with its block"
        call = functools.partial(StreamCall, allocation, "run_guest", self._request, {})
        try:
            async with Stream[Any](call, allocation.client.loop, bare=True) as news:
                with self._starting:
                    if isinstance(first := await anext(news), str):
                        raise MeshError(f"its host's agent {first}")
                    ref, self.host = first
                if self.host:
                    self.stdout.write(announcement(ref))
                    if self._starting.cancel_called:
                        self.kill()
                    self.verdict = await anext(news)
        except ActorDied:
            self.verdict = "has ended with the block of its hosts"
        except MeshError as error:
            self.verdict = f"has no host: {error}"
        return 1

    def kill(self) -> None:
        self._starting.cancel()
        if self.host and not self._guard.is_closed:
            Call(self._allocation, "dismiss_guest", (self._id,), {}).start()

    def close(self) -> None:
        """Its stream has ended it."""


class SharedHosts(Hosts):
    are_shared = True

    def __init__(self, allocation: Target, places: Sequence[int], names: Sequence[str]) -> None:
        self._allocation = allocation
        self._places = places
        self._names = names
        self._guests: dict[int, _Guest] = {}

    def name(self, index: int) -> str:
        return self._names[index]

    async def start_agent(self, index: int, boot: bytes, local: ProcessStarter) -> Process:
        guest = self._guests[index] = _Guest(self._allocation, self._places[index], boot)
        return guest

    async def start_leader(self, boot: bytes, local: ProcessStarter) -> Process:
        return _Guest(self._allocation, None, boot)

    async def replace(self, index: int, *, is_lost: bool) -> None:
        place, left = self._places[index], self._guests[index].host
        try:
            await ask(self._allocation, "replace", place, left, is_lost)
        except ActorDied:
            raise MeshError("the block of its hosts has ended") from None
