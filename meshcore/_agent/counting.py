"""Adding up the workers' statistics on their way up the tree, so that the owner gets only a few."""

from collections import defaultdict

import anyio

from meshcore._agent.messages import Counted, tell
from meshcore._base.loop import start_protected
from meshcore._delivery.peer import Peer
from meshcore._delivery.remoting import Remoting

_GATHERING = 0.1
# A worker's last are kept for the flush that is likely to follow, which goes round a stalled relay.
_AWAITING_A_FLUSH = 1.0


class Counting:
    def __init__(self, remoting: Remoting, owner: Peer) -> None:
        self.parent: Peer | None = None
        self._group = remoting.group
        self._owner = owner
        self._rows = defaultdict[tuple[str, tuple[str, str, int]], float](float)

    def add(self, counted: Counted) -> None:
        if not self._rows:
            seconds = _AWAITING_A_FLUSH if counted.is_last else _GATHERING
            start_protected(self._group, self._flush_after, seconds)
        for key, value in counted.rows.items():
            self._rows[key] += value

    def flush(self, to: Peer) -> None:
        if self._rows:
            tell(to, Counted(dict(self._rows)))
            self._rows.clear()

    async def _flush_after(self, seconds: float) -> None:
        await anyio.sleep(seconds)
        self.flush(self.parent if self.parent and self.parent.links else self._owner)
