"""Versions of a model's weights, from ranks that are sharded one way to ranks sharded another."""

from meshcore.weights._errors import WeightsError, WeightsTimeout
from meshcore.weights._values import Region
from meshcore.weights._weights import Weights, WeightsStatistics, open_weights

__all__ = [
    "Region",
    "Weights",
    "WeightsError",
    "WeightsStatistics",
    "WeightsTimeout",
    "open_weights",
]
