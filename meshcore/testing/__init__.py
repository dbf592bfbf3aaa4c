"""A deterministic simulator: the real runtime, in one process, on a virtual clock and network."""

from meshcore.testing._faults import Faults
from meshcore.testing._simulation import Run, Simulation, current_simulation, simulate
from meshcore.testing._stuck import Stuck

__all__ = ["Faults", "Run", "Simulation", "Stuck", "current_simulation", "simulate"]
