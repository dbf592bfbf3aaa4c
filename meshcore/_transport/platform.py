"""All that one process asks of its operating system, so that the simulator can replace it."""

import time
from collections.abc import Callable
from random import Random

import msgspec

from meshcore._base.address import NodeRef
from meshcore._transport.keys import Keyring
from meshcore.abc import Network, Pipes, ProcessStarter, ThreadRunner


class Platform(msgspec.Struct, frozen=True):
    network: Network
    starter: ProcessStarter
    threads: ThreadRunner
    pipes: Pipes
    random: Random  # for names and jitter, never for keys
    host: str
    hostname: str
    pid: int
    yield_core: Callable[[], object]
    keyring: Keyring | None = None  # if given, every node has this one, and no key file is used
    is_real: bool = True  # so a native library may do I/O of its own
    # The fast paths spin, and so cannot go by the loop's clock, which a simulation stops meanwhile.
    clock: Callable[[], float] = time.perf_counter
    stride: int = 16  # see `Turns`

    def new_id(self) -> int:
        """A number that nothing else has, and that is as long on the wire as any other."""
        return self.random.getrandbits(62) | 1 << 62

    def new_ref(self) -> NodeRef:
        """For a node that no agent has started."""
        return NodeRef(f"{self.new_id():x}", self.host, self.hostname, self.pid)
