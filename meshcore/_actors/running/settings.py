"""What a worker's interpreter takes from its owner's at each spawn.

A script may change `sys.path` or its logging after its workers have started, and expects its next
actor to see that.
- Only what the owner has changed since the last time is applied, so what an actor has set lasts.
"""

import importlib
import sys

import msgspec

from meshcore._actors.running.logs import Forward, LoggingSetup
from meshcore._agent.interpreter import search_path
from meshcore._codec.script.reloading import Reloads


class Settings(msgspec.Struct, frozen=True):
    path: list[str]
    argv: list[str] = []
    recursion_limit: int = 1000
    logging: LoggingSetup = LoggingSetup()
    reloads: Reloads = Reloads()

    @classmethod
    def here(cls) -> "Settings":
        argv = [str(each) for each in sys.argv]
        return cls(
            search_path(), argv, sys.getrecursionlimit(), LoggingSetup.here(), Reloads.here()
        )

    def apply(self, before: "Settings", forward: Forward) -> None:
        if self.path != before.path:
            sys.path[:] = merge_path(sys.path, before.path, self.path)
        if self.argv != before.argv:
            sys.argv[:] = self.argv
        if self.recursion_limit != before.recursion_limit:
            sys.setrecursionlimit(self.recursion_limit)
        importlib.invalidate_caches()  # the owner may have written a module since
        self.logging.apply(before.logging, forward)
        self.reloads.apply(before.reloads)


def merge_path(ours: list[str], before: list[str], now: list[str]) -> list[str]:
    """Another host has entries of its own around the owner's, and lacks some of those."""
    shared = {*before, *now}
    first = next((at for at, entry in enumerate(ours) if entry in shared), 0)
    owners = [entry for entry in now if entry in ours or entry not in before]
    return [*ours[:first], *owners, *(entry for entry in ours[first:] if entry not in shared)]
