"""Why a version could not be published or pulled."""

from meshcore._base.errors import CausedError


class WeightsError(CausedError):
    """A version could not be published or pulled. The text gives the first cause (G6).

    If `mixed`, a pull had begun to write, so its arrays hold no one version until the next.
    """

    __module__ = "meshcore.weights"

    def __init__(self, message: str, mixed: bool = False) -> None:
        super().__init__(message)
        self.mixed = mixed


class WeightsTimeout(WeightsError, TimeoutError):
    """A publish or a pull reached its deadline. The text says what it waited for (G5)."""

    __module__ = "meshcore.weights"
