"""A `timeout=` as a moment, so that it can cover several steps (G5)."""

import math

import anyio
import msgspec

from meshcore._base.config import check_number

# How long after a barrier's deadline its caller waits to hear who is missing. G5 allows 50 ms.
LAST_WORD = 0.035


class Deadline(msgspec.Struct, frozen=True):
    """One `timeout=`, however many steps it has to cover."""

    timeout: float
    at: float

    @classmethod
    def after(cls, timeout: float | None) -> "Deadline":
        timeout = math.inf if timeout is None else timeout
        check_number("timeout", timeout, 0)
        return cls(timeout, anyio.current_time() + timeout)
