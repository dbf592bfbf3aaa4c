"""Which handles, ports and loans have come to this node in messages.

The end of a block reads this, to keep an actor running while a newer one may still use it.
- It may name what is no longer held, which only delays an exit. It never omits what is.
"""

from collections import deque
from collections.abc import MutableMapping
from weakref import WeakValueDictionary

from meshcore._actors.model.messages import MeshSpec


class Arrivals:
    def __init__(self) -> None:
        # By id, while any handle on one is held, or it is among the latest.
        self.meshes: MutableMapping[int, MeshSpec] = WeakValueDictionary()
        self.homes: set[str] = set()  # the nodes of the ports and loans
        self._latest: deque[MeshSpec] = deque(maxlen=64)

    def note(self, spec: MeshSpec) -> MeshSpec:
        """The handle must hold what this returns."""
        self._latest.append(spec := self.meshes.setdefault(spec.id, spec))
        return spec
