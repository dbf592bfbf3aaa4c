"""An all-to-all shuffle among the ranks of a mesh."""

from meshcore.shuffle._faults import ShuffleBroken, ShuffleTimeout
from meshcore.shuffle._shuffle import Shuffle, ShuffleStatistics, open_shuffle

__all__ = ["Shuffle", "ShuffleBroken", "ShuffleStatistics", "ShuffleTimeout", "open_shuffle"]
