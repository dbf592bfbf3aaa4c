"""The epoch barrier, and the streaming split that is built on it."""

from meshcore import BarrierBroken, BarrierTimeout
from meshcore.sync._barrier import Barrier, open_barrier
from meshcore.sync._split import Batches, Shard, open_split

__all__ = [
    "Barrier",
    "BarrierBroken",
    "BarrierTimeout",
    "Batches",
    "Shard",
    "open_barrier",
    "open_split",
]
