"""Why a shuffle broke."""

from collections.abc import Sequence

import msgspec

from meshcore import ActorDied
from meshcore._base.errors import CausedError
from meshcore._lowlevel import PackedError


class ShuffleBroken(CausedError):
    """A shuffle cannot be completed. `rank` is the one that the first cause befell (G6)."""

    __module__ = "meshcore.shuffle"

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message)
        self.rank = rank


class ShuffleTimeout(ShuffleBroken, TimeoutError):
    """The deadline for entering has passed. `missing` has the ranks that did not come (G5)."""

    __module__ = "meshcore.shuffle"

    def __init__(self, message: str, missing: Sequence[int]) -> None:
        super().__init__(message, missing[0])
        self.missing = list(missing)


class Disagreement(Exception):
    """What `rank` inserted does not go with what another did. `what` reads on from its name."""

    def __init__(self, rank: int, what: str) -> None:
        self.rank = rank
        self.what = what


class Fault(msgspec.Struct, frozen=True):
    """The first cause, as it travels to each rank."""

    rank: int
    text: str
    cause: PackedError | None = None
    missing: Sequence[int] = ()
    death: str | None = None

    def to_error(self) -> ShuffleBroken:
        if self.missing:
            return ShuffleTimeout(self.text, self.missing)
        error = ShuffleBroken(self.text, self.rank)
        if self.death is not None:  # by which a `SupervisionError` knows to absorb it
            error.__cause__ = ActorDied(self.death)
        elif self.cause is not None:
            error.__cause__ = self.cause.unpack()
        return error
