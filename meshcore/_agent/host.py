"""What the agents in one process share: their host's GPUs, and the signals that it gets.

A launcher starts one agent on a host. If that is for `open_hosts`, each block that is then opened
there has a *guest*: an agent with a node of its own, which runs as a task in the same process.
"""

from collections.abc import Callable

import anyio

from meshcore._agent.resources import GpuLedger, Resources, survey
from meshcore._transport.platform import Platform


class Host:
    def __init__(self, platform: Platform, hostname: str) -> None:
        self.ledger = GpuLedger(hostname)
        self.on_signal: Callable[[int], object] = lambda number: None  # the first agent's
        self._platform = platform
        self._resources: Resources | None = None
        self._surveyed: anyio.Event | None = None

    async def resources(self) -> Resources:
        """The ledger is of use only after this."""

        def look() -> None:
            self._resources = survey(may_ask_driver=self._platform.is_real)

        if self._surveyed is None:
            self._surveyed = anyio.Event()
            self._platform.threads.start(look, "meshcore: survey", self._surveyed.set)
        await self._surveyed.wait()
        assert self._resources is not None
        self.ledger.gpus = self._resources.gpus
        return self._resources
