"""The launcher for this machine."""

import contextlib

import attrs

from meshcore._base.config import Config, check_number
from meshcore.abc import Hosts, Launcher, Process, ProcessStarter

MAX_HOSTS = 1 << 17


class _ThisMachine(Hosts):
    def __init__(self, hosts: int) -> None:
        self.is_alone = hosts == 1

    async def start_agent(self, index: int, boot: bytes, local: ProcessStarter) -> Process:
        return await local.start(boot, {})


@attrs.frozen
class Local(Launcher):
    """Runs the processes on this machine.

    With `hosts` above 1 it starts that many agents, which treat one another as separate hosts:
    they talk over TCP, on loopback, and relay casts.
    """

    hosts: int = 1

    def __attrs_post_init__(self) -> None:
        check_number("hosts", self.hosts, 1, MAX_HOSTS, whole=True)

    def open(self, node: object, config: Config) -> contextlib.nullcontext[Hosts]:
        return contextlib.nullcontext(_ThisMachine(self.hosts))
