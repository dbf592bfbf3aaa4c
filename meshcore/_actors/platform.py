"""Which `Platform` and which keys the running code has: the real ones, or a simulation's.

- This is the only place where the real network, starter, threads and pipes are put together.
"""

import os
import random
import socket
from contextvars import ContextVar

from meshcore._actors.model.context import node_var
from meshcore._actors.portals.threads import RealThreads
from meshcore._agent.processes import AgentStarter
from meshcore._base.config import Config
from meshcore._base.system import require_linux
from meshcore._memory.os_pipes import OsPipes
from meshcore._transport.keys import Keyring, shared_key
from meshcore._transport.platform import Platform
from meshcore._transport.sockets import SocketNetwork, host_identity

# Set by whatever stands in for the operating system.
platform_var: ContextVar[Platform | None] = ContextVar("meshcore_platform", default=None)


def current_platform(config: Config) -> Platform:
    require_linux()
    return platform_var.get() or Platform(
        network=SocketNetwork(config.host_timeout / 4, config.tls, encrypt=config.encrypt),
        starter=AgentStarter(),
        threads=RealThreads(),
        pipes=OsPipes(),
        random=random.Random(),
        host=host_identity(),
        hostname=socket.gethostname(),
        pid=os.getpid(),
        yield_core=os.sched_yield,
    )


def new_keyring(platform: Platform, *, is_shared: bool) -> Keyring:
    """For a new job. `is_shared` says that it is sure to need the key that programs share."""
    if is_shared and platform.keyring is None:
        shared_key()  # a key file that cannot be used is better heard of now
    return platform.keyring or Keyring.generate()


def current_keyring(platform: Platform) -> Keyring:
    """The enclosing node's. Outside any, one that leaves only the key that programs share."""
    if (node := node_var.get()) is None:
        return new_keyring(platform, is_shared=True)
    keyring: Keyring = node.runtime.remoting.keyring
    return keyring
